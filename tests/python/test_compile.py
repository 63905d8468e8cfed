import contextlib
import io
import json

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import foveate
from foveate import masks, scores
from reference import check, listed, make_qkv


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def agree(function, *calls, backend="aot_eager", **options):
    compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
    for arguments in calls:
        torch.testing.assert_close(compiled(*arguments), function(*arguments), atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_closures_and_captured_tensors(device, backend):
    def layer(q, k, v, table, ids, sinks):
        doubled = table * 2
        score_mod = lambda s, b, h, q, kv: 5.0 * torch.tanh(s / 5.0) + doubled[h, q - kv]
        mask_mod = lambda b, h, q, kv: (ids[b][q] == ids[b][kv]) & (q // 3 >= kv // 3)
        request = foveate.AuxRequest(lse=True, max_scores=True)
        return foveate.flex_attention(
            q.transpose(1, 2), k, v, score_mod, mask_mod=mask_mod, sinks=sinks, return_aux=request
        )

    def arguments(length):
        q, k, v = make_qkv(device, L=length)
        ids = torch.randint(3, (2, length), device=device).sort().values
        return (
            q.transpose(1, 2).contiguous(),
            k,
            v,
            torch.randn(2, 2 * length, device=device),
            ids,
            torch.randn(2, device=device),
        )

    agree(layer, arguments(150), arguments(150), arguments(211), backend=backend)


@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_and_lengths_that_change(device, dynamic):
    def layer(q, k, v, width, cap, scale):
        mask_mod = masks.shifted(masks.sliding_window(width), k.shape[2] - q.shape[2])
        return foveate.flex_attention(q, k, v, scores.soft_cap(cap), scale=scale, mask_mod=mask_mod)

    calls = [
        (*make_qkv(device, L=70 + n, S=150 + 9 * n), 20 + n, 2.0 + n, 0.1 * n) for n in (1, 2, 3)
    ]
    agree(layer, *calls, dynamic=dynamic)


def test_new_lengths_and_integers_need_no_new_graph():
    graphs = []
    layer = torch.compile(
        lambda q, width: foveate.flex_attention(q, q, q, mask_mod=masks.sliding_window(width)),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs),
    )
    for n in range(4):
        layer(torch.randn(2, 3, 70 + n, 16), 9 + n)
    assert len(graphs) == 1


def test_block_masks_made_outside_and_inside(device):
    qkv, ids = make_qkv(device), torch.arange(200, device=device) // 70
    blocks = foveate.create_block_mask(masks.documents(ids), None, None, 200, 200, device)

    def stages():
        yield *qkv, blocks
        ids[30:] = 0
        yield *qkv, blocks
        blocks.kv_num_blocks[0, 0, 0] = 0
        yield *qkv, blocks

    attend = lambda q, k, v, mask: foveate.flex_attention(q, k, v, block_mask=mask.to(device))
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for arguments in stages():
        torch.testing.assert_close(compiled(*arguments), attend(*arguments), atol=0, rtol=0)

    def layer(q, k, v, ids):
        mask_mod = foveate.and_masks(masks.documents(ids), masks.causal)
        mask = foveate.create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device)
        return foveate.flex_attention(q, k, v, block_mask=mask, return_lse=True), mask.q_indices

    ids = torch.arange(200, device=device) // 70
    agree(layer, (*qkv, ids), (*qkv, ids // 2))


def test_the_functions_themselves_compile(device):
    agree(foveate.flex_attention, make_qkv(device))
    compiled = torch.compile(foveate.create_block_mask, fullgraph=True, backend="aot_eager")
    blocks = compiled(lambda b, h, q, kv: kv > 128 * b, None, None, 200, 200, device)
    assert blocks.kv_num_blocks.tolist() == [[[2, 2]]]
    check(make_qkv(device), mask_mod=blocks.mask_mod, block_mask=blocks)


def test_vectors_autocast_and_checkpointing(device):
    xy = torch.randint(0, 9, (200, 2), device=device)
    near = lambda b, h, q, kv: ((xy[q] - xy[kv]) ** 2).sum(-1) < 20

    def layer(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(
                lambda *t: foveate.flex_attention(*t, mask_mod=near), q, k, v, use_reentrant=False
            )

    agree(layer, make_qkv(device, dtype=torch.float32))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training(device, backend):
    def attend(q, k, v, table, sinks):
        score_mod = lambda s, b, h, q, kv: s + table[h, q - kv]
        return foveate.flex_attention(q, k, v, score_mod, mask_mod=masks.causal, sinks=sinks)

    layer = lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for length in (150, 170):
        extras = torch.randn(2, 2 * length, device=device), torch.randn(2, device=device)
        inputs = [t.requires_grad_() for t in (*make_qkv(device, L=length), *extras)]
        ours, eager = (
            torch.autograd.grad(f(*inputs), inputs, inputs[0]) for f in (compiled, layer)
        )
        torch.testing.assert_close(ours, eager, atol=1e-3, rtol=1e-3)


def test_dropout_draws_anew_and_backward_follows(device):
    q, k, _ = make_qkv(device, L=64)
    eye = torch.eye(64, device=device).to(q).repeat(2, 2, 1, 1).requires_grad_()
    layer = torch.compile(
        lambda v: foveate.flex_attention(q, k, v, dropout_p=0.5),
        fullgraph=True,
        backend="aot_eager",
    )
    first, second = layer(eye), layer(eye)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first, eye, eye)[0].mT == 0, first == 0)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(2, 21))

    def forward(self, q):
        return foveate.flex_attention(
            q, q, q, scores.relative_bias(self.table), mask_mod=masks.causal
        )


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_can_be_saved_and_loaded(strict):
    layer, q, file = Layer(), torch.randn(1, 2, 90, 16), io.BytesIO()
    torch.export.save(torch.export.export(layer, (q,), strict=strict).run_decompositions(), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(q), layer(q))


