"""On the CPU, the same routing is entered for CPU tensors."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import foveate
from foveate._ops.sdpa import attention as sdpa
from foveate.compat import _activation
from reference import make_qkv
from textbook import rand


@pytest.fixture
def activate(device):
    register = partial(attention.register_flash_attention_impl, "Foveate")
    register(register_fn=partial(_activation.Routing, device))
    yield foveate.activate
    register(register_fn=_activation.Routing)
    assert attention.current_flash_attention_impl() is None


on_cpu = pytest.mark.parametrize("device", ["cpu"])


@contextlib.contextmanager
def expecting(calls):
    """Of Foveate's attention."""
    with mock.patch.object(sdpa, "flex_attention", wraps=sdpa.flex_attention) as spy:
        yield
    assert spy.call_count == calls


def both_passes(run, parameters):
    out = run()
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, parameters, d_out)


def check_model(activate, model, run, calls):
    parameters = [*model.parameters()]
    expected = both_passes(run, parameters)
    with activate(), expecting(calls):
        found = both_passes(run, parameters)
    # Under cuDNN's default, the convolutions round their inputs to 11 bits.
    error = 1e-2 if expected[0].is_cuda else 1e-4
    largest = max(gradient.abs().max() for gradient in expected[1:])
    for one, other, scale in zip(
        found, expected, [expected[0].abs().max()] + [largest] * len(parameters), strict=True
    ):
        assert (one - other).abs().max() <= error * scale


def test_multihead_attention(device, activate):
    layer = torch.nn.MultiheadAttention(64, 2, batch_first=True, device=device)
    x, padding = torch.randn(2, 30, 64, device=device), torch.rand(2, 30, device=device) < 0.3
    run = lambda: layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]
    check_model(activate, layer, run, 1)
    layer.eval()
    with torch.inference_mode():
        expected = run()
        with activate(), expecting(1):
            torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)


def test_a_timm_model(device, activate):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "embed_dim": 64, "depth": 2, "num_heads": 2, "init_values": 1.0}
    model = timm.create_model("beit_base_patch16_224", num_classes=0, **sizes).to(device)
    images = torch.randn(2, 3, 32, 32, device=device)
    check_model(activate, model, lambda: model(images), 2)  # Its mask is a learned bias.


def test_a_diffusers_model(device, activate):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.Transformer2DModel(2, 32, 32, cross_attention_dim=16).to(device)
    image, text = torch.randn(2, 32, 4, 4, device=device), torch.randn(2, 7, 16, device=device)
    keep = torch.rand(2, 7, device=device) < 0.8
    check_model(activate, model, lambda: model(image, text, encoder_attention_mask=keep).sample, 2)


def test_sdpa_is_foveates_until_the_outer_exit(device, activate):
    qkv, options = make_qkv(device, 2, 4, 70, 130, Hkv=2), {"is_causal": True, "enable_gqa": True}
    expected = foveate.scaled_dot_product_attention(*qkv, scale=0.2, **options)
    call = partial(F.scaled_dot_product_attention, *qkv, scale=0.2, **options)
    with activate():
        with activate(), torch.inference_mode():
            assert torch.equal(call(), expected)
        with torch.autocast(device, torch.bfloat16):
            wide = [t.float() for t in qkv]
            assert torch.equal(
                F.scaled_dot_product_attention(*wide, scale=0.2, **options), expected
            )
    with expecting(0):
        call()
    assert torch.backends.mha.get_fastpath_enabled()


def test_it_lasts_without_a_with_statement_and_leaves_the_cpu_alone():
    foveate.activate()
    try:
        assert attention.current_flash_attention_impl() == "Foveate"
        assert torch._C._dispatch_has_kernel_for_dispatch_key(_activation._SDPA.name(), "CUDA")
        with expecting(0):
            F.scaled_dot_product_attention(*make_qkv("cpu", L=9))
    finally:
        attention.restore_flash_attention_impl()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key(_activation._SDPA.name(), "CUDA")


def test_another_implementation_comes_back():
    attention.register_flash_attention_impl("other", register_fn=mock.Mock)
    attention.activate_flash_attention_impl("other")
    with foveate.activate():
        assert attention.current_flash_attention_impl() == "Foveate"
    assert attention.current_flash_attention_impl() == "other"
    attention.restore_flash_attention_impl()


def test_what_stays_in_pytorch(device, activate):
    x = rand(device, 1, 2, 9, 520)
    with activate(), expecting(0):
        with sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(*[x[..., :16]] * 3)
        for y, cause in ((x, "head size"), (x[..., :16].double(), "float64")):
            with pytest.warns(UserWarning, match=cause):
                assert F.scaled_dot_product_attention(y, y, y.requires_grad_()).requires_grad


def test_jagged_tensors(device, activate):
    offsets = torch.tensor([0, 4, 9], device=device)
    x = torch.nested.nested_tensor_from_jagged(rand(device, 9, 2, 64), offsets).transpose(1, 2)
    with activate(), FlopCounterMode(display=False) as counter:
        found = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert [*counter.get_flop_counts()["Global"]] == [torch.ops.foveate.flex_attention]
    expected = foveate.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert torch.equal(found.values(), expected.values())


@on_cpu
@pytest.mark.parametrize("inner", [torch.func.grad, torch.func.vmap])
def test_torch_func(activate, inner):
    x = torch.randn(3, 2, 1, 2, 9, 16)
    run = torch.vmap(inner(lambda x: F.scaled_dot_product_attention(x, x, x).sin().sum()))
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(x)
    with activate(), expecting(1):
        torch.testing.assert_close(run(x), expected)


def test_compiled_code_follows_what_was_active_when_it_was_compiled(device, activate):
    x, bias = (rand(device, 1, 2, 64, 64).requires_grad_() for _ in range(2))

    def operators():
        graphs = []
        keep = lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph)
        torch.compiler.reset()
        attend = lambda: F.scaled_dot_product_attention(x, x, x, bias)
        torch.compile(
            attend, fullgraph=True, backend=aot_autograd(fw_compiler=keep)
        )().sum().backward()
        return ["foveate.flex_attention" in code for code in graphs]

    assert operators() == [False, False]
    with activate():
        assert operators() == [True, True]
    assert operators() == [False, False]
