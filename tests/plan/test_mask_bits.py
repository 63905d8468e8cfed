"""A costly mask is evaluated once, for all heads and both passes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveate
from reference import check, check_gradients, deterministic, listed, make_qkv


def costly(ids, per_head=False):
    """It has empty, full and partial tiles. Bounds decide none that touches band 3."""

    def mask_mod(b, h, q, kv):
        band = (q // 100 * 5 + kv // 150 * 3 + (h + b if per_head else 0)) % ids[0]
        return (band < 2) | ((band == 3) & ((q * 7 + kv * 3) * ids[2] % ids[1] < 4))

    return mask_mod


@pytest.fixture
def ids(device):
    return torch.tensor([7, 11, 1], device=device)


@pytest.fixture(params=[None, 4000, 16], ids=["all fit", "some fit", "none fit"])
def room(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(foveate._core, "MOST_MASK_BITS_BYTES", request.param)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("lengths", [(333, 521), (5, 300)], ids=str)
def test_both_passes(device, ids, room, per_head, lengths):
    qkv = make_qkv(device, 2, 4, *lengths, Hkv=2)
    check(qkv, mask_mod=costly(ids, per_head))
    check_gradients(qkv, mask_mod=costly(ids, per_head))


def test_under_block_lists(device, ids):
    blocks = listed(costly(ids, True), 2, 2, 333, 521, device)
    check_gradients(make_qkv(device, 2, 2, 333, 521), mask_mod=costly(ids, True), block_mask=blocks)


def test_on_a_grid(device, ids):
    mask_mod = lambda b, h, q, kv: (q % 48 - kv % 48) * (q // 48 - kv // 48 + 9) % ids[1] < 2
    check_gradients(make_qkv(device, 4, 8, 48 * 11), mask_mod=mask_mod)


def test_the_backward_pass_reads_the_bits_and_not_the_function(device, ids, monkeypatch):
    def gradients(fills_band):
        leaves, own = [t.clone().requires_grad_() for t in qkv], ids.clone()
        out = foveate.flex_attention(*leaves, mask_mod=costly(own))
        if fills_band:
            own.data[2] = own[1]  # Unseen by autograd, and by the bounds.
        return torch.autograd.grad(out, leaves, out.detach())

    qkv = make_qkv(device, 2, 2, 333, 521)
    with deterministic():
        assert all(map(torch.equal, gradients(False), gradients(True)))
        monkeypatch.setattr(foveate._core, "MOST_MASK_BITS_BYTES", 16)
        assert not any(map(torch.equal, gradients(False), gradients(True)))


@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_compiled_and_checkpointed(device, ids, wrap):
    mask_mod = costly(ids)
    attend = lambda *qkv: foveate.flex_attention(*qkv, mask_mod=mask_mod)
    wrapped = {
        "compile": torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager"),
        "checkpoint": lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False),
    }[wrap]
    for length in (130, 333):
        qkv = [t.requires_grad_() for t in make_qkv(device, 2, 3, length)]
        with deterministic():
            found, expected = (torch.autograd.grad(f(*qkv).sum(), qkv) for f in (wrapped, attend))
        assert all(map(torch.equal, found, expected))
