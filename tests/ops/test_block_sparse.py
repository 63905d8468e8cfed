import math
from functools import partial

import pytest
import torch

import foveate
from foveate import masks
from reference import check, check_both_passes, check_gradients, deterministic, make_qkv


def random_table(device, B, H, L, S, rows, columns, share=0.4):
    return torch.rand(B, H, -(-L // rows), -(-S // columns), device=device) < share


def check_table(qkv, table, size, causal=False, mask_mod=None, score_mod=None, **options):
    (B, H, L, _), S = qkv[0].shape, qkv[1].shape[2]
    rows, columns = size if isinstance(size, tuple) else (size, size)
    pairs = table.bool().expand(B, -1, -1, -1).repeat_interleave(H // table.shape[1], 1)
    pairs = pairs.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[:, :, :L, :S]
    pairs = pairs.tril(S - L) if causal else pairs
    kept = foveate.and_masks(lambda b, h, q, kv: pairs[b, h, q, kv], mask_mod or foveate.noop_mask)
    attend = partial(
        foveate.block_sparse_attention, block_mask=table, block_size=size, causal=causal,
        return_lse=True, mask_mod=mask_mod, score_mod=score_mod, **options,
    )  # fmt: skip
    check_both_passes(attend, qkv, score_mod, kept, **options)


@pytest.mark.parametrize("size", [1, 16, 32, 48, 64, 128, (128, 16), (32, 128), (100, 7)], ids=str)
def test_ragged_lengths(device, size):
    rows, columns = size if isinstance(size, tuple) else (size, size)
    for L, S in ((333, 421), (390, 259)):
        table = random_table(device, 2, 2, L, S, rows, columns)
        table[0, 0, 0] = table[1, 1, :, -1] = False
        check_table(make_qkv(device, 2, 4, L, S, Hkv=2), table, size, causal=True)


@pytest.mark.parametrize(("size", "E"), [(16, 128), (32, 72), (64, 128), (64, 256), (128, 128)])
def test_several_waves_of_tasks(device, size, E):
    heads = 24 if device == "cuda" else 2
    for table_heads in (1, heads):  # The first stores its partial tiles as bits.
        table = random_table(device, 1, table_heads, 1000, 1100, size, size, share=0.2)
        check_table(make_qkv(device, 2, heads, 1000, 1100, E), table, size, causal=True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 2), (3, 6)], ids=str)
@pytest.mark.parametrize("L", [1, 150])
def test_shared_batches_and_heads(device, shape, L):
    table = random_table(device, *shape, L, 700, 64, 64)
    check_table(make_qkv(device, 3, 6, L, 700, Hkv=2), table, 64)


def test_integers_strides_functions_and_scale(device):
    table = torch.randint(-1, 2, (2, 2, 9, 7), device=device).mT * 256
    lengths = torch.tensor([150, 260], device=device)
    check_table(
        make_qkv(device, 2, 2, 200, 270), table, 32, mask_mod=lambda b, h, q, kv: kv < lengths[b],
        score_mod=lambda score, b, h, q, kv: score + (kv % 37 - q % 5) / 20, scale=0.2,
    )  # fmt: skip


def test_a_row_without_blocks_gives_zeros(device):
    table = torch.zeros(1, 1, 2, 2, dtype=torch.bool, device=device)
    qkv = [t.requires_grad_() for t in make_qkv(device, L=100)]
    out, lse = foveate.block_sparse_attention(*qkv, table, return_lse=True)
    assert lse.eq(-torch.inf).all()
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), qkv)))


