"""Each folder here holds files that the commit of its name wrote, and the results that it gave.

They are never written again. The programs come from the oldest PyTorch that the commit supported.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from foveate import seer
from foveate._cli import main

FOLDERS = sorted(file.parent for file in Path(__file__).parent.glob("*/program.pt2"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_an_exported_program_gives_the_same_results(folder):
    program = torch.export.load(folder / "program.pt2")
    found = program.module()(*program.example_inputs[0])
    expected = load_file(folder / "results.safetensors")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_gates_give_the_same_scores(folder):
    expected = load_file(folder / "scores.safetensors")
    x, gates = expected.pop("x"), seer.load_gates(folder / "gates.safetensors")
    torch.testing.assert_close({str(n): gate(x, x) for n, gate in enumerate(gates)}, expected)


def test_tuning_results_merge_whole(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEATE_TUNING_FILE", str(merged := tmp_path / "merged.json"))
    main(["cache", "merge", str(folder / "tuning.json")])
    ours, theirs = (json.loads(file.read_bytes()) for file in (merged, folder / "tuning.json"))
    assert ours["results"] == theirs["results"]


def test_operators_take_the_calls_that_they_took(folder):
    for schema in (folder / "operators.txt").read_text().splitlines():
        name = schema.removeprefix("foveate::").partition("(")[0]
        now = getattr(torch.ops.foveate, name).default._schema
        assert now.is_backward_compatible_with(torch._C.parse_schema(schema))
