import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import foveate
from foveate import masks, scores
from reference import (
    INF,
    assert_close,
    attention,
    check_gradients,
    deterministic,
    kept_by_dropout,
    listed,
    make_qkv,
)

SHAPES = {
    "one_token": {"L": 1},
    "ragged": {"L": 333, "S": 471},
    "many_tiles": {"B": 3, "H": 16, "L": 390, "E": 128},
    "grouped": {"B": 3, "H": 12, "Hkv": 3, "L": 201, "E": 128},
    "decode": {"H": 12, "Hkv": 2, "L": 1, "S": 1001, "E": 128},
    "one_tile_of_keys": {"H": 4, "Hkv": 2, "L": 700, "S": 77, "E": 80},
    "half_a_tile_of_keys": {"B": 70, "H": 8, "L": 90, "S": 49, "E": 24},
    "head_31": {"E": 31},
    "head_96_half": {"E": 96, "dtype": torch.float16},
    "head_192_128": {"E": 192, "Ev": 128},
    "head_40_250": {"E": 40, "Ev": 250},
    "head_256": {"B": 9, "H": 8, "E": 256},
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(device, name):
    q, k, v = make_qkv(device, **SHAPES[name])
    mask_mod = masks.shifted(masks.causal, k.shape[2] - q.shape[2] - 3)
    check_gradients([q, k, v], mask_mod=mask_mod, both_modes=True)


@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 3), st.integers(1, 400), st.integers(1, 400)),
    group=st.sampled_from([1, 3]),
    shared=st.booleans(),
    exact=st.booleans(),
    window=st.integers(1, 300),
)
def test_any_lengths(device, sizes, group, shared, exact, window):
    B, Hkv, L, S = sizes
    q, k, v = make_qkv(device, B, Hkv * group, L, S, Hkv=Hkv)
    qkv = [q, k[:1], v[:1]] if shared else [q, k, v]
    with deterministic(exact):
        check_gradients(qkv, mask_mod=lambda b, h, q, kv: (q - kv).abs() < window + 40 * h + b)


@pytest.mark.parametrize(
    "shape",
    [
        {"B": 1, "H": 2, "L": 2500, "E": 128},
        {"B": 2, "H": 4, "Hkv": 1, "L": 2100, "E": 31},
        {"B": 1, "H": 1, "L": 1500, "E": 200, "Ev": 256},
    ],
    ids=str,
)
def test_tokens_that_all_see_and_that_see_all(device, shape):
    mask_mod = lambda b, h, q, kv: ((q - kv).abs() < 70) | (kv < 100 + 60 * h) | (q < 9)
    check_gradients(make_qkv(device, **shape), mask_mod=mask_mod, both_modes=True)


@pytest.mark.parametrize("shared", [False, True])
def test_few_keys_for_many_queries(device, shared):
    q, k, v = make_qkv(device, 3, 2, 3000, 150)
    check_gradients([q, k[:1], v[:1]] if shared else [q, k, v])


def test_strided_inputs_and_one_batch_of_keys_alone(device):
    q, k, v = make_qkv(device, 3, 4, 150)
    check_gradients([q.transpose(1, 2).contiguous().transpose(1, 2), k[:1], v.mT.contiguous().mT])


