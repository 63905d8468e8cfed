from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from faults import check_fault
from foveate import scaled_dot_product_attention
from reference import INF, make_qkv
from textbook import compare, rand, replayed, sdpa


def check(inputs, *rest, **options):
    wide = [t.double() for t in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        theirs = torch.nn.functional.scaled_dot_product_attention(*wide, *rest, **options)
    torch.testing.assert_close(sdpa(*wide, *rest, **options), theirs)
    ours = lambda *t: scaled_dot_product_attention(*t, *rest, **options)
    compare(ours, lambda *t: sdpa(*t, *rest, **options), inputs)


@pytest.mark.parametrize(("L", "S"), [(70, 130), (130, 70), (1, 9)])
def test_causal_aligns_the_first_query_with_the_first_key(device, L, S):
    check(make_qkv(device, 2, 4, L, S, Hkv=2), is_causal=True, enable_gqa=True, scale=0.2)


@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [
        ([(), (), ()], False),
        ([(3,), (), (3,)], False),
        ([(4,), (2,), (2,)], True),
        ([(1, 1), (2, 3), (2, 3)], False),
        ([(2, 3), (1, 1), (2, 3)], False),
        ([(2, 3), (3,), (1, 3)], False),
        ([(2, 6), (2, 2), (2, 3)], True),
        ([(2, 3, 4), (2, 1, 2), (3, 2)], True),
        ([(3,), (2, 1, 3), (2, 2, 1)], False),
    ],
    ids=str,
)
def test_leading_axes_broadcast(device, leading, enable_gqa):
    inputs = [rand(device, *axes, n, 64) for axes, n in zip(leading, (9, 11, 11), strict=True)]
    check(inputs, enable_gqa=enable_gqa)


@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (2, 0, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)], ids=str)
def test_nothing_to_attend_to(device, shape):
    q, k, v = (t[None].requires_grad_() for t in make_qkv(device, *shape))
    out = scaled_dot_product_attention(q, k, v, torch.ones(1, *shape, device=device))
    assert out.shape == q.shape
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@pytest.mark.parametrize("shape", [(2, 1, 1, 70), (2, 3, 40, 70), (3, 40, 1), (1, 1)], ids=str)
def test_a_boolean_mask(device, shape):
    check(make_qkv(device, 2, 3, 40, 70), torch.rand(shape, device=device) < 0.7)


@pytest.mark.parametrize("shape", [(1, 3, 40, 70), (2, 1, 1, 70)], ids=str)
def test_an_additive_mask_and_its_gradient(device, shape):
    bias = rand(device, *shape)
    bias[..., 60:], bias[0, 0, 0] = -INF, -INF
    check([*make_qkv(device, 2, 3, 40, 70), bias])


