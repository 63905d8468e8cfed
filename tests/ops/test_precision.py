"""`precision="fp8"`. Where it runs in 16 bits, the same bounds hold with room to spare."""

from functools import partial

import pytest
import torch

import foveate
from foveate import masks
from paged_batches import MIXED, Batch, QuantizedBatch
from reference import INF, attention, deterministic, kept_by_dropout, make_qkv

attend = partial(foveate.flex_attention, enable_gqa=True, return_lse=True, precision="fp8")


def distance(found, exact, axis=None):
    error, size = (torch.linalg.vector_norm(t, dim=axis) for t in (found - exact, exact))
    return (error / size.clamp(min=1e-300)).max().item()


def assert_near(results, exact):
    """Each row has a bound too, so that no few can be wrong."""
    assert distance(results[0], exact[0]) < 0.05
    assert distance(results[0], exact[0], -1) < 0.15
    torch.testing.assert_close(results[1].double(), exact[1], atol=0.1, rtol=0.01)


def check(qkv, score_mod=None, mask_mod=None, config=None, **options):
    results = attend(
        *qkv, score_mod, mask_mod=mask_mod, kernel_options={"config": config}, **options
    )
    assert results[0].dtype == qkv[0].dtype
    assert_near(results, attention(*[t.double() for t in qkv], score_mod, mask_mod, **options))


def capped(score, b, h, q, kv):
    return 30 * torch.tanh(score / 30)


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
def test_shapes(device, shape, mask_mod):
    check(make_qkv(device, **shape), mask_mod=mask_mod)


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
def test_functions(device, name, key_heads):
    check(make_qkv(device, 2, 8, 1088, E=128, Hkv=key_heads), *functions(device, 1088)[name])


def test_sinks_a_scale_and_the_largest_scores(device):
    qkv, options = make_qkv(device, E=128), {"sinks": torch.randn(2, device=device) + 4}
    for scale in (0.05, -0.1):
        check(qkv, scale=scale, **options)
    _, aux = attend(*qkv, return_lse=False, return_aux=foveate.AuxRequest(max_scores=True))
    exact = attention(*[t.double() for t in qkv])[2]
    torch.testing.assert_close(aux.max_scores.double(), exact, atol=0.1, rtol=0)


def test_dropout_drops_the_same_weights(device):
    qkv = make_qkv(device, L=160)
    torch.manual_seed(1)
    kept = kept_by_dropout((2, 2, 160, 160), device, 0.25)
    torch.manual_seed(1)
    results = attend(*qkv, dropout_p=0.25)
    assert_near(results, attention(*[t.double() for t in qkv], dropout=kept / 0.75))


def test_tensors_by_token_and_keys_that_the_batches_share(device):
    q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in make_qkv(device, 3, 4))
    check([q, k[:1], v[:1]])
    check([q, k[:1], v])


@pytest.mark.parametrize("score_mod", [None, capped])
def test_an_offset_of_the_keys_costs_nothing(device, score_mod):
    q, k, v = make_qkv(device, 1, 2, 600, E=128, dtype=torch.float16)
    check([q, k + (8 if score_mod else 100) * torch.randn_like(k[:, :, :1]), v], score_mod)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_any_magnitude(device, size):
    q, k, v = make_qkv(device, E=128)
    check([q * size, k / size, v * size])


@pytest.mark.parametrize("which", [0, 1, 2])
@pytest.mark.parametrize("spoiler", [0, 1e4, 1e20, INF, torch.nan])
def test_a_hidden_token_spoils_no_other_row(device, which, spoiler):
    """They include the first and the last, from which the keys' centre is estimated."""
    if device == "cpu" and which == 2 and not spoiler < INF:
        pytest.skip("in 16 bits, a value that is not finite reaches its whole tile")
    qkv, hidden = make_qkv(device, 2, 8, 1100, E=128), torch.tensor([0, 37, 500, 1099])
    keep = torch.ones(1100, dtype=torch.bool, device=device).index_fill(0, hidden.to(device), False)
    mask_mod = lambda b, h, q, kv: keep[kv]
    exact = attention(*[t.double() for t in qkv], None, mask_mod)
    qkv[which][:, :, hidden] *= spoiler
    results = attend(*qkv, mask_mod=mask_mod)
    assert_near([t[:, :, keep] for t in results], [t[:, :, keep] for t in exact])


def test_padding_may_be_most_of_the_keys(device):
    q, k, v = make_qkv(device, L=200, S=4000, E=128)
    for tensor in (k, v):
        tensor[:, :, 100:] *= 1e6
    check([q, k, v], mask_mod=lambda b, h, q, kv: kv < 100)


def test_a_large_value_counts_where_it_is_seen_and_a_small_one_too(device):
    q, k, v = make_qkv(device, 2, 8, 1100, E=128)
    v[:, :, :3] *= 1e-5
    v[:, :, 700] *= 1e5
    check([q, k, v], mask_mod=masks.causal)


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_nan_reaches_the_rows_that_see_it(device, which):
    qkv = make_qkv(device, L=300, E=128)
    qkv[which][:, :, 150, 5] = torch.nan
    reached = attend(*qkv, mask_mod=masks.causal)[0].isnan().any(-1)
    assert reached[:, :, 150 : 151 if which == 0 else 300].all()