def test_a_block_mask_and_a_score_function(device):
    mask_mod = masks.documents(torch.arange(400, device=device) // 150)
    blocks = listed(mask_mod, None, None, 400, 400, device, (64, 128))
    check_gradients(
        make_qkv(device, 5, 8, 400), lambda: scores.soft_cap(2), mask_mod, block_mask=blocks
    )


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scale(device, scale):
    check_gradients(make_qkv(device), scale=scale)


def test_scores_far_below_zero(device):
    """Against these, the zeros that pad a tile of keys would have enormous weights."""
    q, k, v = make_qkv(device, L=70, dtype=torch.float16)
    check_gradients([q / 4 + 2, k / 4 - 2, v])


def test_what_is_masked_may_be_nan(device):
    qkv = [t.requires_grad_() for t in make_qkv(device)]
    weight = torch.ones((), device=device, requires_grad=True)

    def gradients(root):
        out = foveate.flex_attention(
            *qkv, lambda s, b, h, q, kv: s * weight * root(q - kv + 0.5), mask_mod=masks.causal
        )
        return torch.autograd.grad(out.float().sum(), [*qkv, weight])

    torch.testing.assert_close(
        gradients(torch.rsqrt), gradients(lambda x: x.abs().rsqrt()), rtol=1e-2, atol=1e-3
    )


CAPTURED = {
    "scalar": ([()], lambda t: lambda s, b, h, q, kv: s * t),
    "relative": ([(2, 400)], lambda t: lambda s, b, h, q, kv: s + t[h, q - kv]),
    "shifted": ([(900,)], lambda t: lambda s, b, h, q, kv: s * t[kv + 300 * h - (q - 250)]),
    "not_relative": ([(600,)], lambda t: lambda s, b, h, q, kv: s + t[q + kv] + t[q + q - kv]),
    "three_relative": (
        [(400,), (2, 200)],
        lambda t, u: lambda s, b, h, q, kv: s + t[q - kv] * t[kv - q] + u[h, (q - kv).abs() // 3],
    ),
    "bucketed": ([(2, 9)], scores.relative_bias),
    "full": ([(2, 2, 200, 200)], lambda t: lambda s, b, h, q, kv: s + t[b, h, q, kv]),
    "several": (
        [(200,), (2,), (200, 2)],
        lambda u, w, x: (
            lambda s, b, h, q, kv: w[h] * (s + u[q] * u[kv]).tanh() + x[q, h] * x[kv, 1 - h]
        ),
    ),
    "detached": ([(200,)], lambda t: lambda s, b, h, q, kv: s.detach() * t[kv] + s * t[q].detach()),
}


@pytest.mark.parametrize("name", CAPTURED)
@pytest.mark.parametrize("exact", [False, True])
def test_captured_tensors(device, name, exact):
    shapes, make = CAPTURED[name]
    captured = [torch.randn(shape, device=device) for shape in shapes]
    with deterministic(exact):
        check_gradients([*make_qkv(device, dtype=torch.float16), *captured], make, masks.causal)


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.abs,
        lambda x: torch.maximum(x, x * 0),
        lambda x: x.unsqueeze(0).norm(),
    ],
)
def test_ties_follow_pytorch(function):
    inputs = [*make_qkv("cpu", L=20, dtype=torch.float32), torch.zeros(20)]
    check_gradients(inputs, lambda t: lambda s, b, h, q, kv: s + function(t[kv]))


def test_clamp_passes_the_gradient_at_its_bounds():
    """PyTorch's versions disagree here."""
    q, bias = torch.zeros(1, 1, 4, 8), torch.zeros(4, requires_grad=True)
    score_mod = lambda s, b, h, q, kv: s + bias[kv].clamp(0, 1)
    foveate.flex_attention(q, q, q, score_mod, return_lse=True)[1].sum().backward()
    assert bias.grad.tolist() == pytest.approx([1] * 4)


def test_a_cpu_scalar_gets_its_gradient_from_any_device(device):
    qkv, gradients = make_qkv(device), []
    for weight in (torch.ones((), device=where, requires_grad=True) for where in ("cpu", device)):
        out = foveate.flex_attention(*qkv, lambda s, b, h, q, kv, weight=weight: s * weight)
        gradients.append(torch.autograd.grad(out.float().square().sum(), weight)[0].item())
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-3)


def test_sinks(device):
    sinks = torch.tensor([-3.0, 0.0, 5.0, 9.0], device=device)
    check_gradients(
        [*make_qkv(device, H=4), sinks], mask_mod=lambda b, h, q, kv: q > kv + 9, last_is_sinks=True
    )


