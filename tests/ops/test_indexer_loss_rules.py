"""The loss for pooled keys, blocks and groups, and against grouped heads."""

import pytest
import torch

import foveate
from foveate._ops.deepseek import loss
from index_reference import divergence
from sparse_reference import compare

# Index heads, index key heads, attention's heads, key heads and size, and the keywords.
FORMS = {
    "minimax": (4, 0, 16, 4, 128, {"groups": 4, "block_size": 16, "activation": "linear"}),
    "qwen": (4, 0, 6, 2, 256, {"tokens_per_key": 4, "target_pooling": "max"}),
    "glm": (8, 0, 4, 1, 576, {"tokens_per_key": 3, "target_pooling": "sum"}),
    "deepseek v4": (8, 0, 4, 1, 512, {"tokens_per_key": 4}),
    "grouped heads": (2, 0, 4, 2, 20, {}),
    "own keys": (8, 4, 8, 2, 64, {"groups": 4, "block_size": 3, "tokens_per_key": 2}),
    "not causal": (2, 0, 4, 4, 64, {"groups": 2, "block_size": 4, "causal": False}),
}


def make(device, form, dtype=torch.bfloat16, S=21, tokens=70):
    """Lists are unordered. Some entries repeat, and some lie outside."""
    Hi, index_key_heads, H, Hkv, D, options = FORMS[form]
    rand = lambda *shape: torch.randn(2, *shape, device=device).to(dtype)
    keys = tokens // options.get("tokens_per_key", 1)
    index_k = rand(keys, index_key_heads, 32) if index_key_heads else rand(keys, 32)
    inputs = [rand(S, Hi, 32), index_k, rand(S, Hi).float() / 8]
    shape = (2, options["groups"], S, 6) if "groups" in options else (2, S, 6)
    indices = torch.randint(-1, keys // options.get("block_size", 1) + 2, shape, device=device)
    indices = indices.masked_fill(indices == 1, 2**31 - 1).int()
    kv = rand(tokens if "target_pooling" in options else keys, Hkv, D)
    return inputs, indices, rand(S, H, D), kv, options


def check(inputs, *rest, **options):
    compare(
        lambda *t: [foveate.indexer_loss(*t, *rest, reduction="none", **options)],
        lambda *t: [divergence(*t, *rest, **options)],
        inputs,
    )


@pytest.mark.parametrize(
    ("form", "dense"), [*[(form, False) for form in FORMS], ("minimax", True), ("glm", True)]
)
def test_forms(device, form, dense, monkeypatch):
    monkeypatch.setattr(loss, "_PAIRS_IN_CHUNK", 1)
    monkeypatch.setattr(loss, "_LEAST_IN_CHUNK", 16)
    inputs, indices, q, kv, options = make(device, form)
    q_offset = 52 if dense else torch.tensor([49, -2], device=device)
    check(inputs, None if dense else indices, q, kv, q_offset=q_offset, **options)


@pytest.mark.parametrize("form", ["minimax", "deepseek v4"])
def test_attentions_own_lse_weighs_the_heads(device, form):
    inputs, indices, q, kv, options = make(device, form)
    lse = 5 + torch.randn(q.shape[:3], device=device)
    check(inputs, indices, q, kv, 0.05, q_offset=49, lse=lse, **options)


def test_a_linear_indexer_learns_from_zero(device):
    (index_q, index_k, _), indices, q, kv, options = make(device, "minimax")
    index_q = torch.zeros_like(index_q, requires_grad=True)
    found = foveate.indexer_loss(index_q, index_k, 0.25, indices, q, kv, q_offset=49, **options)
    exact = index_q.detach().double().requires_grad_()
    weights = exact.new_full(exact.shape[:3], 0.25)
    expected = divergence(exact, index_k.double(), weights, indices, q, kv, q_offset=49, **options)
    gradients = torch.autograd.grad([found, expected.mean()], [index_q, exact])
    assert gradients[1].abs().max() > 1e-3
    torch.testing.assert_close(gradients[0].double(), gradients[1], atol=3e-5, rtol=0.02)


@pytest.mark.parametrize(("S", "tokens"), [(0, 70), (3, 3), (3, 0)])
@pytest.mark.parametrize("dense", [False, True])
def test_no_pooled_key_gives_zero(device, S, tokens, dense):
    inputs, indices, q, kv, options = make(device, "qwen", S=S, tokens=tokens)
    index_q = inputs[0].requires_grad_()
    found = foveate.indexer_loss(*inputs, None if dense else indices, q, kv, **options)
    assert found == 0
    assert not torch.autograd.grad(found, index_q)[0].any()


def test_compiled_and_mapped():
    (index_q, *others), indices, q, kv, options = make("cpu", "qwen", torch.float32)
    options = {**options, "activation": "linear"}
    run = lambda t: foveate.indexer_loss(t, *others, indices, q, kv, q_offset=49, **options)
    samples = torch.stack([index_q, -index_q]).requires_grad_()
    (expected,) = torch.autograd.grad(sum(map(run, samples)), samples)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(run))(samples), expected)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    (found,) = torch.autograd.grad(compiled(index_q.requires_grad_()), index_q)
    torch.testing.assert_close(found, expected[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"groups": 3}, ValueError, "index_q has shape .* divisible by groups, 3"),
        ({"groups": 2}, ValueError, r"indices has shape .* \[2, 2, 21, topk\]"),
        ({"groups": None}, ValueError, r"indices has shape .* \[2, 21, topk\]"),
        ({"indices": torch.zeros(2, 4, 21, 6)}, TypeError, "indices is torch.float32"),
        ({"index_k": torch.zeros(2, 70, 2, 32)}, ValueError, "one for each of the 4 groups"),
        ({"kv": torch.zeros(2, 70, 3, 128)}, ValueError, "its heads must divide q's 16"),
        ({"kv": torch.zeros(2, 70, 4, 64)}, ValueError, "kv has shape .* must be 128"),
        ({"kv": torch.zeros(2, 280, 4, 128), "tokens_per_key": 4}, ValueError, "target_pooling"),
        ({"tokens_per_key": 4, "target_pooling": "sum"}, ValueError, "4 tokens for each"),
        ({"target_pooling": "mean"}, ValueError, "target_pooling is 'mean'"),
        ({"activation": "softmax"}, ValueError, "activation is 'softmax'"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"weights": None}, TypeError, "weights is NoneType"),
        ({"weights": torch.zeros(2, 21, 8)}, ValueError, "weights has shape"),
        ({"lse": torch.zeros(2, 16, 21)}, ValueError, "lse has shape"),
        ({"lse": torch.zeros(2, 21, 16).half()}, TypeError, "lse is torch.float16"),
        ({"q_offset": torch.zeros(2)}, TypeError, "q_offset is torch.float32"),
    ],
)
def test_bad_input(changes, error, message):
    inputs, indices, q, kv, options = make("cpu", "minimax", torch.float32)
    names = "index_q", "index_k", "weights", "indices", "q", "kv"
    arguments = dict(zip(names, (*inputs, indices, q, kv), strict=True))
    with pytest.raises(error, match=message):
        foveate.indexer_loss(**arguments | options | changes)
