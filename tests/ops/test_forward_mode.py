"""Forward-mode derivatives of attention."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jvp
from torch.utils._python_dispatch import TorchDispatchMode

import foveate
import textbook
from foveate import masks, scores
from foveate.compat.flash_attn import flash_attn_func
from reference import assert_close, attention, kept_by_dropout, make_qkv

attend = partial(foveate.flex_attention, enable_gqa=True, return_lse=True)
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def functions_broadcast(monkeypatch):
    """PyTorch's indexing under `vmap` has no forward mode."""

    def on_grid(function, shape, device, *scores):
        axes = [torch.arange(size, device=device) for size in shape]
        return function(*scores, *torch.meshgrid(axes, indexing="ij"))

    monkeypatch.setattr("reference.on_grid", on_grid)


def check_tangents(ours, reference, inputs, tangents=None):
    """Both give a tuple. Tangents are compared where the primal is finite."""
    tangents = tangents or [torch.randn_like(t) for t in inputs]

    def run(function, cast):
        primals, found = jvp(function, tuple(map(cast, inputs)), tuple(map(cast, tangents)))
        return *primals, *[t.masked_fill(p.isinf(), 0) for p, t in zip(primals, found, strict=True)]

    exact, plain = run(reference, torch.Tensor.double), run(reference, torch.clone)
    for results in zip(run(ours, torch.clone), exact, plain, strict=True):
        assert results[0].dtype == results[2].dtype
        assert_close(*results, inputs[0].dtype)


def check_functions(qkv, score_mod=None, mask_mod=None, tangents=None, config=None):
    check_tangents(
        lambda *t: attend(*t, score_mod, mask_mod=mask_mod, kernel_options={"config": config}),
        lambda *t: attention(*t, score_mod, mask_mod)[:2],
        qkv,
        tangents,
    )


@pytest.mark.parametrize(
    ("L", "S", "E", "Ev", "dtype"),
    [
        (300, 333, 128, 128, torch.bfloat16),
        (200, 200, 64, 64, torch.float16),
        (1, 700, 72, 31, torch.bfloat16),
        (130, 1, 192, 128, torch.bfloat16),
        (70, 90, 256, 256, torch.bfloat16),
        (150, 170, 40, 64, torch.float32),
        (33, 50, 256, 256, torch.float32),
    ],
)
def test_shapes(device, L, S, E, Ev, dtype):
    qkv = make_qkv(device, 2, 4, L, S, E, Hkv=2, Ev=Ev, dtype=dtype)
    check_functions(qkv, mask_mod=lambda b, h, q, kv: kv <= 3 * q - 20 * h)


@pytest.mark.gpu
def test_each_block_takes_many_tasks():
    check_functions(make_qkv("cuda", 6, 16, 600, 600, 128), mask_mod=masks.causal)


def test_keys_that_the_batch_shares_and_no_keys(device):
    q, k, v = make_qkv(device, 3)
    check_functions([q, k[:1], v[:1]])
    (out, lse), tangents = jvp(lambda q: attend(q, k[:, :, :0], v[:, :, :0]), (q,), (q,))
    assert lse.isneginf().all()
    assert not any(t.any() for t in (out, *tangents))


