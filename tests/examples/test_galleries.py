import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("script", ["mask_gallery.py", "selection_gallery.py"])
def test_it_draws_a_picture(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "masks.png")])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert imread(tmp_path / "masks.png").std() > 0.1
