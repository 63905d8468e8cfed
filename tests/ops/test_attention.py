import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from foveate import masks
from reference import INF, check, make_qkv

SHAPES = {
    "one_token": {"L": 1},
    "ragged": {"L": 333, "S": 471},
    "many_tiles": {"B": 3, "H": 16, "L": 390, "E": 128},
    "decode": {"H": 12, "Hkv": 2, "L": 1, "S": 3001, "E": 128},
    "speculative_decode": {"H": 16, "Hkv": 2, "L": 5, "S": 700, "E": 128},
    "more_heads_than_a_tile": {"H": 96, "Hkv": 1, "L": 1, "S": 300},
    "head_1": {"E": 1},
    "head_31": {"B": 9, "H": 8, "E": 31},
    "head_72": {"B": 9, "H": 8, "E": 72},
    "head_96_half": {"B": 9, "H": 8, "E": 96, "dtype": torch.float16},
    "head_192_128": {"B": 9, "H": 8, "E": 192, "Ev": 128},
    "head_40_250": {"B": 9, "H": 8, "E": 40, "Ev": 250},
    "head_256": {"B": 9, "H": 8, "E": 256},
    "head_256_decode": {"H": 8, "Hkv": 2, "L": 1, "S": 999, "E": 256},
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(device, name):
    q, k, v = make_qkv(device, **SHAPES[name])
    check([q, k, v])
    check([q, k, v], mask_mod=masks.shifted(masks.causal, k.shape[2] - q.shape[2]), max_scores=True)


@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 3), st.integers(1, 400), st.integers(1, 600)),
    group=st.sampled_from([1, 2, 7]),
    window=st.integers(1, 400),
    offset=st.integers(-100, 400),
)
def test_any_lengths(device, sizes, group, window, offset):
    B, Hkv, L, S = sizes
    qkv = make_qkv(device, B, Hkv * group, L, S, Hkv=Hkv)
    check(qkv, mask_mod=lambda b, h, q, kv: (q + offset - kv).abs() < window + 40 * h + b)


@pytest.mark.parametrize("shape", ["ragged", "many_tiles", "speculative_decode"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sinks(device, shape, dtype):
    qkv = make_qkv(device, **SHAPES[shape])
    sinks = (torch.randn(qkv[0].shape[1], 2, device=device) * 3 + 4).to(dtype)[:, 0]
    sinks[0] = -INF
    check(qkv, mask_mod=lambda b, h, q, kv: q != 3, sinks=sinks)


def test_functions_see_the_query_head_when_heads_share_a_tile(device):
    bias = torch.randn(16, 700, device=device)
    qkv = make_qkv(device, **SHAPES["speculative_decode"])
    check(qkv, lambda s, b, h, q, kv: s + bias[h, kv], lambda b, h, q, kv: kv < 40 * h + q)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-20, 4.0])
def test_scale(device, scale):
    check(make_qkv(device), mask_mod=masks.causal, scale=scale, max_scores=True)


