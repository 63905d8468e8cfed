from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from faults import check_fault
from foveate import masks
from paged_batches import MIXED, Batch, explain
from reference import INF, deterministic


@pytest.mark.parametrize("page", [1, 7, 16, 48, 96, 256])
def test_prefill_and_decode_in_one_batch(device, page):
    Batch(device, MIXED, page).check(mask_mod=masks.causal)


@pytest.mark.parametrize("queries", [1, 5, 64, 65, 200])
def test_one_length_for_all(device, queries):
    Batch(device, [(queries, keys) for keys in (3000, 259, 0, 31)], E=128).check(packed=False)


@pytest.mark.parametrize(
    "options",
    [
        {"H": 7, "Hkv": 7, "E": 31},
        {"H": 96, "Hkv": 1, "E": 192, "Ev": 128, "dtype": torch.float16},
        {"H": 2, "E": 512},
        {"H": 6, "dtype": torch.float32},
    ],
    ids=str,
)
def test_heads_and_dtypes(device, options):
    Batch(device, MIXED[:5], **options).check(mask_mod=masks.causal)


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.integers(0, 3) | st.integers(0, 270), st.integers(0, 400)),
        min_size=1,
        max_size=6,
    )
)
def test_any_lengths(device, sizes):
    Batch(device, sizes).check(mask_mod=masks.causal)


def test_functions_see_requests_and_positions(device):
    sizes = [(2, 90), (70, 70), (1, 100)]
    bias, window = torch.randn(8, 100, device=device), torch.tensor([30, 9, 77], device=device)
    ids = torch.arange(100, device=device) // 60  # As long as the requests, not as the table.
    Batch(device, sizes, page=64).check(
        score_mod=lambda s, b, h, q, kv: s + bias[h, q - kv],
        mask_mod=lambda b, h, q, kv: (kv <= q) & (q - kv < window[b]) & (ids[q] == ids[kv]),
        sinks=torch.randn(8, device=device),
        scale=0.2,
    )


def test_shared_prefixes_and_one_buffer_for_both_caches(device):
    batch = Batch(device, [(1, 200), (40, 170), (1, 96)])
    batch.table[1:, :6] = batch.table[0, :6]
    batch.caches = (
        torch.stack(batch.caches, 1).transpose(2, 3).contiguous().transpose(2, 3).unbind(1)
    )
    batch.check(mask_mod=masks.causal)


