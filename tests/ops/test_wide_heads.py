"""Heads whose results exceed one warpgroup's registers."""

import pytest
import torch

from foveate import masks, scores
from reference import check, check_gradients, deterministic, make_qkv

pytestmark = pytest.mark.gpu

SIZES = [(512, 512), (320, 320), (384, 64), (72, 500), (499, 257), (256, 256), (192, 192)]


@pytest.mark.parametrize(("E", "Ev"), SIZES)
@pytest.mark.parametrize(("L", "S"), [(3, 700), (333, 271)])
def test_sizes(E, Ev, L, S):
    qkv = make_qkv("cuda", 3, 16, L, S, E, Hkv=4, Ev=Ev)
    mask_mod = masks.shifted(masks.causal, S - L)
    check(qkv, mask_mod=mask_mod)
    check_gradients(qkv, mask_mod=mask_mod)


@pytest.mark.parametrize("E", [256, 512])
def test_few_heads_of_keys_are_split(E):
    qkv = make_qkv("cuda", 1, 8, 1500, E=E, Hkv=1, dtype=torch.float16)
    with deterministic():
        check_gradients(qkv, mask_mod=masks.causal)


@pytest.mark.parametrize("E", [256, 512])
def test_functions_with_trained_tensors(E):
    def make_score(table, sinks):
        cap, relative = scores.soft_cap(5), scores.relative_bias(table)
        return lambda s, *at: relative(cap(s, *at), *at)

    captured = [torch.randn(shape, device="cuda") for shape in ((2, 41), 2)]
    check_gradients(
        [*make_qkv("cuda", L=300, E=E), *captured],
        make_score,
        masks.sliding_window(99, causal=False),
        last_is_sinks=True,
    )
