"""To a model, the mask is eager attention's tensor."""

import copy

import pytest
import torch
from torch.nn.functional import pad
from transformers.masking_utils import (
    causal_mask_function,
    eager_mask,
    sliding_window_causal_mask_function,
)

import foveate
from foveate._functions.record import record_mask
from foveate._ops.flex.attention import checked_call
from foveate.hf._mask import LazyMask, Rule, make_mask
from reference import make_qkv
from tiny_models import DECODER, assert_agree, attend, pair


def masks():
    real = torch.arange(12) >= torch.tensor([[0], [2]])
    arguments = (2, 8, 10, 4, 2, sliding_window_causal_mask_function(5), real)
    return make_mask(*arguments), eager_mask(*arguments)


def written(mask):
    mask[:, :, :, 0] = 0
    return mask


def written_through_a_slice(mask):
    mask[..., :3].zero_()
    return mask


def written_after_slicing(mask):
    rows = mask[:, :, 2:]
    mask.mul_(0)
    return rows


def read(mask):
    assert mask.min() < 0
    return mask


STAY_FUNCTIONS = {
    "last rows": lambda m: m[:, :, -3:, :],
    "twice": lambda m: m[:, :, 1:99][..., 2:, 1:-1],
    "to": lambda m: m.to("cpu", torch.float32).contiguous().detach(),
    "read": read,
}
BECOME_TENSORS = {
    "add": lambda m: torch.arange(10.0) + m,
    "cat": lambda m: torch.cat([m, m], dim=-1),
    "keyword": lambda m: torch.add(torch.ones(()), other=m),
    "compare": lambda m: (m != 0) * -1e9,
    "steps": lambda m: m[:, :, ::2],
    "one batch": lambda m: m[1:],
    "mT": lambda m: m.mT.mT,
    "data": lambda m: m.data,
    "double": lambda m: m.to(torch.float64).float(),
    "deepcopy": copy.deepcopy,
    "written": written,
    "written through a slice": written_through_a_slice,
    "written after slicing": written_after_slicing,
}


