from foveate import seer


def test_it_distils_gates_and_reports_each_sparsity(run_on_tiny_model, device, tmp_path):
    options = f"--device={device}", "--tokens=1000", "--windows=2", f"--out={tmp_path / 'out'}"
    lines = run_on_tiny_model("seer_gates.py", *options)
    skipped = [int(line[0][:-1]) for line in lines if line and line[0].endswith("%")]
    assert skipped == sorted(set(skipped))
    assert (len(skipped), skipped[0]) == (5, 0)
    assert skipped[-1] >= 77  # A block and the diagonal keep at most 31 of 136.
    assert len(seer.load_gates(tmp_path / "out" / "gates.safetensors")) == 1
    assert (tmp_path / "out" / "sparsity.png").read_bytes().startswith(b"\x89PNG")