@pytest.mark.parametrize("shape", [(), (11,), (2, 1, 2, 9, 11), (3, 1, 1, 11), (2, 3, 1, 9, 11)])
def test_masks_over_more_leading_axes(shape):
    inputs = [torch.randn(2, 3, 2, n, 16) for n in (9, 11, 11)]
    for mask in ([torch.randn(shape)], []):
        expanded = [] if mask else [(torch.rand(shape) < 0.8).expand(2, 3, 2, 9, 11)]
        ours = lambda *t, rest=expanded: scaled_dot_product_attention(*t, *rest)
        compare(ours, lambda *t, rest=expanded: sdpa(*t, *rest), inputs + mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_and_is_causal_both_count(dtype):
    options = {"attn_mask": (torch.rand(9, 11) < 0.8).to(dtype), "is_causal": True}
    ours = partial(scaled_dot_product_attention, **options)
    compare(ours, partial(sdpa, **options), make_qkv("cpu", 2, 2, 9, 11))


def test_pytorchs_causal_biases():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    qkv = make_qkv("cpu", 2, 2, 9, 20)
    for bias in (causal_lower_right(9, 20), causal_upper_left(9, 20)):
        ours = partial(scaled_dot_product_attention, attn_mask=bias)
        compare(ours, partial(sdpa, attn_mask=bias._materialize()), qkv)
    with pytest.raises(ValueError, match="is_causal"):
        scaled_dot_product_attention(*qkv, bias, is_causal=True)
    with pytest.raises(ValueError, match="lengths"):
        scaled_dot_product_attention(*qkv, causal_lower_right(9, 21))


def test_dropout_drops_its_share_and_scales_the_rest(device):
    zeros = torch.zeros(4, 64, 64, dtype=torch.bfloat16, device=device)
    eye = torch.eye(64, dtype=torch.bfloat16, device=device)
    weights = scaled_dot_product_attention(zeros, zeros, eye, None, 0.75) * 64
    assert weights.unique().tolist() == [0, 4]
    assert abs(weights.float().mean() - 1) < 0.06


def test_autocast():
    q, k, v = make_qkv("cpu", L=9, dtype=torch.float32)
    bias = torch.randn(9, 9)
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(q[0], k[0], v[0].bfloat16(), bias)
    assert torch.equal(
        out, scaled_dot_product_attention(*[t[0].bfloat16() for t in (q, k, v)], bias)
    )


def jagged(values, offsets, lengths=None):
    as_tensor = lambda x: x if x is None else torch.tensor(x, device=values.device)
    offsets = offsets if isinstance(offsets, torch.Tensor) else as_tensor(offsets)
    return torch.nested.nested_tensor_from_jagged(values, offsets, as_tensor(lengths))


@pytest.mark.parametrize("is_cross", [False, True])
def test_jagged_tensors(device, is_cross):
    q_starts = [0, 5, 5, 80, 90]
    k_starts = [0, 20, 23, 60, 90] if is_cross else q_starts

    def ours(q, k, v):
        q = jagged(q, q_starts)
        k, v = (jagged(t, k_starts if is_cross else q.offsets()) for t in (k, v))
        heads = [t.transpose(1, 2) for t in (q, k, v)]
        out = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        assert out.shape == heads[0].shape
        return out.transpose(1, 2).values()

    def reference(q, k, v):
        split = lambda t, starts: t.transpose(0, 1).tensor_split(starts[1:-1], 1)
        parts = zip(split(q, q_starts), split(k, k_starts), split(v, k_starts), strict=True)
        outs = [sdpa(*part, is_causal=True, enable_gqa=True) for part in parts]
        return torch.cat(outs, 1).transpose(0, 1)

    compare(ours, reference, [rand(device, 90, heads, 64) for heads in (4, 2, 2)])


@pytest.mark.parametrize("axes", [(), (2,), (2, 3)], ids=str)
def test_jagged_tensors_with_gaps_and_other_ranks(axes):
    values = torch.randn(20, *axes, 16)
    values[:2], values[5:9] = torch.nan, torch.nan
    x = jagged(values, [2, 9, 20], [3, 11])
    for out, part in zip(scaled_dot_product_attention(x, x, x).unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(out, sdpa(part, part, part))


def test_jagged_values_must_follow_their_keys(device):
    x, other = (jagged(rand(device, 9, 64), starts) for starts in ([0, 4, 9], [0, 5, 9]))
    call = lambda: scaled_dot_product_attention(x, x, other)
    check_fault(device, call, ValueError, "jagged alike", "")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"attn_mask": torch.ones(3, 9, 9)}, ValueError, "attn_mask.*broadcast"),
        ({"attn_mask": torch.ones(1, 1, 1, 9, 9)}, ValueError, "attn_mask.*broadcast"),
        ({"attn_mask": torch.ones(9, 9, dtype=torch.int32)}, TypeError, "attn_mask.*torch.bool"),
        ({"attn_mask": torch.ones(9, 9, device="meta")}, ValueError, "attn_mask.*meta"),
        ({"attn_mask": [[True]]}, TypeError, "attn_mask.*torch.Tensor"),
        ({"query": torch.ones(16)}, ValueError, "query.*2 axes"),
        ({"query": torch.ones(2, 4, 9, 16)}, ValueError, "enable_gqa"),
        ({"query": torch.ones(2, 3, 9, 16), "enable_gqa": True}, ValueError, "divisible by"),
        ({"key": torch.ones(3, 2, 9, 16)}, ValueError, "key.*broadcast"),
        ({"value": None}, TypeError, "value.*torch.Tensor"),
        ({"dropout_p": 2}, ValueError, "dropout_p"),
        ({"query": jagged(torch.ones(9, 16), [0, 9])}, TypeError, "key.*jagged"),
        ({"key": jagged(torch.ones(9, 16), [0, 9])}, TypeError, "key.*nested"),
    ],
)
def test_bad_input(change, error, message):
    inputs = dict.fromkeys(("query", "key", "value"), torch.ones(2, 2, 9, 16))
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(**inputs | change)


def test_one_compiled_graph_serves_all_lengths():
    def attend(x, bias, keep):
        x = scaled_dot_product_attention(x, x, x, bias, is_causal=True)
        return scaled_dot_product_attention(x[0], x[0], x[0], keep)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((9, "default"), (11, "fail_on_recompile")):
        inputs = [torch.randn(2, 3, 4, length, 16), torch.randn(2, 1, 4, length, length)]
        keep = torch.rand(3, 1, 1, length) < 0.8
        with torch.compiler.set_stance(stance):
            compare(partial(compiled, keep=keep), partial(attend_plainly, keep=keep), inputs)


def attend_plainly(x, bias, keep):
    x = sdpa(x, x, x, bias, is_causal=True)
    return sdpa(x[0], x[0], x[0], keep)


def test_jagged_tensors_compile():
    x = jagged(torch.randn(9, 2, 16), [0, 4, 9]).transpose(1, 2)
    attend = lambda x: scaled_dot_product_attention(x, x, x, is_causal=True)
    found = torch.compile(attend, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(found.values(), attend(x).values())


@pytest.mark.gpu
def test_a_replay_sees_the_mask():
    qkv, keep = make_qkv("cuda", 2, 3, 40, 70), torch.rand(2, 3, 40, 70, device="cuda") < 0.7
    call = lambda: scaled_dot_product_attention(*qkv, keep)
    assert torch.equal(replayed(call, keep.logical_not_), call())