@pytest.mark.parametrize("slope", [-3.0, -0.2, -0.02, 0.02, 3.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_maximum_that_keeps_moving(device, slope, dtype):
    qkv = make_qkv(device, 4, 8, 260, 900, dtype=dtype)
    check(qkv, lambda s, b, h, q, kv: s + slope * kv)


def test_scores_at_the_lowest_float(device):
    lowest = torch.finfo(torch.float32).min
    q, k, v = make_qkv(device, S=300)
    out = foveate.flex_attention(q, k, v, lambda s, b, h, q, kv: s + torch.where(kv < q, 0, lowest))
    torch.testing.assert_close(out[:, :, 0], v.float().mean(2).to(v.dtype), atol=4e-3, rtol=1e-2)
    torch.testing.assert_close(out[:, :, 1], v[:, :, 0])


def test_a_masked_nan_score_reaches_nothing_and_a_kept_one_only_its_row(device):
    qkv = make_qkv(device)
    check(qkv, lambda s, b, h, q, kv: s + (q - kv + 0.5).log(), masks.causal)
    out = foveate.flex_attention(
        *qkv, lambda s, b, h, q, kv: torch.where((q == 7) & (kv == 150), torch.nan, s)
    )
    assert out.isnan().any(-1).any(0).any(0).nonzero().flatten().tolist() == [7]


LAYOUTS = {
    "heads_inside": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "batch_inside": lambda t: t.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3),
    "columns_first": lambda t: t.mT.contiguous().mT,
    "odd_offset": lambda t: torch.cat([t[..., :3], t], -1)[..., 3:],
    "one_batch": lambda t: t[:1].expand_as(t),
    "one_row": lambda t: t[:, :, :1].expand_as(t),
    "nan_beyond": lambda t: torch.nn.functional.pad(t, (0, 8, 0, 99), value=torch.nan)[
        :, :, :-99, :-8
    ],
    "negated_lazily": lambda t: t._neg_view(),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("length", [3, 150])
def test_layout(device, name, length):
    qkv = [LAYOUTS[name](t) for t in make_qkv(device, 9, 8, length, 150, E=40)]
    before = [t.clone() for t in qkv]
    check(qkv, mask_mod=lambda b, h, q, kv: kv <= q + 70)
    assert all(map(torch.equal, qkv, before))
    if name.endswith("inside"):
        assert foveate.flex_attention(*qkv).stride() == qkv[0].stride()


@pytest.mark.parametrize("name", LAYOUTS)
def test_asking_for_lse_changes_nothing_else(device, name):
    """Without it, the binding takes a shorter way."""
    qkv = [LAYOUTS[name](t) for t in make_qkv(device, 2, 3, 5, E=16)]
    out, _ = foveate.flex_attention(*qkv, mask_mod=foveate.masks.causal, return_lse=True)
    alone = foveate.flex_attention(*qkv, mask_mod=foveate.masks.causal)
    torch.testing.assert_close(alone, out, rtol=0, atol=0, check_stride=True)


def test_one_batch_of_keys_for_all_queries(device):
    q, k, v = make_qkv(device, B=3)
    check([q, k[:1], v[:1]], mask_mod=lambda b, h, q, kv: kv > 50 * b)
    check([q, k, v[:1]])


@pytest.mark.parametrize(
    "sizes", [{"B": 0}, {"H": 0}, {"L": 0, "S": 5}, {"S": 0}, {"B": 40, "S": 0}], ids=str
)
def test_empty_inputs(device, sizes):
    q, k, v = make_qkv(device, **sizes)
    ids = torch.zeros(k.shape[2], device=device)
    out, lse = foveate.flex_attention(
        q, k, v, mask_mod=lambda b, h, q, kv: ids[kv] == 0, return_lse=True
    )
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:3], -INF, device=device))


def test_a_call_sees_current_values(device):
    start, state = torch.tensor([0, 0], device=device), {"width": 5}
    on_host = torch.tensor(0)
    mask_mod = lambda b, h, q, kv: (q - kv < state["width"] + on_host) & (kv >= start[b])
    qkv = make_qkv(device, L=400)
    for change in (
        lambda: None,
        lambda: state.update(width=290),
        lambda: start.data.add_(150),
        lambda: on_host.sub_(200),
    ):
        change()
        check(qkv, mask_mod=mask_mod)


def test_results_repeat_bitwise_across_threads(device):
    qkv = make_qkv(device, 4, 8, 500)
    call = lambda width: foveate.flex_attention(*qkv, mask_mod=masks.sliding_window(width))
    expected, same = {width: call(width) for width in (50, 150, 250, 350)}, []

    def repeat(width):
        same.extend(torch.equal(call(width), expected[width]) for _ in range(5))

    threads = [threading.Thread(target=repeat, args=[width]) for width in expected]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 20


def test_autocast(device):
    q, k, v = make_qkv(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = foveate.flex_attention(q, k.half(), v)
    assert torch.equal(out, foveate.flex_attention(q.bfloat16(), k.half().bfloat16(), v.bfloat16()))


def test_explain_counts_tiles(device):
    report = foveate.explain(*make_qkv(device, 9, 8, 1024), mask_mod=masks.causal)
    rows, columns = (-(-1024 // size) for size in report.tile)
    assert report.backend in {"cpu": ["cpu"], "cuda": ["hopper", "portable"]}[device]
    assert report.config in report.configs
    assert report.config in str(report)
    assert report.full_tiles + report.partial_tiles + report.empty_tiles == 72 * rows * columns
    assert 0 < report.partial_tiles < report.full_tiles
    assert "op::LessEqual" in report.source
