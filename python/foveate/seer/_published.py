"""Gates as SeerAttention's authors publish them: a state dict, beside the model's config.json."""

import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveate._binding.arguments import integer
from foveate.seer._gate import AttentionGate

WEIGHTS = "attn_gate_weights.pth"
_NAME = re.compile(r"layers\.(\d+)\.self_attn\.attn_gate\.(.+)")
_QUERY, _KEY = "mask_linear_q.weight", "mask_linear_k.weight"
_POOLS = "max", "min", "avg"  # In the order of a key weight's rows, there and here.


def read_published(file: Path) -> nn.ModuleList:
    """A ValueError says what differs from the gates that Foveate computes."""
    config = _read_config(file.with_name("config.json"))
    if any(name.endswith("pooling_type") for name in config if name.startswith("seerattn_")):
        raise ValueError(
            "it holds SeerAttention-R's gates for decoding, which score one token for a group of "
            "heads. AttentionGate scores blocks of queries for each head, as the prefill gates do"
        )
    layers = _read_layers(file)
    try:
        count = integer(config["num_hidden_layers"], "its config.json's num_hidden_layers")
        if sorted(layers) != list(range(len(layers))) or len(layers) != count:
            raise ValueError(f"it has gates for layers {sorted(layers)}, but the model has {count}")
        return nn.ModuleList(_gate(config, layers[number]) for number in range(count))
    except KeyError as error:
        raise ValueError(f"its config.json lacks {error}") from None


def _read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise ValueError(
            "the config.json that was published with it must lie beside it, to give the block "
            "size, the pooling and the rotary embedding"
        ) from None
    except ValueError as error:
        raise ValueError(f"its config.json is damaged: {error}") from None
    if not isinstance(config, dict):
        raise ValueError("its config.json holds no model's settings")
    return config


def _read_layers(file: Path) -> dict[int, dict[str, Tensor]]:
    try:
        with zipfile.ZipFile(file) as archive:  # PyTorch does not compare the checksums.
            if (part := archive.testzip()) is not None:
                raise ValueError(f"it is damaged: {part} does not match its checksum")
        state = torch.load(file, "cpu", weights_only=True)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is damaged or cut short: {error}") from None
    except pickle.UnpicklingError:
        state = None
    if not isinstance(state, dict):
        raise ValueError("it must hold a state dict of tensors, and nothing else")
    layers: dict[int, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        if (found := _NAME.search(name)) and isinstance(tensor, Tensor):
            layers.setdefault(int(found[1]), {})[found[2]] = tensor
    return layers


def _rotary_of(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers has spelled it in three ways."""
    scaling = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    theta = scaling.pop("rope_theta", None) or config["rope_theta"]
    scaling["rope_type"] = scaling.pop("type", scaling.get("rope_type", "default"))
    plain = scaling == {"rope_type": "default"}
    return {"rope_theta": theta, "rope_scaling": None if plain else scaling}


def _gate(config: dict[str, Any], weights: dict[str, Tensor]) -> AttentionGate:
    kind = config["seerattn_gate_type"]
    if not (found := re.fullmatch("Qavg_K(max)?(min)?(avg)?", kind)):
        raise ValueError(f"its gates are {kind}, but AttentionGate pools queries by their mean")
    if _KEY not in weights or weights.keys() - {_QUERY, _KEY}:
        raise ValueError(f"a gate has {sorted(weights)}, but must have {_KEY} and at most {_QUERY}")
    heads, gate_dim = config["num_attention_heads"], config["seerattn_gate_hidden_size"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    if config.get("head_dim") not in (None, gate_dim):
        raise ValueError(
            f"its rotary embedding has the head size, {head_dim}, but must have the gate's, "
            f"{gate_dim}"
        )
    key, pools = weights[_KEY], [pool for pool in found.groups() if pool]
    with torch.device("meta"):
        gate = AttentionGate(
            *(heads, kv_heads, head_dim),
            gate_dim=gate_dim,
            block_size=config["seerattn_gate_block_size"],
            shared_keys=key.shape[:1] == (kv_heads,),
            **_rotary_of(config),
        )
    # A gate without a weight for its queries takes them as they are.
    query = weights.get(_QUERY, torch.eye(head_dim, dtype=key.dtype).repeat(heads, 1, 1))
    for name, weight, shape in (
        (_QUERY, query, list(gate.query_weight.shape)),
        (_KEY, key, [len(gate.key_weight), len(pools) * head_dim, gate_dim]),
    ):
        if list(weight.shape) != shape:
            raise ValueError(f"{name} has shape {list(weight.shape)}, but its config gives {shape}")
    parts = dict(zip(pools, key.split(head_dim, 1), strict=True))
    unused = torch.zeros_like(key[:, :head_dim])
    key = torch.cat([parts.get(pool, unused) for pool in _POOLS], 1)
    gate.load_state_dict({"query_weight": query, "key_weight": key}, assign=True)
    return gate
