"""Every operation as a function of its tensors, with small inputs."""

import functools

import pytest
import torch

import foveate
from foveate import seer


def flex(query, key, value, bias, sinks, ids):
    score_mod = lambda s, b, h, q, kv: s + bias[q - kv]
    mask_mod = lambda b, h, q, kv: ids[q] == ids[kv]
    return foveate.flex_attention(
        query, key, value, score_mod, mask_mod=mask_mod, sinks=sinks, return_lse=True
    )


def lists(query, key, value, counts, blocks):
    mask = foveate.BlockMask((20, 20), counts, blocks, *[None] * 6, (32, 32), foveate.noop_mask)
    return (foveate.flex_attention(query, key, value, block_mask=mask),)


def block_sparse(query, key, value, blocks):
    return (foveate.block_sparse_attention(query, key, value, blocks),)


def targets(query, key, value):
    return seer.attention_with_targets(query, key, value, block_size=16)[:1]


def paged(query, cache, table, lengths, bias, sinks):
    score_mod = lambda s, b, h, q, kv: s + bias[q - kv]
    return (
        foveate.paged_attention(
            query, cache, cache, table, lengths, score_mod=score_mod, sinks=sinks
        ),
    )


def selected(query, key, value, picks, sinks, offsets):
    return foveate.selected_attention(
        query, key, value, picks, block_size=4, q_offset=offsets, sinks=sinks, return_lse=True
    )


def selected_local(query, key, value, picks):
    options = {"window": 3, "local": (value, value), "tokens_per_key": 2}
    return (foveate.selected_attention(query, key, key, picks, **options),)


def mla(q, kv, indices, sinks, offsets):
    return foveate.sparse_mla(q, kv, indices, sinks=sinks, q_offset=offsets)


def mla_fwd(q, kv, indices):
    return foveate.sparse_mla_fwd(q, kv, indices)


def decode(q, kv, indices, sinks):
    return foveate.sparse_mla_decode(q, kv, indices, sinks=sinks)


def two_caches(q, kv, indices, sinks):
    extra = {"extra_cache": kv, "extra_indices": indices}
    return foveate.sparse_mla_decode(q, kv, indices, sinks=sinks, **extra)


def dense_decode(q, kv, table, ends, sinks):
    return foveate.mla_decode(q, kv, table, ends, sinks=sinks)


def loss(index_q, index_k, weights, indices, q, kv):
    return (foveate.indexer_loss(index_q, index_k, weights, indices, q, kv, reduction="none"),)


def dense_loss(index_q, index_k, weights, q, kv):
    return (foveate.indexer_loss(index_q, index_k, weights, None, q, kv),)


def indexer(index_q, index_k, weights):
    return (foveate.indexer_topk(index_q, index_k, weights, 3),)


def block_indexer(index_q, index_k):
    rule = {"groups": 2, "block_size": 2, "local_blocks": 1, "activation": "linear"}
    return (foveate.indexer_topk(index_q, index_k, None, 2, **rule),)


def paged_indexer(index_q, index_k, weights, table):
    return (foveate.indexer_topk(index_q, index_k, weights, 3, block_table=table),)


def top(bias):
    return (foveate.topk(bias, 3),)


def quantizer(kv):
    return (foveate.quantize_mla_cache(kv),)


DIFFERENTIABLE = [flex, lists, block_sparse, targets, selected, selected_local, mla, mla_fwd, loss]
REAL = [*DIFFERENTIABLE, paged, decode, two_caches, dense_decode]
ALL = [*REAL, indexer, block_indexer, paged_indexer, top, quantizer]
each = functools.partial(pytest.mark.parametrize, "operation", ids=lambda f: f.__name__)


def inputs_of(operation, device, B=1):
    rand = lambda *shape: torch.randn(shape, device=device)
    ints = lambda values: torch.tensor(values, dtype=torch.int32, device=device)
    tensors = {name: rand(B, 2, 20, 16).bfloat16() for name in ("query", "key", "value")} | {
        "bias": rand(40),
        "sinks": rand(2),
        "ids": ints([0] * 9 + [1] * 11),
        "counts": ints([[[1]]] * B),
        "blocks": ints([[[[int(operation is block_sparse)]]]] * B),
        "cache": rand(3, 16, 2, 16).bfloat16(),
        "table": ints([[0, 0]] * B),
        "lengths": ints([25] * B),
        "q": rand(B, 6, 2, 576).bfloat16(),
        "kv": rand(B, 6, 1, 576).bfloat16(),
        "indices": ints([[[0, 1, 2, 4]] * 6] * B),
        "picks": ints([[[[3, 0, 1]] * 20]] * B),
        "ends": ints([9] * B),
        "offsets": ints([1] * B),
        "index_q": rand(B, 6, 2, 16).bfloat16(),
        "index_k": rand(B, 6, 16).bfloat16(),
        "weights": rand(B, 6, 2),
    }
    names = operation.__code__.co_varnames[: operation.__code__.co_argcount]
    return {name: tensors[name] for name in names}


def with_derivatives(operation, inputs):
    constant = ("q", "kv") if operation in (loss, dense_loss) else ()
    return [name for name, t in inputs.items() if t.is_floating_point() and name not in constant]
