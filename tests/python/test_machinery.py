"""Every operation, and each of its tensors, under what PyTorch can do to a tensor."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import foveate
from every_operation import (
    ALL,
    DIFFERENTIABLE,
    REAL,
    block_sparse,
    decode,
    dense_decode,
    each,
    flex,
    indexer,
    inputs_of,
    lists,
    loss,
    mla,
    mla_fwd,
    paged,
    paged_indexer,
    targets,
    top,
    two_caches,
    with_derivatives,
)
from foveate._binding.tensors import context_of


def trainable(operation, device):
    inputs = inputs_of(operation, device)
    leaves = [inputs[name].requires_grad_() for name in with_derivatives(operation, inputs)]
    return operation(**inputs), leaves


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def shrunk(tensor, size):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


def unstored_zeros(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


@each([operation for operation in REAL if operation not in (flex, lists, block_sparse)])
def test_a_tangent_is_refused(device, operation):
    inputs = inputs_of(operation, device)
    expected = operation(**inputs)
    for name in with_derivatives(operation, inputs):
        call, x = (lambda x, name=name: operation(**inputs | {name: x})), inputs[name]
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(call, (x,), (x,))
        with forward_ad.dual_level(), torch.no_grad():
            same(call(x), expected)
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call(forward_ad.make_dual(x, x))


def test_a_tangent_is_refused_beneath_another_transform_and_in_an_exported_program():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return targets(x, x, x)[0]

    x = torch.randn(1, 1, 4, 8)
    inner = lambda x: torch.func.jvp(lambda y: y * Layer()(x), (x,), (x,))[0]
    for function in (inner, torch.export.export(Layer(), (x,)).module()):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))


def test_a_tangent_is_refused_in_a_compiled_graph():
    """Such a graph enters forward mode behind Python's back."""
    q, kv, indices = inputs_of(mla_fwd, "cpu").values()
    graph, level = make_fx(mla_fwd)(q, kv, indices), torch._C._enter_dual_level()
    try:
        with pytest.raises(NotImplementedError, match="forward-mode"):
            graph(forward_ad.make_dual(q, q, level=level), kv, indices)
    finally:
        torch._C._exit_dual_level(level)