@pytest.mark.parametrize(("B", "L", "S"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_inputs(device, B, L, S):
    table = random_table(device, B, 2, L, S, 64, 64)
    out = foveate.block_sparse_attention(*make_qkv(device, B, 2, L, S), table)
    assert out.shape == (B, 2, L, 64)
    assert not out.any()


def test_small_blocks_with_dropout_and_a_learned_bias(device):
    table = random_table(device, 1, 2, 300, 300, 16, 16)
    mask_mod = lambda b, h, q, kv: table[0, h, q // 16, kv // 16]
    inputs = [*make_qkv(device, L=300), torch.randn(2, 41, device=device)]
    for on in (False, True):
        with deterministic(on):
            check_gradients(inputs, foveate.scores.relative_bias, mask_mod)

    # With one-hot values, the output shows the weights that the backward pass must use.
    q, k, _ = make_qkv(device, L=300, S=128)
    v = torch.eye(128, dtype=q.dtype, device=device).repeat(2, 2, 1, 1).requires_grad_()
    weights = foveate.flex_attention(q, k, v, mask_mod=mask_mod, dropout_p=0.5)
    (d_v,) = torch.autograd.grad(weights.sum(), v)
    torch.testing.assert_close(d_v[..., 0], weights.sum(2), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("grid", "E", "both_modes"),
    [
        ((21, 48), 128, True),
        ((3, 11, 32), 64, False),
        ((13, 80), 256, False),
        ((37, 29), 128, False),
    ],
    ids=str,
)
def test_windows_on_a_grid(device, grid, E, both_modes):
    mask_mod = masks.neighbourhood(grid, (2, 5, 7)[-len(grid) :])
    heads = 16 if device == "cuda" else 2
    qkv = make_qkv(device, 2, heads, math.prod(grid), E=E, Hkv=heads // 2)
    score_mod = (lambda score, b, h, q, kv: score + (q % 3 - kv % 5) / 4) if E == 64 else None
    check(qkv, score_mod, mask_mod)
    check_gradients(qkv, lambda: score_mod, mask_mod, both_modes=both_modes)


@pytest.mark.gpu
@pytest.mark.parametrize("S", [1088, 1001])
def test_patches_with_split_tiles_and_ragged_keys(S):
    mask_mod = lambda b, h, q, kv: ((q % 32 - kv % 32).abs() < 3 + h) & (kv < q) | (kv < 40)
    qkv = make_qkv("cuda", 1, 3, 4128, S, 128)
    report = foveate.explain(*qkv, mask_mod=mask_mod, backward=True)
    assert report.splits > 1
    # The portable path's tiles may be too low for patches.
    assert report.grid_line == 32 or report.backend == "portable"
    check(qkv, mask_mod=mask_mod)
    check_gradients(qkv, mask_mod=mask_mod)


def test_it_compiles_once_for_all_lengths(device):
    attend = partial(foveate.block_sparse_attention, block_size=32, causal=True)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (L, S) in enumerate(((200, 270), (333, 400))):
        inputs = *make_qkv(device, 3, 4, L, S, Hkv=2), random_table(device, 3, 2, L, S, 32, 32)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert torch.equal(compiled(*inputs), attend(*inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_mask": torch.ones(1, 1, 3, 4).int()}, ValueError, r"4 or 2 or 1, 4, 4\]"),
        ({"block_mask": torch.ones(3, 1, 4, 4).int()}, ValueError, "block_mask has shape"),
        ({"block_mask": torch.ones(1, 3, 4, 4).int()}, ValueError, "block_mask has shape"),
        ({"block_mask": torch.ones(4, 4).int()}, ValueError, "block_mask .* 4 axes"),
        ({"block_mask": torch.ones(1, 1, 4, 4)}, TypeError, "block_mask is torch.float32"),
        ({"block_mask": torch.ones(1, 1, 4, 4).int().to("meta")}, ValueError, "block_mask is on"),
        (
            {"block_mask": masks.causal},
            TypeError,
            "block_mask is Causal but must be a torch.Tensor",
        ),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"block_size": 64.0}, TypeError, "block_size is float"),
        ({"block_size": (64, 64, 64)}, ValueError, "block_size"),
        ({"mask_mod": 3}, TypeError, "mask_mod is int"),
    ],
)
def test_bad_input(change, error, message):
    options = {"block_mask": torch.ones(1, 1, 4, 4).bool()} | change
    with pytest.raises(error, match=message):
        foveate.block_sparse_attention(*make_qkv("cpu", 2, 4, Hkv=2), **options)
