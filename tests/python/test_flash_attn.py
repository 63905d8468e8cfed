import inspect
from functools import partial
from unittest import mock

import pytest
import torch

from faults import check_fault
from foveate import _core
from foveate.compat import flash_attn
from foveate.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from reference import INF, deterministic
from textbook import compare, ints, one_by_one, rand, replayed


def reference(q, k, v, q_starts, k_starts, causal=False, window_size=(-1, -1), **options):
    """FlashAttention's documented results on packed sequences: the output, and lse by head."""
    left, right = (side if 0 <= side < 10**6 else 10**6 for side in window_size)
    cap, slopes = options.get("softcap"), options.get("alibi_slopes")
    slopes = q.new_zeros(()) if slopes is None else slopes
    slopes = slopes.expand(len(q_starts) - 1, q.shape[1])

    def score(s, b, h, i, j):
        return (cap * torch.tanh(s / cap) if cap else s) - slopes[b, h] * (i - j).abs()

    mask = lambda b, h, i, j: (j >= i - left) & (j <= i + (0 if causal else right))
    scale = options.get("softmax_scale")
    out, lse = one_by_one(q, k, v, q_starts, k_starts, score, mask, scale=scale)
    return out, lse.masked_fill(lse == -INF, INF).T


def batch_reference(q, k, v, **options):
    starts = [[n * t.shape[1] for n in range(len(q) + 1)] for t in (q, k)]
    out, lse = reference(*[t.flatten(0, 1) for t in (q, k, v)], *starts, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def everything(device, batches):
    slopes = torch.rand(batches, 4, device=device) / 8
    return {"window_size": (20, 3), "softcap": 4.0, "alibi_slopes": slopes, "softmax_scale": 0.2}


def check_batch(device, L, S, **options):
    ours = lambda *t: flash_attn_func(*t, return_attn_probs=True, **options)[:2]
    inputs = [rand(device, 2, n, heads, 64) for n, heads in ((L, 4), (S, 2), (S, 2))]
    compare(ours, partial(batch_reference, **options), inputs)


@pytest.mark.parametrize(("L", "S"), [(40, 70), (70, 40), (1, 9)])
def test_causal_aligns_the_last_query_with_the_last_key(device, L, S):
    check_batch(device, L, S, causal=True)


def test_a_window_a_cap_and_slopes(device):
    check_batch(device, 40, 70, **everything(device, 2))


@pytest.mark.parametrize("window_size", [(0, 0), [3, -1], (-1, 3), (3, 2**63 - 1)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_windows(window_size, causal):
    for L, S in ((9, 9), (1, 9), (12, 5)):
        check_batch("cpu", L, S, causal=causal, window_size=window_size, alibi_slopes=torch.rand(4))


QUERIES, KEYS = [0, 3, 3, 80, 100], [0, 40, 45, 122, 130]


@pytest.mark.parametrize("k_starts", [QUERIES, KEYS], ids=["self", "cross"])
def test_varlen(device, k_starts):
    options, cu_q = everything(device, 4), ints(QUERIES, device)
    lengths = cu_q, cu_q if k_starts is QUERIES else ints(KEYS, device), 77, torch.tensor(77)
    compare(
        lambda *t: flash_attn_varlen_func(*t, *lengths, return_attn_probs=True, **options)[:2],
        lambda *t: reference(*t, QUERIES, k_starts, **options),
        [rand(device, n, heads, 64) for n, heads in ((100, 4), *[(k_starts[-1], 2)] * 2)],
    )


def test_varlen_on_pages(device):
    table, lengths = torch.randperm(20, device=device).int().view(4, 5), (40, 5, 77, 8)
    starts, options = (ints(QUERIES, device), ints(KEYS, device)), {"causal": True}

    def gathered(q, *caches):
        rows = [
            [c[row].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]
            for c in caches
        ]
        return reference(q, *map(torch.cat, rows), QUERIES, KEYS, **options)

    ours = partial(flash_attn_varlen_func, block_table=table, return_attn_probs=True, **options)
    inputs = [rand(device, 100, 4, 64), *rand(device, 2, 20, 16, 2, 64)]
    compare(lambda *t: ours(*t, *starts, 77, 77)[:2], gathered, inputs, backward=False)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_varlen_func(*inputs, *starts, 77, 77, 0.1, block_table=table)


def test_the_packed_forms():
    qkv, rest = rand("cpu", 2, 9, 3, 2, 16), (0.0, 0.3, True, (4, -1))
    rows, starts = qkv.flatten(0, 1), ints([0, 9, 18], "cpu")
    expected = flash_attn_func(*qkv.unbind(2), *rest)
    for found in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *rest),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest),
        flash_attn.flash_attn_varlen_qkvpacked_func(rows, starts, 9, *rest),
        flash_attn.flash_attn_varlen_kvpacked_func(
            rows[:, 0], rows[:, 1:], starts, starts, 9, 9, *rest
        ),
    ):
        assert found.is_contiguous()
        torch.testing.assert_close(found.view_as(expected), expected)


