import pytest
import torch

import foveate
from foveate import _core
from foveate._functions.record import record_mask, record_score
from random_functions import SHAPE, build, draw_mask, draw_score, eagerly, trainable_vectors
from reference import kept_by_kernel, scores_by_kernel

# Each function is a compilation on the GPU, so it gets fewer.
GPU_SEEDS, CPU_SEEDS = 48, 400
CASES = [
    *[
        (isa, range(start, CPU_SEEDS, 4))
        for isa in _core.cpu_instruction_sets()
        for start in range(4)
    ],
    *[pytest.param(None, [seed], marks=pytest.mark.gpu) for seed in range(GPU_SEEDS)],
]


@pytest.mark.parametrize(("isa", "seeds"), CASES)
def test_masks_equal_eager_pytorch(isa, seeds):
    device = "cpu" if isa else "cuda"
    for source in map(draw_mask, seeds):
        kept = kept_by_kernel(build(source, device), SHAPE, device, isa)
        assert torch.equal(kept.cpu(), eagerly(source)), source


@pytest.mark.parametrize(("isa", "seeds"), CASES)
def test_scores_match_eager_pytorch(isa, seeds):
    device, shape = "cpu" if isa else "cuda", (2, 2, 21, 37)
    q, k = (torch.randint(-4, 5, (2, 2, length, 8)) / 8 for length in shape[2:])
    tolerance = 1e-4 if isa else 4e-3  # The GPU's tanh keeps 11 bits.
    for source in map(draw_score, seeds):
        ours = scores_by_kernel(
            build(source, device), *[t.to(device, torch.bfloat16) for t in (q, k)], isa
        )
        theirs = eagerly(source, shape, q @ k.mT).float()
        assert torch.allclose(ours.cpu(), theirs, rtol=tolerance, atol=tolerance), source


@pytest.mark.parametrize(("isa", "seeds"), CASES[: len(CASES) - GPU_SEEDS // 2])
def test_derivatives_match_eager_pytorch(isa, seeds):
    """With one-hot keys, lse's gradient by the query is each weight times its score's slope."""
    device, shape = "cpu" if isa else "cuda", (2, 2, 21, 32)
    # Off the grid of the constants, at which some functions have kinks.
    q = (torch.randint(-40, 40, shape) * 2 + 1) / 64
    k = torch.eye(32).expand(1, 2, 32, 32)
    dtype, tolerance = (torch.float32, 2e-4) if isa else (torch.float16, 1e-2)
    for source in map(draw_score, seeds):
        ours = [q.to(device, dtype).requires_grad_(), trainable_vectors(device)]
        theirs = [q.clone().requires_grad_(), trainable_vectors("cpu")]
        keys = k.to(device, dtype)
        _, lse = foveate.flex_attention(
            ours[0],
            keys,
            keys,
            build(source, device, ours[1]),
            None,
            1.0,
            False,
            True,
            {"config": isa},
        )
        expected = (
            (eagerly(source, shape, theirs[0], vectors=theirs[1]) + 0 * theirs[0])
            .float()
            .logsumexp(-1)
        )
        gradients = [
            torch.autograd.grad(y.sum(), x, materialize_grads=True)
            for y, x in ((lse, ours), (expected, theirs))
        ]
        for actual, wanted in zip(*gradients, strict=True):
            assert (actual.cpu() - wanted).abs().max() <= tolerance * wanted.abs().max().clamp(
                min=1
            ), source


def test_even_the_gpu_seeds_draw_every_operation():
    cpu, used = torch.device("cpu"), set()
    for seed in range(GPU_SEEDS):
        used.update(record_mask(build(draw_mask(seed), cpu), cpu).code[::4])
        used.update(record_score(build(draw_score(seed), cpu), cpu).code[::4])
    assert {_core.OPERATIONS[op] for op in used} == set(_core.OPERATIONS)
