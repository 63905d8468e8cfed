"""`selected_attention` as a mask over all pairs."""

import torch

import foveate
from reference import assert_close, attention, in_modes


def make_lists(device, B, groups, L, blocks, count, dtype=torch.int32):
    """In any order, with repeats, -1 and entries past the end."""
    return torch.randint(-1, blocks + 1, (B, groups, L, count), device=device, dtype=dtype)


def kept_pairs(q, S, indices, near_keys, block_size, causal, q_offset, window, tokens_per_key):
    """Those of the selected keys, and those of the window's."""
    (B, H, L), along = q.shape[:3], lambda count: torch.arange(count, device=q.device)
    offset = torch.as_tensor(near_keys - L if q_offset is None else q_offset, device=q.device)
    position = (offset.view(*offset.shape, *[1] * (2 - offset.dim())) + along(L))[:, None, :, None]
    keep = torch.ones(B, H, L, S, dtype=torch.bool, device=q.device)
    if indices is not None:
        blocks = -(-S // block_size)
        listed = indices.long().where((indices >= 0) & (indices < blocks), blocks)
        table = keep.new_zeros(*indices.shape[:3], blocks + 1).scatter_(3, listed, True)
        keep &= table[..., along(S) // block_size].repeat_interleave(H // indices.shape[1], 1)
    if causal:
        keep &= (along(S) + 1) * tokens_per_key - 1 <= position
    age = position - along(near_keys)
    return keep, ((age >= 0) & (age < window)).expand(B, H, L, near_keys)


def selected_attention(
    q, k, v, indices, *, block_size=1, causal=True, q_offset=None, window=0, local=None,
    tokens_per_key=1, sinks=None, scale=None, return_lse=True,
):  # fmt: skip
    near_keys = (local[0] if local else k).shape[2]
    keep, near = kept_pairs(
        q, k.shape[2], indices, near_keys, block_size, causal, q_offset, window, tokens_per_key
    )
    keep = torch.cat([keep, near], 3) if local else keep | near
    if local:
        whole = lambda t: t.expand(len(q), -1, -1, -1)
        k, v = (torch.cat([whole(a), whole(b)], 2) for a, b in zip((k, v), local, strict=True))
    mask_mod = lambda b, h, q, kv: keep[b, h, q, kv]
    return attention(q, k, v, mask_mod=mask_mod, scale=scale, sinks=sinks)[:2]


def check_selected(tensors, indices, *, sinks=None, both_modes=False, **options):
    """Both passes, through the output and lse.

    `tensors` are the query, key and value, and perhaps the local key and value. One that is given
    twice is passed twice.
    """
    leaves = list({id(t): t for t in (*tensors, sinks) if t is not None}.values())

    def run(attend, convert=lambda t: t):
        own = {id(t): convert(t).detach().requires_grad_() for t in leaves}
        q, k, v, *local = (own[id(t)] for t in tensors)
        results = attend(
            q, k, v, indices, local=local or None, sinks=own.get(id(sinks)), return_lse=True,
            **options,
        )  # fmt: skip
        generator = torch.Generator().manual_seed(1)
        pulls = [torch.randn(t.shape, generator=generator).bfloat16().to(t) for t in results]
        return *results, *torch.autograd.grad(results, [*own.values()], pulls)

    exact, plain = run(selected_attention, torch.Tensor.double), run(selected_attention)
    for ours in in_modes(lambda: run(foveate.selected_attention), both_modes):
        for results in zip(ours, exact, plain, strict=True):
            assert results[0].dtype == results[2].dtype
            assert_close(*results, tensors[0].dtype)
