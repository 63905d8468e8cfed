"""Every kernel compiles, and compiles well. None of this needs a GPU."""

import re

import pytest
import torch

import foveate
from foveate import masks
from foveate._bench.workloads import gpu_workloads
from random_functions import build, draw_mask, draw_score
from reference import deterministic, make_qkv

WORKLOADS = gpu_workloads("cpu")


def explain(B, H, Hkv, L, S, E, *args, dtype=torch.bfloat16, **options):
    row = torch.empty(E, dtype=dtype)
    q, kv = row.expand(B, H, L, E), row.expand(B, Hkv, S, E)
    return foveate.explain(q, kv, kv, *args, enable_gqa=True, arch="sm_90a", **options)


@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark_kernels_neither_spill_nor_serialise(name):
    w = WORKLOADS[name]
    heads = w.q_heads if w.mask_per_head else None
    blocks = w.mask_mod and foveate.create_block_mask(
        w.mask_mod, None, heads, w.q_len, w.kv_len, "cpu", w.block_size
    )
    report = explain(
        w.batch, w.q_heads, w.kv_heads, w.q_len, w.kv_len, w.head_dim, w.score_mod, blocks
    )
    assert (report.backend, report.spilled_bytes, report.serialized_matmuls) == ("hopper", 0, False)
    assert 0 < report.registers <= 255
    assert 0 < report.shared_bytes <= 227 * 1024


@pytest.mark.parametrize(
    "name", ["causal", "softcap", "documents", "neighbourhood", "dim64", "dim256", "blocks64"]
)
def test_backward_kernels_do_not_serialise(name):
    w = WORKLOADS[name]
    report = explain(
        w.batch,
        w.q_heads,
        w.kv_heads,
        w.q_len,
        w.kv_len,
        w.head_dim,
        w.score_mod,
        mask_mod=w.mask_mod,
        backward=True,
    )
    assert not report.serialized_matmuls
    assert report.spilled_bytes <= 16  # The producer warps'.


@pytest.mark.parametrize(
    ("heads", "length", "mask_mod", "reason"),
    [
        (4, 65536, masks.causal, ""),
        (1, 2048, None, ""),
        (4, 512, masks.causal, "no tile has enough work"),
        (4, 65536, None, "all tiles have the same work"),
        (64, 8192, None, ""),
        (128, 8192, masks.causal, "scratch has no room"),
    ],
)
def test_backward_says_why_it_does_not_split(heads, length, mask_mod, reason):
    report = explain(1, heads, heads, length, length, 128, mask_mod=mask_mod, backward=True)
    assert (report.splits > 1, bool(report.why_unsplit)) == (not reason, bool(reason))
    assert reason in str(report)


