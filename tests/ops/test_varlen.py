from functools import partial

import pytest
import torch

from faults import check_fault
from foveate import masks, varlen_attention
from textbook import compare, ints, one_by_one, rand, replayed

# With empty sequences on either side, and more queries than keys.
QUERIES, KEYS = [0, 3, 3, 140, 141, 150, 190], [0, 40, 45, 182, 200, 200, 210]
both_forms = pytest.mark.parametrize("k_starts", [None, KEYS], ids=["self", "cross"])


def inputs_of(device, k_starts):
    """Both sides end with padding."""
    keys = 200 if k_starts is None else 230
    return [rand(device, 200, 4, 64), rand(device, keys, 2, 64), rand(device, keys, 2, 64)]


def attend(q, k, v, k_starts, **options):
    starts = [s and ints(s, q.device) for s in (QUERIES, k_starts)]
    return varlen_attention(q, k, v, *starts, return_lse=True, **options)


@both_forms
@pytest.mark.parametrize("causal", [False, True])
def test_each_sequence_is_alone(device, k_starts, causal):
    mask = masks.causal if causal else None
    compare(
        lambda q, k, v, s: attend(q, k, v, k_starts, causal=causal, scale=0.2, sinks=s),
        lambda q, k, v, s: one_by_one(
            q, k, v, QUERIES, k_starts or QUERIES, None, mask, scale=0.2, sinks=s
        ),
        [*inputs_of(device, k_starts), rand(device, 4)],
    )


@both_forms
def test_functions_see_only_pairs_within_a_sequence(device, k_starts):
    """Any other pair would read these tables out of range."""
    starts = ints(k_starts or QUERIES, device)
    keep = torch.rand(int(starts[-1]), device=device) < 0.8
    mask = lambda b, h, q, kv: keep[starts[b] + kv] & (kv > q - 30)
    score = lambda bias: lambda s, b, h, q, kv: s + bias[starts[b] + kv] * (q % 3)
    compare(
        lambda q, k, v, bias: attend(q, k, v, k_starts, score_mod=score(bias), mask_mod=mask),
        lambda q, k, v, bias: one_by_one(q, k, v, QUERIES, k_starts or QUERIES, score(bias), mask),
        [*inputs_of(device, k_starts), rand(device, len(keep))],
    )


def test_a_mask_that_reads_out_of_range_at_a_real_pair():
    keep = torch.ones(136, dtype=torch.bool)
    with pytest.raises(IndexError, match="mask_mod"):
        attend(*inputs_of("cpu", None), None, mask_mod=lambda b, h, q, kv: keep[q])


@both_forms
def test_padding_may_hold_nan(device, k_starts):
    def run(filling, trains):
        torch.manual_seed(0)
        tensors, d_out = inputs_of(device, k_starts), rand(device, 200, 4, 64)
        ends = QUERIES[-1], *[(k_starts or QUERIES)[-1]] * 2, QUERIES[-1]
        for tensor, end in zip((*tensors, d_out), ends, strict=True):
            tensor[end:] = filling
        out, lse = attend(*[t.requires_grad_(trains) for t in tensors], k_starts)
        return out, lse, *(torch.autograd.grad(out, tensors, d_out) if trains else ())

    for trains in (False, True):
        torch.testing.assert_close(run(torch.nan, trains), run(0, trains), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("size", "first"), [(16, 0), (16, 1), (15, 0)])
def test_padding_is_cleared_in_any_layout_and_under_torch_func(size, first):
    x, starts = rand("cpu", 2, 9, 2, 20)[..., first : first + size], ints([0, 3, 7], "cpu")
    x[:, 7:] = torch.nan
    loss = lambda x: (varlen_attention(x, x, x, starts) * x).sum()
    found = torch.vmap(torch.func.grad(loss))(x)
    for sample, gradient in zip(x, found, strict=True):
        (expected,) = torch.autograd.grad(loss(real := sample[:7].requires_grad_()), real)
        (padded,) = torch.autograd.grad(loss(sample := sample.requires_grad_()), sample)
        for result in (gradient, padded):
            torch.testing.assert_close(result[:7], expected)
            assert not result[7:].any()


