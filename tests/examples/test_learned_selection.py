import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "learned_selection.py"


def test_the_indexer_learns_where_to_look(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", f"--device={device}", "--steps=35"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    dense, untrained, warm, trained = map(float, re.findall(r"(\S+)%", capsys.readouterr().out))
    assert min(dense, trained) > 80
    assert untrained + 20 < warm < trained