@pytest.mark.parametrize(
    ("index", "on_diagonals"),
    [
        (lambda h, q, kv: (kv + h - q).clamp(-9, 9), True),
        (lambda h, q, kv: q + kv, False),
        (lambda h, q, kv: q // 2 - kv // 2, False),
        (lambda h, q, kv: h, False),
    ],
)
def test_only_a_relative_bias_is_summed_along_diagonals(index, on_diagonals):
    table = torch.zeros(600, requires_grad=True)
    score_mod = lambda s, b, h, q, kv: s + table[index(h, q, kv)]
    report = explain(1, 2, 2, 300, 300, 128, score_mod, backward=True)
    assert ("kDiagonalReads = 1" in report.source) == on_diagonals


def test_sparse_kernels_neither_spill_nor_serialise():
    reports = foveate._core.compile_sparse_kernels("sm_90a", [])
    assert {"prefill", "decode", "backward", "indexer, e4m3", "select"} <= set(reports)
    assert reports == dict.fromkeys(reports, (0, False))


def test_dropout_and_exact_sums_compile():
    score_mod = foveate.scores.relative_bias(torch.zeros(2, 9, requires_grad=True))
    with deterministic():
        reports = [
            explain(1, 2, 2, 300, 300, 64, score_mod, dropout_p=0.1, backward=b)
            for b in (False, True)
        ]
    assert all("struct Dropout" in report.source for report in reports)
    assert ".exact_sums = 1" in reports[1].source


@pytest.mark.parametrize("E", [8, 31, 96, 192, 256, 512])
@pytest.mark.parametrize("L", [1, 4096])
def test_head_sizes(E, L):
    report = explain(8, 16, 4, L, 4096, E, dtype=torch.float16)
    assert (report.spilled_bytes, report.serialized_matmuls) == (0, False)
    # Narrow heads take the tallest tile, where packing them saves a wave.
    assert report.packed_heads == (4 if L == 1 or E <= 96 else 1)
    assert (report.splits > 1) == (L == 1)


def test_narrow_backward_tiles_copy_their_rows_if_a_function_leaves_room():
    def copies(*score_mod):
        report = explain(1, 2, 2, 900, 900, 256, *score_mod, backward=True)
        assert not report.serialized_matmuls
        return re.findall(r"copied_columns = (\d+)", report.source)[:2]

    assert copies() == ["128", "128"]
    assert copies(foveate.scores.soft_cap(30))[1] == "0"


def test_the_widest_heads_take_pairs_of_warpgroups():
    report = explain(1, 2, 2, 300, 300, 512, backward=True)
    assert report.config == "dkv-64x32-s2-pair + dq-64x32-s2-pair"
    assert (report.spilled_bytes, report.serialized_matmuls) == (0, False)


@pytest.mark.parametrize(("dtype", "backward"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_pair_bias_comes_as_tiles(dtype, backward):
    bias = torch.zeros(2, 64, 64, dtype=dtype, requires_grad=True)
    score_mod = lambda s, b, h, q, kv: s + bias[h, q, kv]
    report = explain(9, 2, 2, 64, 64, 32, score_mod, backward=backward)
    assert report.source.count(f".bias_bytes = {bias.itemsize}") == 1 + backward
    assert (".owns_queries = 1" in report.source) == backward
    assert (report.spilled_bytes, report.serialized_matmuls) == (0, False)


def test_a_copy_of_a_bias_is_never_larger_than_its_memory():
    bias = torch.zeros(599).unfold(0, 300, 1)
    report = explain(1, 1, 1, 300, 300, 16, lambda s, b, h, q, kv: s + bias[q, kv])
    assert ".bias_bytes = 0" in report.source


def test_two_halves_are_no_grid():
    mask_mod = lambda b, h, q, kv: q % 2048 // 32 >= kv % 2048 // 32
    report = explain(4, 16, 16, 4096, 4096, 128, mask_mod=mask_mod)
    assert (report.grid_line, report.tile) == (0, (192, 80))


@pytest.mark.parametrize("E", [31, 127])
def test_backward_layouts_without_a_staged_output(E):
    assert explain(1, 2, 2, 300, 300, E, backward=True).config.startswith("dqkv")


@pytest.mark.parametrize("mask_mod", [None, masks.causal])
def test_clusters_are_for_calls_without_a_mask(mask_mod):
    configs = explain(4, 16, 16, 4096, 4096, 128, mask_mod=mask_mod).configs
    assert ("128x128-s2-regs-c2" in configs) == (mask_mod is None)
    if mask_mod is None:
        report = explain(1, 1, 1, 300, 300, 128, kernel_options={"config": "128x128-s2-regs-c2"})
        assert (report.spilled_bytes, report.serialized_matmuls) == (0, False)


@pytest.mark.parametrize("seed", range(4))
def test_random_functions(seed):
    score_mod, mask_mod = build(draw_score(seed), "cpu"), build(draw_mask(seed), "cpu")
    assert explain(2, 2, 2, 70, 150, 64, score_mod, mask_mod=mask_mod).registers > 0


def test_new_lengths_numbers_and_tensors_compile_nothing():
    def call(batch, length, width):
        ids = torch.arange(length) // 300
        mask_mod = lambda b, h, q, kv: (ids[q] == ids[kv]) & (q - kv < width)
        return explain(
            batch, 16, 16, length, length, 64, foveate.scores.soft_cap(width / 3), mask_mod=mask_mod
        )

    first, before = call(4, 2048, 100), foveate.stats()
    assert all(call(4 + n, 2048 + 37 * n, 100 + n).source == first.source for n in range(9))
    assert foveate.stats() == before


def test_tiles_line_up_with_scattered_blocks():
    keep = torch.ones(64, 64, dtype=torch.bool)

    def tile(mask_mod):
        return explain(4, 16, 16, 4096, 4096, 64, mask_mod=mask_mod).tile

    assert tile(lambda b, h, q, kv: keep[q // 64, kv // 64]) == (64, 64)
    assert tile(lambda b, h, q, kv: keep[q // 64, kv // 16 % 64]) == (64, 16)
    assert tile(lambda b, h, q, kv: keep[q // 128, kv // 128]) == (128, 128)
    assert tile(lambda b, h, q, kv: q // 64 >= kv // 64) == (192, 128)


@pytest.mark.parametrize(
    ("sizes", "forward", "backward"),
    [
        ((4, 16, 16, 8192, 8192, 128), "192x80-s2-smem", "dqkv-128x64-s3-relay"),
        ((1, 8, 2, 32768, 32768, 128), "192x80-s2-smem", "dqkv-128x64-s3"),
        ((32, 16, 16, 1024, 1024, 128), "128x128-s2-regs", "dqkv-128x64-s3-relay"),
        ((32, 16, 16, 512, 512, 128), "128x128-s2-regs", "dkv-128x64-s4 + dq-128x128-s2"),
        ((64, 16, 16, 256, 256, 128), "128x128-s2-regs", "dkv-128x32-s4 + dq-128x32-s4"),
        ((16, 12, 12, 1024, 1024, 64), "128x128-s2-smem", "dqkv-128x128-s3-relay"),
        ((16, 12, 12, 384, 384, 64), "128x128-s2-smem", "dkv-128x128-s4 + dq-128x128-s4"),
        ((4, 16, 16, 4096, 4096, 80), "128x128-s2-regs", "dqkv-128x64-s3-relay"),
    ],
)
def test_the_rules_follow_the_shape(sizes, forward, backward):
    configs = [explain(*sizes, mask_mod=masks.causal, backward=b).config for b in (False, True)]
    assert configs == [forward, backward]


@pytest.mark.parametrize(
    ("mask_mod", "launches"),
    [
        (masks.sliding_window(256), 2),
        (masks.sliding_window(128, causal=False), 2),
        (masks.sliding_window(1024), 1),
        # It keeps as few pairs as the first, but some in every tile.
        (lambda b, h, q, kv: (q >= kv) & ((q - kv) % 16 == 0), 1),
    ],
)
def test_a_narrow_band_has_few_keys_however_long_it_is(mask_mod, launches):
    report = explain(2, 16, 16, 8192, 8192, 128, mask_mod=mask_mod, backward=True)
    assert len(report.config.split("+")) == launches


@pytest.mark.parametrize(
    ("sizes", "mask_mod", "in_order"),
    [
        ((4, 16, 16, 8192, 8192, 128), masks.causal, True),
        ((2, 32, 8, 8192, 8192, 128), masks.causal, False),
        ((1, 4, 4, 65536, 65536, 128), masks.sliding_window(1024), False),
        ((4, 16, 16, 8192, 8192, 128), masks.documents(torch.arange(8192) // 999), False),
    ],
)
def test_a_fixed_order_is_for_launches_that_no_task_could_hold_up(sizes, mask_mod, in_order):
    with deterministic():
        report = explain(*sizes, mask_mod=mask_mod, backward=True)
    assert report.config.endswith("-relay") == in_order
    assert not report.serialized_matmuls


@pytest.mark.parametrize(
    ("sizes", "mask_mod", "stores"),
    [
        ((4, 8, 8, 8192, 8192, 256), masks.causal, True),
        ((8, 8, 4, 3000, 3000, 256), None, True),
        ((1, 8, 8, 8192, 8192, 256), masks.causal, False),  # One head to a round.
        ((2, 16, 2, 8192, 8192, 256), masks.causal, False),  # Not even one head of keys.
        ((4, 8, 8, 8192, 8192, 256), masks.sliding_window(128), False),
    ],
)
def test_wide_heads_store_their_scores_if_a_round_has_enough_work(sizes, mask_mod, stores):
    report = explain(*sizes, mask_mod=mask_mod, backward=True)
    assert report.config.startswith("dskv") == stores
    assert not report.serialized_matmuls


def test_wide_tiles_are_for_many_keys():
    wide = "128x176-s2-smem"
    assert explain(1, 32, 8, 512, 8192, 128).config == wide
    short = explain(1, 32, 8, 512, 2048, 128)
    assert short.config != wide
    assert wide in short.configs


@pytest.mark.parametrize(
    ("mask_mod", "steps"),
    [
        (masks.sliding_window(300, causal=False), 6),
        (lambda b, h, q, kv: (q - kv).abs() <= 64, 2),
        (masks.documents((torch.arange(4096) + 192) // 384, causal=False), 6),
    ],
)
def test_tiles_start_near_where_a_rows_keys_start(mask_mod, steps):
    """On the grid of 128, each of these would take a step more."""
    report = explain(4, 16, 16, 4096, 4096, 128, mask_mod=mask_mod)
    assert report.tile == (128, 64)
    assert report.partial_tiles + report.full_tiles <= 2 * steps * 64 * 32


def test_a_causal_rows_keys_end_on_the_grid():
    for mask_mod in (masks.sliding_window(300), masks.documents(torch.arange(4096) // 384)):
        assert explain(4, 16, 16, 4096, 4096, 128, mask_mod=mask_mod).tile == (128, 128)


def test_a_pin_may_have_fewer_stages_than_fit():
    pin = {"config": "dqkv-128x128-s2"}
    assert (
        explain(4, 16, 16, 999, 999, 64, backward=True, kernel_options=pin).config == pin["config"]
    )


def test_tiles_on_a_grid_are_patches():
    report = explain(8, 8, 8, 20 * 48, 20 * 48, 64, mask_mod=masks.neighbourhood((20, 48), (3, 3)))
    assert (report.grid_line, report.tile) == (48, (128, 16))
    # The three bands of lines see 9, 10 and 5 lines, and a band's three patches 7 strips of each.
    assert (report.partial_tiles, report.full_tiles) == (64 * 24 * 7, 0)


def test_integers_are_wide_only_where_they_must_be():
    def is_wide(factor):
        return explain(
            1, 1, 1, 1, 3000, 16, mask_mod=lambda b, h, q, kv: kv * factor > q
        ).wide_integers

    assert (is_wide(700_000), is_wide(720_000)) == (False, True)


def test_no_name_of_the_users_reaches_the_source():
    def secret_mask(b, h, secret_q, kv):
        return secret_q >= kv

    assert "secret" not in explain(1, 1, 1, 1, 256, 16, mask_mod=secret_mask).source


def test_bad_config_and_arch():
    with pytest.raises(ValueError, match=r"must be one of: .*128x80-s2-smem"):
        explain(1, 1, 1, 256, 256, 256, kernel_options={"config": "128x128-s2-regs"})
    with pytest.raises(ValueError, match="sm_90a"):
        foveate.explain(*make_qkv("cpu"), mask_mod=masks.causal, arch="sm_90a --help")
