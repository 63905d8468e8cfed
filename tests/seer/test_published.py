"""Gates in the layout of microsoft/SeerAttention's checkpoints, at a small size."""

import json

import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foveate import seer
from reference import make_qkv

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIG = {
    "num_hidden_layers": 11,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 500.0,
    "rope_scaling": None,
    "seerattn_gate_type": "Qavg_Kmaxminavg",
    "seerattn_gate_block_size": 8,
    "seerattn_gate_hidden_size": 16,
}
KEYS_ALONE = {"mask_linear_k": (4, 48, 16)}  # As all the published prefill gates are.


def publish(folder, shapes=KEYS_ALONE, **changes):
    state = {
        f"model.layers.{layer}.self_attn.attn_gate.{name}.weight": torch.randn(shape) / 4
        for layer in range(11)
        for name, shape in shapes.items()
    }
    torch.save(state, folder / "attn_gate_weights.pth")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return [*state.values()][-len(shapes) :]


def scores_by_definition(q, k, weights, pools, scaling):
    reductions = {"max": torch.amax, "min": torch.amin, "avg": torch.mean}
    pooled = lambda x, names: torch.stack(
        [torch.cat([reductions[name](block, 2) for name in names], -1) for block in x.split(8, 2)],
        2,
    )
    *query_weight, key_weight = weights
    q, k = pooled(q, ["avg"]), pooled(k, pools).repeat_interleave(2, 1)
    q = q @ query_weight[0] if query_weight else q
    k = k @ key_weight.repeat_interleave(4 // len(key_weight), 0)
    frequencies = 500 ** -torch.arange(0, 1, 2 / q.shape[-1])
    if scaling:
        config = LlamaConfig(head_dim=16, rope_parameters={"rope_theta": 500.0, **scaling})
        frequencies = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)[0]
    turns = (8j * torch.arange(q.shape[2])[:, None] * frequencies).exp()
    q, k = (torch.complex(*x.chunk(2, -1)) * turns for x in (q, k))
    logits = (q @ k.mH).real * (2 * q.shape[-1]) ** -0.5
    return (logits + torch.full_like(logits, -torch.inf).triu(1)).softmax(-1)


@pytest.mark.parametrize(
    ("shapes", "changes", "scaling"),
    [
        (KEYS_ALONE, {}, None),
        (KEYS_ALONE, {"head_dim": 16, "rope_scaling": LLAMA_3}, LLAMA_3),
        (
            KEYS_ALONE,
            {"rope_theta": None, "rope_parameters": {"rope_theta": 500.0, **LLAMA_3}},
            LLAMA_3,
        ),
        (
            KEYS_ALONE,
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_type": "linear", "factor": 2.0},
        ),
        (
            {"mask_linear_q": (4, 16, 12), "mask_linear_k": (2, 32, 12)},
            {"seerattn_gate_type": "Qavg_Kmaxavg", "seerattn_gate_hidden_size": 12},
            None,
        ),
    ],
    ids=["qwen", "llama", "transformers_5", "linear", "two_weights"],
)
def test_they_give_their_own_scores(tmp_path, shapes, changes, scaling):
    weights = publish(tmp_path, shapes, **changes)
    pools = ["max", "avg"] if "seerattn_gate_type" in changes else ["max", "min", "avg"]
    q, k, _ = make_qkv("cpu", 2, 4, 101, E=16, Hkv=2, dtype=torch.float32)
    expected = scores_by_definition(q, k, weights, pools, scaling)
    seer.save_gates(seer.load_gates(tmp_path), tmp_path / "converted")
    for path in (tmp_path, tmp_path / "attn_gate_weights.pth", tmp_path / "converted"):
        torch.testing.assert_close(seer.load_gates(path)[10](q, k), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seerattn_q_head_pooling_type": "Qproj"}, "gates for decoding"),
        ({"seerattn_gate_type": "Qmax_Kmax"}, "Qmax_Kmax, but .* by their mean"),
        ({"seerattn_gate_type": "Qavg_Kmaxmin"}, r"shape \[4, 48, 16\], but .* \[4, 32, 16\]"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type 'yarn'"),
        ({"head_dim": 8}, "rotary embedding has the head size"),
        ({"num_hidden_layers": 12}, "the model has 12"),
        ({"shapes": KEYS_ALONE | {"attngate_knorm": (16,)}}, "attngate_knorm"),
    ],
)
def test_the_error_says_what_differs(tmp_path, changes, message):
    publish(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"attn_gate_weights.pth cannot be loaded: .*{message}"):
        seer.load_gates(tmp_path)


def test_damage_and_a_missing_config(tmp_path):
    (weight,) = publish(tmp_path)
    whole = (path := tmp_path / "attn_gate_weights.pth").read_bytes()
    for content in (whole[:-100], whole.replace(weight.numpy().tobytes()[:8], bytes(8))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            seer.load_gates(path)
    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match="a state dict"):
        seer.load_gates(path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"config\.json .* must lie beside it"):
        seer.load_gates(path)
