import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_small_model.py"


def test_the_loss_falls(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--device=cpu", "--steps=8"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    losses = [float(row[1]) for row in rows if row and row[0].isdigit()]
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 1
