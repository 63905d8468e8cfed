"""A model's gates in one safetensors file.

Gate n's tensors are `n.query_weight` and `n.key_weight`. The metadata's entry "foveate.seer" is
JSON: the format's version, the arguments of each gate, and a checksum of those and the tensors.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from foveate._files import replace_file
from foveate.seer._gate import AttentionGate, settings_of
from foveate.seer._published import WEIGHTS, read_published

_ENTRY, _VERSION = "foveate.seer", 1
_ZIP, _LFS_POINTER = b"PK\x03\x04", b"version https://git-lfs"


def _checksum(settings: object, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
    header = {"version": _VERSION, "gates": settings, "sha256": _checksum(settings, tensors)}
    replace_file(path, save(tensors, {_ENTRY: json.dumps(header)}))


def load_gates(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> nn.ModuleList:
    """The gates that `save_gates` wrote, in their order and dtypes.

    It also reads the prefill gates that SeerAttention's authors publish, one for each layer: give
    the folder that holds attn_gate_weights.pth and config.json, or the first of those.
    """
    file = Path(path, WEIGHTS) if os.path.lexists(Path(path, WEIGHTS)) else Path(path)
    with file.open("rb") as opened:  # Its errors name the path and the cause.
        start = opened.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError(f"{file} is a Git LFS pointer, not the gates: run `git lfs pull`")
    try:
        gates = (read_published if start.startswith(_ZIP) else _read_own)(file)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{file} cannot be loaded: {error}") from None
    return gates.to(device)


def _read_own(file: Path) -> nn.ModuleList:
    try:
        with safe_open(os.fspath(file), "pt") as opened:
            entry = (opened.metadata() or {}).get(_ENTRY)
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"it is not a whole safetensors file: {error}") from None
    if entry is None:
        raise ValueError("it holds no gates, and must be written by save_gates")
    try:
        header = json.loads(entry)
        if header["version"] != _VERSION:
            raise ValueError(f"it has format {header['version']}, which needs a newer Foveate")
        settings = header["gates"]
    except KeyError as error:
        raise ValueError(f"its metadata lacks {error}") from None
    if "sha256" in header and header["sha256"] != _checksum(settings, tensors):
        raise ValueError("it is damaged: its gates do not match their checksum")
    with torch.device("meta"):  # So that no random numbers are drawn.
        gates = nn.ModuleList(AttentionGate(**arguments) for arguments in settings)
    gates.load_state_dict(tensors, assign=True)
    return gates
