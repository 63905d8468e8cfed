"""Gradients where the forward pass's rounded results would not do."""

import pytest
import torch

import foveate
from foveate import masks, scores
from reference import (
    attention,
    check_both_passes,
    check_gradients,
    deterministic,
    make_qkv,
)
from sparse_reference import check_sparse, make_sparse

LOWEST = torch.finfo(torch.float32).min


def relative_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def gradients(attend, tensors, dtype=None):
    tensors = [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]
    out = attend(*tensors)[0]
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return torch.autograd.grad(out, tensors, d_out.to(out)), d_out.to(out)


def with_offsets(qkv, size=10):
    q, k, v = qkv
    return [q, *[t + size * torch.randn_like(t[0, 0, 0]) for t in (k, v)]]


SHARING = {
    "plain": ({}, {}),
    "half": ({"dtype": torch.float16}, {}),
    "one_query": ({"L": 1, "S": 300}, {}),
    "one_row_left_over": ({"L": 129, "H": 4, "Hkv": 2, "E": 128}, {}),
    "wide": ({"E": 256, "Ev": 40}, {"mask_mod": masks.causal}),
    "widest": ({"E": 512, "B": 1}, {}),
    "capped": (
        {"L": 400},
        {"mask_mod": masks.sliding_window(150), "score_mod": scores.soft_cap(90)},
    ),
    "grid": ({"L": 1024, "B": 1}, {"mask_mod": masks.neighbourhood((32, 32), (9, 9))}),
    "negative_scale": ({}, {"scale": -0.1}),
}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("exact", [False, True])
def test_keys_and_values_share_a_large_part(device, name, exact):
    sizes, options = SHARING[name]
    attend = lambda *t: foveate.flex_attention(*t, enable_gqa=True, return_lse=True, **options)
    with deterministic(exact):
        check_both_passes(attend, with_offsets(make_qkv(device, **sizes)), **options)


def test_only_some_documents_share_a_large_part(device):
    ids = torch.arange(2000, device=device) // 333
    q, k, v = make_qkv(device, 2, 40 if device == "cuda" else 1, 2000)
    shifted = with_offsets([q, k, v])
    k, v = (
        torch.where(ids[:, None] % 3 == 1, *two) for two in zip(shifted[1:], (k, v), strict=True)
    )
    mask = masks.documents(ids)
    attend = lambda *t: foveate.flex_attention(*t, mask_mod=mask, return_lse=True)
    check_both_passes(attend, [q, k, v], mask_mod=mask)


@pytest.mark.gpu
@pytest.mark.parametrize(("E", "mask_mod"), [(64, masks.causal), (128, None)])
def test_long_rows_share_a_large_part(E, mask_mod):
    """Their sums take taller tiles. One head is enough to check."""
    qkv = with_offsets(make_qkv("cuda", 1, 32, 2501, E=E))

    def attend(*last):
        joined = [torch.cat([whole[:, :-1], own], 1) for whole, own in zip(qkv, last, strict=True)]
        return [
            t[:, -1:] for t in foveate.flex_attention(*joined, mask_mod=mask_mod, return_lse=True)
        ]

    check_both_passes(attend, [t[:, -1:] for t in qkv], mask_mod=mask_mod)


def test_a_shared_part_beside_sinks_and_a_trained_bias(device):
    inputs = [torch.randn(2, 400, device=device), torch.tensor([-9.0, 5], device=device)]
    check_gradients(
        [*with_offsets(make_qkv(device)), *inputs],
        lambda table, _: lambda s, b, h, q, kv: s + table[h, q - kv],
        last_is_sinks=True,
    )


def test_a_shared_part_with_dropout(device):
    qkv = with_offsets(make_qkv(device, L=150))

    def attend(q, k, v):
        torch.manual_seed(1)
        return foveate.flex_attention(q, k, v, dropout_p=0.02, return_lse=True)

    eye = torch.eye(150, dtype=torch.bfloat16, device=device).expand(1, 2, -1, -1)
    keep = attend(0 * qkv[0], qkv[1], eye)[0] > 0
    check_both_passes(attend, qkv, dropout=keep / 0.98)


@pytest.mark.parametrize("fill", [-1e4, -1e7, LOWEST, 1e9])
@pytest.mark.parametrize(
    ("dtype", "exact", "bound"),
    [(torch.bfloat16, False, 1e-2), (torch.bfloat16, True, 1e-2), (torch.float32, False, 3e-4)],
)
def test_rows_whose_scores_are_all_far_from_zero(device, fill, dtype, exact, bound):
    """As under a padding mask that is added. The sum is rounded to fp32 on both sides."""
    bias = torch.zeros(200, 200, device=device)
    bias[:37] = bias[180:] = fill
    inputs = [*make_qkv(device, dtype=dtype), bias]
    added = lambda bias: lambda s, b, h, q, kv: s.float() + bias[q, kv].float()
    ours = lambda q, k, v, bias: foveate.flex_attention(q, k, v, added(bias), return_lse=True)
    expected, _ = gradients(lambda *t: attention(*t[:3], added(t[3])), inputs, torch.float64)
    with deterministic(exact):
        found, _ = gradients(ours, inputs)
    assert max(map(relative_error, found, expected)) < bound


