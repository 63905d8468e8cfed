"""The ways to spell an operation, against eager PyTorch."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import foveate
from reference import INF, kept_by_kernel, on_grid, scores_by_kernel

SHAPE = (2, 2, 9, 11)

SPELLINGS = """
torch.add(s, kv, alpha=2) + torch.sub(q, s, alpha=0.5) + torch.rsub(s, 1)
torch.mul(input=s, other=h) + s.true_divide(q + 1) + torch.div(q, 2, rounding_mode="floor")
s.where(q > kv, 3.0) + torch.where(q > kv, 1, 0) + torch.where(q == kv, 0.5, kv)
s.masked_fill(q < kv, -INF)
s.clamp_min(0) + s.clamp_max(0.1) + torch.clip(s, max=row[q]) + torch.clamp(scalar, min=s)
row[q - kv] + row[-1] + matrix[h][kv] + matrix[1, q] + matrix[..., kv][h] + matrix[h, 2:][q]
matrix[:, kv].sum() + matrix[None, h, q][0] + matrix[b, order[kv]] + row[order][q] + matrix[h].clone().to(s.device)[q]
scalar * s + s * scalar - scalar / (q + 1) + 2 ** s + scalar ** kv + single + (single < s)
np.float32(0.5) * s + np.int64(3) * q + torch.where(q > kv, np.float64(2), 0) + (True | (q > kv))
(q + 1) ** 0.5 + (q + 1) ** -0.5 + (q + 1.0) ** -2 + q ** 2.0 + s.square() + (q + 1) ** 1.5
7 // (q + 1) + 7 % (q + 1) + (1 << h) + (64 >> q) + (5 & q) + (5 ^ q) + (-q) // 4 + (-q) % 4
s.sign() + s.frac() + (s * 7).round(decimals=1) + torch.fix(s * 3) + (+s) + abs(s)
F.gelu(s, approximate="tanh") + F.softplus(s, beta=2, threshold=1) + F.hardtanh(s) + F.relu6(q - 2)
F.softsign(s) + F.sigmoid(s) + torch.special.expit(s) + torch.special.erf(s) + F.leaky_relu(s, 0.2)
torch.lerp(s, row[q], 0.25) + torch.hypot(s, row[kv]) + torch.logaddexp(s, row[q]) + torch.deg2rad(q)
torch.fmin(s.log(), row[q]) + s.log().nan_to_num(1.0, neginf=-3.0) + (1 / (q - kv)).isinf()
q.new_full((), 2.5, dtype=torch.float32) + s.new_zeros(()) + torch.full_like(s, 3) + s.new_tensor(0.25)
s.to(s.device) + q.to(s) + q.type_as(s) + s.to(dtype=torch.float16) + q.to(s.dtype) + s.clone()
torch.tensor(2.0, device=s.device) * s + torch.tensor(3) * q + scalar.to(s)
F.silu(halves[q]) + halves[q] * halves[kv] + halves[kv] * 0.3 + (halves[q] + 0.3)
small[q] + small[kv] + (small[q] * 2).float() + (small[q] > 200) + small[q] / 3
wide16[q].int() + wide32[kv].long() / 1e9 + eighth[q].float() + quarter[kv].float()
((xy[q] - xy[kv]) ** 2).sum(-1).sqrt() + (xy[q] - xy[kv]).norm() + xy[q] @ xy[kv] + xy[q].mean()
torch.linalg.vector_norm(xy[q] - xy[kv], 1) + xy[q].max() + xy[kv].min(-1).values + xy[q].prod(0)
xy[q].max(0).indices + (xy[q] < xy[kv]).all() + (xy[q] * xy[0]).sum() + (xy[q] + s)[1]
(order[:4] == kv.unsqueeze(-1)).any(dim=-1) + row[order[:3] + h].sum() + sum(xy[q]) + xy[q].shape[0]
torch.stack([s, row[q]]).amax(0) + (xy[q][:, None] * xy[kv]).sum((0, 1)) + xy[q].view(-1, 1).sum()
torch.sin(q * 1000.0 + kv) + torch.exp(s * 50 - 200) + torch.tanh(s * 40) + (q * 0.0).log().exp()
(1 / (-(q * 0.0) // 0.75)).clamp(-1, 1) + (1 / ((q * -0.01) // -0.75)).clamp(-2, 2)
(q / 4).to(int) + (q / 4).to(bool) + (s * 3).to(dtype=int) + (s * 5).to(tensor=q) + (s * 7).to("cpu", int, True)
(s * 3).type(torch.LongTensor) + (s * 5).type("torch.IntTensor") + (s * 7).type_as(other=q) + q.type(torch.Tensor)
torch.stack([q // 4, s]).sum() + torch.stack([small[q], kv * 100]).sum() + torch.full_like(q, 2.5, dtype=float)
(halves[None] * (s + 0.01)).sum() + (small[q].view(1) + small[:3] + kv).sum() + (small[:3] / (kv + 300)).sum()
xy[q].sum(axis=0, keepdims=True)[0] + torch.sum(input=xy[kv], dim=(), dtype=int) + torch.exp(s, out=None)
torch.linalg.norm(xy[:3] * s, 1) + torch.linalg.matrix_norm(xy[:2] - xy[q], -INF) + (xy[:2] * s).norm(1)
in_place(halves[q] * 1, s, small[kv] + 0, q * 99) + F.relu(s * 1, inplace=True) + F.dropout(s, 0.5, training=False)
torch.hypot(s * 1e30, row[q] * 1e30) / 1e30 + torch.hypot(s * 1e-30, row[q] * 1e-30).log() + torch.rsub(q, kv, alpha=2)
torch.add(q, small[kv], alpha=3) + (q + 2**40).masked_fill(q < kv, 0.5) % 7 + halves[q] * 99 // 0.1
s * -2.0
s * 0
kv
1.5
""".strip().splitlines()


def in_place(real, score, whole, position):
    kept = real.clone()
    real += score
    whole += position
    return real + kept * whole


def build(text, device):
    torch.manual_seed(0)
    tensors = {
        "row": torch.randn(11),
        "matrix": torch.randn(11, 2).T,
        "order": torch.randperm(9).repeat(2)[:11],
        "scalar": torch.tensor(1.25),
        "single": torch.tensor([0.5]),
        "halves": torch.randn(11).bfloat16(),
        "small": torch.randint(100, 255, (11,), dtype=torch.uint8),
        "wide16": torch.randint(0, 65535, (11,)).to(torch.uint16),
        "wide32": torch.randint(0, 2**32, (11,)).to(torch.uint32),
        "eighth": torch.randn(11).to(torch.float8_e4m3fn),
        "quarter": torch.randn(11).to(torch.float8_e5m2),
        "xy": torch.randn(11, 3),
    }
    scope = {"torch": torch, "F": torch.nn.functional, "np": np, "INF": INF, "in_place": in_place}
    return eval(
        f"lambda s, b, h, q, kv: {text}", scope | {n: t.to(device) for n, t in tensors.items()}
    )


@pytest.mark.parametrize("text", SPELLINGS)
def test_spelling(device, text):
    q, k = (torch.randint(-4, 5, (2, 2, length, 8)) / 8 for length in SHAPE[2:])
    scores, eager = q @ k.mT, build(text, "cpu")
    expected = [float(eager(scores[at], *map(torch.tensor, at))) for at in np.ndindex(SHAPE)]
    ours = scores_by_kernel(
        build(text, device), q.to(device, torch.bfloat16), k.to(device, torch.bfloat16)
    )
    tolerance = 2e-5 if device == "cpu" else 1e-3
    torch.testing.assert_close(
        ours.cpu(), torch.tensor(expected).view(SHAPE), rtol=tolerance, atol=tolerance
    )


def test_pytorchs_own_samples():
    program = Path(__file__).parents[1] / "operator_samples.py"
    run = subprocess.run([sys.executable, program, "--few"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert json.loads(run.stdout.splitlines()[-1])["operations that agree"] >= 130


def test_integers_stay_exact_past_32_bits(device):
    for factor in (3, 2**20, 2**31, 2**55):
        mask_mod = lambda b, h, q, kv, factor=factor: (q * kv * factor + kv) % 1009 < 400
        blocks = foveate.create_block_mask(mask_mod, 1, 1, 90, 90, device, 1)
        assert torch.equal(blocks.to_dense().bool(), on_grid(mask_mod, (1, 1, 90, 90), device))


def test_a_bound_beyond_an_integers_range_does_not_wrap():
    ids = torch.arange(9, dtype=torch.uint8)
    mask_mod = lambda b, h, q, kv: ids[q].clamp(-1, 2**40) == kv
    assert torch.equal(kept_by_kernel(mask_mod, (1, 1, 9, 9), "cpu")[0, 0], torch.eye(9).bool())


def test_one_element_does_not_narrow_a_position():
    offset = torch.tensor([255], dtype=torch.uint8)
    assert kept_by_kernel(lambda b, h, q, kv: q + offset >= 255, (1, 1, 4, 1), "cpu").all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_integers_turn_into_the_default_dtype(dtype, request):
    def mask_mod(b, h, q, kv):
        q = q * 7 + (2**8 if dtype.itemsize == 2 else 2**24)
        kinds = (
            q / 1,
            q * 1.0,
            torch.where(q > 0, q, 0.5),
            q.sqrt().floor(),
            3 / q,
            q.hypot(q * 0.0),
        )
        assert {value.dtype for value in kinds} == {dtype}
        return (torch.stack(kinds).long().sum() % 8 == kv) ^ (q > 258.9)

    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    shape = (1, 1, 40, 8)
    assert torch.equal(kept_by_kernel(mask_mod, shape, "cpu"), on_grid(mask_mod, shape, "cpu"))


def test_a_compiled_function_means_the_same():
    def score_mod(s, b, h, q, kv):
        s += (kv.double() * 2**32).to(q.dtype) >> 32
        return s

    attend = lambda x: foveate.flex_attention(x, x, x, score_mod)
    x = torch.randn(1, 1, 4, 8)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="eager")(x), attend(x))


@pytest.mark.parametrize(
    "text",
    [
        "torch.rand((), device=s.device)",
        "torch.randint(3, (9,), generator=torch.Generator())[q]",
        "torch.randn_like(s)",
        "s.sigmoid().bernoulli()",
        "s.new_zeros(()).uniform_()",
        "F.dropout(s)",
        "F.dropout(row)[q]",
        "torch.native_dropout(row, 0.5, True)[0][q]",
        "torch.distributions.Gamma(2.0, 1.0).sample()",
    ],
)
def test_random_numbers_are_refused(device, text):
    q = torch.zeros(1, 1, 4, 8, device=device)
    with pytest.raises(TypeError, match="dropout_p"):
        foveate.flex_attention(q, q, q, build(text, device))
    assert torch.rand(9).std() > 0


def test_dropout_is_left_alone_in_pytorchs_own_batched_gradients():
    x = torch.ones(99, requires_grad=True)
    y = x.clone()
    y.register_hook(lambda slope: slope * torch.native_dropout(torch.ones(99), 0.5, True)[0])
    (slopes,) = torch.autograd.grad(y, x, torch.ones(2, 99), is_grads_batched=True)
    assert slopes.unique().tolist() == [0, 2]


def _reads_what_it_overwrote(s, b, h, q, kv):
    distance = q
    distance -= kv
    return s + distance * q


def _keeps_a_position(state):
    return lambda s, b, h, q, kv: s + state.setdefault("q", q)


@pytest.mark.parametrize(
    ("score_mod", "error", "advice"),
    [
        (lambda s, b, h, q, kv: s if q > kv else -s, TypeError, "torch.where"),
        (lambda s, b, h, q, kv: s * (q > 1 and kv > 1), TypeError, r"&, \| and ~"),
        (lambda s, b, h, q, kv: s + max(q, kv), TypeError, "torch.maximum"),
        (lambda s, b, h, q, kv: math.exp(s), TypeError, "torch.exp"),
        (lambda s, b, h, q, kv: s + [1, 2][h], TypeError, "index a tensor"),
        (lambda s, b, h, q, kv: s + q.item(), TypeError, "Python number"),
        (lambda s, b, h, q, kv: torch.lgamma(s), TypeError, "lgamma is not supported"),
        (lambda s, b, h, q, kv: s.cumsum(0), TypeError, "cumsum is not supported"),
        (lambda s, b, h, q, kv: s.add_(1), TypeError, r"x = x\.add\("),
        (_reads_what_it_overwrote, TypeError, "in place under another name"),
        (lambda s, b, h, q, kv: torch.exp(s, out=torch.ones(())), TypeError, "exp with .* 'out'"),
        (lambda s, b, h, q, kv: s.norm(ord=1), TypeError, "norm with .* 'ord'"),
        (lambda s, b, h, q, kv: s.to(other=q), TypeError, "to with .* 'other'"),
        (lambda s, b, h, q, kv: s.to("int64"), RuntimeError, "device"),
        (lambda s, b, h, q, kv: s.to(complex), TypeError, "real dtype"),
        (lambda s, b, h, q, kv: s.view(torch.int32), TypeError, "not another dtype"),
        (lambda s, b, h, q, kv: s.new_ones((), requires_grad=True), TypeError, "requires_grad"),
        (lambda s, b, h, q, kv: q.add(kv, alpha=0.5), TypeError, "alpha"),
        (lambda s, b, h, q, kv: q.new_ones(2).mean(), TypeError, r"x\.float\(\)"),
        (lambda s, b, h, q, kv: torch.linalg.norm(s.new_ones(2, 2), 2), TypeError, "order 2"),
        (lambda s, b, h, q, kv: q.int().masked_fill(q > kv, -INF), ValueError, "fit torch.int32"),
        (lambda s, b, h, q, kv: s.new_ones(10**10).sum(), ValueError, "at most 4096"),
        (lambda s, b, h, q, kv: s.sum(1), IndexError, "dim"),
        (lambda s, b, h, q, kv: s + torch.ones(9)[s], TypeError, "must be an integer"),
        (lambda s, b, h, q, kv: s & q, TypeError, "parentheses"),
        (lambda s, b, h, q, kv: s + "1", TypeError, "str"),
        (lambda s, b, h, q, kv: None, TypeError, "NoneType"),
        (lambda s, b, h, q, kv: s * torch.tensor(1j), TypeError, "complex"),
        (lambda b, h, q, kv: q, TypeError, r"score_mod must be a function of \(score, b"),
        (lambda s, b, h, q, kv: s + torch.ones(3), ValueError, "one value"),
        (lambda s, b, h, q, kv: s + torch.ones(9, 5000)[q], ValueError, "index every axis"),
        (lambda s, b, h, q, kv: s + q // 0, ValueError, "by zero"),
        (lambda s, b, h, q, kv: s + q * 2**64, ValueError, "int64"),
        (lambda s, b, h, q, kv: s + torch.ones(9)[q, kv], IndexError, "too many indices"),
    ],
)
def test_what_cannot_be_recorded_says_what_to_write(score_mod, error, advice):
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(error, match=advice):
        foveate.flex_attention(q, q, q, score_mod)


def test_a_position_from_another_call_is_refused():
    q, score_mod = torch.zeros(1, 1, 4, 8), _keeps_a_position({})
    foveate.flex_attention(q, q, q, score_mod)
    with pytest.raises(TypeError, match="another call"):
        foveate.flex_attention(q, q, q, score_mod)


def test_the_limit_on_operations():
    def lse_after(additions):
        score_mod = lambda s, b, h, q, kv: sum([1.0] * additions, s)
        return foveate.flex_attention(*[torch.zeros(1, 1, 1, 8)] * 3, score_mod, return_lse=True)[1]

    assert lse_after(4096).item() == 4096
    with pytest.raises(ValueError, match="at most 4096"):
        lse_after(4097)


def test_a_runaway_function_is_stopped_at_the_limit_and_typed_once(monkeypatch):
    steps, typed, result_dtype = [], [], foveate._core.result_dtype
    count = lambda code, result: typed.extend(code) or result_dtype(code, result)
    monkeypatch.setattr(foveate._core, "result_dtype", count)

    def endless(s, b, h, q, kv):
        while s.dtype == torch.float32:
            s = s + 1
            steps.append(s)

    with pytest.raises(ValueError, match="at most 4096"):
        foveate.flex_attention(*[torch.zeros(1, 1, 1, 8)] * 3, endless)
    assert len(steps) == 4096
    assert len(typed) < 100