@each(DIFFERENTIABLE)
def test_derivatives_of_the_backward_pass_are_refused(device, operation):
    (out, *_), leaves = trainable(operation, device)
    d_out = torch.ones_like(out)
    for gradient in torch.autograd.grad(out, leaves, d_out, create_graph=True):
        with pytest.raises(NotImplementedError, match="second derivative"):
            gradient.sum().backward(retain_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.autograd.grad(out, leaves, forward_ad.make_dual(d_out, d_out))


@pytest.mark.parametrize("compiled", [False, True])
@each([paged, decode, dense_decode])
def test_a_missing_gradient_is_not_taken_for_zero(device, operation, compiled):
    inputs = inputs_of(operation, device)
    leaves = [inputs[name].requires_grad_() for name in with_derivatives(operation, inputs)]
    if compiled:
        operation = torch.compile(operation, fullgraph=True, backend="aot_eager")
    out, *_ = operation(**inputs)
    with pytest.raises(NotImplementedError, match="no derivative"):
        (out.sum() + leaves[0].sum()).backward()


@each(DIFFERENTIABLE)
def test_gradients_that_are_not_plain(device, operation):
    results, leaves = trainable(operation, device)
    pull = lambda make: torch.autograd.grad(results, leaves, [*map(make, results)], True)
    assert not any(gradient.any() for gradient in pull(unstored_zeros))
    if operation is not loss:  # There PyTorch's own operations come first.
        expected = pull(torch.ones_like)
        for make in (
            lambda t: torch._neg_view(-torch.ones_like(t)),
            lambda t: torch.ones_like(t).to_sparse(),
        ):
            torch.testing.assert_close(pull(make), expected)


@each(ALL)
def test_inputs_whose_values_are_not_in_their_storage(device, operation):
    inputs = inputs_of(operation, device)
    for name, tensor in inputs.items():
        call = lambda x, name=name: operation(**inputs | {name: x})
        same(call(unstored_zeros(tensor)), call(torch.zeros_like(tensor)))
        same(call(torch._neg_view(-tensor)), call(tensor))
        found = call(TwoTensor(tensor, tensor.clone()))
        same([result.b for result in found], list(call(tensor)))


@pytest.mark.parametrize("autocast", [False, True])
@each(ALL)
def test_inputs_without_values_are_refused(device, operation, autocast):
    inputs = inputs_of(operation, device)
    for name, tensor in inputs.items():
        call = lambda x, name=name: operation(**inputs | {name: x})
        with torch.autocast(device, torch.float16, enabled=autocast):
            for size in (0, tensor.nbytes - 1):
                with pytest.raises(ValueError, match=f"has {size} bytes of storage"):
                    call(shrunk(tensor, size))
            with pytest.raises(TypeError, match="sparse"):
                call(tensor.to_sparse())
            if len(inputs) > 1:
                with pytest.raises(ValueError, match="meta"):
                    call(tensor.to("meta"))


@each(DIFFERENTIABLE)
def test_storage_that_is_freed_between_the_passes(device, operation):
    (out, *_), leaves = trainable(operation, device)
    leaves[0].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has 0 bytes of storage"):
        out.sum().backward()


def test_a_block_mask_of_a_tensor_without_values():
    for ids in (torch.zeros(9, device="meta"), shrunk(torch.zeros(9), 0)):
        with pytest.raises(ValueError, match=r"meta|storage"):
            foveate.create_block_mask(lambda b, h, q, kv, t=ids: t[q] > 0, 1, 1, 9, 9, "cpu")


def test_buffers_that_a_kernel_cannot_fill(device):
    query, cache, table, lengths, *_ = inputs_of(paged, device).values()
    sparse = inputs_of(mla_fwd, device).values()
    for call in (
        functools.partial(foveate.paged_attention, query, cache, cache, table, lengths),
        lambda **out: foveate.sparse_mla_fwd(*sparse, **out)[0],
    ):
        expected = call()
        call(out=(out := torch._neg_view(torch.zeros_like(expected))))
        same(out, expected)
        with pytest.raises(ValueError, match="out has 0 bytes"):
            call(out=shrunk(expected, 0))
        with pytest.raises(RuntimeError, match="ZeroTensor"):
            call(out=unstored_zeros(expected))


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            self.shapes.append(args[0].shape)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (paged, "query"),
        (decode, "q"),
        (dense_decode, "q"),
        (paged_indexer, "index_q"),
        (mla_fwd, "q"),
    ],
)
def test_under_autocast_the_query_follows_the_cache(device, operation, name):
    inputs = inputs_of(operation, device)
    expected, inputs[name] = operation(**inputs), inputs[name].float()
    with torch.autocast(device, torch.float16), Casts() as casts:
        found = operation(**inputs)
    same(found, expected)
    assert casts.shapes == [inputs[name].shape]


def counted(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


ATTENTION, GATHERED, INDEXED = 2 * 2 * 20 * 20 * 16, 2 * 6 * 2 * 4, 2 * 6 * 2 * 16
FLOPS = dict.fromkeys((flex, lists, block_sparse, targets), (2 * ATTENTION, 5 * ATTENTION)) | {
    paged: (2 * 2 * 20 * 32 * 32, 0),
    mla: (GATHERED * (576 + 512), GATHERED * (3 * 576 + 2 * 512)),
    decode: (GATHERED * (576 + 512), 0),
    two_caches: (2 * GATHERED * (576 + 512), 0),
    dense_decode: (3 * GATHERED * (576 + 512), 0),
    loss: (GATHERED * (576 + 16), GATHERED * 3 * 16),
    indexer: (INDEXED * 6, 0),
    paged_indexer: (INDEXED * 12, 0),
}


@each(FLOPS)
def test_flops_are_counted(operation):
    forward, backward = FLOPS[operation]
    assert counted(lambda: operation(**inputs_of(operation, "cpu"))) == forward
    if backward:
        assert counted(trainable(operation, "cpu")[0][0].sum().backward) == backward


def test_a_rocm_build_is_refused_on_its_gpus_alone(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(NotImplementedError, match=r"ROCm 7\.0"):
        context_of(SimpleNamespace(is_cuda=True))
    assert top(torch.arange(5.0))[0].tolist() == [2, 3, 4]
