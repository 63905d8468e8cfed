import torch

import foveate


def test_it_shows_the_error_where_fp8_runs_and_says_where_it_does_not(run_on_tiny_model, device):
    lines = run_on_tiny_model("fp8_on_a_model.py", f"--device={device}", "--tokens=100")
    error = float(next(line for line in lines if line[:1] == ["mean"])[1].removesuffix("%"))
    q = torch.empty(1, 2, 100, 16, dtype=torch.bfloat16, device=device)
    if foveate.explain(q, q, q, precision="fp8").precision:
        assert 0.5 < error < 7
    else:
        assert error == 0
        assert ["Every", "layer", "ran", "in", "16"] in [line[:5] for line in lines]
    assert lines[-1][0] == "Perplexity:"
