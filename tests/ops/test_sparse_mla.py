import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from reference import INF, deterministic
from sparse_reference import check_sparse, compare, dequantize, make_sparse, sparse_mla

SHAPES = {
    "one_of_each": {"S": 1, "Skv": 1, "H": 1, "topk": 1},
    "shard": {"H": 8, "topk": 37},
    "odd_heads": {"B": 2, "H": 70, "topk": 129},
    "groups": {"B": 2, "H": 15, "G": 3, "D": 512},
    "wide_groups": {"S": 3, "H": 160, "G": 2},
    "half": {"H": 64, "dtype": torch.float16},
    "more_tasks_than_blocks": {"S": 300, "Skv": 400, "H": 4, "topk": 200},
    "split": {"S": 2, "Skv": 3000, "H": 128, "topk": 1100},
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(device, name):
    q, kv, indices = make_sparse(device, **SHAPES[name])
    check_sparse(q, kv, indices, q_offset=(kv.shape[1] - q.shape[1]) * 3 // 4, both_modes=True)


@pytest.mark.parametrize("exact", [False, True])
def test_fp32(device, exact):
    with deterministic(exact):
        check_sparse(*make_sparse(device, H=40, G=2, dtype=torch.float32), causal=False)


@settings(max_examples=15)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 99), st.integers(1, 300)),
    heads=st.integers(1, 70),
    groups=st.integers(1, 2),
    offset_axes=st.integers(0, 2),
    exact=st.booleans(),
)
def test_any_sizes_offsets_lengths_and_sinks(device, sizes, heads, groups, offset_axes, exact):
    B, S, Skv, topk = sizes
    q, kv, indices = make_sparse(device, B, S, Skv, heads * groups, groups, topk)
    offsets = torch.randint(-3, Skv, (B, S)[:offset_axes], device=device)
    lengths = torch.randint(-1, topk + 3, (B, S), device=device, dtype=torch.int32)
    sinks = torch.randn(heads * groups, device=device)
    with deterministic(exact):
        check_sparse(q, kv, indices[:, :, 0], q_offset=offsets, topk_length=lengths, sinks=sinks)


@pytest.mark.parametrize("scale", [0.0, -0.1, 3.0])
def test_scale(device, scale):
    check_sparse(*make_sparse(device), sm_scale=scale, causal=False)


def test_narrower_values(device):
    check_sparse(*make_sparse(device), d_v=100, causal=False)


def test_scores_that_keep_growing(device):
    q, kv, _ = make_sparse(device, S=140, Skv=400, H=20)
    rising = torch.linspace(0, 9, 400, device=device)[:, None, None]
    indices = torch.arange(400, device=device, dtype=torch.int32).expand(1, 140, -1)
    check_sparse(q + 1, (kv + rising).bfloat16(), indices, causal=False, backward=False)


def test_wild_indices_and_unused_rows_reach_nothing(device):
    q, kv, indices = make_sparse(device, B=2, topk=700)
    wild = torch.tensor([-(2**31), 2**31 - 1, -150, 150, 2**30], device=device, dtype=torch.int32)
    indices[(indices == 0) | (indices == 149)] = -1
    indices[..., 64:400] = wild[indices[..., 64:400] % 5]
    indices[:, 7] = wild[indices[:, 7] % 5]
    kv[:, [0, 149]] = torch.nan
    check_sparse(q, kv, indices, causal=False, both_modes=True)


@pytest.mark.parametrize("offset", [2**63 - 1, -(2**63)])
def test_offsets_do_not_overflow(device, offset):
    q, kv, indices = make_sparse(device)
    expected = foveate.sparse_mla(q, kv, indices if offset > 0 else indices * 0 - 1, causal=False)
    for q_offset in (offset, torch.tensor([offset], device=device)):
        assert all(
            map(torch.equal, foveate.sparse_mla(q, kv, indices, q_offset=q_offset), expected)
        )


@pytest.mark.parametrize("empty", ["B", "S", "Skv", "H", "topk"])
def test_empty_inputs(device, empty):
    q, kv, indices = make_sparse(device, **{empty: 0})
    out, lse = foveate.sparse_mla(q.requires_grad_(), kv.requires_grad_(), indices)
    assert out.shape == (*q.shape[:3], 512)
    assert not out.any()
    assert (lse == -INF).all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), (q, kv)))


def test_strides_and_offsets(device):
    q, kv, indices = make_sparse(device, B=2, G=2)

    def shifted(t, by):
        return torch.cat([t.new_zeros(by), t.flatten()])[by:].view(t.shape)

    check_sparse(
        q.transpose(1, 2).contiguous().transpose(1, 2), shifted(kv, 1), indices.mT.contiguous().mT
    )
    check_sparse(shifted(q, 3), shifted(kv, 8)[:1, ::2].expand(2, -1, -1, -1), indices[..., ::3])
    check_sparse(q[:, :1].expand_as(q), kv.mT.contiguous().mT, indices[:1].expand_as(indices))


def gradients(q, kv, indices, pull):
    inputs = q.detach().requires_grad_(), kv.detach().requires_grad_()
    return torch.autograd.grad(foveate.sparse_mla(*inputs, indices, causal=False)[0], inputs, pull)


