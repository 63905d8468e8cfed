"""Dense MLA decode, DeepSeek V4's cache, and a second cache under the same softmax."""

import pytest
import torch

import foveate
from faults import check_fault
from foveate import masks
from foveate.compat import flash_mla
from paged_batches import Batch
from reference import INF, deterministic
from sparse_reference import compare, dequantize, sparse_mla


class Requests(Batch):
    def __init__(self, device, lengths, queries=1, page=64, H=16, G=1, D=576, **options):
        super().__init__(device, [(queries, keys) for keys in lengths], page, H, G, D, 1, **options)
        self.q = self.query.unflatten(0, (len(lengths), queries))

    def attend(self, packed=True, mask_mod=None, scale=None, sinks=None):
        rest = self.caches[0], self.table, self.lengths, scale
        results = foveate.mla_decode(self.q, *rest, causal=mask_mod is not None, sinks=sinks)
        return [t.flatten(0, 1) for t in results]

    def expected(self, request, dtype, mask_mod=None, scale=None, sinks=None):
        queries, keys = self.sizes[request]
        q, kv = self.q[request].to(dtype), self.caches[0][self.slots(request)].to(dtype)
        indices = torch.arange(keys + 1, device=q.device).expand(1, queries, -1)
        rules = {"causal": mask_mod is not None, "q_offset": keys - queries}
        return [t[0] for t in sparse_mla(q[None], kv[None], indices, scale, sinks, **rules)]


UNEVEN = [1, 1500, 0, 65, 64, 2, 700, 129]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"queries": 2, "H": 128, "page": 16},
        {"queries": 5, "H": 20, "page": 7, "dtype": torch.float16},
        {"queries": 3, "H": 6, "G": 3, "page": 1, "D": 512},
        {"queries": 2, "H": 3, "dtype": torch.float32},
    ],
    ids=str,
)
def test_uneven_requests(device, options):
    requests = Requests(device, UNEVEN, **options)
    requests.check(mask_mod=masks.causal)
    requests.check()


@pytest.mark.parametrize("lengths", [[0], [5000], [*range(0, 300, 2)]], ids=len)
def test_one_request_or_many(device, lengths):
    Requests(device, lengths, queries=2, H=4).check(mask_mod=masks.causal)


@pytest.mark.parametrize("scale", [0.03, -0.03])
def test_sinks_and_a_scale(device, scale):
    sinks = torch.randn(16, device=device) + 4
    Requests(device, [900, 1, 70], 2).check(mask_mod=masks.causal, sinks=sinks, scale=scale)


def test_more_queries_than_a_step_has_keys(device):
    Requests(device, [200, 30], queries=70, H=1).check(mask_mod=masks.causal)


def test_a_requests_bits_do_not_depend_on_the_batch(device):
    requests = Requests(device, UNEVEN, queries=2)
    with deterministic():
        requests.check(mask_mod=masks.causal)
        together = requests.attend(mask_mod=masks.causal)[0]
        q, table, lengths = (t[1:2] for t in (requests.q, requests.table, requests.lengths))
        alone = foveate.mla_decode(q, requests.caches[0], table, lengths)[0]
    assert torch.equal(together[requests.rows(1)], alone[0])


def test_a_bad_page_or_length_is_a_fault(device):
    requests = Requests(device, [100, 200])
    requests.table[1, 3] = 10
    check_fault(device, requests.attend, ValueError, r"block_table\[1, 3\] is 10", "mla_decode")
    requests.lengths[1] = -1
    check_fault(device, requests.attend, ValueError, r"seq_lens\[1\] is -1", "mla_decode")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda t: t[..., :64], ValueError, "must be 576 or 512"),
        ("q", lambda t: t.half(), TypeError, "cache is torch.bfloat16"),
        ("q", lambda t: t[:1], ValueError, "block_table has shape"),
        ("lengths", lambda t: t.long(), TypeError, "seq_lens is torch.int64"),
    ],
)
def test_bad_input_is_refused(name, change, error, message):
    requests = Requests("cpu", [10, 20])
    setattr(requests, name, change(getattr(requests, name)))
    with pytest.raises(error, match=message):
        requests.attend()


