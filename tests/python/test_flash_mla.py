from functools import partial

import pytest
import torch

import foveate
from foveate.compat import flash_mla
from reference import INF
from sparse_reference import compare, dequantize, make_sparse, sparse_mla


def test_prefill(device):
    q, kv, indices = make_sparse(device, H=64)
    indices[0, 3] = -1
    lengths, sinks = torch.arange(1, 21, device=device).int() * 5, torch.randn(64, device=device)

    def reference(q, kv):
        out, lse = sparse_mla(q, kv, indices, 0.1, sinks, causal=False, topk_length=lengths[None])
        slots = indices[0].long()
        unused = (
            (slots < 0)
            | (slots >= 150)
            | (torch.arange(100, device=device) >= lengths[:, None, None])
        )
        scores = (
            (q[0] @ kv[0, :, 0].T).to(lse.dtype).gather(2, slots.clamp(0, 149).expand(-1, 64, -1))
        )
        return (
            out[0],
            (scores * 0.1).masked_fill(unused, -INF).amax(-1),
            lse[0].masked_fill(lse[0] == -INF, INF),
        )

    def ours(q, kv):
        return flash_mla.flash_mla_sparse_fwd(q[0], kv[0], indices[0], 0.1, 512, sinks, lengths)

    compare(ours, reference, [q, kv], backward=False)


def decode(q, cache, indices, **changes):
    options = {"is_fp8_kvcache": True, "indices": indices} | changes
    return flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, *flash_mla.get_mla_metadata(), **options
    )


def make_decode(device):
    q, kv, indices = make_sparse(device, 3, 2, 64, 64)
    return q, foveate.quantize_mla_cache(kv), indices[:, :, 0] * 3


def test_decode(device):
    q, cache, indices = make_decode(device)
    lengths = torch.tensor([100, 0, 17], device=device).int()

    def reference(q):
        rows = dequantize(cache).flatten(0, 1).expand(3, -1, -1, -1).to(q.dtype)
        out, lse = sparse_mla(q, rows, indices, causal=False, topk_length=lengths)
        return out, lse.masked_fill(lse == -INF, INF).mT

    compare(
        partial(decode, cache=cache, indices=indices, topk_length=lengths),
        reference,
        [q],
        backward=False,
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_out_is_filled_and_returned(device, compiled):
    q, kv, indices = (t[0] for t in make_sparse(device, H=64))
    prefill = partial(flash_mla.flash_mla_sparse_fwd, q, kv, indices, 0.1)
    for call in (prefill, partial(decode, *make_decode(device))):
        expected = call()
        room = expected[0].new_zeros(len(expected[0]) + 2, *expected[0].shape[1:])
        fill, out = lambda out: call(out=out), room[1:-1]  # noqa: B023
        found = torch.compile(fill, fullgraph=True, backend="aot_eager", disable=not compiled)(out)
        assert found[0] is out
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        assert not room[[0, -1]].any()
        with pytest.raises(ValueError, match="out has shape"):
            call(out=room)
    with pytest.raises(ValueError, match="out aliases q"):
        prefill(out=q.flatten()[: 20 * 64 * 512].view(20, 64, 512))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": None}, ValueError, "block_table and cache_seqlens must be given"),
        ({"extra_topk_length": torch.zeros(1)}, ValueError, "extra_cache is None"),
        ({"indices": None, "topk_length": torch.zeros(1)}, ValueError, "indices is None, so topk"),
        ({"causal": True}, ValueError, "causal is True"),
        ({"is_fp8_kvcache": False}, ValueError, "k_cache is torch.uint8"),
    ],
)
def test_what_flash_mla_refuses_is_refused(changes, error, message):
    q, cache, indices = make_decode("cpu")
    with pytest.raises(error, match=message):
        decode(q, cache, **{"indices": indices} | changes)
