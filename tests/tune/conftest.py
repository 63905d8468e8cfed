import pytest
import torch

from foveate import _core
from foveate._tune import results


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEATE_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(results, "_unsaved", [])
    yield tmp_path / "tuning.json"
    for device in range(-1, torch.cuda.device_count()):
        _core.set_tuning_results(device, {})
