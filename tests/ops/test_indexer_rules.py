"""Pooled keys, blocks, groups and forced blocks. Small integers make every score exact."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from index_reference import key_scores, lists
from reference import INF
from sparse_reference import best

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
SCORING = "groups", "activation", "k_scale"


def integers(device, *shape):
    return torch.randint(-3, 4, shape, device=device).float()


def check(q, k, weights, topk, dtype=BF16, **options):
    found = foveate.indexer_topk(q.to(dtype), k.to(dtype), weights, topk, **options)
    scoring = {name: options.pop(name) for name in SCORING if name in options}
    expected = lists(key_scores(q, k, weights, **scoring), topk, **options)
    assert torch.equal(found, expected if "groups" in scoring else expected[:, 0])


def test_deepseek_v4(device):
    q, k, weights = (integers(device, 2, *s) for s in [(150, 64, 128), (37, 128), (150, 64)])
    ready = torch.arange(37, device=device) < torch.arange(1, 151, device=device)[:, None] // 4
    found = foveate.indexer_topk(q.to(BF16), k.to(BF16), weights, 8, tokens_per_key=4)
    assert torch.equal(found, best(key_scores(q, k, weights)[:, 0], 8, ready))


@pytest.mark.parametrize(("heads", "pool", "weighted"), [(4, 4, False), (32, 16, True)])
def test_qwen_and_glm_add_the_incomplete_pool(device, heads, pool, weighted):
    L, topk = 203, 5
    q, k = integers(device, 1, L, heads, 128), integers(device, 1, L // pool, 128)
    weights = integers(device, 1, L, heads) if weighted else None
    found = foveate.indexer_topk(
        q.to(BF16), k.to(BF16), weights, topk, tokens_per_key=pool, tail=True
    )
    for t, scores in enumerate(key_scores(q, k, weights)[0, 0]):
        complete, left = divmod(t + 1, pool)
        chosen = best(scores[:complete], min(topk, complete)).tolist() + [complete] * (left > 0)
        assert found[0, t].tolist() == chosen + [-1] * (topk + 1 - len(chosen))


def test_minimax(device):
    L, size = 700, 128
    q, k = integers(device, 2, L, 4, 128), integers(device, 2, L, 128)
    at, blocks = torch.arange(L, device=device)[:, None], torch.arange(6, device=device)
    scores = (q.transpose(1, 2) @ k[:, None].mT).masked_fill(at < at.T, -INF)
    scores = F.pad(scores, (0, -L % size), value=-INF).unflatten(-1, (-1, size)).amax(-1)
    expected = best(scores.masked_fill(blocks == at // size, INF), 3, blocks <= at // size)
    options = {"activation": "linear", "groups": 4, "block_size": size, "local_blocks": 1}
    assert torch.equal(foveate.indexer_topk(q.to(BF16), k.to(BF16), None, 3, **options), expected)


def assert_best(found, scores, allowed):
    """For scores that are rounded: the same as the best, but for near ties."""
    expected = best(scores, found.shape[-1], allowed)
    assert torch.equal(found < 0, expected < 0)
    assert ((found.diff() > 0) | (found[..., 1:] < 0)).all()
    ours, theirs = (
        scores.gather(-1, t.long().clamp(min=0)).sort().values for t in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-7)


def compressed_attention(device, L, heads, size, span, stride):
    """Queries, keys, lse and each group's weights. A key covers `span` tokens, every `stride`."""
    keys = (L - span) // stride + 1
    q, k = (torch.randn(2, *s, size, device=device).to(BF16) for s in [(L, heads), (keys, 2)])
    scores = torch.einsum(
        "bthd,bshd->bths", q.double(), k.double().repeat_interleave(heads // 2, 2)
    )
    at, ends = torch.arange(L, device=device), torch.arange(keys, device=device) * stride + span
    scores = (scores * size**-0.5).masked_fill(ends > at[:, None, None] + 1, -INF)
    weights = scores.softmax(-1).nan_to_num().unflatten(2, (2, -1)).sum(3).transpose(1, 2)
    return q, k, scores.logsumexp(-1).float(), weights


def forced_to_win(scores, size, local):
    """With the first block and the `local` last ones on top, and which blocks are causal."""
    L, count = scores.shape[-2:]
    at, blocks = (torch.arange(n, device=scores.device) for n in (L, count))
    behind = at[:, None] // size - blocks
    return scores.masked_fill((blocks == 0) | (behind < local), 1000), behind >= 0


@pytest.mark.parametrize(("heads", "size"), [(32, 128), (24, 20)])
def test_nsa_with_one_key_for_each_block(device, heads, size):
    q, k, lse, weights = compressed_attention(device, 333, heads, size, 16, 16)
    found = foveate.indexer_topk(
        q, k, None, 7, groups=2, tokens_per_key=16, activation="softmax", lse=lse, init_blocks=1,
        local_blocks=2,
    )  # fmt: skip
    assert_best(found, *forced_to_win(F.pad(weights, (0, 1)), 16, 2))


@pytest.mark.parametrize("model", ["nsa", "infllm"])
def test_overlapping_keys_as_the_docs_lay_them_out(device, model):
    q, k, lse, weights = compressed_attention(device, 1024, 32, 64, 32, 16)
    windows = F.pad(weights, (1, 1)).unfold(-1, 5, 4)
    if model == "nsa":
        scores, how = windows @ windows.new_tensor([1, 2, 2, 2, 1]), "sum"
    else:
        scores, how = windows.amax(-1), "max"
    members = 4 * torch.arange(16)[:, None] + torch.tensor([-1, 0, 0, 1, 1, 2, 2, 3])
    found = foveate.indexer_topk(
        q, k[:, members.flatten().clamp(0, k.shape[1] - 1)], None, 6, groups=2, tokens_per_key=8,
        block_size=8, block_score=how, activation="softmax", lse=lse, init_blocks=1, local_blocks=2,
    )  # fmt: skip
    assert_best(found, *forced_to_win(scores, 64, 2))


@pytest.mark.parametrize(
    ("dtype", "groups", "heads", "size", "block_size", "block_score", "S", "own_keys"),
    [
        (BF16, 4, 1, 128, 128, "max", 1, False),
        (E4M3, 3, 1, 48, 1, "max", 45, True),
        (BF16, 1, 1, 256, 2, "sum", 9, False),
        (torch.float16, 2, 2, 20, 4, "max", 70, False),
        (E4M3, 1, 3, 128, 1, "max", 35, False),
        (BF16, 40, 3, 16, 64, "sum", 2, False),
        (torch.float32, 2, 7, 36, 16, "max", 20, True),
        (BF16, 2, 16, 64, 128, "max", 30, True),
        (BF16, 2, 40, 32, 8, "max", 9, True),
        (BF16, 2, 2, 32, 5, "sum", 9, False),
        (BF16, 2, 2, 32, 300, "max", 9, False),
    ],
    ids=str,
)
def test_shapes(device, dtype, groups, heads, size, block_size, block_score, S, own_keys):
    Skv = 1100
    q, weights = (
        integers(device, 2, S, groups * heads, size),
        integers(device, 2, S, groups * heads),
    )
    k = integers(device, 2, Skv, *[groups] * own_keys, size)
    options = {"k_scale": integers(device, *k.shape[:-1])} if own_keys else {"activation": "linear"}
    check(
        q, k, weights, 3 + 60 // block_size, dtype, groups=groups, block_size=block_size,
        block_score=block_score, q_offset=Skv - S - 3, init_blocks=1,
        k_start=torch.randint(200, (2, S), device=device), **options,
    )  # fmt: skip


@settings(max_examples=80)
@given(
    sizes=st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 40) | st.just(1100)),
    tokens_per_key=st.sampled_from([1, 3, 4]),
    block_size=st.sampled_from([1, 3, 4]),
    counts=st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 4)),
    last=st.sampled_from(["local", "tail", "not causal"]),
    ranges=st.sets(st.sampled_from(["k_start", "k_end"])),
)
def test_forced_blocks_and_ranges(device, sizes, tokens_per_key, block_size, counts, last, ranges):
    (B, S, Skv), (init, local, others) = sizes, counts
    draw = lambda most: torch.randint(-3, most + 9, (B, S), device=device)
    check(
        integers(device, B, S, 4, 16), integers(device, B, Skv, 16), None, init + local + others,
        groups=2, tokens_per_key=tokens_per_key, block_size=block_size, init_blocks=init,
        local_blocks=0 if last == "tail" else local, tail=last == "tail",
        causal=last != "not causal", q_offset=draw(Skv * tokens_per_key),
        **{name: draw(Skv) for name in sorted(ranges)},
    )  # fmt: skip


