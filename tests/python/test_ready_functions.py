import copy
import dataclasses
import io
import itertools
import math
import pickle
import sys

import pytest
import torch

import foveate
from foveate import masks, scores
from reference import kept_by_kernel, make_qkv, scores_by_kernel

INT32_LIMIT = 2**31 - 1
EVERYTHING, CAUSAL = " ".join(["xxxxx"] * 5), "x.... xx... xxx.. xxxx. xxxxx"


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
        (masks.causal & ~masks.sliding_window(2), "..... ..... x.... xx... xxx.."),
        ((lambda b, h, q, kv: kv == 4) | masks.sliding_window(1), "x...x .x..x ..x.x ...xx ....x"),
        ((lambda b, h, q, kv: kv > 2) & masks.causal | masks.causal, CAUSAL),
        (masks.shifted(masks.causal, torch.tensor([-3])), "..... ..... ..... x.... xx..."),
        *[
            case
            for endless in (INT32_LIMIT, 2**62 - 1, sys.maxsize, 10**30, math.inf)
            for case in [
                (masks.sliding_window(endless, causal=False), EVERYTHING),
                (masks.shifted(masks.sliding_window(endless), -2), "..... ..... x.... xx... xxx.."),
                (masks.shifted(masks.streaming(0, endless), -2), "..... ..... x.... xx... xxx.."),
                (masks.streaming(endless, 1), CAUSAL),
                (masks.prefix_lm(endless), EVERYTHING),
            ]
        ],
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


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_an_int32_offset_near_its_limit(device, shape):
    offset = torch.full(shape, INT32_LIMIT - 1, dtype=torch.int32, device=device)
    mask_mod = masks.shifted(masks.sliding_window(INT32_LIMIT), offset)
    assert kept_by_kernel(mask_mod, (2, 1, 4, 4), device).sum(-1).tolist() == [[[4, 3, 2, 1]]] * 2
    score_mod = scores.shifted(scores.relative_bias(torch.arange(3, device=device)[None]), offset)
    zeros = torch.zeros(2, 1, 4, 8, dtype=torch.bfloat16, device=device)
    assert scores_by_kernel(score_mod, zeros, zeros).round().unique().tolist() == [2]


def test_a_prefix_is_not_rounded_to_the_dtype_of_its_length():
    mask_mod = masks.prefix_lm(torch.tensor([512.0]).bfloat16())
    assert foveate.create_block_mask(mask_mod, 1, 1, 1, 600, "cpu", 1).to_dense().sum() == 512


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("cap", [1e-40, 1e15, 3e38, math.inf])
def test_extreme_caps(device, cap, kind):
    q = torch.tensor([-3.0, 0, 0.5], device=device).bfloat16().view(1, 1, 3, 1)
    found = scores_by_kernel(scores.soft_cap(kind(cap)), q, torch.ones_like(q[:, :, :1]))
    torch.testing.assert_close(found, q.float() * (cap > 1), atol=1e-9, rtol=2e-3)


def test_a_shifted_score_decodes_the_last_rows(device):
    (q, k, v), alibi = make_qkv(device), scores.alibi(scores.alibi_slopes(2, device))
    whole = foveate.flex_attention(q, k, v, alibi)
    starts = torch.tensor([190, 50], device=device)
    rows = lambda t: torch.stack([t[0, :, 190:], t[1, :, 50:60]])
    found = foveate.flex_attention(rows(q), k, v, scores.shifted(alibi, starts))
    torch.testing.assert_close(found, rows(whole), atol=1e-2, rtol=1e-2)