def test_libraries_can_read_the_options_from_a_signature():
    for name in flash_attn.__all__:
        assert "window_size" in inspect.signature(getattr(flash_attn, name)).parameters


@pytest.mark.parametrize("compiled", [False, True])
def test_deterministic_reaches_the_backward_kernel(compiled):
    def attend(x, flag):
        x = flash_attn_func(x, x, x, causal=True, deterministic=flag)[0]
        return flash_attn_varlen_func(x, x, x, starts, starts, 5, 5, deterministic=flag)

    x, starts = rand("cpu", 1, 9, 2, 16).requires_grad_(), ints([0, 4, 9], "cpu")
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    for flag in (True,) if compiled else (False, True):
        with mock.patch.object(_core, "differentiate", wraps=_core.differentiate) as kernel:
            attend(x, flag).sum().backward()
        assert [call.args[5] for call in kernel.call_args_list] == [flag, flag]


@pytest.mark.gpu
def test_deterministic_gradients_repeat():
    x = rand("cuda", 2, 2000, 2, 64).requires_grad_()
    out = flash_attn_func(x, x, x, causal=True, deterministic=True)
    first, *others = (torch.autograd.grad(out, x, x, retain_graph=True)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


def turned(x, angles, interleaved):
    """By complex numbers."""
    half = angles.shape[-1]
    parts = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    real, imaginary = parts if interleaved else (slice(half), slice(half, 2 * half))
    z = torch.complex(x[..., real].float(), x[..., imaginary].float())
    z = z * torch.complex(angles.cos(), angles.sin())
    x = x.clone()
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize("layout", ["rows", "chosen_rows", "pages"])
def test_kvcache_appends_and_attends(device, layout, rotary):
    q, (k, v), before = rand(device, 2, 3, 4, 64), rand(device, 2, 2, 3, 2, 64), [45, 15]
    caches = rand(device, 2, *((7, 16) if layout == "pages" else (3, 48)), 2, 64)
    options = {"causal": True} if layout == "pages" else {}
    places, table, pads = {}, ints([[0], [1]], device), [0, 0]
    if layout == "pages":
        places["block_table"] = table = ints([[5, 0, 3], [2, 6, 1]], device)
    elif layout == "chosen_rows":
        table, pads, options = ints([[2], [0]], device), [30, 4], everything(device, 2)
        places = {"cache_batch_idx": table[:, 0], "cache_leftpad": ints(pads, device)}
    angles, new_q, new_k = torch.rand(48, 16, device=device) * 6, q, k
    if rotary:
        places |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        at = torch.stack([angles[n : n + 3, None] for n in before])
        new_k = turned(k, at, rotary == "interleaved")
        new_q = turned(q, at if options else at[:, :1], rotary == "interleaved")

    expected, keys = caches.clone(), []
    for row, n, pad, *new in zip(table, before, pads, new_k, v, strict=True):
        whole = caches[:, row].flatten(1, 2)
        whole[:, n:] = torch.nan
        caches[:, row] = whole.unflatten(1, (len(row), -1))
        whole[:, n : n + 3] = torch.stack(new)
        expected[:, row] = whole.unflatten(1, (len(row), -1))
        keys.append((row, slice(pad, n + 3)))
    out, lse = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=ints(before, device), return_softmax_lse=True,
        rotary_interleaved=rotary == "interleaved", **places, **options,
    )  # fmt: skip
    torch.testing.assert_close(caches, expected, equal_nan=True)

    keys = [caches[:, row].flatten(1, 2)[:, span] for row, span in keys]
    k_starts = [0, keys[0].shape[1], keys[0].shape[1] + keys[1].shape[1]]
    compare(
        lambda *_: (out.flatten(0, 1), lse.transpose(0, 1).flatten(1)),
        lambda *t: reference(*t, [0, 3, 6], k_starts, **options),
        [new_q.flatten(0, 1), *torch.cat(keys, 1)],
        backward=False,
    )