@pytest.mark.parametrize(("heads", "block_size"), [(2, 4), (12, 1), (2, 3)])
def test_a_nan_stays_in_its_group_and_range(device, heads, block_size):
    q, k = integers(device, 1, 5, 2 * heads, 16).to(BF16), integers(device, 1, 900, 16).to(BF16)
    start = torch.tensor([130], device=device)
    options = {"groups": 2, "block_size": block_size, "q_offset": 700, "k_start": start}
    before = foveate.indexer_topk(q, k, None, 2, **options)
    q[:, :, heads:], k[:, :130], k[:, 705:] = torch.nan, torch.nan, torch.nan
    assert torch.equal(foveate.indexer_topk(q, k, None, 2, **options)[:, 0], before[:, 0])
    k[:, 400] = torch.nan
    found = foveate.indexer_topk(q, k, None, 1, **options)
    assert (found[:, 0] == 400 // block_size).all()


@pytest.mark.parametrize("page_size", [12, 64])
def test_pages(device, page_size):
    q, k = integers(device, 2, 3, 4, 16).to(BF16), integers(device, 2, 1152, 2, 16).to(BF16)
    table = torch.randperm(2304 // page_size, device=device).int().view(2, -1)
    pages = k.new_empty(table.numel(), page_size, 2, 16)
    pages[table] = k.unflatten(1, (-1, page_size))
    options = {"groups": 2, "q_offset": 1100, "init_blocks": 1, "local_blocks": 2}
    paged = lambda **more: foveate.indexer_topk(q, pages, None, 9, block_table=table, **more)
    blocks = foveate.indexer_topk(q, k, None, 9, block_size=4, **options)
    assert torch.equal(paged(block_size=4, **options), blocks)
    keys = foveate.indexer_topk(q, k, None, 9, **options).flatten(1)
    slots = table.gather(1, keys.long() // page_size) * page_size + keys % page_size
    assert torch.equal(paged(return_slots=True, **options).flatten(1), slots)


def test_compiled_and_mapped():
    q, k = integers("cpu", 3, 2, 30, 4, 16), integers("cpu", 3, 2, 30, 16)
    options = {"groups": 2, "block_size": 4, "tail": True, "activation": "linear"}
    run = lambda q, k: foveate.indexer_topk(q, k, None, 2, **options)
    expected = torch.stack([run(*pair) for pair in zip(q, k, strict=True)])
    assert torch.equal(torch.func.vmap(run)(q, k), expected)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(q[0], k[0]), expected[0])


PER_HEAD = torch.zeros(1, 5, 4)
PAGED = {"block_table": torch.zeros(1, 1, dtype=torch.int32), "return_slots": True}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": 3}, ValueError, "heads must be divisible by groups, 3"),
        ({"groups": 0}, ValueError, "groups is 0 but must be from 1 to 4"),
        ({"groups": 2.0}, TypeError, "groups is float"),
        ({"k": torch.zeros(1, 9, 2, 8)}, ValueError, "k has shape .* must have 3 axes"),
        ({"k": torch.zeros(1, 9, 2, 8), "groups": 4}, ValueError, "one for each of the 4 groups"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"tokens_per_key": 2**30}, ValueError, "tokens_per_key is 1073741824"),
        ({"init_blocks": 4}, ValueError, "init_blocks is 4 but must be from 0 to 3"),
        ({"init_blocks": 2, "local_blocks": 2}, ValueError, "local_blocks is 2 but .* 0 to 1"),
        ({"tail": True, "local_blocks": 1}, ValueError, "local_blocks must be 0"),
        ({"tail": True, "causal": False}, ValueError, "causal must be set"),
        ({"block_score": "mean"}, ValueError, 'block_score is \'mean\' but must be "max" or "sum"'),
        ({"activation": None}, ValueError, "activation is None"),
        ({"activation": "softmax"}, ValueError, "lse must be given"),
        ({"activation": "softmax", "lse": PER_HEAD, "weights": PER_HEAD}, ValueError, "weights"),
        ({"activation": "softmax", "lse": PER_HEAD.mT}, ValueError, "lse has shape"),
        ({"activation": "softmax", "lse": PER_HEAD.half()}, TypeError, "lse is torch.float16"),
        ({"activation": "softmax", "lse": PER_HEAD, "scale": INF}, ValueError, "must be finite"),
        ({"lse": PER_HEAD, "weights": PER_HEAD}, ValueError, "lse is given"),
        ({"scale": 2, "weights": PER_HEAD}, ValueError, "scale is given"),
        ({**PAGED, "block_size": 2}, ValueError, "block_size must be 1"),
        ({**PAGED, "tail": True, "tokens_per_key": 2}, ValueError, "no incomplete key"),
    ],
)
def test_bad_input(options, error, message):
    arguments = {"q": torch.zeros(1, 5, 4, 8), "k": torch.zeros(1, 9, 8), "weights": None}
    with pytest.raises(error, match=message):
        foveate.indexer_topk(**arguments | options, topk=3)