def test_blocks_of_zeros(device):
    qkv = make_qkv(device, 2, 8, 1100, E=128)
    for tensor in qkv:
        tensor[:, :, 128:640] = 0
    qkv[0][0], qkv[1][:, 0], qkv[2][:, 1] = 0, 0, 0
    check(qkv, mask_mod=masks.causal)


@pytest.mark.parametrize("needle", [5, 70_000])
def test_a_needle_among_128k_keys(device, needle):
    """It has 38% of the weight. All values are positive, so that lost bits would add up."""
    q, k = torch.zeros(1, 1, 128, 64, device=device), torch.zeros(1, 1, 2**17, 64, device=device)
    q[..., 0], k[0, 0, needle, 0] = 8, 11.3
    q, k, v = (t.bfloat16() for t in (q, k, 1 + torch.rand_like(k)))
    out, lse = attend(q, k, v, kernel_options={"config": None})
    exact = attention(q[:, :, :1].double(), k.double(), v.double())
    assert distance(out[:, :, :1].mean(), exact[0].mean()) < 0.005
    assert_near([out[:, :, :1], lse[:, :, :1]], exact)


@pytest.mark.parametrize("offset", [0, 2, 30])
def test_gradients(device, offset):
    q, k, v = make_qkv(device, 2, 4, 300, E=128, Hkv=2, dtype=torch.float16)
    inputs, d_out = [q, k + offset * torch.randn_like(k[:, :, :1]), v], torch.randn_like(q)

    def gradients(function, dtype):
        leaves = [t.to(dtype).detach().requires_grad_() for t in inputs]
        out = function(*leaves, mask_mod=masks.causal)[0]
        return torch.autograd.grad(out, leaves, d_out.to(dtype))

    pairs = zip(gradients(attend, q.dtype), gradients(attention, torch.float64), strict=True)
    assert max(distance(*pair) for pair in pairs) < 0.07


def check_batch(batch, **options):
    results = batch.attend(precision="fp8", **options)
    for request in (r for r, (queries, keys) in enumerate(batch.sizes) if queries):
        exact = batch.expected(request, torch.float64, **options)
        assert_near([t[batch.rows(request)] for t in results], exact)


@pytest.mark.parametrize("page", [1, 16, 48])
def test_prefill_beside_decode(device, page):
    check_batch(Batch(device, [*MIXED, (140, 0), (200, 90)], page, E=128), mask_mod=masks.causal)


def test_prefill_with_functions_and_without_packing(device):
    batch = Batch(device, [(300, 300), (300, 2000)])
    options = {"mask_mod": masks.sliding_window(200), "score_mod": capped}
    check_batch(batch, **options)
    unpacked = batch.attend(False, precision="fp8", **options)
    assert torch.equal(unpacked[0], batch.attend(precision="fp8", **options)[0])


@pytest.mark.parametrize("form", ["numbers", "heads"])
def test_prefill_from_an_e4m3_cache(device, form):
    check_batch(QuantizedBatch(device, MIXED, E=128, form=form), mask_mod=masks.causal)


def test_a_request_has_the_same_bits_in_any_batch(device):
    batch = Batch(device, [(100, 700), (300, 333), (5, 90)], E=128)
    with deterministic():
        together = batch.attend(precision="fp8", mask_mod=masks.causal)[0][batch.rows(1)]
        alone = foveate.paged_attention(
            batch.query[batch.rows(1)], *batch.caches, batch.table[1:2], batch.lengths[1:2],
            cu_seqlens_q=batch.starts.new_tensor([0, 300]), mask_mod=masks.causal, precision="fp8",
        )  # fmt: skip
    assert torch.equal(together, alone)


def calls(device):
    qkv = make_qkv(device, L=256)
    table = torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device)
    offsets = torch.tensor([0, 100, 256], device=device)
    jagged = [
        torch.nested.nested_tensor_from_jagged(t[0].transpose(0, 1), offsets).transpose(1, 2)
        for t in qkv
    ]
    batch, sdpa = Batch(device, [(200, 300)]), foveate.scaled_dot_product_attention
    return [
        partial(foveate.flex_attention, *qkv),
        partial(sdpa, *qkv, is_causal=True),
        lambda **options: sdpa(*jagged, **options).values(),
        partial(foveate.block_sparse_attention, *qkv, table, block_size=128),
        lambda **options: batch.attend(**options)[0],
    ]


def test_every_call_obeys_it_as_explain_says(device):
    is_used = foveate.explain(*make_qkv(device), precision="fp8").precision == "fp8"
    for call in calls(device):
        usual, narrow = call().double(), call(precision="fp8")
        assert (0.01 < distance(narrow, usual) < 0.05) if is_used else distance(narrow, usual) == 0


@pytest.mark.parametrize("precision", ["fp7", "FP8", "", 8, torch.float8_e4m3fn])
def test_an_unknown_precision_is_refused(precision):
    for call in calls("cpu"):
        with pytest.raises(ValueError, match=r'precision is .* but must be "fp8" or None'):
            call(precision=precision)


def test_compiled_and_exported_programs_keep_it(device):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v, mask_mod=masks.causal)[0]

    qkv = tuple(make_qkv(device))
    program = torch.export.export(Attend(), qkv)
    assert "'fp8'" in program.graph_module.code
    for module in (program.module(), torch.compile(Attend(), backend="aot_eager", fullgraph=True)):
        assert torch.equal(module(*qkv), Attend()(*qkv))