@pytest.mark.parametrize("sizes", [{"B": 0}, {"L": 0, "S": 5}, {"S": 0}], ids=str)
def test_empty_inputs(device, sizes):
    qkv = [t.requires_grad_() for t in make_qkv(device, **sizes)]
    for gradient, tensor in zip(
        torch.autograd.grad(foveate.flex_attention(*qkv).sum(), qkv), qkv, strict=True
    ):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def test_gradients_repeat_bitwise(device):
    table = torch.randn(4, 1200, device=device)
    inputs = [t.requires_grad_() for t in (*make_qkv(device, 2, 4, 600, Hkv=2), table)]
    threads, runs = torch.get_num_threads(), []
    with deterministic(device == "cuda"):
        for count in [1, 2, 5] * (20 if device == "cuda" else 1):
            torch.set_num_threads(count)
            out = foveate.flex_attention(
                *inputs[:3], lambda s, b, h, q, kv: s + table[h, q - kv], enable_gqa=True
            )
            runs.append(torch.autograd.grad(out, inputs, out))
    torch.set_num_threads(threads)
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.gpu
def test_split_tiles_repeat_bitwise():
    inputs = [t.requires_grad_() for t in make_qkv("cuda", 1, 3, 40000, E=128)]
    mask_mod = lambda b, h, q, kv: (q >= kv) & (q - kv < 200) | (kv < 300)
    assert foveate.explain(*inputs, mask_mod=mask_mod, backward=True).splits > 1
    out = foveate.flex_attention(*inputs, mask_mod=mask_mod)
    runs = [torch.autograd.grad(out, inputs[1:], out, retain_graph=True) for _ in range(30)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.gpu
@pytest.mark.parametrize(("batches", "length"), [(1, 1500), (5, 1000), (30, 500)])
def test_few_key_heads_split_as_many_tiles_as_there_is_room_for(batches, length):
    qkv = make_qkv("cuda", batches, 12, length, E=128, Hkv=1)
    causal = foveate.masks.causal
    assert foveate.explain(*qkv, enable_gqa=True, mask_mod=causal, backward=True).splits > 1
    check_gradients(qkv, mask_mod=causal)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "key_heads", "on"), [(1, 1, False), (9, 9, True), (18, 9, False)]
)
def test_the_last_wave_of_equal_tiles_is_split(heads, key_heads, on):
    qkv = make_qkv("cuda", 1, heads, 2000, 1900, 128, Hkv=key_heads)
    with deterministic(on):
        assert foveate.explain(*qkv, enable_gqa=True, backward=True).splits > 1
        check_gradients(qkv)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("L", "S", "E"),
    [(200, 200, 128), (300, 177, 64), (600, 600, 96), (440, 440, 64), (200, 300, 48)],
)
def test_many_short_rows(L, S, E):
    qkv = make_qkv("cuda", 2**16 // (8 * L) + 1, 8, L, S, E, Hkv=4)
    mask_mod = foveate.masks.causal if L == S else None
    report = foveate.explain(*qkv, enable_gqa=True, mask_mod=mask_mod, backward=True)
    # Only Hopper's rules take separate launches for short rows.
    assert "+" in report.config or report.backend == "portable"
    check_gradients(qkv, mask_mod=mask_mod)


@pytest.mark.gpu
def test_running_unsplit_is_logged(capfd, monkeypatch):
    monkeypatch.setenv("FOVEATE_DEBUG", "1")
    check_gradients(make_qkv("cuda"))
    assert "runs unsplit: no tile has enough work" in capfd.readouterr().err


def test_dropout_is_random_and_seeded(device):
    kept = kept_by_dropout((4, 4, 256, 256), device, 0.3).float()
    assert kept.mean().item() == pytest.approx(0.7, abs=3e-3)
    centred = kept - 0.7
    for axis in range(4):
        assert (centred * centred.roll(1, axis)).mean().abs() < 1e-3
    assert (centred * centred.mT).mean().abs() < 2e-3
    assert not torch.equal(kept_by_dropout((4, 4, 256, 256), device, 0.3).float(), kept)
    torch.manual_seed(0)
    assert torch.equal(kept_by_dropout((4, 4, 256, 256), device, 0.3).float(), kept)
    assert not kept_by_dropout((1, 1, 99, 99), device, 1.0).any()


@pytest.mark.parametrize("score_mod", [None, scores.soft_cap(2)])
@pytest.mark.parametrize(("length", "size"), [(3, 64), (150, 64), (20, 384)])
def test_dropout_in_both_passes(device, score_mod, length, size):
    qkv = make_qkv(device, 9, 8, length, 170, size, Hkv=2)
    torch.manual_seed(1)
    keep = kept_by_dropout((9, 8, length, 170), device, 0.25) / 0.75
    d_out = torch.randn_like(qkv[0])

    def run(function, dtype):
        inputs = [t.to(dtype).detach().requires_grad_() for t in qkv]
        torch.manual_seed(1)
        out, lse = function(*inputs)[:2]
        return out, lse, *torch.autograd.grad(out, inputs, d_out.to(dtype))

    reference = lambda *t: attention(*t, score_mod, dropout=keep)
    ours = run(
        lambda *t: foveate.flex_attention(
            *t, score_mod, enable_gqa=True, return_lse=True, dropout_p=0.25
        ),
        torch.bfloat16,
    )
    for results in zip(
        ours, run(reference, torch.float64), run(reference, torch.bfloat16), strict=True
    ):
        assert_close(*results, torch.bfloat16)


def saving_attention():
    policy = lambda _, op, *args, **kwargs: (
        CheckpointPolicy.MUST_SAVE
        if op.namespace == "foveate"
        else CheckpointPolicy.PREFER_RECOMPUTE
    )
    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": saving_attention},
    ],
)
def test_checkpointing_drops_the_same_weights(device, options):
    layer = lambda *t: foveate.flex_attention(*t, dropout_p=0.25) * 2
    qkv, runs = make_qkv(device), []
    for function in (layer, lambda *t: checkpoint(layer, *t, **options)):
        inputs = [t.clone().requires_grad_() for t in qkv]
        torch.manual_seed(1)
        with deterministic():
            function(*inputs).square().sum().backward()
        runs.append([t.grad for t in inputs])
    assert all(map(torch.equal, *runs))