def test_shared_starts_with_more_keys_than_queries():
    q, k = rand("cpu", 190, 2, 16), rand("cpu", 230, 2, 16)
    found, expected = (attend(q, t, t, None, causal=True) for t in (k, k[:190]))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("starts", "tokens"), [([0], 0), ([0], 5), ([0, 0], 0), ([0, 0], 5)])
def test_no_tokens(starts, tokens):
    x = rand("cpu", tokens, 2, 16).requires_grad_()
    functions = {"mask_mod": masks.causal, "score_mod": lambda s, b, h, q, kv: s + b}
    out = varlen_attention(x, x, x, ints(starts, "cpu"), **functions)
    assert out.shape == x.shape
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), x)[0].any()


@pytest.mark.parametrize("bad", [[1, 4, 9], [-1, 4, 9], [0, 5, 4], [0, 4, 10], [0, 2**31 - 1, -9]])
def test_bad_starts(device, bad):
    x, good, bad = rand(device, 9, 4, 64), ints([0, 4, 9], device), ints(bad, device)
    for name, starts in (("cu_seqlens_q", [bad]), ("cu_seqlens_k", [good, bad])):
        call = partial(varlen_attention, x, x[:, :2], x[:, :2], *starts)
        check_fault(device, call, ValueError, f"{name} must start at 0", "")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(1, 9, 2, 16)}, ValueError, "query.*3 axes"),
        ({"value": torch.ones(1, 2, 16)}, ValueError, "value.*9 tokens"),
        ({"key": torch.ones(9, 2, 16).half()}, TypeError, "key.*torch.float32"),
        ({"query": torch.ones(9, 3, 16)}, ValueError, "divisible by"),
        ({"cu_seqlens_q": [0, 9]}, TypeError, "cu_seqlens_q.*torch.Tensor"),
        ({"cu_seqlens_q": torch.tensor([0, 9])}, TypeError, "cu_seqlens_q.*torch.int32"),
        ({"cu_seqlens_q": ints([], "cpu")}, ValueError, "cu_seqlens_q is empty"),
        ({"cu_seqlens_k": ints([0, 4, 9], "cpu")}, ValueError, r"cu_seqlens_k.*\[2\]"),
        ({"mask_mod": True}, TypeError, "mask_mod.*function"),
    ],
)
def test_bad_input(change, error, message):
    inputs = dict.fromkeys(("query", "key", "value"), torch.ones(9, 2, 16))
    with pytest.raises(error, match=message):
        varlen_attention(**inputs | {"cu_seqlens_q": ints([0, 9], "cpu")} | change)


class Layer(torch.nn.Module):
    def forward(self, x, starts):
        score = lambda s, b, h, q, kv: s + (b + kv) % 3
        return varlen_attention(x, x, x, starts, score_mod=score, mask_mod=masks.sliding_window(4))


def test_compiled_and_exported_programs_take_any_lengths_and_check_them():
    layer, any_size = Layer(), {0: torch.export.Dim.DYNAMIC}
    calls = [(torch.randn(s[-1] + 2, 2, 16), ints(s, "cpu")) for s in ([0, 4, 9], [0, 7, 8, 20])]
    exported = torch.export.export(layer, calls[0], dynamic_shapes=(any_size, any_size)).module()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for (x, starts), stance in zip(calls, ("default", "fail_on_recompile"), strict=True):
        both_passes = lambda f, x=x, starts=starts: (
            out := f(x.requires_grad_(), starts),
            *torch.autograd.grad(out.square().sum(), x),
        )
        for program in (compiled, exported):
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(both_passes(program), both_passes(layer))
    for program in (compiled, exported):
        with pytest.raises(ValueError, match="cu_seqlens_q"):
            program(x, starts.flip(0))


@pytest.mark.gpu
def test_a_replay_sees_the_starts():
    qkv, starts = inputs_of("cuda", None), ints(QUERIES, "cuda")
    call = lambda: varlen_attention(*qkv, starts, causal=True)
    assert torch.equal(replayed(call, lambda: starts.floor_divide_(2)), call())
