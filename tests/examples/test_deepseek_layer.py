import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "deepseek_layer.py"


@pytest.mark.xdist_group("large")
def test_it_agrees_with_transformers(device, monkeypatch, capsys):
    arguments = ["--tokens=70"] if device == "cpu" else []
    monkeypatch.setattr(sys, "argv", ["example", f"--device={device}", *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    *training, decode = map(float, re.findall(r"\d\.\de[-+]\d+", printed))
    assert len(training) == 3
    # The two layers round at different places. e4m3 has three bits of mantissa.
    assert max(training) < (1e-4 if device == "cpu" else 2**-5)
    assert decode < 2**-4
    before, after = map(float, re.search(r"from (\S+) to (\S+)", printed).groups())
    assert after < before