def test_gradients_repeat_bitwise(device):
    q, kv, indices = make_sparse(device, S=300 if device == "cuda" else 30, Skv=40, H=70)
    threads, runs = torch.get_num_threads(), []
    with deterministic(device == "cuda"):
        for count in [1, 2, 5] * (20 if device == "cuda" else 1):
            torch.set_num_threads(count)
            runs.append(gradients(q, kv, indices, q[..., :512]))
    torch.set_num_threads(threads)
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_repeatable_sums_suit_each_keys_size(device, size):
    q, kv, indices = make_sparse(device, S=2)
    indices = torch.stack([indices[:, 0] % 70, 70 + indices[:, 1] % 70], 1)
    pull = torch.randn(1, 2, 16, 512, device=device).bfloat16()
    factors = torch.tensor([1, size], device=device).log2().round().exp2()
    expected = gradients(q, kv, indices, pull)[1].float()
    with deterministic():
        found = gradients(q, kv, indices, pull * factors[:, None, None].bfloat16())[1].float()
    found[:, 70:] /= factors[1]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-2)


def test_a_nan_gradient_stays_nan_in_repeatable_sums(device):
    q, kv, indices = make_sparse(device, S=2)
    indices = torch.stack([indices[:, 0] % 70, 70 + indices[:, 1] % 70], 1)
    pull = torch.ones(1, 2, 16, 512, device=device, dtype=torch.bfloat16)
    pull[0, 1, 3, 5] = torch.nan
    with deterministic():
        d_kv = gradients(q, kv, indices, pull)[1][0]
    assert d_kv[:70].isfinite().all()
    assert d_kv[indices[0, 1, 0]].isnan().all()


@pytest.mark.parametrize("shift", [0, 1])
def test_buffers_are_filled_and_returned(device, shift):
    q, kv, indices = make_sparse(device)
    out, lse = q.new_empty(shift + 20 * 16 * 512)[shift:].view(1, 20, 16, 512), q[..., 0].float()
    results = foveate.sparse_mla_fwd(q.requires_grad_(), kv, indices, 0.1, out=out, lse=lse)
    assert results[0] is out
    assert results[1] is lse
    assert all(map(torch.equal, results, foveate.sparse_mla(q, kv, indices, 0.1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_quantizing_rounds_as_pytorch_does(device, dtype):
    kv = (torch.randn(3, 41, 576) * torch.randn(3, 41, 576).mul(2).exp()).to(dtype).clamp(-6e4, 6e4)
    kv[0, 0], kv[0, 1], kv[0, 2], kv[0, 3] = 0, 448, 450, kv[0, 3] * 1e-5
    cache = foveate.quantize_mla_cache(kv.to(device)).cpu()
    tiles = kv[..., :512].float().unflatten(-1, (4, 128))
    scales = (tiles.abs().amax(-1) / 448).clamp(min=2**-126).double().log2().ceil().exp2().float()
    latent = (tiles / scales[..., None]).to(torch.float8_e4m3fn).flatten(-2)
    parts = latent, scales, kv[..., 512:].bfloat16().contiguous()
    assert torch.equal(cache, torch.cat([part.view(torch.uint8) for part in parts], -1))


def check_decode(q, cache, indices, **options):
    rows = dequantize(cache) if cache.dtype == torch.uint8 else cache
    rows = rows.flatten(0, 1).expand(len(q), -1, -1, -1)
    compare(
        lambda q: foveate.sparse_mla_decode(q, cache, indices, **options),
        lambda q: sparse_mla(q, rows.to(q.dtype), indices, causal=False, **options),
        [q],
        backward=False,
    )


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("B", "H", "page_size"), [(1, 128, 64), (3, 16, 5), (70, 8, 1)])
def test_decode_from_pages_with_gaps(device, quantized, B, H, page_size):
    q, _, indices = make_sparse(device, B, 2, 20 * page_size, H, topk=333)
    cache = torch.randn(20, page_size + 1, 1, 576, device=device).bfloat16()
    cache[:, page_size] = torch.nan
    cache = foveate.quantize_mla_cache(cache) if quantized else cache
    lengths = torch.randint(0, 400, (B, 2), device=device)
    check_decode(
        q, cache[:, :page_size], indices[:, :, 0], topk_length=lengths, sinks=q[0, 0, :, 0]
    )


def test_decode_takes_every_byte_and_any_finite_scale(device):
    latent = torch.arange(512, device=device).remainder(256).to(torch.uint8).repeat(2, 1)
    latent[latent % 128 == 127] = 0  # NaN
    scales = torch.tensor([[1e30, -0.37, 0, 1e-30], [3e-3, 1, 2**-130, 7e5]], device=device)
    cache = torch.cat([latent, scales.view(torch.uint8), latent[:, :128] * 0], -1)[None, :, None]
    q = torch.zeros(2, 1, 1, 576, device=device, dtype=torch.bfloat16)
    out, _ = foveate.sparse_mla_decode(q, cache, torch.arange(2, device=device).int().view(2, 1, 1))
    assert torch.equal(out.view(2, 512), dequantize(cache).view(2, 576)[:, :512])


def test_a_request_does_not_depend_on_its_batch(device):
    q, kv, indices = make_sparse(device, 1, 40, 2000, 16, topk=900)
    q, cache, indices = q.transpose(0, 1), foveate.quantize_mla_cache(kv), indices[0]
    with deterministic():
        whole = foveate.sparse_mla_decode(q, cache, indices)
        alone = foveate.sparse_mla_decode(q[7:8], cache, indices[7:8])
    assert all(torch.equal(a[7:8], b) for a, b in zip(whole, alone, strict=True))
