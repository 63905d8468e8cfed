"""Packed documents give what each gives alone."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModel
from transformers.masking_utils import and_masks, causal_mask_function, eager_mask

from foveate._ops.flex.attention import seeded
from foveate.hf._mask import make_mask
from tiny_models import (
    DECODER,
    DECODERS,
    GEMMA4,
    SIZES,
    assert_agree,
    attend,
    build,
    flattened,
    pair,
)

LLAMA4 = DECODER | {
    "attention_chunk_size": 16,
    "no_rope_layers": [1, 0],
    "num_local_experts": 2,
    "intermediate_size_mlp": 64,
    "moe_layers": [],
}
MODELS = DECODERS | {"llama4_text": LLAMA4}


def documents(device="cpu"):
    return [torch.randint(2, 99, (n,), device=device) for n in (70, 1, 3, 140)]


def alone(model, packed):
    return torch.cat([model(document[None])[0] for document in packed], 1)


@pytest.mark.parametrize(
    ("name", "lengths"), [("llama", True), ("gemma2", False), ("llama4_text", True)]
)
def test_a_flattened_batch(device, name, lengths):
    ours, eager = pair(name, MODELS[name], device)
    packed = documents(device)
    inputs = flattened(packed, return_flash_attn_kwargs=lengths)
    assert_agree(ours(**inputs).logits, alone(eager, packed))


@pytest.mark.parametrize("lengths", [False, True])
def test_either_mark_suffices_without_a_cache(device, lengths):
    ours, eager = pair("gemma2", DECODERS["gemma2"], device)
    packed = documents(device)
    inputs = flattened(packed, return_flash_attn_kwargs=lengths, return_position_ids=not lengths)
    assert_agree(ours(**inputs, use_cache=False).logits, alone(eager, packed))


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_layers_of_a_pass_share_a_plan(lengths, use_cache, monkeypatch):
    model, snapshots = build("llama", DECODER), []
    monkeypatch.setattr(
        "foveate.hf._attention.seeded",
        lambda call: snapshots.append(call.mask.snapshot) or seeded(call),
    )
    inputs = flattened(documents(), return_flash_attn_kwargs=lengths)
    for _ in range(2):
        model(**inputs, use_cache=use_cache)
    assert 0 < snapshots[0] == snapshots[1] < snapshots[2] == snapshots[3]


def marks_of(cut, lengths, device="cpu"):
    """For two documents in 8 tokens."""
    return torch.tensor([0, cut, 8] if lengths else [[*range(cut), *range(8 - cut)]], device=device)


def two_layers(q, lengths):
    """A function of the marks, whose every call has the same mask."""
    mask = make_mask(1, 8, 8, allow_is_causal_skip=True, device=q.device)
    layers = torch.nn.Identity(), torch.nn.Identity()
    for number, layer in enumerate(layers):
        layer.layer_idx = number
    names = ("cu_seq_lens_q", "cu_seq_lens_k") if lengths else ("position_ids",)

    def run(marks, first=0, end=2):
        given = dict.fromkeys(names, marks)
        return [attend(q, q, q, mask, module=layer, **given) for layer in layers[first:end]][-1]

    return run


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("change", ["uncounted", "counted", "replaced"])
@pytest.mark.parametrize("dropped", ["now", "before"])
def test_a_mask_that_is_used_again_sees_new_marks(device, lengths, change, dropped):
    """One of the two passes drops its first layer."""
    q, marks = torch.randn(1, 2, 8, 16, device=device), marks_of(3, lengths, device)
    run, new = two_layers(q, lengths), marks_of(5, lengths, device)
    run(marks, first=int(dropped == "before"))
    if change == "replaced":
        marks = new
    else:
        (marks if change == "counted" else marks.data).copy_(new)
    found = run(marks, first=1) if dropped == "now" else run(marks, end=1)
    assert torch.equal(found, two_layers(q, lengths)(new))


@pytest.mark.parametrize("lengths", [False, True])
def test_a_graph_of_a_later_layer_reads_the_marks_itself(device, lengths):
    q, marks = torch.randn(1, 2, 8, 16, device=device), marks_of(3, lengths, device)
    run, new = two_layers(q, lengths), marks_of(5, lengths, device)
    run(marks)
    if device == "cpu":
        found = make_fx(lambda given: run(given, first=1))(marks)(new)
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = run(marks, first=1)
        marks.copy_(new)
        graph.replay()
    assert torch.equal(found, two_layers(q, lengths)(new))


def test_no_write_reaches_the_documents_of_transformers_own_mask(device):
    q, ids = torch.randn(1, 2, 8, 16, device=device), torch.arange(8, device=device) // 3
    arguments = 1, 8, 8, 0, 0, and_masks(causal_mask_function, lambda b, h, i, j: ids[i] == ids[j])
    ours, eager = (make(*arguments, device=device) for make in (make_mask, eager_mask))
    for _ in range(2):
        assert_agree(attend(q, q, q, ours), attend(q, q, q, eager))
        ids.zero_()


def test_an_encoder(device):
    ids = dict.fromkeys([f"{name}_token_id" for name in "pad bos eos cls sep".split()], 1)
    ours, eager = pair("modernbert", SIZES | ids | {"local_attention": 16}, device, AutoModel)
    packed = documents(device)
    assert_agree(ours(**flattened(packed, return_flash_attn_kwargs=True))[0], alone(eager, packed))


def test_only_the_last_queries():
    ours, eager = pair("gemma4_text", GEMMA4, "cpu")
    packed = documents()
    inputs = flattened(packed, return_flash_attn_kwargs=True)
    assert_agree(ours(**inputs, logits_to_keep=150).logits, alone(eager, packed)[:, -150:])


def test_lengths_count_through_the_batch():
    q, ends = torch.randn(2, 2, 8, 16), torch.tensor([0, 3, 8, 8, 14, 16])
    found = attend(q, q, q, None, cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    parts = q.transpose(1, 2).flatten(0, 1).split([3, 5, 6, 2])
    expected = [attend(*[part.transpose(0, 1)[None]] * 3, None)[0] for part in parts]
    assert_agree(found.flatten(0, 1), torch.cat(expected))


@pytest.mark.parametrize(
    ("ends", "key_ends", "keys", "error", "words"),
    [
        ([0, 8, 16], None, 8, ValueError, "both must be"),
        ([0, 8, 12], [0, 8, 12], 8, NotImplementedError, "16 tokens.*ends at 12"),
        ([0, 8, 4, 16], [0, 8, 4, 16], 8, ValueError, "must rise"),
        ([0, 8, 16], [0, 4, 16], 8, NotImplementedError, "differs"),
        ([0, 5, 16], [0, 5, 16], 8, NotImplementedError, "two rows"),
        ([0, 8, 16], [0, 9, 18], 9, NotImplementedError, "8 queries and 9 keys"),
    ],
)
def test_lengths_that_do_not_fit(ends, key_ends, keys, error, words):
    q, k = torch.zeros(2, 1, 8, 16), torch.zeros(2, 1, keys, 16)
    key_ends = key_ends and torch.tensor(key_ends)
    with pytest.raises(error, match=words):
        attend(q, k, k, None, cu_seq_lens_q=torch.tensor(ends), cu_seq_lens_k=key_ends)


def test_lengths_are_checked_again_after_a_write():
    q, ends = torch.zeros(1, 1, 8, 16), torch.tensor([0, 3, 8])
    attend(q, q, q, None, cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    ends[1] = 9
    with pytest.raises(ValueError, match="must rise"):
        attend(q, q, q, None, cu_seq_lens_q=ends, cu_seq_lens_k=ends)


@pytest.mark.parametrize("lengths", [False, True])
def test_recurrent_layers_would_mix_documents(lengths):
    model = build("lfm2", DECODER | {"layer_types": ["conv", "full_attention"]})
    with pytest.raises(NotImplementedError, match=r"Lfm2Attention.*recurrent"):
        model(**flattened(documents(), return_flash_attn_kwargs=lengths))


def test_the_positions_of_padding_are_not_taken_for_documents():
    real = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    tokens, positions = torch.randint(2, 99, (2, 5)), (real.cumsum(1) - 1) * real
    models = pair("lfm2", DECODER | {"layer_types": ["conv", "full_attention"]}, "cpu")
    assert_agree(*[m(tokens, real, position_ids=positions).logits[real.bool()] for m in models])


def test_compressed_keys_would_mix_documents():
    sizes = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes |= {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "num_key_value_heads": 1}
    model = build("deepseek_v4", DECODER | sizes)
    with pytest.raises(NotImplementedError, match=r"DeepseekV4.*compresses"):
        model(**flattened(documents()), use_cache=False)