class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "foveate":
            self.call = func, args
        return func(*args, **kwargs or {})


def test_the_operators_pass_opcheck(device):
    qkv, ids = make_qkv(device), torch.arange(200, device=device) // 70
    with Spy() as listing:
        foveate.create_block_mask(masks.documents(ids), None, None, 200, 200, device)
    blocks = listed(masks.documents(ids), None, None, 200, 200, device)
    with Spy() as attending:
        foveate.flex_attention(*qkv, scores.soft_cap(3), blocks)
    table = torch.randn(2, 9, device=device, requires_grad=True)
    with Spy() as training:
        foveate.flex_attention(
            *[t.clone().requires_grad_() for t in qkv], scores.relative_bias(table), dropout_p=0.1
        )
    for spy in (listing, attending, training):
        assert set(torch.library.opcheck(*spy.call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("traced", ["forward", "backward"])
def test_one_pass_may_be_traced_without_the_other(traced, checkpointed):
    inputs = [t.requires_grad_() for t in (*make_qkv("cpu"), torch.randn(2, 9), torch.randn(2))]
    blocks = foveate.create_block_mask(masks.causal, None, None, 200, 200, "cpu")

    def layer(q, k, v, table, sinks):
        return foveate.flex_attention(q, k, v, scores.relative_bias(table), blocks, sinks=sinks)

    spy = Spy()
    with spy if traced == "forward" else contextlib.nullcontext():
        out = checkpoint(layer, *inputs, use_reentrant=False) if checkpointed else layer(*inputs)
    with spy if traced == "backward" else contextlib.nullcontext():
        found = torch.autograd.grad(out, inputs, out)
    assert spy.call[0].name().endswith("backward") == (traced == "backward")
    assert all(map(torch.equal, found, torch.autograd.grad(layer(*inputs), inputs, out)))


def test_compiled_autograd_follows_an_eager_forward_pass():
    (q, k, v), table = (t.requires_grad_() for t in make_qkv("cpu")), torch.randn(2, 9)
    bias = scores.relative_bias(table.requires_grad_())
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for mask in (masks.sliding_window(9), lambda b, h, q, kv: q * 0.5 > kv):
        loss = foveate.flex_attention(q, k, v, bias, mask_mod=mask).square().sum()
        expected = torch.autograd.grad(loss, (k, table), retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            found = torch.autograd.grad(loss, (k, table))
        assert all(map(torch.equal, found, expected))


def test_the_stored_form_of_a_function_keeps_its_meaning():
    code = [
        ["Query", 0, 0, 0],
        ["Key", 0, 0, 0],
        ["Number", 0, "int64", 0],
        ["Add", 0, 2, 0],
        ["Less", 1, 3, 0],
    ]
    mask = {"code": code, "result": 4, "numbers": [["integer", 0]], "tensors": []}
    qkv, functions = make_qkv("cpu"), json.dumps({"version": 1, "mask_mod": mask})
    out, _, _ = torch.ops.foveate.flex_attention(
        *qkv, functions, [], [1], None, [], [], None, False, "", 0.0, None, False
    )
    assert torch.equal(out, foveate.flex_attention(*qkv, mask_mod=masks.causal))