@pytest.mark.parametrize("page", [16, 7])
def test_a_request_does_not_depend_on_its_batch(device, page):
    batch = Batch(device, [(1, 5000), (20, 900), (400, 2000), (3, 77), *[(1, 300)] * 40], page)
    with deterministic():
        together = batch.attend(mask_mod=masks.causal)[0]
        for request in range(4):
            pages = -(-batch.sizes[request][1] // page)
            alone = foveate.paged_attention(
                batch.query[batch.rows(request)].transpose(0, 1)[None],
                *batch.caches,
                batch.table[request, None, :pages],
                batch.lengths[request, None],
                mask_mod=masks.causal,
            )
            assert torch.equal(alone[0].transpose(0, 1), together[batch.rows(request)])


def test_out_and_rows_of_padding(device):
    batch = Batch(device, [(1, 70), (1, 33)])
    expected = batch.attend()[0]
    batch.query = torch.cat([batch.query, torch.full_like(batch.query, torch.nan)])
    buffer = torch.full_like(batch.query, torch.nan)
    out, lse = batch.attend(out=buffer, max_query_len=1)
    assert out is buffer
    torch.testing.assert_close(out[:2], expected)
    assert not out[2:].any()
    assert (lse[2:] == -INF).all()
    with pytest.raises(ValueError, match="out aliases query"):
        batch.attend(out=batch.query)


def test_nothing_to_attend_to(device):
    batch = Batch(device, [(1, 0), (70, 0)])
    batch.caches = [cache[:0] for cache in batch.caches]
    batch.check()
    batch.table, batch.lengths, batch.starts = batch.table[:0], batch.lengths[:0], batch.starts[:1]
    assert not batch.attend()[0].any()


DAMAGE = {
    r"block_table\[0, 1\] is 1000000": lambda batch: batch.table[0, 1].fill_(10**6),
    r"block_table\[1, 0\] is -1": lambda batch: batch.table[1, 0].fill_(-1),
    r"seq_lens\[1\] is 2147483647": lambda batch: batch.lengths[1].fill_(2**31 - 1),
    r"seq_lens\[0\] is -5": lambda batch: batch.lengths[0].fill_(-5),
    r"cu_seqlens_q\[1\] is 9999": lambda batch: batch.starts[1].fill_(9999),
    r"cu_seqlens_q\[2\] is -4": lambda batch: batch.starts[2].fill_(-4),
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.parametrize("mask_mod", [None, masks.causal])
def test_bad_values_are_reported(device, message, mask_mod):
    batch = Batch(device, [(1, 64), (90, 96)])
    batch.table[:, -1] = batch.table[0, 4:] = 0  # A length that is too great finds no bad page.
    DAMAGE[message](batch)
    call = partial(batch.attend, mask_mod=mask_mod)
    check_fault(device, call, ValueError, message, "paged_attention")


def test_a_request_longer_than_its_bound_is_reported(device):
    call = partial(Batch(device, [(1, 64), (90, 96)]).attend, max_query_len=4)
    check_fault(device, call, ValueError, "request 1 has 90 .* max_query_len", "paged_attention")


@pytest.mark.parametrize("index", [lambda s, q: q, lambda s, q: (s * 99).long()])
def test_an_index_out_of_range_is_reported(device, index):
    table = torch.zeros(80, device=device)
    score_mod = lambda s, b, h, q, kv: s + table[index(s, q)]
    Batch(device, [(1, 64), (70, 80)]).attend(score_mod=score_mod, scale=1e-3)
    call = partial(Batch(device, [(1, 64), (90, 96)]).attend, score_mod=score_mod)
    check_fault(device, call, IndexError, "out of range", "paged_attention")


HIDING = {
    "window": masks.sliding_window(100),
    "by_head": lambda b, h, q, kv: (kv <= q) & (q - kv < 20 * h + b + 1),
    # Of a page of 16 or more, no corner is kept.
    "inner_pairs": lambda b, h, q, kv: (kv % 320 == 37) & (q % 7 == 3) | (kv == q),
}


@pytest.mark.parametrize(
    ("name", "page"),
    [*[(name, 16) for name in HIDING], ("window", 1), ("window", 7), ("inner_pairs", 256)],
)
@pytest.mark.parametrize("sizes", [[(1, 700)], [(1, 5000), (300, 1333), (0, 50), (9, 900)]])
def test_pages_that_the_mask_hides_may_be_freed(device, name, page, sizes):
    batch, mask_mod = Batch(device, sizes, page), HIDING[name]
    batch.check(mask_mod=mask_mod)
    expected = batch.attend(mask_mod=mask_mod)
    for request, (queries, keys) in enumerate(sizes):
        h, q, kv = (torch.arange(n, device=device) for n in (8, queries, keys))
        kept = mask_mod(request, h[:, None, None], q[:, None] + keys - queries, kv)
        seen = kv[kept.flatten(0, -2).any(0)] // page
        hidden = torch.tensor(sorted(set(range(-(-keys // page))) - set(seen.tolist()))).long()
        for cache in batch.caches:
            cache[batch.table[request, hidden].long()] = torch.nan
        batch.table[request, hidden[::2]] = -1
    assert all(map(torch.equal, batch.attend(mask_mod=mask_mod), expected))
    batch.table[len(sizes) - 1, seen[0]] = -1
    call = partial(batch.attend, mask_mod=mask_mod)
    check_fault(device, call, ValueError, rf"block_table\[\d, {seen[0]}\]", "paged_attention")


@pytest.mark.gpu
def test_a_replay_reports_its_faults():
    batch = Batch("cuda", [(1, 64), (90, 96)])
    batch.attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch.attend()
    graph.replay()
    torch.cuda.synchronize()
    foveate.raise_faults()
    batch.table[1, 2] = -3
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"block_table\[1, 2\] is -3"):
        foveate.raise_faults()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_table": torch.zeros(2, 3).long()}, TypeError, "block_table is torch.int64"),
        ({"seq_lens": torch.zeros(3).int()}, ValueError, r"seq_lens has shape \[3\]"),
        ({"seq_lens": [1, 1]}, TypeError, "seq_lens is list"),
        ({"value_cache": torch.zeros(4, 8, 2, 16)}, ValueError, "key_cache's pages, page size"),
        ({"key_cache": torch.zeros(4, 16, 2, 16).half()}, TypeError, "key_cache is torch.float16"),
        ({"query": torch.zeros(2, 3, 1, 16)}, ValueError, "divisible by"),
        ({"cu_seqlens_q": torch.zeros(3).int()}, ValueError, r"3 axes: \[tokens"),
        ({"max_query_len": 0}, ValueError, "max_query_len is 0"),
        ({"out": torch.zeros(2, 4, 1, 8)}, ValueError, "out has shape"),
        ({"mask_mod": lambda b, h, q, kv: q - kv}, TypeError, "must return torch.bool"),
        ({"mask_mod": masks.documents(torch.zeros(8))}, IndexError, "mask_mod reads"),
    ],
)
def test_bad_input(change, error, message):
    good = {
        "query": torch.zeros(2, 4, 1, 16),
        "key_cache": torch.zeros(4, 16, 2, 16),
        "value_cache": torch.zeros(4, 16, 2, 16),
        "block_table": torch.zeros(2, 3).int(),
        "seq_lens": torch.tensor([9, 2]).int(),
    }
    with pytest.raises(error, match=message):
        foveate.paged_attention(**good | change)


def test_compiled_and_not_differentiable(device):
    batch = Batch(device, MIXED[:3])
    window, buffer = torch.tensor(50, device=device), torch.empty_like(batch.query)
    attend = lambda: batch.attend(mask_mod=lambda b, h, q, kv: q - kv < window, out=buffer)
    expected = [t.clone() for t in attend()]
    buffer.zero_()
    assert all(
        map(torch.equal, torch.compile(attend, fullgraph=True, backend="aot_eager")(), expected)
    )
    assert torch.equal(buffer, expected[0])
    batch.query.requires_grad_()
    with pytest.raises(NotImplementedError, match="no derivative"):
        batch.attend()[0].sum().backward()


@pytest.mark.gpu
def test_a_replay_sees_other_lengths_and_pages():
    batch = Batch("cuda", [(1, 700), (200, 333), (30, 90)])
    batch.attend(mask_mod=masks.causal)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = batch.attend(mask_mod=masks.causal)
    batch.starts[1:3] = torch.tensor([150, 151])
    batch.lengths.copy_(batch.lengths.flip(0) - 5)
    batch.table.copy_(batch.table.flip(0))
    graph.replay()
    assert all(map(torch.equal, captured, batch.attend(mask_mod=masks.causal)))


@pytest.mark.parametrize(
    ("arch", "queries", "page", "backend"),
    [("sm_90a", 40, 16, "hopper"), ("sm_90a", 300, 256, "hopper"), ("sm_90a", 40, 7, "portable")],
)
def test_the_kernels_compile(arch, queries, page, backend):
    report = explain(Batch("cpu", [(queries, 300)] * 20, page, E=128), arch)
    assert (report["backend"], report["serialized_matmuls"], report["spilled_bytes"]) == (
        backend,
        False,
        0,
    )
    assert "<i64>" not in report["source"]
