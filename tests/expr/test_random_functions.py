import pytest
import torch

from foveate import _core
from foveate._record import record_mask, record_score
from random_functions import SHAPE, build, draw_mask, draw_score, eagerly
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


def test_even_the_gpu_seeds_draw_every_operation():
    cpu, used = torch.device("cpu"), set()
    for seed in range(GPU_SEEDS):
        used.update(record_mask(build(draw_mask(seed), cpu), cpu).code[::4])
        used.update(record_score(build(draw_score(seed), cpu), cpu).code[::4])
    assert {_core.OPERATIONS[op] for op in used} == set(_core.OPERATIONS)
