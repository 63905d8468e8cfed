"""Rows that a mask hides with `kv < end` or `q < end` may hold anything."""

import pytest
import torch

import foveate
from foveate._ops.varlen.attention import attend_packed, with_packing
from reference import assert_close, attention, deterministic, make_qkv


def both_passes(attend, tensors):
    leaves = [t.detach().requires_grad_() for t in tensors[:3]]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out, leaves, tensors[3].to(out.dtype))


@pytest.mark.parametrize(
    ("sizes", "dtype", "on"),
    [
        ((2, 4, 300, 333, 64), torch.bfloat16, False),
        ((2, 40, 300, 333, 128), torch.bfloat16, True),
        ((2, 4, 9, 100, 36), torch.float16, False),
        ((1, 2, 200, 200, 512), torch.bfloat16, False),
        ((2, 4, 300, 333, 32), torch.float32, False),
    ],
)
def test_rows_past_an_end_may_hold_nan(device, sizes, dtype, on):
    if device == "cpu":  # Many heads are for a GPU's several waves.
        sizes = sizes[0], min(sizes[1], 4), *sizes[2:]
    q, k, v = make_qkv(device, *sizes, Hkv=2, dtype=dtype)
    clean, (L, S) = (q, k, v, torch.randn_like(q)), sizes[2:4]
    for ends in ((L - 3, S - 71), (0, S), (L, -5), (1, 1), (2 * L, 2 * S)):
        queries, keys = torch.tensor(ends, dtype=torch.int32, device=device)
        mask_mod = lambda b, h, q, kv, n=queries, m=keys: (q < n) & ((kv <= q + 99) & (m > kv))
        spoilt = [t.clone() for t in clean]
        for tensor, side in zip(spoilt, (0, 1, 1, 0), strict=True):
            tensor[:, :, max(ends[side], 0) :] = torch.nan
        ours = lambda *qkv, f=mask_mod: foveate.flex_attention(*qkv, enable_gqa=True, mask_mod=f)
        reference = lambda *qkv, f=mask_mod: attention(*qkv, mask_mod=f)[0]
        with deterministic(on):
            found = both_passes(ours, spoilt)
        exact = both_passes(reference, [t.double() for t in clean])
        for results in zip(found, exact, both_passes(reference, clean), strict=True):
            assert_close(*results, dtype)


@pytest.mark.parametrize(
    "keeps",
    [lambda past, q: past | (q > 3), lambda past, q: ~past, lambda past, q: past ^ (q > 3)],
)
def test_an_end_that_is_not_required_hides_nothing(keeps):
    qkv, end = make_qkv("cpu", 1, 1, 20), torch.tensor(7, dtype=torch.int32)
    mask_mod = lambda b, h, q, kv: keeps(kv < end, q)
    exact, plain = (attention(*t, mask_mod=mask_mod)[0] for t in ([t.double() for t in qkv], qkv))
    assert_close(foveate.flex_attention(*qkv, mask_mod=mask_mod), exact, plain, torch.bfloat16)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("backward", [False, True])
def test_varlen_masks_state_their_ends(arch, backward):
    def explain(*arguments, return_lse, **options):
        reports.append(foveate.explain(*arguments, arch=arch, backward=backward, **options))
        return arguments[0]

    rows, reports = torch.zeros(300, 2, 128, dtype=torch.bfloat16), []
    starts = torch.tensor([0, 9, 200], dtype=torch.int32)
    attend = lambda packing: attend_packed(rows, rows, rows, packing, None, attend=explain)
    with_packing(attend, rows, rows, rows, starts, None)
    assert ".has_ends = true" in reports[0].source
    assert not reports[0].serialized_matmuls