@pytest.mark.parametrize("length", [None, 20])
def test_kvcache_without_new_keys(length):
    q, (k, v) = rand("cpu", 2, 1, 4, 16), rand("cpu", 2, 2, 30, 2, 16)
    found = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True)
    torch.testing.assert_close(found, flash_attn_func(q, k[:, :length], v[:, :length]))


@pytest.mark.parametrize(("length", "row"), [(-1, 1), (14, 1), (3, -1), (3, 2)])
def test_a_bad_place_leaves_the_cache_alone(device, length, row):
    q, caches = rand(device, 2, 3, 4, 64), rand(device, 2, 2, 16, 2, 64)
    places = {"cache_seqlens": ints([0, length], device), "cache_batch_idx": ints([0, row], device)}
    before = caches.clone()
    call = partial(flash_attn_with_kvcache, q, *caches, q[:, :, :2], q[:, :, 2:], **places)
    check_fault(device, call, ValueError, "cache_seqlens must leave room", "")
    assert torch.equal(caches, before)


def decode(x, cache, lengths):
    return flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=lengths, causal=True)


def test_kvcache_compiles():
    x, cache, lengths = rand("cpu", 2, 3, 2, 16), rand("cpu", 2, 16, 2, 16), ints([4, 9], "cpu")
    compiled, other = torch.compile(decode, fullgraph=True, backend="aot_eager"), cache.clone()
    assert torch.equal(compiled(x, other, lengths), decode(x, cache, lengths))
    assert torch.equal(other, cache)
    with pytest.raises(ValueError, match="cache_seqlens"):
        compiled(x, other, lengths + 5)


@pytest.mark.gpu
def test_a_replay_appends_at_the_current_lengths():
    x, cache, lengths = rand("cuda", 2, 3, 2, 64), rand("cuda", 2, 16, 2, 64), ints([4, 9], "cuda")
    call = partial(decode, x, cache, lengths)
    found = replayed(call, lambda: lengths.add_(3))
    assert torch.equal(cache[1, 12:15], x[1])
    assert torch.equal(found, call())


X, ROWS = torch.ones(2, 9, 2, 16), ints([0, 1], "cpu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window_size": 4}, TypeError, "window_size"),
        ({"window_size": (4.5, 0)}, TypeError, "window_size"),
        ({"softcap": torch.nan}, ValueError, "softcap"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes"),
        ({"dropout_p": 0.1, "return_attn_probs": True}, NotImplementedError, "return_attn_probs"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(X, X, X, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": X, "cache_seqlens": 0}, ValueError, "k and v"),
        ({"k": X, "v": X}, ValueError, "cache_seqlens"),
        ({"k": X, "v": X.half(), "cache_seqlens": 0}, TypeError, "v is torch.float16"),
        ({"k": X, "v": X[:, :1], "cache_seqlens": 0}, ValueError, "v has shape"),
        ({"cache_seqlens": 10}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": ROWS.long()}, TypeError, "cache_seqlens.*int32"),
        ({"rotary_cos": X[0, 0], "rotary_sin": X[0, 0]}, ValueError, "rotary_cos.*k and v"),
        ({"block_table": ROWS[:, None], "cache_batch_idx": ROWS}, ValueError, "cache_batch_idx"),
        ({"block_table": ROWS[:, None], "cache_leftpad": ROWS}, ValueError, "cache_leftpad"),
        ({"num_splits": 1}, NotImplementedError, "num_splits"),
    ],
)
def test_kvcache_refusals(options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(X, X, X, **options)


def test_one_split_is_what_deterministic_algorithms_make():
    with deterministic():
        assert torch.equal(flash_attn_with_kvcache(X, X, X, num_splits=1), X)
