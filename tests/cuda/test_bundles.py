"""Selected attention with large blocks, on Hopper's main loops."""

import pytest
import torch

import foveate
from reference import make_qkv
from selected_reference import check_selected, make_lists

# B, Hq, Hkv, groups of lists, L, S, E, block, count, and any options.
FORMS = {
    "whole_tiles": (1, 32, 2, 2, 1300, 1300, 128, 128, 3, {}),
    "two_blocks": (2, 16, 1, 1, 700, 900, 128, 64, 4, {}),
    "padded_heads": (2, 24, 2, 1, 333, 333, 128, 32, 5, {"window": 70}),
    "eight_heads": (1, 14, 2, 2, 600, 515, 64, 16, 9, {"causal": False, "window": 9}),
    "one_head": (2, 4, 2, 4, 200, 1000, 80, 48, 3, {"q_offset": 100}),
    "many_heads": (1, 48, 1, 1, 300, 700, 128, 256, 2, {"tokens_per_key": 2, "q_offset": 900}),
    "wide": (1, 16, 1, 1, 500, 500, 256, 64, 3, {}),
}


def routes(qkv, lists, **options):
    return [
        foveate.explain_selected(*qkv, lists, arch="sm_90a", backward=backward, **options)
        for backward in (False, True)
    ]


def make_form(device, name):
    B, H, Hkv, groups, L, S, E, block, count, options = FORMS[name]
    lists = make_lists(device, B, groups, L, -(-S // block), count)
    return make_qkv(device, B, H, L, S, E, Hkv=Hkv), lists, {"block_size": block, **options}


@pytest.mark.parametrize(
    ("name", "way_back"), [("whole_tiles", "choosers"), ("eight_heads", "choosers and unions")]
)
def test_they_compile(name, way_back):
    qkv, lists, options = make_form("cpu", name)
    forward, backward = routes(qkv, lists, **options)
    assert (forward.route, backward.route) == ("unions", way_back)
    assert not forward.serialized_matmuls
    assert not backward.serialized_matmuls


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    qkv, lists, options = make_form("cuda", name)
    sinks = torch.randn(qkv[0].shape[1], device="cuda")
    check_selected(qkv, lists, sinks=sinks, both_modes=True, **options)


@pytest.mark.gpu
@pytest.mark.hopper
def test_shared_keys_that_are_the_values():
    q, k, _ = make_qkv("cuda", 3, 32, 400, 400, 128, Hkv=2)
    k = k[:1]
    check_selected((q, k, k), make_lists("cuda", 3, 2, 400, 7, 3), block_size=64, both_modes=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("heads", [16, 12])
@pytest.mark.parametrize("kind", ["alike", "far"])
def test_doubtful_rows(heads, kind):
    q, k, v = make_qkv("cuda", 2, 2 * heads, 300, 300, 128, Hkv=2)
    qkv = (q, k + 3, v + 8) if kind == "alike" else (q + 6, k + 6, v)
    check_selected(qkv, make_lists("cuda", 2, 2, 300, 5, 3), block_size=64, both_modes=True)


def make_long(device, heads, agree):
    qkv = make_qkv(device, 2, 2 * heads, 2500, 3000, 128, Hkv=2)
    lists = make_lists(device, 2, 2, 2500, 24, 3)
    return qkv, lists[:, :, :1].expand_as(lists) if agree else lists


def test_a_long_call_has_both_ways_forward():
    qkv, lists = make_long("cpu", 16, False)
    found = foveate.explain_selected(*qkv, lists, block_size=128, arch="sm_90a")
    assert found.route == "unions or choosers"
    assert not found.serialized_matmuls


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("heads", "agree", "window"), [(16, False, 0), (16, True, 0), (7, False, 50)]
)
def test_long_calls_whether_neighbours_agree_or_not(heads, agree, window):
    qkv, lists = make_long("cuda", heads, agree)
    sinks = torch.randn(2 * heads, device="cuda")
    check_selected(qkv, lists, block_size=128, window=window, sinks=sinks)
