"""How near `precision="fp8"` must come."""

from functools import partial

import torch

import foveate
from reference import attention

attend = partial(foveate.flex_attention, enable_gqa=True, return_lse=True, precision="fp8")


def distance(found, exact, axis=None):
    error, size = (torch.linalg.vector_norm(t, dim=axis) for t in (found - exact, exact))
    return (error / size.clamp(min=1e-300)).max().item()


def assert_near(results, exact):
    """Each row has a bound too, so that no few can be wrong."""
    assert distance(results[0], exact[0]) < 0.05
    assert distance(results[0], exact[0], -1) < 0.15
    torch.testing.assert_close(results[1].double(), exact[1], atol=0.1, rtol=0.01)


def check(qkv, score_mod=None, mask_mod=None, **options):
    results = attend(*qkv, score_mod, mask_mod=mask_mod, **options)
    assert results[0].dtype == qkv[0].dtype
    assert_near(results, attention(*[t.double() for t in qkv], score_mod, mask_mod, **options))


def capped(score, b, h, q, kv):
    return 30 * torch.tanh(score / 30)


def check_batch(batch, **options):
    results = batch.attend(precision="fp8", **options)
    for request in (r for r, (queries, keys) in enumerate(batch.sizes) if queries):
        exact = batch.expected(request, torch.float64, **options)
        assert_near([t[batch.rows(request)] for t in results], exact)
