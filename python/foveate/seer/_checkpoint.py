"""A model's gates in one safetensors file.

Gate n's tensors are `n.query_weight` and `n.key_weight`. The metadata's entry "foveate.seer" is
JSON: the format's version, and the arguments of each gate.
"""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from foveate.seer._gate import AttentionGate, settings_of

_ENTRY, _VERSION = "foveate.seer", 1


def save_gates(gates: Iterable[nn.Module], path: str | os.PathLike[str]) -> None:
    """Writes `AttentionGate`s, such as one for each layer. A failure leaves an old file whole."""
    if not isinstance(gates, Iterable):
        raise TypeError(f"gates is {type(gates).__name__} but must be a list of AttentionGate")
    settings, tensors = [], {}
    for number, gate in enumerate(gates):
        if not isinstance(gate, AttentionGate):
            raise TypeError(f"gates[{number}] is {type(gate).__name__} but must be AttentionGate")
        settings.append(settings_of(gate))
        for name in ("query_weight", "key_weight"):
            # A copy, since layers may share a gate and safetensors refuses shared memory.
            weight = getattr(gate, name).detach()
            tensors[f"{number}.{name}"] = weight.to("cpu", copy=True).contiguous()
    content = save(tensors, {_ENTRY: json.dumps({"version": _VERSION, "gates": settings})})
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        draft.replace(target)


def load_gates(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> nn.ModuleList:
    """The gates that `save_gates` wrote, in their order and dtypes."""
    Path(path).open("rb").close()  # Its errors name the path and the cause.
    try:
        with safe_open(os.fspath(path), "pt") as file:
            entry = (file.metadata() or {}).get(_ENTRY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    if entry is None:
        raise ValueError(f"{path} holds no gates: it must be written by save_gates")
    try:
        header = json.loads(entry)
        if header["version"] != _VERSION:
            raise ValueError(f"it has format {header['version']}, which needs a newer Foveate")
        with torch.device("meta"):  # So that no random numbers are drawn.
            gates = nn.ModuleList(AttentionGate(**settings) for settings in header["gates"])
        gates.load_state_dict(tensors, assign=True)
    except KeyError as error:
        raise ValueError(f"{path} cannot be loaded: its metadata lacks {error}") from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None
    return gates.to(device)
