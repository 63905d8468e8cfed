from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveate
from foveate import masks
from foveate.distributed import balanced_positions, context_parallel_attention
from reference import assert_close, attention, check_both_passes, make_qkv

pytestmark = pytest.mark.xdist_group("ranks")

LENGTH = 1100
DOCUMENT = torch.stack([torch.arange(LENGTH) // 333, torch.arange(LENGTH) // 170])
MASKS = {
    "dense": None,
    "causal": masks.causal,
    "documents": masks.documents(DOCUMENT),
    "empty_rows": lambda b, h, q, kv: (kv < q - 400 * h) & (kv > q - 500),
}


def split(layout, mask_mod, count):
    if layout == "balanced":
        return balanced_positions(mask_mod or foveate.noop_mask, LENGTH, count, B=2, H=4)
    if layout == "uneven":
        return torch.arange(LENGTH).tensor_split([0, 1, 700][-(count - 1) :])
    return (torch.randperm if layout == "shuffled" else torch.arange)(LENGTH).tensor_split(count)


def make_inputs(dtype, device):
    """With the gradients of the output and of lse."""
    torch.manual_seed(0)  # All processes must draw the same sequence.
    q, k, v = make_qkv(device, 2, 4, LENGTH, E=32, Hkv=2, Ev=16, dtype=dtype)
    inputs = [q, k, v[:1], torch.randn(4, 41, device=device), torch.randn(4, device=device)]
    return inputs, [torch.randn(2, 4, LENGTH, *s, device=device).bfloat16() for s in ([16], [])]


def run(attend, tensors, d_out, d_lse):
    tensors = [t.detach().requires_grad_() for t in tensors]
    out, lse, largest = attend(*tensors)
    gradients = torch.autograd.grad((out, lse), tensors, (d_out.to(out), d_lse.to(lse)))
    return [t.detach() for t in (out, lse, largest, *gradients)]


@cache
def case(mask, dtype, device="cpu"):
    """With the results of the whole sequence in one process, which cost far more than a shard's."""

    def whole(q, k, v, bias, sinks):
        return attention(q, k, v, foveate.scores.relative_bias(bias), MASKS[mask], sinks=sinks)

    inputs, upstream = make_inputs(dtype, device)
    return mask, *[run(whole, t, *upstream) for t in ([t.double() for t in inputs], inputs)]


def agree(case, layout, wrap=lambda f: f, group=None):
    """Every result and gradient."""
    mask, exact, plain = case
    dtype, device = plain[0].dtype, plain[0].device
    inputs, upstream = make_inputs(dtype, device)
    mask_mod, rank, count = MASKS[mask], dist.get_rank(group), dist.get_world_size(group)
    mine = split(layout, mask_mod, count)[rank].to(device)

    def sharded(q, k, v, bias, sinks):
        out, aux = context_parallel_attention(
            q, k, v, mask_mod=mask_mod, score_mod=foveate.scores.relative_bias(bias), group=group,
            positions=None if layout in ("even", "uneven") else mine, enable_gqa=True, sinks=sinks,
            return_aux=foveate.AuxRequest(lse=True, max_scores=True),
        )  # fmt: skip
        return out, *aux

    shard = lambda tensors: [t[:, :, mine] if t.dim() > 2 else t for t in tensors]
    ours = run(wrap(sharded), shard(inputs), *shard(upstream))
    for gradient in ours[-2:]:
        dist.all_reduce(gradient, group=group)
    for results in zip(ours, shard(exact), shard(plain), strict=True):
        assert_close(*results, dtype)


@pytest.mark.parametrize(
    ("mask", "layout", "dtype"),
    [
        ("dense", "uneven", torch.float32),
        ("causal", "even", torch.bfloat16),
        ("documents", "balanced", torch.float32),
        ("documents", "shuffled", torch.float16),
        ("empty_rows", "uneven", torch.float32),
    ],
)
def test_both_passes(ranks, mask, layout, dtype):
    ranks.run(agree, case(mask, dtype), layout)


def in_pairs(causal):
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    agree(causal, "balanced", group=groups[dist.get_rank() % 2])
    with pytest.raises(TypeError, match="that this rank is in"):
        context_parallel_attention(*make_qkv("cpu"), group=groups[1 - dist.get_rank() % 2])


def test_a_group_of_some_ranks(pools):
    pools[4].run(in_pairs, case("causal", torch.float32))


def compiled_and_checkpointed(documents, causal):
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    agree(documents, "balanced", wrap=compiled, group=dist.new_group())
    agree(causal, "even", wrap=lambda f: partial(checkpoint, f, use_reentrant=False))


def test_compile_and_checkpoint(pools):
    cases = [case(mask, torch.float32) for mask in ("documents", "causal")]
    pools[2].run(compiled_and_checkpointed, *cases)


def traffic():
    rank, qkv = dist.get_rank(), make_qkv("cpu", L=512, dtype=torch.float32)
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as transfers:
        context_parallel_attention(*qkv, mask_mod=masks.sliding_window(200))
    moves = [move for call in transfers.call_args_list for move in call.args[0]]
    sent = [(move.peer, move.tensor.shape[2]) for move in moves if move.op is dist.isend]
    assert sent == ([] if rank == dist.get_world_size() - 1 else [(rank + 1, 256)] * 2)


def test_only_the_keys_that_are_seen_travel(ranks):
    ranks.run(traffic)


def dropout():
    rank, count = dist.get_rank(), dist.get_world_size()
    zeros = torch.zeros(1, 1, 64, 16)
    v = torch.eye(64 * count).chunk(count)[rank][None, None].requires_grad_()
    out = context_parallel_attention(zeros, zeros, v, dropout_p=0.5)
    out.backward(v.detach())
    weights = torch.empty(64 * count, 64 * count)
    dist.all_gather(list(weights.chunk(count)), out[0, 0].detach())
    assert (weights > 0).float().mean() == pytest.approx(0.5, abs=0.02)
    blocks = (weights > 0).view(count, 64, count, 64).transpose(1, 2).reshape(count * count, -1)
    assert len(blocks.unique(dim=0)) == count * count
    torch.testing.assert_close(v.grad[0, 0], weights.T.chunk(count)[rank])


def test_dropout_differs_among_shards_but_not_between_passes(ranks):
    ranks.run(dropout)


def bad_input(causal):
    odd, (q, k, v) = dist.get_rank() == 1, make_qkv("cpu")
    positions = torch.arange(200)
    for error, message, inputs, given in [
        (ValueError, "ranks 0 and 1 differ in key's heads", make_qkv("cpu", H=1 + odd), None),
        (ValueError, "differ in value's head size", (q, k, v[..., : 32 + odd]), None),
        (ValueError, "whether positions", (q, k, v), positions if odd else None),
        (ValueError, "from -1 to 199", (q, k, v), positions - int(odd)),
        (ValueError, r"2\^31 - 2", (q, k, v), positions + odd * 2**32),
        (ValueError, "positions has 9 tokens", (q, k, v), positions[:9]),
        (TypeError, r"torch\.int32", (q, k, v), positions.float()),
        (ValueError, "key has 200 tokens", (q[:, :, :9], k, v), None),
        (TypeError, "key", (q, k.float(), v), None),
    ]:
        with pytest.raises(error, match=message):
            context_parallel_attention(*inputs, positions=given)
    agree(causal, "even")


def test_all_ranks_refuse_what_does_not_fit_and_go_on(pools):
    pools[2].run(bad_input, case("causal", torch.float32))


def machinery():
    q, k, v = make_qkv("cpu", 1, 1, 8, dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda k: context_parallel_attention(q, k, v), (k,), (k,))
    with pytest.raises(ValueError, match="meta"):
        context_parallel_attention(q, k, v, sinks=torch.zeros(1, device="meta"))
    with FlopCounterMode(display=False) as counter:
        out = context_parallel_attention(q.requires_grad_(), k, v)
        out.sgn().sum().backward(retain_graph=True)
    assert counter.get_total_flops() == 7 * 2 * 8 * 16 * 64
    assert not q.grad.any()
    (d_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        d_q.sum().backward()
    gradient = torch.func.grad(lambda k: context_parallel_attention(q.detach(), k, v).sum())
    keys = torch.stack([k, -k]).requires_grad_()
    sum(context_parallel_attention(q, key, v).sum() for key in keys).backward()
    assert torch.equal(torch.func.vmap(gradient)(keys.detach()), keys.grad)


def test_pytorchs_machinery_loses_nothing(pools):
    pools[2].run(machinery)


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        context_parallel_attention(*make_qkv("cpu"))


def doubtful_rows(device):
    """One rank, too, takes the second round in both passes."""
    q, k, v = make_qkv(device)
    shared = [t + 10 * torch.randn_like(t[0, 0, 0]) for t in (k, v)]
    padded = lambda s, b, h, q, kv: s.float() - 1e7 * (q < 37)
    for qkv, score_mod in [([q, *shared], None), ([q, k, v], padded)]:
        attend = partial(context_parallel_attention, score_mod=score_mod, return_lse=True)
        check_both_passes(attend, qkv, score_mod)


@pytest.mark.gpu
@pytest.mark.xdist_group("nccl")
def test_one_rank_on_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        agree(case("causal", torch.bfloat16, "cuda"), "shuffled")
        doubtful_rows("cuda")
    finally:
        dist.destroy_process_group()
