import itertools

import pytest
import torch

from foveate import masks, scores
from reference import kept_by_kernel, scores_by_kernel


def picture(mask_mod, size=5, batch=0):
    kept = kept_by_kernel(mask_mod, (2, 1, size, size), "cpu")[batch, 0]
    return " ".join("".join(".x"[keep] for keep in row) for row in kept.tolist())


@pytest.mark.parametrize(
    ("mask_mod", "expected"),
    [
        (masks.causal, "x.... xx... xxx.. xxxx. xxxxx"),
        (masks.shifted(masks.causal, torch.tensor([0, 2])), "xxx.. xxxx. xxxxx xxxxx xxxxx"),
        (masks.sliding_window(2), "x.... xx... .xx.. ..xx. ...xx"),
        (masks.sliding_window(2, causal=False), "xx... xxx.. .xxx. ..xxx ...xx"),
        (masks.prefix_lm(3), "xxx.. xxx.. xxx.. xxxx. xxxxx"),
        (masks.prefix_lm(torch.tensor([4, 2])), "xx... xx... xxx.. xxxx. xxxxx"),
        (masks.streaming(1, 2), "x.... xx... xxx.. x.xx. x..xx"),
        (masks.documents(torch.tensor([7, 7, 3, 3, 3])), "x.... xx... ..x.. ..xx. ..xxx"),
        (
            masks.documents(torch.tensor([[0] * 5, [0, 1, 1, 1, 2]]), causal=False),
            "x.... .xxx. .xxx. .xxx. ....x",
        ),
        (masks.documents(torch.tensor([[0, 0, 1, 1, 1]])), "x.... xx... ..x.. ..xx. ..xxx"),
        (
            masks.documents(cu_seqlens=torch.tensor([0, 2, 2, 5]).int()),
            "x.... xx... ..x.. ..xx. ..xxx",
        ),
        (
            masks.documents(cu_seqlens=torch.tensor([0, 1, 3]), length=5),
            "x.... .x... .xx.. ...x. ...xx",
        ),
        (masks.neighbourhood([5], [3]), "xxx.. xxx.. .xxx. ..xxx ..xxx"),
    ],
)
def test_mask(mask_mod, expected):
    assert picture(mask_mod, batch=1) == expected


@pytest.mark.parametrize(("grid", "window"), [((7, 9), (3, 5)), ((3, 5, 6), (1, 3, 4))])
def test_neighbourhood(device, grid, window):
    cells = list(itertools.product(*map(range, grid)))

    def near(a, b):
        starts = [min(max(x - w // 2, 0), g - w) for x, g, w in zip(a, grid, window, strict=True)]
        return all(s <= y < s + w for s, y, w in zip(starts, b, window, strict=True))

    kept = kept_by_kernel(masks.neighbourhood(grid, window), (1, 1, len(cells), len(cells)), device)
    assert kept[0, 0].tolist() == [[near(a, b) for b in cells] for a in cells]


def test_scores():
    ones = torch.ones(1, 2, 4, 1)
    first_row = lambda score_mod: scores_by_kernel(score_mod, ones, ones)[0, 1, 0].tolist()
    assert first_row(scores.alibi(torch.tensor([9, 0.5]))) == [1, 0.5, 0, -0.5]
    assert first_row(scores.relative_bias(torch.arange(10).view(2, 5))) == [8, 7, 6, 6]
    assert first_row(scores.soft_cap(2)) == pytest.approx([0.924234] * 4)


def test_alibi_slopes():
    assert scores.alibi_slopes(8).log2().tolist() == [-1, -2, -3, -4, -5, -6, -7, -8]
    assert scores.alibi_slopes(6).log2().tolist() == [-2, -4, -6, -8, -1, -3]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: masks.sliding_window(0), "size"),
        (lambda: masks.streaming(-1, 4), "sinks"),
        (masks.documents, "one of ids and cu_seqlens"),
        (lambda: masks.documents(torch.zeros(1, 1, 1)), "ids"),
        (lambda: masks.neighbourhood((4, 4), (5, 3)), "window"),
        (lambda: masks.neighbourhood((4, 4), (3,)), "window"),
        (lambda: scores.soft_cap(0), "cap"),
        (lambda: scores.relative_bias(torch.zeros(2, 4)), "table"),
    ],
)
def test_bad_arguments(make, named):
    with pytest.raises(ValueError, match=named):
        make()