def test_checkpointing_keeps_none_of_the_calls_tensors():
    made = []

    def layer(x):
        q, table = x + 1, x[0, :, 0] + 1
        out = foveate.flex_attention(q, q, q, lambda s, b, h, q, kv: s + table[h, kv % 8])
        made.extend(map(weakref.ref, (q, table, out)))
        return out + 1

    result = checkpoint(layer, torch.randn(1, 2, 9, 8, requires_grad=True), use_reentrant=False)
    assert result.requires_grad
    assert [tensor() for tensor in made] == [None] * 3


def test_a_change_between_the_passes_is_an_error():
    q, limit = torch.randn(1, 1, 9, 8, requires_grad=True), torch.tensor([5])
    out = foveate.flex_attention(q, q, q, mask_mod=lambda b, h, q, kv: kv < limit[b])
    limit += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_is_an_error():
    q = torch.randn(1, 1, 9, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(foveate.flex_attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


def test_only_lse_is_used(device):
    q, k, v = (t.requires_grad_() for t in make_qkv(device))
    _, aux = foveate.flex_attention(
        q, k, v, return_aux=foveate.AuxRequest(lse=True, max_scores=True)
    )
    assert not aux.max_scores.requires_grad
    d_q, d_v = torch.autograd.grad(aux.lse.sum(), (q, v))
    torch.testing.assert_close(d_q, attention(q, k, k)[0].detach() / 8, atol=2e-3, rtol=2e-2)
    assert not d_v.any()
    assert aux.lse.min() > -INF