@pytest.mark.parametrize("name", STAY_FUNCTIONS | BECOME_TENSORS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_a_model_does_to_it(name, mode):
    with mode():
        ours, eager = map((STAY_FUNCTIONS | BECOME_TENSORS)[name], masks())
        q, k = torch.randn(2, 2, eager.shape[2], 16), torch.randn(2, 2, eager.shape[3], 16)
        assert_agree(
            attend(q, k, k, ours), ((q @ k.mT / 4 + eager).softmax(-1) @ k).transpose(1, 2)
        )
    assert (isinstance(ours, LazyMask) and ours.window.rule.holds()) == (name in STAY_FUNCTIONS)
    assert torch.equal(ours, eager)


def test_its_form_is_known_without_building_it():
    ours, eager = masks()
    form = lambda m: (m.shape, m.size(-1), m.ndim, m.dim(), len(m), m.dtype, m.device)
    assert form(ours) == form(eager)
    moved = ours.to("meta")
    assert moved.is_meta
    assert moved.window.rule.unpadded.is_meta
    assert ours.window.rule.dense is None


def test_one_row_serves_every_query():
    ours, eager = (mask[:, :, -1:] for mask in masks())
    q, k = torch.randn(2, 2, 8, 16), torch.randn(2, 2, 10, 16)
    assert_agree(attend(q, k, k, ours), attend(q, k, k, eager))


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("position", [8, 9])
@pytest.mark.parametrize("window", [None, 4])
def test_a_decode_step_records_its_mask_at_most_once(padding, position, window, monkeypatch):
    function = sliding_window_causal_mask_function(window) if window else causal_mask_function
    arguments = (
        2,
        1,
        10,
        position,
        0,
        function,
        torch.arange(10) >= torch.tensor([[0], [padding]]),
    )
    ours, eager = make_mask(*arguments, allow_is_causal_skip=True), eager_mask(*arguments)
    recordings, keeps = [], Rule.keeps
    monkeypatch.setattr(Rule, "keeps", lambda *given: recordings.append(1) or keeps(*given))
    for _ in range(2):
        q, k = torch.randn(2, 2, 1, 16), torch.randn(2, 2, 10, 16)
        assert_agree(attend(q, k, k, ours), attend(q, k, k, eager))
    assert len(recordings) == (0 if (padding, position, window) == (0, 9, None) else 1)


@pytest.mark.parametrize("padding", [0, 2])
def test_a_plain_decode_step_takes_the_short_way(device, padding, monkeypatch):
    ours, eager = pair("llama", DECODER, device)
    tokens = torch.randint(2, 99, (2, 6), device=device)
    real = (torch.arange(6) >= torch.tensor([[0], [padding]])).to(device)
    lengths = []
    monkeypatch.setattr(
        "foveate.hf._attention.checked_call",
        lambda q, *rest, **more: lengths.append(q.shape[2]) or checked_call(q, *rest, **more),
    )
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    found = ours.generate(tokens, attention_mask=real, **options)
    assert lengths == [6, 6]
    expected = eager(found.sequences[:, :-1], pad(real, (0, 1), value=True)).logits[:, -1]
    assert_agree(found.logits[1], expected)


NOT_PLAIN = {
    "softcap": lambda call: call.update(softcap=0.5),
    "sinks": lambda call: call.update(s_aux=torch.ones(2)),
    "bias": lambda call: call.update(position_bias=torch.arange(10.0)),
    "dropout": lambda call: call.update(dropout=1.0),
    "scale": lambda call: call.update(scaling=2),
    "one query for all": lambda call: call.update(query=call["query"][:1]),
    "two dtypes": lambda call: call.update(query=call["query"].bfloat16()),
    "gradients": lambda call: call["query"].requires_grad_(),
    "written": lambda call: written_through_a_slice(call["attention_mask"]),
}


@pytest.mark.parametrize("name", NOT_PLAIN)
@pytest.mark.parametrize("autocast", [False, True])
def test_any_other_decode_step_drops_nothing(name, autocast):
    arguments = 2, 1, 10, 9, 0, causal_mask_function, torch.arange(10) >= torch.tensor([[0], [2]])
    q, k, results = torch.randn(2, 2, 1, 16), torch.randn(2, 2, 10, 16), []
    for make in (make_mask, eager_mask):
        call = {"query": q, "key": k, "value": k, "attention_mask": make(*arguments)}
        NOT_PLAIN[name](call)
        with torch.autocast("cpu", enabled=autocast):
            results.append(attend(**call))
    torch.testing.assert_close(*results)
    assert results[0].requires_grad == (name == "gradients")


@pytest.mark.parametrize("packed", [False, True])
def test_layers_share_a_snapshot_that_no_write_reaches(device, packed):
    q, real = torch.randn(1, 4, 900, 16, device=device), torch.ones(1, 900, device=device) > 0
    positions, snapshots = torch.arange(900, device=device)[None], set()
    for cut in (300, 700):  # The second mask's tensors may lie where the first's did.
        real[0] = positions[0] >= cut
        kept = torch.ones_like(real) if packed else real
        documents = lambda b, h, i, j, cut=cut: (i >= j) & ((i >= cut) == (j >= cut))
        arguments = 1, 900, 900, 0, 0
        ours = make_mask(
            *arguments, causal_mask_function, None if packed else real, device=device,
            allow_is_causal_skip=True,
        )  # fmt: skip
        function = documents if packed else causal_mask_function
        eager = eager_mask(*arguments, function, kept, device=device)
        real.fill_(True)
        restarted = positions - cut * (positions >= cut)
        for number in range(2):
            layer = torch.nn.Identity()
            layer.layer_idx = number
            found = attend(q, q, q, ours, module=layer, position_ids=restarted)
            assert_agree(found[:, cut:], attend(q, q, q, eager)[:, cut:])
            snapshots.add(record_mask(ours.window._snapshot, q.device).snapshot)
    assert len(snapshots - {0}) == 2


@pytest.mark.parametrize(
    "part", [(0, 10, 0, 10), (3, 8, 3, 10), (3, 8, 0, 10), (6, 10, 0, 7), (6, 10, 0, 8)]
)
def test_parts_of_a_plain_causal_mask(part):
    rows, columns = slice(*part[:2]), slice(*part[2:])
    q, k = torch.randn(2, 2, 2, 10, 16)
    q, k = q[:, :, rows], k[:, :, columns]
    both = [
        make(2, 10, 10, 0, 0, causal_mask_function)[..., rows, columns]
        for make in (make_mask, eager_mask)
    ]
    assert_agree(*[attend(q, k, k, mask) for mask in both])


def test_a_mask_of_another_size_is_an_error():
    q = torch.randn(2, 2, 10, 16)
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 1, 8, 10\]"):
        attend(q, q, q, masks()[0])


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("sizes", [(64, 64), (20, 12)], ids=str)
def test_the_output_is_dense_by_token_whatever_the_layout(device, queries, sizes):
    q, k, v = make_qkv(device, B=2, H=4, Hkv=2, L=queries, S=900, E=sizes[0], Ev=sizes[1])
    expected = foveate.flex_attention(q, k, v, enable_gqa=True).transpose(1, 2)
    for query in (q, q.transpose(1, 2).contiguous().transpose(1, 2), q.clone().requires_grad_()):
        out = attend(query, k, v)
        assert out.is_contiguous()
        assert torch.equal(out, expected)
