"""The package's imports, those inside functions too, point down and never go round."""

import ast
import graphlib
from pathlib import Path

import foveate

PACKAGE = Path(foveate.__file__).parent

# From the bottom. A module is in the layer that names the longest part of its name.
LAYERS = [
    ["_core", "_binding", "_files", "_tune"],
    ["_functions", "masks", "scores"],
    ["_machinery"],
    ["_ops", "_plot", "seer"],
    ["compat", "distributed", "hf", "vllm"],
    [""],  # The public names.
    ["__main__", "_bench", "_cli", "_tune.command"],
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}

FILES = {
    ".".join(
        part for part in file.relative_to(PACKAGE).with_suffix("").parts if part != "__init__"
    ): file
    for file in (*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi")
}


def level_of(module):
    while module not in LEVELS:
        module = module.rpartition(".")[0]
        assert module, "a new top-level module needs a place in LAYERS"
    return LEVELS[module]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            source = [node.module] if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                package, _, name = ".".join([*source, alias.name]).partition(".")
                if package == "foveate":
                    yield name if name in FILES else name.rpartition(".")[0]


IMPORTS = {module: set(imports_of(file)) for module, file in FILES.items()}


def test_no_import_points_up():
    levels = {module: level_of(module) for module in FILES}
    assert [(a, b) for a, used in IMPORTS.items() for b in used if levels[b] > levels[a]] == []


def test_no_import_goes_round():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(FILES)