def test_small_blocks_and_a_grid(device):
    table = torch.rand(2, 2, 16, 16, device=device) < 0.3
    qkv = make_qkv(device, L=512)
    check_tangents(
        lambda *t: (foveate.block_sparse_attention(*t, table, block_size=32, causal=False),),
        lambda *t: attention(*t, None, lambda b, h, q, kv: table[b, h, q // 32, kv // 32])[:1],
        qkv,
    )
    near = lambda b, h, q, kv: ((q // 32 - kv // 32).abs() < 3) & ((q % 32 - kv % 32).abs() < 3)
    check_functions(qkv, mask_mod=near)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_captured_tensors_and_sinks(device, dtype):
    def run(function, q, k, v, bias, gain, sinks):
        score_mod = lambda s, b, h, i, j: 4 * torch.tanh(gain * s + bias[h, i, j] + bias[0, j, 3])
        mask_mod = lambda b, h, i, j: j < i - 5
        return function(q, k, v, score_mod, mask_mod=mask_mod, sinks=sinks)[:2]

    others = [torch.randn(shape, device=device) for shape in ((2, 200, 200), (), (2,))]
    inputs = [*make_qkv(device, dtype=dtype), *others]
    check_tangents(partial(run, attend), partial(run, attention), inputs)


@pytest.mark.parametrize("varied", range(4))
def test_one_tangent_alone(device, varied):
    inputs = [*make_qkv(device), torch.tensor(0.7)]  # On a GPU too, the last is on the CPU.

    def run(function, x):
        q, k, v, gain = (x if at == varied else t for at, t in enumerate(inputs))
        q, k, v = (t.double() if x.dtype == torch.float64 else t for t in (q, k, v))
        return function(q, k, v, lambda s, b, h, i, j: s * gain)[0]

    tangent = torch.randn_like(x := inputs[varied])

    def derivative(function, dtype=x.dtype):
        with forward_ad.dual_level():
            out = run(function, forward_ad.make_dual(x.to(dtype), tangent.to(dtype)))
            return forward_ad.unpack_dual(out).tangent

    exact = derivative(attention, torch.float64)
    assert_close(derivative(attend), exact, derivative(attention), torch.bfloat16)


def test_what_the_scores_tangents_share_costs_no_accuracy(device):
    q, k, v = qkv = make_qkv(device, L=500)
    k[..., 0], q[..., 0] = 32, 0
    tangents = [torch.randn_like(q), torch.zeros_like(k), torch.zeros_like(v)]
    wide = [t.double() for t in (q, k, v + 8, *tangents)]
    exact = jvp(lambda *t: attention(*t)[0], tuple(wide[:3]), tuple(wide[3:]))[1]
    tangents[0][..., 0] = 256  # It adds 1,024 to each, which the softmax does not see.
    found = jvp(foveate.flex_attention, (*qkv[:2], (v + 8)), tuple(tangents))[1]
    assert (found - exact).norm() < 0.05 * exact.norm()


def test_far_keys_with_large_tangents_and_no_weight(device):
    def run(function, q, k, v, slope):
        return function(q, k, v, lambda s, b, h, i, j: s - slope * (i - j).abs())[:2]

    inputs = [*make_qkv(device, 1, 1, 70, 3000), torch.ones((), device=device)]
    check_tangents(partial(run, attend), partial(run, attention), inputs)


@pytest.mark.parametrize("score_mod", [None, scores.soft_cap(2)])
def test_dropout(device, score_mod):
    torch.manual_seed(1)
    keep = kept_by_dropout((2, 2, 150, 170), device, 0.25) / 0.75

    def ours(*qkv):
        torch.manual_seed(1)
        return attend(*qkv, score_mod, dropout_p=0.25)

    reference = lambda *qkv: attention(*qkv, score_mod, dropout=keep)[:2]
    check_tangents(ours, reference, make_qkv(device, L=150, S=170))


def test_sdpa_with_an_added_mask(device):
    inputs = [*make_qkv(device), textbook.rand(device, 2, 1, 1, 200)]
    check_tangents(
        lambda *t: (foveate.scaled_dot_product_attention(*t),),
        lambda *t: (textbook.sdpa(*t),),
        inputs,
    )


def test_the_padding_of_packed_sequences_may_hold_anything(device):
    starts = [0, 70, 70, 190]
    both = [textbook.rand(device, 200, 2, 64) for _ in range(6)]

    def ours(*qkv):
        qkv = [torch.cat((t[:190], t[190:] * torch.nan)) for t in qkv]
        ends = textbook.ints(starts, device)
        return foveate.varlen_attention(*qkv, ends, causal=True, return_lse=True)

    reference = lambda *t: textbook.one_by_one(*t, starts, starts, mask_mod=masks.causal)
    check_tangents(ours, reference, both[:3], both[3:])


@pytest.mark.parametrize("dual_tensors", [False, True])
def test_the_primal_keeps_its_gradient_and_the_tangent_has_none(device, dual_tensors):
    q, k, v = make_qkv(device, L=40, dtype=torch.float32)
    leaves = k.requires_grad_(), torch.randn(40, device=device, requires_grad=True)

    def both(function):
        of_query = lambda q: function(q, k, v, lambda s, b, h, i, j: s + leaves[1][j])[0]
        if not dual_tensors:
            return jvp(of_query, (q,), (v,))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(of_query(forward_ad.make_dual(q, v)))

    def gradients(out, tangent):
        return torch.autograd.grad((out - tangent.detach()).square().sum(), leaves)

    close(gradients(*both(attend)), gradients(*both(attention)))
    with pytest.raises(NotImplementedError, match="detach the tangent"):
        both(attend)[1].sum().backward()


def test_what_would_need_a_second_derivative_raises():
    q, k, v = make_qkv("cpu", L=9, dtype=torch.float32)
    of_query = lambda q: foveate.flex_attention(q, k, v)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jvp(lambda q: jvp(of_query, (q,), (v,))[1], (q,), (v,))
    direction = v.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="detach the tangent"):
        jvp(of_query, (q,), (direction,))[1].sum().backward()
    with forward_ad.dual_level():
        out = of_query(forward_ad.make_dual(q.requires_grad_(), v))
        with pytest.raises(NotImplementedError, match="leave forward mode"):
            out.sum().backward()


def test_a_promise_of_deterministic_gradients_is_not_dropped():
    q, k, v = make_qkv("cpu", L=9)
    with pytest.raises(NotImplementedError, match="deterministic=True"):
        jvp(lambda q: flash_attn_func(q, k, v, deterministic=True), (q,), (q,))


@pytest.mark.parametrize("place", range(4))
def test_the_operator_checks_its_tangents(place):
    q, k, v = make_qkv("cpu", L=9)
    bias, calls = torch.ones(9), []
    score_mod = lambda s, b, h, i, j: s + bias[j]

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            calls.append((operator, list(arguments)))
            return operator(*arguments, **options or {})

    with forward_ad.dual_level(), Recording():
        bias = forward_ad.make_dual(bias, bias)
        attend(q, k, v, score_mod)
    operator, arguments = next(call for call in calls if call[0].namespace == "foveate")
    at = (0, 1, 2, 5)[place]
    arguments[at] = arguments[at][..., :5]
    with pytest.raises(ValueError, match="tangent"):
        operator(*arguments)


def test_jacobians():
    def run(function, q, k, v, bias):
        return function(q, k, v, lambda s, b, h, i, j: s + bias[i - j])[0]

    inputs = *make_qkv("cpu", 2, 1, 3, 3, 4, dtype=torch.float32), torch.randn(5)
    for argument in range(4):
        ours, expected = (
            torch.func.jacfwd(partial(run, function), argument)(*inputs)
            for function in (attend, attention)
        )
        close(ours, expected)


def test_compiled_and_exported_programs_and_a_transform_within():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return foveate.flex_attention(x, x, x, mask_mod=masks.causal)

    x, t = torch.randn(2, 1, 1, 4, 8)
    expected = jvp(lambda x: attention(x, x, x, None, masks.causal)[0], (x,), (t,))
    inner = lambda x: jvp(lambda y: y * Layer()(x), (x,), (torch.ones_like(x),))[1]
    for function in (inner, torch.export.export(Layer(), (x,)).module()):
        close(jvp(function, (x,), (t,)), expected)
    for backend in ("eager", "aot_eager"):
        whole = torch.compile(lambda: jvp(Layer(), (x,), (t,)), fullgraph=True, backend=backend)
        close(whole(), expected)


@pytest.mark.parametrize(
    ("arch", "E", "dtype", "backend"),
    [
        ("sm_90a", 128, torch.bfloat16, "hopper"),
        ("sm_90a", 256, torch.bfloat16, "portable"),
        ("sm_86", 256, torch.float32, "portable"),
    ],
)
def test_the_kernels_compile(arch, E, dtype, backend):
    qkv = make_qkv("cpu", E=E, dtype=dtype)
    report = foveate.explain(*qkv, mask_mod=masks.causal, arch=arch, jvp=True)
    assert (report.backend, report.splits) == (backend, 1)
    assert (report.spilled_bytes, report.serialized_matmuls) == (0, False)


def test_wider_heads_are_for_the_cpu_alone():
    qkv = make_qkv("cpu", L=20, E=512)
    check_functions(qkv)
    with pytest.raises(NotImplementedError, match="head size is 512 but must be at most 256"):
        foveate.explain(*qkv, arch="sm_90a", jvp=True)


@pytest.mark.gpu
def test_every_configuration():
    qkv = make_qkv("cuda", L=300, E=32)
    for config in foveate.explain(*qkv, mask_mod=masks.causal, jvp=True).configs:
        check_functions(qkv, mask_mod=masks.causal, config=config)
