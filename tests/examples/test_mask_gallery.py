import runpy
import sys
from pathlib import Path

from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "mask_gallery.py"


def test_it_draws_a_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "masks.png")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert imread(tmp_path / "masks.png").std() > 0.1