def test_far_rows_beside_sinks_and_through_lse(device):
    qkv, sinks = make_qkv(device), torch.tensor([-3999.0, -3990], device=device)
    check_gradients([*qkv, sinks], lambda _: lambda s, b, h, q, kv: s - 4000, last_is_sinks=True)


@pytest.mark.parametrize("exact", [False, True])
def test_far_rows_with_a_slope_and_dropout(device, exact):
    qkv = make_qkv(device, L=150, E=128)
    options = {
        "score_mod": lambda s, b, h, q, kv: 3 * torch.tanh(s.float()) - 300 * (q % 3),
        "mask_mod": masks.causal,
    }

    def attend(q, k, v):
        torch.manual_seed(1)
        return foveate.flex_attention(q, k, v, dropout_p=0.2, return_lse=True, **options)

    eye = torch.eye(150, dtype=torch.bfloat16, device=device).expand(1, 2, -1, -1)
    keep = attend(0 * qkv[0], qkv[1], eye)[0] > 0
    with deterministic(exact):
        check_both_passes(attend, qkv, dropout=keep / 0.8, **options)


@pytest.mark.parametrize("size", [2.0**10, 2.0**20])
@pytest.mark.parametrize("exact", [False, True])
def test_weights_of_huge_products_sum_to_one(device, size, exact):
    q, k, v = make_qkv(device)
    q[..., 100:, 0], k[..., 0] = size, -size
    with deterministic(exact):
        found, d_out = gradients(lambda *t: foveate.flex_attention(*t, return_lse=True), [q, k, v])
    assert relative_error(found[2].double().sum(2), d_out.double().sum(2)) < 1e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lse_keeps_its_gradient_beside_a_high_sink(device, dtype):
    sinks = torch.tensor([3e38, 95, 20, 0], device=device)
    check_gradients([*make_qkv(device, H=4, dtype=dtype), sinks], last_is_sinks=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sparse_mla_beside_a_high_sink(device, dtype):
    sinks = torch.tensor([3e38, 95, 20, 0], device=device)
    check_sparse(*make_sparse(device, H=4, dtype=dtype), sinks=sinks, causal=False)


def sparse_gradients(q, kv, scale):
    """With every key selected, sparse MLA is ordinary attention."""
    indices = torch.arange(kv.shape[1], device=q.device).int().expand(*q.shape[:2], -1)
    ours = lambda q, kv: foveate.sparse_mla(q, kv, indices, scale, causal=False)

    def dense(q, kv):
        keys = kv.transpose(1, 2)
        return [attention(q.transpose(1, 2), keys, keys[..., :512], scale=scale)[0].transpose(1, 2)]

    return [gradients(*job)[0] for job in [(ours, [q, kv]), (dense, [q, kv], torch.float64)]]


@pytest.mark.parametrize(("heads", "scale"), [(16, None), (70, -0.03)])
@pytest.mark.parametrize("exact", [False, True])
def test_sparse_mla_whose_keys_share_a_large_part(device, heads, scale, exact):
    q, kv, _ = make_sparse(device, S=5, H=heads)
    with deterministic(exact):
        found, expected = sparse_gradients(q, kv + 10 * torch.randn_like(kv[0, 0]), scale)
    assert max(map(relative_error, found, expected)) < 0.03


@pytest.mark.parametrize("scale", [0.04, -0.04])
def test_sparse_mla_with_huge_products(device, scale):
    q, kv, _ = make_sparse(device, S=5)
    q[..., :-1], q[..., -1], kv[..., -1] = 0, 2.0**15, 2.0**15
    found, expected = sparse_gradients(q, kv, scale)
    assert relative_error(found[1][..., :512], expected[1][..., :512]) < 1e-2


@pytest.mark.parametrize("kept", [1, 3])
def test_rows_whose_neighbours_have_no_keys(device, kept):
    mask_mod = lambda b, h, q, kv: (q % 9 < kept) & (kv < 150)
    attend = lambda *t: foveate.flex_attention(*t, mask_mod=mask_mod, return_lse=True)
    check_both_passes(attend, with_offsets(make_qkv(device)), mask_mod=mask_mod)
