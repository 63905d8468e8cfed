import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from foveate import seer

VERSION_1 = Path(__file__).with_name("gates-v1.safetensors")


def test_a_round_trip(device, tmp_path):
    shared = seer.AttentionGate(4, 2, 8, gate_dim=6, block_size=32, rope_theta=77.5)
    rare = {"shared_keys": False, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    gates = [shared, seer.AttentionGate(2, 1, 4, **rare).bfloat16(), *[shared] * 10]
    seer.save_gates([gate.to(device) for gate in gates], path := tmp_path / "my gätes")
    random_state = torch.get_rng_state()
    loaded = seer.load_gates(path, device)
    assert torch.equal(random_state, torch.get_rng_state())
    for ours, original in zip(loaded, gates, strict=True):
        assert repr(ours) == repr(original)
        torch.testing.assert_close(ours.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in loaded.parameters())
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_of_version_1_gives_the_same_scores():
    (gate,) = seer.load_gates(VERSION_1)
    q, k = torch.arange(2 * 6 * 2).sin().view(1, 2, 6, 2), torch.arange(12).cos().view(1, 1, 6, 2)
    expected = [[0.5232, 0.1109, 0.3659], [0.2876, 0.4298, 0.2826]]
    torch.testing.assert_close(gate(q, k)[0, :, -1], torch.tensor(expected), atol=1e-4, rtol=0)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    (path := tmp_path / "gates").write_bytes(b"old")
    with pytest.raises(TypeError, match=r"gates\[1\] is Linear"):
        seer.save_gates([seer.AttentionGate(1, 1, 4), torch.nn.Linear(1, 1)], path)
    assert path.read_bytes() == b"old"


def test_no_changed_byte_changes_a_gate_unnoticed(tmp_path):
    gate = seer.AttentionGate(1, 1, 2, gate_dim=2).half()
    seer.save_gates([gate], path := tmp_path / "gates")
    whole, refusals = path.read_bytes(), []
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            (loaded,) = seer.load_gates(path)
        except ValueError as error:
            refusals.append(str(error))
            continue
        assert repr(loaded) == repr(gate)
        torch.testing.assert_close(loaded.state_dict(), gate.state_dict(), atol=0, rtol=0)
    assert all(str(path) in refusal for refusal in refusals)
    assert "checksum" in refusals[-1]


def with_header(header):
    return save(load_file(VERSION_1), {"foveate.seer": json.dumps(header)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a whole safetensors file"),
        (VERSION_1.read_bytes()[:-5], "not a whole safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (save({"weight": torch.ones(1)}), "holds no gates"),
        (with_header({"version": 2}), "newer Foveate"),
        (with_header({"version": 1}), "lacks 'gates'"),
        (with_header({"version": 1, "gates": []}), "Unexpected key"),
        (with_header({"version": 1, "gates": [{"q_heads": 1}]}), "kv_heads"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_used(tmp_path, content, message):
    (tmp_path / "stored").write_bytes(content)
    with pytest.raises(ValueError, match=f"(?s)stored .*{message}"):
        seer.load_gates(tmp_path / "stored")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        seer.load_gates(tmp_path / "nothing")
    with pytest.raises(IsADirectoryError):
        seer.load_gates(tmp_path)
