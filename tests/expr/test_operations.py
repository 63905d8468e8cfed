"""The ways to spell an operation, against eager PyTorch."""

import math

import numpy as np
import pytest
import torch

import foveate
from reference import INF, on_grid, scores_by_kernel

SHAPE = (2, 2, 9, 11)

SPELLINGS = """
torch.add(s, kv, alpha=2) + torch.sub(q, s, alpha=0.5) + torch.rsub(s, 1)
torch.mul(input=s, other=h) + s.true_divide(q + 1) + torch.div(q, 2, rounding_mode="floor")
s.where(q > kv, 3.0) + torch.where(q > kv, 1, 0) + torch.where(q == kv, 0.5, kv)
s.masked_fill(q < kv, -INF)
s.clamp_min(0) + s.clamp_max(0.1) + torch.clip(s, max=row[q]) + torch.clamp(scalar, min=s)
row[q - kv] + row[-1] + matrix[h][kv] + matrix[1, q] + matrix[..., kv][h] + matrix[h, 2:][q]
matrix[:, kv].sum() + matrix[None, h, q][0] + matrix[b, order[kv]] + row[order][q]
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
s * -2.0
s * 0
kv
1.5
""".strip().splitlines()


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
    scope = {"torch": torch, "F": torch.nn.functional, "np": np, "INF": INF}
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


def test_integers_stay_exact_past_32_bits(device):
    for factor in (3, 2**20, 2**31, 2**55):
        mask_mod = lambda b, h, q, kv, factor=factor: (q * kv * factor + kv) % 1009 < 400
        blocks = foveate.create_block_mask(mask_mod, 1, 1, 90, 90, device, 1)
        assert torch.equal(blocks.to_dense().bool(), on_grid(mask_mod, (1, 1, 90, 90), device))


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
    for additions in (4097, 10**6):
        with pytest.raises(ValueError, match="at most 4096"):
            lse_after(additions)
