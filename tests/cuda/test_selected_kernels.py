"""The portable kernels of selected attention compile and fit, whatever the GPU and the sizes."""

import pytest
import torch

import foveate


def explained(arch, H, E, Ev, dtype=torch.bfloat16, **options):
    """Without `Ev`, the keys are the values."""
    query, key = torch.empty(1, H, 1, E, dtype=dtype), torch.empty(1, 1, 4096, E, dtype=dtype)
    value = key.new_empty(1, 1, 4096, Ev) if Ev else key
    indices = torch.empty(1, 1, 1, 512, dtype=torch.int32)
    return foveate.explain_selected(query, key, value, indices, block_size=4, arch=arch, **options)


@pytest.mark.parametrize(
    ("arch", "sizes", "backward"),
    [
        ("sm_80", (12, 256, 256), False),
        ("sm_86", (64, 512, 512), True),
        ("sm_90a", (3, 72, None, torch.float32), True),
    ],
    ids=str,
)
def test_the_gather_compiles(arch, sizes, backward):
    found = explained(arch, *sizes, backward=backward)
    assert (found.backend, found.route, found.spilled_bytes) == ("portable", "gather", 0)
    assert found.shared_bytes <= 99 << 10
    assert (found.splits > 1) != backward


def test_all_keys_are_dense_work():
    query = torch.empty(1, 2, 9, 16)
    found = foveate.explain_selected(query, query, query, None)
    assert (found.backend, found.route) == ("cpu", "dense")
