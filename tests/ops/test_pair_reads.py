"""Functions that read a tensor by pairs, as in `bias[h, q, kv]`."""

import pytest
import torch

import foveate
from foveate import masks
from reference import INF, check, check_gradients, deterministic, make_qkv

BF16, HALF, FLOAT = torch.bfloat16, torch.float16, torch.float32


def by_head(bias):
    return lambda s, b, h, q, kv: s + bias[h, q, kv]


def by_batch(bias):
    return lambda s, b, h, q, kv: s + bias[b, 0, q, kv]


def by_both(bias):
    return lambda s, b, h, q, kv: s + bias[b % 2, h, q, kv]


def turned(bias):
    return lambda s, b, h, q, kv: s - 2 * bias[kv, q]


def both_ways(bias):
    return lambda s, b, h, q, kv: s + bias[h, q, kv] - bias[h, kv, q] / 2


def gate(bias):
    return lambda s, b, h, q, kv: (s * bias[h, q, kv].float()).tanh() * 3


# The function, the bias's shape and dtype, and the call's sizes.
BIASES = {
    "by_head": (by_head, (2, 400, 400), BF16, {"B": 5, "L": 400}),
    "odd": (by_head, (2, 197, 139), HALF, {"L": 197, "S": 139, "E": 32, "dtype": HALF}),
    "fp32": (by_head, (2, 300, 260), FLOAT, {"L": 300, "S": 260, "E": 128}),
    "fp32_odd": (turned, (131, 197), FLOAT, {"L": 197, "S": 131}),
    "windows": (by_head, (3, 49, 49), BF16, {"B": 300, "H": 3, "L": 49, "E": 32}),
    "by_batch": (by_batch, (3, 1, 200, 200), BF16, {"B": 3, "H": 6, "Hkv": 2, "E": 128}),
    "by_both": (by_both, (2, 2, 200, 200), BF16, {"B": 5}),
    "larger": (turned, (256, 264), BF16, {"B": 3, "H": 4, "Hkv": 2}),
    "both_ways": (both_ways, (2, 200, 200), BF16, {}),
    "gate": (gate, (2, 200, 200), BF16, {"E": 80}),
    "wide": (by_head, (2, 200, 200), BF16, {"E": 256}),
}


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("mask_mod", [None, lambda b, h, q, kv: kv <= q + 9 - 70 * (b % 3)])
def test_biases(device, name, mask_mod):
    make_score, shape, dtype, sizes = BIASES[name]
    qkv, bias = make_qkv(device, **sizes), torch.randn(shape, device=device).to(dtype)
    check(qkv, make_score(bias), mask_mod)
    with deterministic(mask_mod is not None):
        check_gradients([*qkv, bias], make_score, mask_mod)


@pytest.mark.parametrize("layout", ["heads_last", "shifted", "one_line", "one_entry", "unfolded"])
def test_any_strides(device, layout):
    draw = lambda *shape: torch.randn(shape, device=device).bfloat16()
    bias = {
        "heads_last": lambda: draw(200, 200, 2).permute(2, 0, 1),
        "shifted": lambda: draw(2, 200, 208)[..., 3:203],
        "one_line": lambda: draw(2, 1, 200).expand(2, 200, 200),
        "one_entry": lambda: draw(2, 200, 1).expand(2, 200, 200),
        "unfolded": lambda: draw(2, 399).unfold(1, 200, 1),
    }[layout]()
    qkv = make_qkv(device)
    check(qkv, by_head(bias))
    check_gradients([*qkv, bias], by_head)


def test_a_frozen_bias_that_hides_pairs_and_rows(device):
    bias = torch.randn(2, 200, 200, device=device)
    bias[:, :, 50:70], bias[0, 9], bias[1, 150:] = -INF, -INF, -3000
    check_gradients(make_qkv(device), lambda: by_head(bias))


def test_a_bias_beside_other_trained_tensors(device):
    def make_score(slopes, bias):
        return lambda s, b, h, q, kv: s + slopes[h] * (q - kv) / 99 + bias[q, kv]

    captured = [torch.randn(shape, device=device) for shape in (2, (200, 200))]
    check_gradients([*make_qkv(device), *captured], make_score, masks.causal)


def test_what_the_mask_hides_may_be_nan_or_missing(device):
    bias = torch.randn(2, 200, 152, device=device).bfloat16()
    mask_mod = lambda b, h, q, kv: (kv <= q) & (kv < 152)
    hidden = torch.ones_like(bias, dtype=torch.bool).triu(1)
    qkv = [t.requires_grad_() for t in make_qkv(device)]

    def run(bias):
        bias.requires_grad_()
        out = foveate.flex_attention(*qkv, by_head(bias), mask_mod=mask_mod)
        return out, *torch.autograd.grad(out, [*qkv, bias], qkv[0].detach())

    whole = torch.nn.functional.pad(bias, (0, 48))
    with deterministic():
        for found, expected in zip(
            run(bias.masked_fill(hidden, torch.nan)), run(whole), strict=True
        ):
            assert torch.equal(found, expected[..., : found.shape[-1]])


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [BF16, FLOAT])
def test_every_configuration(dtype):
    qkv, bias = make_qkv("cuda", 3, 2, 333, 280), torch.randn(2, 333, 280, device="cuda").to(dtype)
    for config in foveate.explain(*qkv, by_head(bias)).configs[::5]:
        check(qkv, by_head(bias), config=config)
