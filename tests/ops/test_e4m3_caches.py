"""Paged attention on e4m3 caches, and `append_to_cache`."""

import pytest
import torch

import foveate
from faults import check_fault
from foveate import masks
from paged_batches import MIXED, Batch, QuantizedBatch, explain
from reference import INF

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(("page", "form"), [(16, "heads"), (7, "numbers"), (16, "single")])
def test_prefill_and_decode_in_one_batch(device, page, form):
    QuantizedBatch(device, MIXED, page, E=128, form=form).check(mask_mod=masks.causal)


def test_functions_and_sinks_see_the_real_scores(device):
    QuantizedBatch(device, MIXED[:6], 256).check(
        mask_mod=masks.causal,
        score_mod=lambda s, b, h, q, kv: 2 * torch.tanh(s / 2) + s * s / 8,
        sinks=torch.randn(8, device=device),
        scale=0.2,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"H": 3, "Hkv": 3, "E": 31},
        {"H": 2, "E": 72, "Ev": 40},
        {"H": 12, "Hkv": 1, "E": 192, "Ev": 128, "dtype": torch.float16},
        {"H": 2, "E": 512, "Ev": 272},
        {"H": 6, "dtype": torch.float32},
    ],
    ids=str,
)
def test_heads_and_dtypes(device, options):
    QuantizedBatch(device, MIXED[:5], **options).check(mask_mod=masks.causal)


@pytest.mark.parametrize(("queries", "dtype"), [(1, torch.float16), (200, torch.bfloat16)])
def test_every_value_is_read_exactly(device, queries, dtype):
    values = torch.arange(256, device=device).to(torch.uint8).view(E4M3).float().nan_to_num(0)
    cache = values.view(2, 1, 1, 128).expand(2, 16, 1, 128).contiguous().to(E4M3)
    table = torch.tensor([[0], [1]], dtype=torch.int32, device=device)
    query = torch.zeros(2, 1, queries, 128, dtype=dtype, device=device)
    lengths = torch.ones_like(table[:, 0])
    out = foveate.paged_attention(query, cache, cache, table, lengths, key_scale=1, value_scale=1)
    assert torch.equal(out.float(), values.view(2, 1, 1, 128).expand_as(out))


def test_a_cache_of_any_strides(device):
    batch = QuantizedBatch(device, MIXED, E=128)
    batch.stored = [cache.mT.contiguous().mT for cache in batch.stored]
    batch.check(mask_mod=masks.causal)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key_scale": None}, ValueError, "key_scale is None but is needed"),
        ({"value_scale": None}, ValueError, "value_scale is None but is needed"),
        ({"key_scale": INF}, ValueError, "key_scale is inf but must be finite"),
        ({"value_scale": 0.0}, ValueError, "value_scale is 0 but must be finite, and not 0"),
        ({"key_scale": torch.ones(3)}, ValueError, r"key_scale has shape \[3\]"),
        ({"key_scale": torch.ones(2).half()}, TypeError, "key_scale is torch.float16"),
        ({"value_scale": "1"}, TypeError, "value_scale is str"),
    ],
)
def test_a_bad_scale_is_refused(change, error, message):
    batch = QuantizedBatch("cpu", MIXED[4:5])
    with pytest.raises(error, match=message):
        batch.attend(**change)
    rows, scales = torch.ones(1, 2, 64), {"key_scale": 1.0, "value_scale": 1.0} | change
    with pytest.raises(error, match=message):
        foveate.append_to_cache(rows, rows, *batch.stored, torch.tensor([0]), **scales)


def test_only_e4m3_takes_a_scale():
    batch = Batch("cpu", MIXED[4:5])
    with pytest.raises(ValueError, match="value_scale is given but must be None"):
        batch.attend(value_scale=2.0)
    with pytest.raises(TypeError, match=r"value_cache is .* like key_cache"):
        batch.attend(caches=[batch.caches[0].to(E4M3), batch.caches[1]], key_scale=1.0)


def test_a_bad_entry_of_a_scale_is_a_fault(device):
    batch = QuantizedBatch(device, MIXED[4:5], E=128)
    scales = {
        "key_scale": batch.scales[0],
        "value_scale": torch.tensor([1, torch.nan], device=device),
    }
    rows, slots = batch.query[:1, :2], torch.tensor([0], device=device)
    for name, call in {
        "paged_attention": lambda: batch.attend(mask_mod=masks.causal, **scales),
        "append_to_cache": lambda: foveate.append_to_cache(
            rows, rows, *batch.stored, slots, **scales
        ),
    }.items():
        check_fault(device, call, ValueError, "value_scale of head 1", name)


