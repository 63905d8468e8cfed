import pytest
import torch

import foveate
from reference import INF, check_both_passes, make_qkv


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 24), (torch.bfloat16, 200), (torch.float16, 64)]
)
def test_parts_give_attention_over_all_keys(device, dtype, size):
    def merged(q, k, v):
        parts = [
            foveate.flex_attention(q, k[:, :, a:b], v[:, :, a:b], return_lse=True)
            for a, b in [(0, 30), (30, 30), (30, 90)]
        ]
        parts.append((torch.full_like(parts[0][0], torch.nan), torch.full_like(parts[0][1], -INF)))
        return foveate.merge_states(*map(torch.stack, zip(*parts, strict=True)))

    check_both_passes(merged, make_qkv(device, L=90, Ev=size, dtype=dtype))


def plain(outs, lses):
    return (lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)


@pytest.mark.parametrize("parts", [1, 9, 40])
@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_results_and_gradients(device, parts, used):
    inputs = [torch.randn(parts, 5, 3, 130, device=device), torch.randn(3, 5, parts, device=device)]

    def run(merge):
        outs, lses = leaves = [t.clone().requires_grad_() for t in inputs]
        results = merge(outs, 3 * lses.permute(2, 1, 0))
        loss = sum(results[i].square().sum() for i in used)
        return results, torch.autograd.grad(loss, leaves, materialize_grads=True)

    torch.testing.assert_close(run(foveate.merge_states), run(plain), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 3, 8), (2, 3, 0), (2, 0, 8), (2, 8)])
def test_rows_without_keys(device, shape):
    outs = torch.full(shape, torch.nan, device=device, requires_grad=True)
    lses = torch.full(shape[:-1], -INF, device=device, requires_grad=True)
    out, lse = foveate.merge_states(outs, lses)
    assert torch.equal(out, outs.new_zeros(shape[1:]))
    assert torch.equal(lse, outs.new_full(shape[1:-1], -INF))
    pulls = torch.ones_like(out), torch.ones_like(lse)
    assert not any(g.any() for g in torch.autograd.grad((out, lse), (outs, lses), pulls))


def test_under_pytorchs_machinery():
    inputs = torch.randn(4, 2, 3, 8), torch.randn(4, 2, 3)
    loss = lambda merge: lambda *t: merge(*t)[0].square().sum()
    each = lambda merge: torch.vmap(torch.func.grad(loss(merge), (0, 1)))(*inputs)
    torch.testing.assert_close(each(foveate.merge_states), each(plain))
    compiled = torch.compile(foveate.merge_states, fullgraph=True, backend="aot_eager")
    leaves = [t.requires_grad_() for t in inputs]
    gradients = lambda merge: torch.autograd.grad(loss(merge)(*leaves), leaves)
    torch.testing.assert_close(gradients(compiled), gradients(plain))


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        (torch.zeros(2, 3, 8), torch.zeros(2, 4), ValueError, r"lses has shape \[2, 4\]"),
        (torch.zeros(2), torch.zeros(()), ValueError, r"outs has shape \[2\]"),
        (torch.zeros(2, 8), torch.zeros(2).half(), TypeError, "lses is torch.float16"),
        (torch.zeros(2, 8).double(), torch.zeros(2), TypeError, "outs is torch.float64"),
        ([torch.zeros(8)], torch.zeros(1), TypeError, "outs is list"),
    ],
)
def test_bad_input(outs, lses, error, message):
    with pytest.raises(error, match=message):
        foveate.merge_states(outs, lses)