class Layer(torch.nn.Module):
    """It holds every kind of ready function."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 9))
        self.scores = [
            scores.shifted(scores.relative_bias(self.table), 2),
            scores.alibi(scores.alibi_slopes(2)),
            scores.soft_cap(2),
        ]
        near = masks.neighbourhood([4, 6], [3, 3]) | masks.streaming(1, 2) | ~masks.prefix_lm(3)
        own = masks.documents(torch.arange(24) // 9) & masks.sliding_window(7)
        self.mask = masks.shifted(masks.causal, torch.tensor([0, 2])) & (near | own)

    def forward(self, x):
        return sum(foveate.flex_attention(x, x, x, f, mask_mod=self.mask) for f in self.scores)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_layer_has_its_own_tensors(duplicate):
    layer, x = Layer(), torch.randn(2, 2, 24, 8)
    clone = duplicate(layer)
    assert torch.equal(clone(x), layer(x))
    clone(x).square().sum().backward()
    assert clone.table.grad.any()
    assert layer.table.grad is None
    assert duplicate(masks.causal) is masks.causal


def test_a_layer_compiles_and_exports():
    layer, x, file = Layer(), torch.randn(2, 2, 24, 8), io.BytesIO()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert torch.equal(torch.export.load(file).module()(x), layer(x))


def test_they_can_be_made_while_compiling():
    def attend(x, ends, offset):
        own = masks.documents(cu_seqlens=ends, length=24) | masks.neighbourhood([24], [3])
        mask_mod = masks.streaming(1, 2) & own | masks.prefix_lm(offset)
        score_mod = scores.shifted(scores.alibi(x[0, :, 0, 0]), offset)
        return foveate.flex_attention(x, x, x, score_mod, mask_mod=mask_mod)

    arguments = torch.randn(2, 2, 24, 8), torch.tensor([0, 5, 24]), torch.tensor([3, 1])
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), attend(*arguments))
    with pytest.raises(ValueError, match="cu_seqlens"):
        compiled(arguments[0], torch.tensor([0, 25, 24]), arguments[2])


@pytest.mark.gpu
def test_a_graph_follows_cu_seqlens():
    ends, x = torch.tensor([0, 5, 24]).cuda(), torch.randn(1, 1, 24, 16).cuda().half()
    mask_mod, graph = masks.documents(cu_seqlens=ends, length=24), torch.cuda.CUDAGraph()
    before = foveate.flex_attention(x, x, x, mask_mod=mask_mod)
    with torch.cuda.graph(graph):
        out = foveate.flex_attention(x, x, x, mask_mod=mask_mod)
    ends[1] = 11
    graph.replay()
    assert torch.equal(out, foveate.flex_attention(x, x, x, mask_mod=mask_mod))
    assert not torch.equal(out, before)


def test_documents_follow_their_cu_seqlens(device):
    ends, x = torch.tensor([0, 5, 24], device=device), torch.randn(1, 1, 24, 16, device=device)
    mask_mod = masks.documents(cu_seqlens=ends)
    attend = lambda mask_mod: foveate.flex_attention(x, x, x, mask_mod=mask_mod)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for ends[1] in (5, 11):
        expected = attend(masks.documents((torch.arange(24, device=device) >= ends[1]).int()))
        assert torch.equal(attend(mask_mod), expected)
        assert torch.equal(compiled(mask_mod), expected)


def test_they_are_frozen_values():
    ids, grid = torch.zeros(2, 5, dtype=torch.int32), [4, 4]
    make = lambda ids: masks.documents(ids) & masks.neighbourhood(grid, [3, 3]) | masks.causal
    mask_mod = make(ids)
    assert len({mask_mod, make(ids), make(ids.clone())}) == 2
    assert masks.Shifted(masks.causal, 1) != scores.Shifted(masks.causal, 1)
    grid[0] = 9
    assert repr(mask_mod.to("meta")) == (
        "Either(first=Both(first=Documents(ids=<torch.int32 [2, 5] on meta>, causal=True), "
        "second=Neighbourhood(grid=(4, 4), window=(3, 3))), second=causal)"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        masks.sliding_window(3).size = 4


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
        (lambda: masks.sliding_window(math.nan), "size"),
        (lambda: masks.shifted(masks.causal, sys.maxsize), "q_offset"),
        (lambda: scores.shifted(scores.soft_cap(1), torch.zeros(2, 2).int()), "q_offset"),
        (lambda: masks.documents(torch.zeros(4), length=4), "length"),
        (lambda: masks.documents(cu_seqlens=torch.tensor([0, 4]), length=-1), "length"),
        (lambda: masks.documents(cu_seqlens=torch.tensor([0, 50, 10, 36])), "cu_seqlens"),
        (lambda: masks.documents(cu_seqlens=torch.tensor([0, 9, 8]), length=9), "cu_seqlens"),
        (lambda: masks.documents(cu_seqlens=torch.tensor([4, 4, 9])), "cu_seqlens"),
        (lambda: scores.soft_cap(0), "cap"),
        (lambda: scores.soft_cap(torch.zeros(())), "cap"),
        (lambda: scores.soft_cap(torch.ones(2)), "cap"),
        (lambda: scores.relative_bias(torch.zeros(2, 4)), "table"),
    ],
)
def test_bad_arguments(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: masks.sliding_window("4"), "size"),
        (lambda: masks.shifted(masks.causal, 0.5), "q_offset"),
        (lambda: masks.shifted(masks.causal, torch.zeros(2)), "q_offset"),
        (lambda: masks.shifted(3, masks.causal), "mask_mod"),
        (lambda: masks.causal & torch.ones(3), "right side of &"),
        (lambda: masks.documents(cu_seqlens=torch.zeros(2)), "cu_seqlens"),
        (lambda: masks.neighbourhood([4.5], [3]), "grid"),
    ],
)
def test_arguments_of_the_wrong_type(make, named):
    with pytest.raises(TypeError, match=named):
        make()
