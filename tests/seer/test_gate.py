import math

import pytest
import torch

from foveate import seer
from reference import make_qkv


def gate_by_loops(gate, query, key, normalize=torch.softmax):
    """In fp64, with the rotary embedding as a product of complex numbers."""
    size, half = gate.block_size, gate.gate_dim // 2
    q_blocks, k_blocks = query.double().split(size, 2), key.double().split(size, 2)
    frequencies = gate.rope_theta ** -(torch.arange(half).double() / half)

    def embed(pooled, weight, block):
        pooled = pooled.repeat_interleave(len(weight) // pooled.shape[1], 1)
        projected = torch.einsum("bhd,hdg->bhg", pooled.cpu(), weight.double().cpu())
        turned = torch.complex(*projected.split(half, -1)) * (1j * block * size * frequencies).exp()
        return turned.repeat_interleave(gate.q_heads // len(weight), 1)

    keys = [
        embed(torch.cat([k.amax(2), k.amin(2), k.mean(2)], -1), gate.key_weight, at)
        for at, k in enumerate(k_blocks)
    ]
    scores = torch.zeros(len(query), gate.q_heads, len(q_blocks), len(keys))
    for row, q in enumerate(q_blocks):
        own = row + len(keys) - len(q_blocks)
        q = embed(q.mean(2), gate.query_weight, own)
        logits = torch.stack([(q * k.conj()).real.sum(-1) for k in keys[: own + 1]], -1)
        scores[:, :, row, : own + 1] = normalize(logits / math.sqrt(gate.gate_dim), -1)
    return scores


@pytest.mark.parametrize(("L", "S"), [(96, 96), (101, 101), (5, 5), (37, 101), (1, 70), (3, 70)])
@pytest.mark.parametrize("shared_keys", [True, False])
def test_scores(device, L, S, shared_keys):
    options = {"gate_dim": 12, "block_size": 16, "rope_theta": 500, "shared_keys": shared_keys}
    gate = seer.AttentionGate(6, 2, 8, **options).to(device)
    q, k, _ = (5 * t for t in make_qkv(device, 2, 6, L, S, 8, Hkv=2, dtype=torch.float32))
    for key in (k, k[:1]):
        torch.testing.assert_close(gate(q, key).cpu(), gate_by_loops(gate, q, key))
    with torch.no_grad():
        torch.testing.assert_close(gate(q, k).cpu(), gate_by_loops(gate, q, k))


def test_any_mix_of_dtypes_gives_fp32_scores(device):
    gate = seer.AttentionGate(2, 2, 64).to(device)
    q, k, _ = make_qkv(device)
    expected = gate(q.float(), k.float())
    with torch.autocast(device, torch.bfloat16):
        results = [gate(q, k)]
    results += [gate(q, k), gate.bfloat16()(q, k), gate(q.float(), k.float())]
    for scores in results:
        torch.testing.assert_close(scores, expected, atol=3e-3, rtol=0)


def test_empty_inputs():
    gate = seer.AttentionGate(2, 1, 64)
    assert gate(*make_qkv("cpu", L=0, Hkv=1)[:2]).shape == (2, 2, 0, 0)
    assert gate(*make_qkv("cpu", B=0, Hkv=1)[:2]).shape == (0, 2, 4, 4)


def test_a_gate_learns_to_find_the_block_that_matters(device):
    def draw():
        """In each sequence, one early block of keys points the way of all queries."""
        q, k, v = make_qkv(device, 16, 1, 128, E=16, dtype=torch.float32)
        needle = torch.randint(4, (16,), device=device)
        k.view(16, 8, 16, 16)[torch.arange(16), needle, :, 0] += 5
        q[..., 0] += 5
        return q.bfloat16(), k.bfloat16(), v.bfloat16(), needle

    gate = seer.AttentionGate(1, 1, 16, gate_dim=32, block_size=16).to(device)
    optimizer = torch.optim.Adam(gate.parameters(), 0.01)
    for _ in range(60):
        q, k, v, _ = draw()
        targets = seer.attention_with_targets(q, k, v, block_size=16)[1]
        optimizer.zero_grad()
        seer.distillation_loss(gate(q, k), targets).backward()
        optimizer.step()
    q, k, _, needle = draw()
    assert torch.equal(gate(q, k)[:, 0, -1].argmax(-1), needle)


def test_the_loss_is_the_kl_divergence():
    scores = torch.tensor([[1.0, 0.0], [0.25, 0.75]], requires_grad=True)
    loss = seer.distillation_loss(scores, torch.tensor([[1.0, 0.0], [0.5, 0.5]]))
    assert loss.item() == pytest.approx((0.5 * math.log(2) + 0.5 * math.log(2 / 3)) / 2)
    torch.testing.assert_close(
        torch.autograd.grad(loss, scores)[0], torch.tensor([[-0.5, 0], [-1, -1 / 3]])
    )


@pytest.mark.parametrize(
    ("size", "route"),
    [(1, "direct"), (40, "direct"), (40, "compiled"), (40, "sliced"), (40, "own")],
)
def test_the_loss_is_right_where_scores_underflow(device, size, route):
    gate = seer.AttentionGate(2, 1, 8, gate_dim=8, block_size=4).to(device)
    q, k, _ = (size * t for t in make_qkv(device, L=24, E=8, Hkv=1, dtype=torch.float32))
    targets = torch.rand(2, 2, 6, 6).tril()
    targets /= targets.sum(-1, keepdim=True)
    logs = gate_by_loops(gate, q, k, torch.log_softmax)
    assert (logs.min() < -200) == (size > 1)
    expected = (targets.xlogy(targets) - targets * logs).sum(-1).mean()
    targets = targets.to(device)
    direct = lambda: seer.distillation_loss(gate(q, k), targets)
    loss = {
        "direct": direct,
        "compiled": torch.compile(direct, fullgraph=True, backend="aot_eager"),
        "sliced": lambda: seer.distillation_loss(torch.cat([*gate(q, k)]), targets.flatten(0, 1)),
        "own": lambda: -(targets * gate(q, k).where(targets > 0, 1).log()).sum(-1).mean(),
    }[route]()
    # As large as a loss scale for fp16.
    found, true = (torch.autograd.grad(2**16 * x, [*gate.parameters()]) for x in (loss, expected))
    for ours, theirs in zip(found, true, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    if route in ("direct", "compiled"):
        with torch.no_grad():
            assert [loss.item(), direct().item()] == pytest.approx([expected.item()] * 2, 1e-5)


def test_selection(device):
    scores = torch.tensor(
        [
            [0.5, 0.5, 9, 9, 9],
            [0.1, 0.7, 0.2, 9, 9],
            [0.3, 0.3, 0.3, 0.1, 9],
            [0, 0.2, 0.1, 0.3, 0.4],
        ],
        device=device,
    )[None, None]

    def rows(**options):
        mask = seer.select_blocks(scores, **options)
        assert mask.dtype == torch.bool
        return " ".join("".join(str(int(x)) for x in row) for row in mask[0, 0].tolist())

    assert rows(threshold=0.25) == "11000 01100 11110 00011"
    assert rows(threshold=0.5) == "01000 01100 00010 00001"
    assert rows(topk=0) == "01000 00100 00010 00001"
    assert rows(topk=2) == "11000 01100 11010 00011"
    assert rows(topk=1, dense_last=1) == "11000 01100 10010 11111"
    assert rows(topk=99) == rows(topk=0, dense_last=99) == "11000 11100 11110 11111"


def test_gate_and_selection_compile(device):
    gate = seer.AttentionGate(2, 2, 64).to(device)
    choose = lambda q, k: seer.select_blocks(gate(q, k), topk=2, dense_last=1)
    q, k, _ = make_qkv(device, L=500)
    compiled = torch.compile(choose, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k), choose(q, k))


GATE, SCORES = seer.AttentionGate(2, 2, 64), torch.ones(1, 1, 3, 3)
scaled = lambda **scaling: seer.AttentionGate(2, 2, 64, rope_scaling=scaling)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: seer.AttentionGate(3, 2, 64), ValueError, "multiple of kv_heads"),
        (lambda: seer.AttentionGate(2, 2, 64, gate_dim=7), ValueError, "gate_dim"),
        (lambda: seer.AttentionGate(2, 2, 64, block_size=0), ValueError, "block_size"),
        (lambda: seer.AttentionGate(2, 2, 64, rope_theta=0), ValueError, "rope_theta"),
        (lambda: seer.AttentionGate(2, 2, 64, rope_scaling=8), TypeError, "rope_scaling"),
        (lambda: scaled(rope_type="linear", factor=0), ValueError, "factor is 0"),
        (lambda: scaled(rope_type="linear", factor=2, beta=1), ValueError, "beta"),
        (lambda: GATE(*make_qkv("cpu", E=32)[:2]), ValueError, "query has shape"),
        (lambda: GATE(*make_qkv("cpu", Hkv=1)[:2]), ValueError, "key has shape"),
        (lambda: GATE(*make_qkv("meta")[:2]), ValueError, "gate's device"),
        (lambda: GATE(*make_qkv("cpu", dtype=torch.int32)[:2]), TypeError, "floating"),
        (lambda: GATE(*make_qkv("cpu", L=128, S=64)[:2]), ValueError, "last tokens"),
        (lambda: GATE(*make_qkv("cpu", L=100, S=130)[:2]), ValueError, "multiple of 64"),
        (lambda: GATE(make_qkv("cpu")[0], make_qkv("cpu", B=3)[1]), ValueError, "3 batches"),
        (lambda: seer.select_blocks(SCORES), ValueError, "one of"),
        (lambda: seer.select_blocks(SCORES, topk=1, threshold=0.1), ValueError, "one of"),
        (lambda: seer.select_blocks(SCORES, topk=-1), ValueError, "topk"),
        (lambda: seer.select_blocks(SCORES, topk=0.1), TypeError, "topk"),
        (lambda: seer.select_blocks(SCORES, threshold=math.nan), ValueError, "threshold"),
        (lambda: seer.select_blocks(SCORES, topk=1, dense_last=-1), ValueError, "dense_last"),
        (lambda: seer.select_blocks(SCORES[..., :2], topk=1), ValueError, "more rows"),
        (lambda: seer.distillation_loss(SCORES, SCORES[..., :2]), ValueError, "block_size"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
