"""The kernels in 8 bits, on every kind of call and on inputs that would spoil a plainer scheme."""

import pytest
import torch

import foveate
from eight_bits import assert_near, attend, capped, check, check_batch, distance
from foveate import masks
from paged_batches import MIXED, Batch, QuantizedBatch
from reference import INF, attention, deterministic, kept_by_dropout, make_qkv

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize(
    "shape",
    [
        {"L": 1100, "S": 1301, "H": 16, "Hkv": 4, "E": 128},
        {"L": 1100, "H": 8, "E": 64, "dtype": torch.float16},
        {"L": 1100, "H": 8, "Hkv": 1, "E": 256},
        {"L": 1100, "H": 8, "E": 192, "Ev": 128},
        {"L": 1100, "H": 8, "E": 72, "Ev": 136},
        {"L": 65, "S": 3000, "E": 128},
        {"L": 200, "E": 256},
        {"L": 130, "S": 1, "E": 27, "Ev": 45},
    ],
    ids=str,
)
@pytest.mark.parametrize("mask_mod", [None, masks.causal])
def test_shapes(shape, mask_mod):
    check(make_qkv("cuda", **shape), mask_mod=mask_mod)


def functions(device, length):
    ids = (torch.rand(2, length, device=device) < 0.01).cumsum(1)
    table = torch.rand(*[-(-length // 32)] * 2, device=device) < 0.3
    bias = torch.randn(8, length, length, device=device).bfloat16()
    near = lambda a, b: (a - b).abs() <= 3
    return {
        "documents": (capped, lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (kv <= q)),
        "window": (lambda s, b, h, q, kv: s - (q - kv) / 16, masks.sliding_window(300)),
        "small blocks": (None, lambda b, h, q, kv: table[q // 32, kv // 32]),
        "grid": (None, lambda b, h, q, kv: near(q // 32, kv // 32) & near(q % 32, kv % 32)),
        "pair bias": (lambda s, b, h, q, kv: s + bias[h, q, kv], None),
        "empty rows": (None, lambda b, h, q, kv: (q % 3 != 0) & (kv < q)),
        "hidden by a score": (lambda s, b, h, q, kv: s - 1e30 * (kv > q), None),
    }


@pytest.mark.parametrize("name", functions("cpu", 1))
@pytest.mark.parametrize("key_heads", [2, 8])
def test_functions(name, key_heads):
    check(make_qkv("cuda", 2, 8, 1088, E=128, Hkv=key_heads), *functions("cuda", 1088)[name])


def test_dropout_drops_the_same_weights():
    qkv = make_qkv("cuda", L=160)
    torch.manual_seed(1)
    kept = kept_by_dropout((2, 2, 160, 160), "cuda", 0.25)
    torch.manual_seed(1)
    results = attend(*qkv, dropout_p=0.25)
    assert_near(results, attention(*[t.double() for t in qkv], dropout=kept / 0.75))


def test_tensors_by_token_and_keys_that_the_batches_share():
    q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in make_qkv("cuda", 3, 4))
    check([q, k[:1], v[:1]])
    check([q, k[:1], v])


@pytest.mark.parametrize("score_mod", [None, capped])
def test_an_offset_of_the_keys_costs_nothing(score_mod):
    q, k, v = make_qkv("cuda", 1, 2, 600, E=128, dtype=torch.float16)
    check([q, k + (8 if score_mod else 100) * torch.randn_like(k[:, :, :1]), v], score_mod)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_any_magnitude(size):
    q, k, v = make_qkv("cuda", E=128)
    check([q * size, k / size, v * size])


@pytest.mark.parametrize("which", [0, 1, 2])
@pytest.mark.parametrize("spoiler", [0, 1e4, 1e20, INF, torch.nan])
def test_a_hidden_token_spoils_no_other_row(which, spoiler):
    """They include the first and the last, from which the keys' centre is estimated."""
    qkv, hidden = make_qkv("cuda", 2, 8, 1100, E=128), torch.tensor([0, 37, 500, 1099])
    keep = torch.ones(1100, dtype=torch.bool, device="cuda").index_fill(0, hidden.to("cuda"), False)
    mask_mod = lambda b, h, q, kv: keep[kv]
    exact = attention(*[t.double() for t in qkv], None, mask_mod)
    qkv[which][:, :, hidden] *= spoiler
    results = attend(*qkv, mask_mod=mask_mod)
    assert_near([t[:, :, keep] for t in results], [t[:, :, keep] for t in exact])


def test_padding_may_be_most_of_the_keys():
    q, k, v = make_qkv("cuda", L=200, S=4000, E=128)
    for tensor in (k, v):
        tensor[:, :, 100:] *= 1e6
    check([q, k, v], mask_mod=lambda b, h, q, kv: kv < 100)


def test_a_large_value_counts_where_it_is_seen_and_a_small_one_too():
    q, k, v = make_qkv("cuda", 2, 8, 1100, E=128)
    v[:, :, :3] *= 1e-5
    v[:, :, 700] *= 1e5
    check([q, k, v], mask_mod=masks.causal)


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_nan_reaches_the_rows_that_see_it(which):
    qkv = make_qkv("cuda", L=300, E=128)
    qkv[which][:, :, 150, 5] = torch.nan
    reached = attend(*qkv, mask_mod=masks.causal)[0].isnan().any(-1)
    assert reached[:, :, 150 : 151 if which == 0 else 300].all()


def test_blocks_of_zeros():
    qkv = make_qkv("cuda", 2, 8, 1100, E=128)
    for tensor in qkv:
        tensor[:, :, 128:640] = 0
    qkv[0][0], qkv[1][:, 0], qkv[2][:, 1] = 0, 0, 0
    check(qkv, mask_mod=masks.causal)


@pytest.mark.parametrize("needle", [5, 70_000])
@pytest.mark.parametrize("config", [None, "128x128-s4-smem-fp8,splits=1"])
def test_a_needle_among_128k_keys(needle, config):
    """It has 38% of the weight. All values are positive, so that lost bits would add up."""
    q, k = torch.zeros(1, 1, 128, 64, device="cuda"), torch.zeros(1, 1, 2**17, 64, device="cuda")
    q[..., 0], k[0, 0, needle, 0] = 8, 11.3
    q, k, v = (t.bfloat16() for t in (q, k, 1 + torch.rand_like(k)))
    out, lse = attend(q, k, v, kernel_options={"config": config})
    exact = attention(q[:, :, :1].double(), k.double(), v.double())
    assert distance(out[:, :, :1].mean(), exact[0].mean()) < 0.005
    assert_near([out[:, :, :1], lse[:, :, :1]], exact)


@pytest.mark.parametrize("page", [1, 16, 48])
def test_prefill_beside_decode(page):
    check_batch(Batch("cuda", [*MIXED, (140, 0), (200, 90)], page, E=128), mask_mod=masks.causal)


@pytest.mark.parametrize("form", ["numbers", "heads"])
def test_prefill_from_an_e4m3_cache(form):
    check_batch(QuantizedBatch("cuda", MIXED, E=128, form=form), mask_mod=masks.causal)


def test_a_request_has_the_same_bits_in_any_batch():
    batch = Batch("cuda", [(100, 700), (300, 333), (5, 90)], E=128)
    with deterministic():
        together = batch.attend(precision="fp8", mask_mod=masks.causal)[0][batch.rows(1)]
        alone = foveate.paged_attention(
            batch.query[batch.rows(1)], *batch.caches, batch.table[1:2], batch.lengths[1:2],
            cu_seqlens_q=batch.starts.new_tensor([0, 300]), mask_mod=masks.causal, precision="fp8",
        )  # fmt: skip
    assert torch.equal(together, alone)
