"""DeepSeek's sparse attention under PyTorch's compiler, checkpointing and autocast."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import foveate
from reference import deterministic
from sparse_reference import make_sparse


@pytest.fixture(autouse=True)
def fresh_and_repeatable():
    torch.compiler.reset()
    with deterministic():
        yield


def make_layer(device, S=20, dtype=torch.bfloat16):
    q, kv, _ = make_sparse(device, 2, S, S, 4, dtype=dtype)
    index_q, index_k, weights, sinks = (
        torch.randn(shape, device=device) for shape in [(2, S, 3, 32), (2, S, 32), (2, S, 3), (4,)]
    )
    return [
        t.requires_grad_() for t in (q, kv, index_q.to(dtype), index_k.to(dtype), weights, sinks)
    ]


def train(q, kv, index_q, index_k, weights, sinks):
    indices = foveate.indexer_topk(index_q, index_k, weights, 9)
    out, lse = foveate.sparse_mla(q, kv, indices, 0.05, sinks=sinks)
    losses = [
        foveate.indexer_loss(index_q, index_k, weights, chosen, q, kv) for chosen in (indices, None)
    ]
    return out, lse, *losses


def with_gradients(function, inputs):
    results = function(*inputs)
    return *results, *torch.autograd.grad(results, inputs, [torch.ones_like(t) for t in results])


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_training_compiles_whole(device, backend, dynamic):
    compiled = torch.compile(train, fullgraph=True, backend=backend, dynamic=dynamic)
    for length in (20, 31)[: 1 + dynamic]:
        inputs = make_layer(device, length)
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(train, inputs))


def test_inference_compiles_whole(device):
    def serve(q, kv, indices, out):
        foveate.sparse_mla_fwd(q, kv, indices, out=out)
        chosen = foveate.topk(q[:, :, 0], 7)
        return foveate.sparse_mla_decode(q, foveate.quantize_mla_cache(kv), chosen)

    q, kv, indices = make_sparse(device)
    outs = q.new_zeros(2, 1, 20, 16, 512)
    compiled = torch.compile(serve, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(q, kv, indices, outs[0]), serve(q, kv, indices, outs[1])))
    assert outs[0].any()
    assert torch.equal(*outs)


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing(device, selective):
    saved = [torch.ops.foveate.indexer_topk.default, torch.ops.foveate.sparse_mla.default]
    options = (
        {"context_fn": partial(create_selective_checkpoint_contexts, saved)} if selective else {}
    )
    inputs = make_layer(device)
    found = with_gradients(partial(checkpoint, train, use_reentrant=False, **options), inputs)
    assert all(map(torch.equal, found, with_gradients(train, inputs)))


def test_autocast(device):
    inputs = make_layer(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = train(*inputs)
    expected = train(*[t.bfloat16() for t in inputs[:4]], *inputs[4:])
    assert all(map(torch.equal, found, expected))


def test_opcheck(device):
    q, kv, index_q, index_k, weights, sinks = make_layer(device)
    indices, ops = foveate.indexer_topk(index_q, index_k, weights, 9), torch.ops.foveate
    index = [t.detach() for t in (index_q, index_k, weights)]
    calls = {
        ops.sparse_mla: (q, kv, indices, None, None, sinks, True, 0, None, False, False),
        ops.quantize_mla_cache: (kv.detach(),),
        ops.indexer_topk: (*index, 9, True, 0, None, None, None, None, None, False),
        ops.topk: (weights.detach(), 2),
        ops.index_scores_and_targets: (
            index_q,
            index_k,
            weights,
            indices,
            None,
            False,
            0,
            q.detach(),
            kv.detach(),
            None,
        ),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