@pytest.mark.parametrize("form", ["heads", "numbers"])
def test_attention_compiles(device, form):
    batch = QuantizedBatch(device, MIXED[3:6], E=128, form=form)

    def attend(query, key_scale, value_scale):
        return foveate.paged_attention(
            *(query, *batch.stored, batch.table, batch.lengths),
            cu_seqlens_q=batch.starts,
            mask_mod=masks.causal,
            key_scale=key_scale,
            value_scale=value_scale,
        )

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(batch.query, *batch.scales), attend(batch.query, *batch.scales))


@pytest.mark.parametrize(("arch", "backend"), [("sm_90a", "hopper"), ("sm_80", "portable")])
def test_the_kernels_compile(arch, backend):
    batch = QuantizedBatch("cpu", [(300, 300)] * 20, E=128)
    report = explain(batch, arch, batch.stored, key_scales=batch.scales[0], value_scale=1.0)
    assert (report["backend"], report["serialized_matmuls"]) == (backend, False)
    assert report["spilled_bytes"] <= 128


class Appending:
    """Keys and values are parts of one tensor, and so are their caches, as servers have them."""

    def __init__(self, device, dtype=torch.bfloat16, stored=E4M3, size=64, tokens=37):
        self.rows = (torch.randn(tokens, 2, 3, size, device=device) * 100).to(dtype)
        self.rows[0, :, 0, :4] = torch.tensor([6e4, -6e4, INF, torch.nan])
        self.caches = torch.ones(9, 2, 5, 3, size, device=device).to(stored)
        self.slots = torch.randperm(45, device=device)[:tokens]
        self.slots[3::7] = -1
        self.scales = {}
        if stored == E4M3:
            by_head = torch.tensor([0.3, 7.0, 1e3], device=device)
            self.scales = {"key_scale": by_head, "value_scale": 0.75}

    def append(self):
        caches = self.caches[:, 0], self.caches[:, 1]
        foveate.append_to_cache(
            self.rows[:, 0], self.rows[:, 1], *caches, self.slots, **self.scales
        )

    def check(self, append):
        expected, rows = (t.to("cpu", torch.float32, copy=True) for t in (self.caches, self.rows))
        slots = self.slots.cpu()
        for part, scale in enumerate(self.scales.values()):
            rows[:, part] = (rows[:, part] / torch.as_tensor(scale).cpu().view(-1, 1)).clamp(
                -448, 448
            )
        slots, rows = slots[slots >= 0].long(), rows[slots >= 0]
        expected[slots // 5, :, slots % 5] = rows.to(self.caches.dtype).float()
        append()
        torch.testing.assert_close(
            self.caches.float().cpu(), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("size", [64, 21])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.bfloat16, E4M3), (torch.float32, E4M3), (torch.float16, torch.float16)],
)
def test_append_writes_its_slots_alone(device, dtype, stored, size):
    case = Appending(device, dtype, stored, size)
    case.check(case.append)


def test_append_takes_any_strides(device):
    case = Appending(device)
    case.rows, case.caches = case.rows.mT.contiguous().mT, case.caches.mT.contiguous().mT
    case.slots = case.slots.int().repeat_interleave(2)[::2]
    version = case.caches._version
    case.check(case.append)
    assert case.caches._version > version


@pytest.mark.parametrize("slot", [-2, 45, 2**40])
def test_a_slot_out_of_range_is_a_fault(device, slot):
    case = Appending(device)
    case.slots[5] = slot
    check_fault(device, case.append, ValueError, r"slots\[5\] is", "append_to_cache")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("rows", lambda t: t[1:], ValueError, r"key has shape \[36, 3, 64\] but must have"),
        ("rows", lambda t: t.double(), TypeError, "key is torch.float64"),
        ("caches", lambda t: t.half(), TypeError, "key_cache is torch.float16"),
        ("caches", lambda t: t[:1].expand_as(t), ValueError, "must not be expanded"),
        ("slots", lambda t: t.float(), TypeError, "slots is torch.float32"),
        ("slots", lambda t: t[None], ValueError, "slots has shape"),
    ],
)
def test_append_refuses_bad_input(name, change, error, message):
    case = Appending("cpu")
    setattr(case, name, change(getattr(case, name)))
    with pytest.raises(error, match=message):
        case.append()


def test_append_compiles(device):
    case = Appending(device)
    case.check(torch.compile(case.append, fullgraph=True))


@pytest.mark.gpu
def test_a_replayed_append_sees_current_values():
    case = Appending("cuda")
    case.append()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        case.append()
    case.slots.copy_(case.slots.flip(0))
    case.scales["key_scale"].mul_(3)
    case.check(graph.replay)