@pytest.mark.gpu
def test_a_replay_sees_current_lengths():
    requests = Requests("cuda", UNEVEN)
    requests.attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = requests.attend()
    requests.table.copy_(requests.table.flip(0))
    requests.lengths.copy_(requests.lengths.flip(0) // 2)
    graph.replay()
    assert all(map(torch.equal, captured, requests.attend()))


def test_flash_mlas_dense_form(device):
    requests = Requests(device, [100, 0, 1], queries=2)
    out, lse = (t.unflatten(0, (3, 2)) for t in requests.attend(mask_mod=masks.causal))
    arguments = requests.q, requests.caches[0], requests.table, requests.lengths, 512, None
    found = flash_mla.flash_mla_with_kvcache(*arguments, causal=True, out=(room := out * 0))
    assert found[0] is room
    assert torch.equal(room, out)
    assert torch.equal(found[1], lse.masked_fill(lse == -INF, INF).mT)


def make_cache(device, form, pages, page, padding=0):
    """It and its real rows. Its last row is NaN."""
    size = 576 if form == "v3" else 512
    rows = torch.randn(pages, page, 1, size, device=device).bfloat16()
    rows[-1, -1] = torch.nan
    if form == "bf16":
        return rows, rows.flatten(0, 1)
    if form == "v3":
        cache = foveate.quantize_mla_cache(rows)
        return cache, dequantize(cache).flatten(0, 1)
    exponents = torch.randint(119, 123, (pages, page, 1, 8), device=device, dtype=torch.uint8)
    latent, rotary = (rows[..., :448].float() * 64).to(torch.float8_e4m3fn), rows[..., 448:]
    scales = 2 ** (exponents[..., :7].float() - 127)
    real = torch.cat([(latent.float() * scales.repeat_interleave(64, -1)).bfloat16(), rotary], -1)
    stored = torch.cat([latent.view(torch.uint8), rotary.contiguous().view(torch.uint8)], -1)
    parts = stored.flatten(1), exponents.flatten(1), exponents.new_zeros(pages, padding)
    return torch.cat(parts, 1)[:, : page * 584].view(pages, page, 1, 584), real.flatten(0, 1)


def make_list(rows, B, topk):
    """Indices without the last row, lengths, and the indices with -1 where they do not count."""
    indices = torch.randint(-2, len(rows) + 2, (B, 2, topk), device=rows.device).int()
    indices[indices == len(rows) - 1] = -1
    lengths = torch.tensor([topk, 0, topk // 3], device=rows.device).int()[:B]
    counts = torch.arange(topk, device=rows.device) < lengths[:, None, None]
    return indices, lengths, indices.where(counts & (indices < len(rows)), -1)


@pytest.mark.parametrize(("H", "page", "padding"), [(64, 61, 0), (128, 2, 560), (5, 1, 3)])
def test_v4s_cache(device, H, page, padding):
    cache, rows = make_cache(device, "v4", 9, page, padding)
    indices, lengths, used = make_list(rows, 3, 300)
    compare(
        lambda q: foveate.sparse_mla_decode(q, cache, indices, topk_length=lengths),
        lambda q: sparse_mla(q, rows.expand(3, -1, -1, -1).to(q.dtype), used, causal=False),
        [torch.randn(3, 2, H, 512, device=device).bfloat16()],
        backward=False,
        both_modes=True,
    )


@pytest.mark.parametrize(("form", "H"), [("v4", 64), ("v4", 128), ("v3", 64), ("bf16", 16)])
def test_two_caches_share_a_softmax(device, form, H):
    (cache, rows), (extra, more) = make_cache(device, form, 3, 64), make_cache(device, form, 70, 3)
    indices, lengths, used = make_list(rows, 3, 100)
    extra_indices, extra_lengths, also = (t.flip(0) for t in make_list(more, 3, 333))
    joined = torch.cat([used, (also + len(rows)).where(also >= 0, -1)], -1)
    sinks = torch.randn(H, device=device)

    def ours(q):
        out, lse = flash_mla.flash_mla_with_kvcache(
            *(q, cache, None, None, 512, None),
            is_fp8_kvcache=form != "bf16",
            indices=indices,
            attn_sink=sinks,
            extra_k_cache=extra,
            extra_indices_in_kvcache=extra_indices,
            topk_length=lengths,
            extra_topk_length=extra_lengths,
        )
        return out, lse.masked_fill(lse == INF, -INF).mT

    def reference(q):
        keys = torch.cat([rows, more]).expand(3, -1, -1, -1).to(q.dtype)
        return sparse_mla(q, keys, joined, sinks=sinks, causal=False)

    q = torch.randn(3, 2, H, rows.shape[-1], device=device).bfloat16()
    compare(ours, reference, [q], backward=False)


@pytest.mark.gpu
def test_v4s_caches_on_the_portable_path(monkeypatch):
    monkeypatch.setenv("FOVEATE_PORTABLE", "1")
    test_two_caches_share_a_softmax("cuda", "v4", 64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"extra_indices": None}, TypeError, "extra_indices is NoneType"),
        ({"extra_cache": None}, ValueError, "extra_cache is None"),
        ({"extra_cache": torch.zeros(1, 1, 1, 656).byte()}, ValueError, "1, 584., like cache"),
        ({"extra_cache": torch.zeros(1, 1, 1, 512)}, TypeError, "extra_cache is torch.float32"),
        ({"extra_indices": torch.zeros(2, 2, 4).int()}, ValueError, "extra_indices has shape"),
        ({"extra_topk_length": torch.zeros(1)}, TypeError, "extra_topk_length is torch.float32"),
    ],
)
def test_a_bad_second_cache_is_refused(change, error, message):
    cache, rows = make_cache("cpu", "v4", 2, 4)
    indices, q = make_list(rows, 1, 4)[0], torch.zeros(1, 2, 4, 512).bfloat16()
    extra = {"extra_cache": cache, "extra_indices": indices} | change
    with pytest.raises(error, match=message):
        foveate.sparse_mla_decode(q, cache, indices, **extra)
