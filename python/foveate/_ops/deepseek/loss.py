"""The loss that trains an indexer."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foveate._binding.arguments import check_axes, check_device, integer, real, word
from foveate._binding.tensors import check_tensor
from foveate._machinery.autocast import autocast, copyable
from foveate._machinery.recompute import recomputed
from foveate._ops.deepseek import calls, slot_sums
from foveate._ops.deepseek.slot_sums import AverageCall, SlotCall, WeightsCall
from foveate._ops.selected.attention import selected_attention

# Where lists grow, queries go through in chunks: of this many pairs, but enough to fill a GPU.
_PAIRS_IN_CHUNK, _LEAST_IN_CHUNK = 1 << 23, 256
_MOST = 2**31 - 1


class _Rule(NamedTuple):
    causal: bool
    scale: float | None
    group: Any
    block_size: int
    tokens_per_key: int
    target_pooling: str | None
    rectifies: bool
    lightning: bool  # Then one operator gives both sides, on the slots of sparse MLA.

    def rows_per_key(self) -> int:
        """Attention's, for each of the indexer's keys."""
        return 1 if self.target_pooling is None else self.tokens_per_key


class _Heads(NamedTuple):
    """Those that share a list."""

    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    indices: Tensor | None
    q: Tensor
    kv: Tensor
    lse: Tensor | None


def _members(blocks: Tensor, size: int) -> Tensor:
    if size == 1:
        return blocks
    within = torch.arange(size, dtype=blocks.dtype, device=blocks.device)
    return (blocks[..., None] * size + within).flatten(-2)


def _as_sets(blocks: Tensor, count: int) -> Tensor:
    """With -1 for repeats, and for all that is not one of `count` blocks."""
    blocks = blocks.masked_fill(blocks >= count, -1).clamp(min=-1).int().sort().values
    before = torch.nn.functional.pad(blocks, (1, 0), value=-1)[..., :-1]
    return blocks.masked_fill(blocks == before, -1)


def _pooled_offsets(rule: _Rule, offset: int, offsets: Tensor | None, q: Tensor) -> Tensor:
    """Those under which single tokens would see as many keys as these queries see pooled ones."""
    queries = torch.arange(q.shape[1], device=q.device)
    if offsets is not None and offsets.dim() == 1:
        offsets = offsets[:, None]
    seen = (queries + 1 + (offset if offsets is None else offsets)) // rule.tokens_per_key
    return (seen - 1 - queries).expand(q.shape[:2])


def _scores_and_weights(
    rule: _Rule, offset: int, offsets: Tensor | None, heads: _Heads
) -> tuple[Tensor, Tensor]:
    index_q, index_k, weights, blocks, q, kv, lse = heads
    assert blocks is not None
    keys, causality = _members(blocks, rule.block_size), (rule.causal, offset, offsets)
    if rule.lightning:
        call = SlotCall(index_q, index_k, weights, keys, *causality, q, kv, rule.scale)
        return slot_sums.scores_and_targets(call)
    of_keys = causality
    if rule.tokens_per_key > 1:
        of_keys = rule.causal, 0, _pooled_offsets(rule, offset, offsets, q)
    call = SlotCall(index_q, index_k, weights, keys, *of_keys, rectifies=rule.rectifies)
    rows, count = _members(keys, rule.rows_per_key()), kv.shape[2]
    of_rows = of_keys if rule.target_pooling is None else causality
    parts = [
        slot_sums.targets_of(WeightsCall(own_q, own_kv, rows, *of_rows, rule.scale, own_lse))
        for own_q, own_kv, own_lse in zip(*[_shares(t, count) for t in (q, kv, lse)], strict=True)
    ]
    return slot_sums.scores_of(call), sum(parts[1:], parts[0])


def _divergences(rule: _Rule, offset: int, offsets: Tensor | None, *heads: Any) -> Tensor:
    """Checkpointing finds only the tensors among its own arguments."""
    scores, targets = _scores_and_weights(rule, offset, offsets, _Heads(*heads))
    if rule.group is not None:
        targets = slot_sums.average_over_ranks(AverageCall(targets, rule.group.group_name))
    unused = scores == -torch.inf
    if rule.target_pooling is not None:
        targets = targets.unflatten(-1, (scores.shape[-1], rule.tokens_per_key))
        targets = targets.sum(-1) if rule.target_pooling == "sum" else targets.amax(-1)
    if not rule.lightning:
        targets = targets.masked_fill(unused, 0)
        targets = targets / targets.sum(-1, keepdim=True).clamp(min=torch.finfo(targets.dtype).tiny)
    log_chances = scores.masked_fill(unused, torch.finfo(scores.dtype).min).log_softmax(-1)
    divergences: Tensor = (
        targets.xlogy(targets) - targets * log_chances.masked_fill(unused, 0)
    ).sum(-1)
    return divergences


def _shares(tensor: Tensor | None, count: int) -> list[Any]:
    """Of the heads. If there are fewer than shares, each serves several."""
    if tensor is None or count == 1:
        return [tensor] * count
    parts = tensor.chunk(count, 2)
    return [parts[share * len(parts) // count] for share in range(count)]


def _lse_of(rule: _Rule, q_offset: int | Tensor, heads: _Heads) -> Tensor:
    keys = heads.kv.transpose(1, 2)
    lse: Tensor = selected_attention(
        heads.q.transpose(1, 2), keys, keys,
        None if heads.indices is None else heads.indices[:, None],
        block_size=rule.block_size * rule.rows_per_key(), causal=rule.causal, q_offset=q_offset,
        tokens_per_key=rule.tokens_per_key // rule.rows_per_key(), scale=rule.scale,
        return_lse=True,
    )[1]  # fmt: skip
    return lse.transpose(1, 2)


def _losses(rule: _Rule, offset: int, offsets: Tensor | None, heads: _Heads) -> Tensor:
    """`[B, S]`"""
    (batches, queries), growth = heads.q.shape[:2], rule.block_size * rule.rows_per_key()
    if heads.lse is None and not rule.lightning and heads.q.shape[3] != calls.KEY_SIZE:
        heads = heads._replace(lse=_lse_of(rule, offset if offsets is None else offsets, heads))
    indices, count = heads.indices, -(-heads.kv.shape[1] // growth)
    if indices is None:
        every_block = torch.arange(count, dtype=torch.int32, device=heads.q.device)
        indices = every_block.expand(batches, queries, -1)
    elif not rule.lightning:
        indices = _as_sets(indices, count)
    if heads.indices is not None and growth == 1:
        return _divergences(rule, offset, offsets, *heads._replace(indices=indices))

    width = max(indices.shape[-1] * growth, 1)
    chunk = max(_PAIRS_IN_CHUNK // width, _LEAST_IN_CHUNK) // max(batches, 1) + 1
    parts: list[Tensor] = []
    own_index_q, own_weights = heads.index_q.split(chunk, 1), heads.weights.split(chunk, 1)
    for index_q, weights in zip(own_index_q, own_weights, strict=True):
        start = len(parts) * chunk
        own, own_offsets = slice(start, start + chunk), offsets
        if offsets is not None:
            own_offsets = (offsets[:, own] if offsets.dim() == 2 else offsets) + start
        lse = None if heads.lse is None else heads.lse[:, own]
        fields = index_q, heads.index_k, weights, indices[:, own], heads.q[:, own], heads.kv, lse
        parts.append(recomputed(_divergences, rule, offset + start, own_offsets, *fields))
    return torch.cat(parts, 1)


def _check_groups(groups: int, index_q: Tensor, index_k: Tensor, q: Tensor, kv: Tensor) -> None:
    def check(holds: bool, name: str, tensor: Tensor, rule: str) -> None:
        if not holds:
            raise ValueError(f"{name} has shape {list(tensor.shape)} but {rule}")

    heads, key_heads = q.shape[2], kv.shape[2]
    for name, tensor in (("index_q", index_q), ("q", q)):
        fits = tensor.shape[2] % groups == 0
        check(fits, name, tensor, f"its heads must be divisible by groups, {groups}")
    fits = index_k.dim() == 3 or index_k.shape[2] in (1, groups)
    check(fits, "index_k", index_k, f"must have 1 head or one for each of the {groups} groups")
    fits = key_heads > 0 and heads % key_heads == 0 and (heads > 0 or key_heads == 1)
    check(fits, "kv", kv, f"its heads must divide q's {heads}")
    fits = key_heads % groups == 0 or groups % key_heads == 0
    check(fits, "kv", kv, f"its heads must divide groups, {groups}, or be divisible by it")


def _check_keys(rule: _Rule, index_k: Tensor, kv: Tensor) -> None:
    keys, size = index_k.shape[1], rule.rows_per_key()
    if rule.target_pooling is None and kv.shape[1] != keys:
        hint = ", or its tokens with target_pooling" if rule.tokens_per_key > 1 else ""
        raise ValueError(f"kv has shape {list(kv.shape)} but must have index_k's {keys} keys{hint}")
    if not (keys - 1) * size < kv.shape[1] < (keys + 1) * size:
        raise ValueError(
            f"kv has shape {list(kv.shape)} but must have {size} tokens for each of index_k's "
            f"{keys} keys"
        )


def _lists_of(indices: Tensor | None, groups: int | None, q: Tensor) -> list[Any]:
    """Each group's `[B, S, topk]`."""
    if indices is None:
        return [None] * (groups or 1)
    check_tensor(indices, "indices")
    if indices.dtype != torch.int32:
        raise TypeError(f"indices is {indices.dtype} but must be torch.int32")
    check_device(indices, "indices", q)
    batches, queries = q.shape[:2]
    leading = [batches, queries] if groups is None else [batches, groups, queries]
    if groups is None and indices.dim() == 4 and indices.shape[2] == 1:
        indices = indices.squeeze(2)
    if list(indices.shape[:-1]) != leading:
        raise ValueError(
            f"indices has shape {list(indices.shape)} but must have shape "
            f"[{', '.join(map(str, leading))}, topk]"
        )
    return [indices] if groups is None else list(indices.unbind(1))


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor | float,
    indices: Tensor | None,
    q: Tensor,
    kv: Tensor,
    sm_scale: float | None = None,
    *,
    causal: bool = True,
    q_offset: int | Tensor = 0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    group: Any = None,
    groups: int | None = None,
    tokens_per_key: int = 1,
    block_size: int = 1,
    activation: Literal["relu", "linear"] = "relu",
    target_pooling: Literal["sum", "max"] | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """`KL(p || softmax(index scores))` on the listed keys that count, where `p` is the attention
    weights averaged over the heads. Only the first three arguments get gradients.

    Args:
        index_q: `[B, S, Hi, Di]`.
        index_k: `[B, Skv, Di]`, or with `groups` also `[B, Skv, groups, Di]`.
        weights: fp32 `[B, S, Hi]`, or one number for all, such as `Di ** -0.5`.
        indices: As `indexer_topk` returns them, or None for every key, as in the dense warm-up.
        q: Attention's queries, `[B, S, H, D]`.
        kv: Its keys, `[B, Skv, Hkv, D]`.
        sm_scale: Defaults to `D ** -0.5`.
        causal: Skip a key with a token past `q_offset + s`.
        q_offset: A number, or an integer tensor `[B]` or `[B, S]`.
        reduction: Over the queries. With "none" the result is `[B, S]`.
        group: A process group whose ranks hold equal shares of the heads of `q`.
        groups: Each group of index heads learns from its share of `q`'s heads. Their losses are
            averaged.
        tokens_per_key: As for `indexer_topk`.
        block_size: The same. The softmax is over the keys in the listed blocks.
        activation: The same.
        target_pooling: `kv` has the tokens that `index_k` was pooled from. A key's target is the
            "sum" or "max" of their weights.
        lse: Attention's own, fp32 `[B, S, H]`. It spares a pass, and lets keys outside the lists
            count in each head's softmax. `p` is then scaled to sum to 1.
    """
    check_axes(index_q, "index_q", "batch", "queries", "heads", "size")
    check_tensor(index_k, "index_k")
    own_keys = groups is not None and index_k.dim() > 3
    check_axes(index_k, "index_k", "batch", "keys", *(["groups"] if own_keys else []), "size")
    if not isinstance(weights, Tensor):
        weights = index_q.new_full(index_q.shape[:3], real(weights, "weights"), dtype=torch.float32)
    check_axes(weights, "weights", "batch", "queries", "heads")
    check_axes(q, "q", "batch", "queries", "heads", "size")
    check_axes(kv, "kv", "batch", "keys", "heads", "size")
    for name, other in (("index_k", index_k), ("weights", weights), ("q", q), ("kv", kv)):
        check_device(other, name, index_q)
    causal, offset, offsets = calls.causality_of(causal, q_offset)
    batches, queries = q.shape[:2]
    for name, tensor in (("index_q", index_q), ("weights", weights), ("q_offset", offsets)):
        if tensor is not None and tensor.shape[:2] != q.shape[: min(tensor.dim(), 2)]:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must start with {[batches, queries]}"
            )
    for name, tensor, like in (("weights", weights, index_q), ("lse", lse, q)):
        if tensor is not None:
            check_axes(tensor, name, "batch", "queries", "heads")
            if tensor.shape != like.shape[:3]:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)} but must have shape "
                    f"{list(like.shape[:3])}"
                )
    word(reduction, "reduction", "mean", "sum", "none")
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group is {type(group).__name__} but must be a ProcessGroup")
    count = 1 if groups is None else integer(groups, "groups", 1, index_q.shape[2])
    _check_groups(count, index_q, index_k, q, kv)
    if torch._C._is_any_autocast_enabled():
        index_q, index_k = autocast(index_q, "index_q"), autocast(index_k, "index_k")
        q, kv, weights = autocast(q, "q"), autocast(kv, "kv"), copyable(weights, "weights").float()

    size, scale = q.shape[3], None if sm_scale is None else real(sm_scale, "sm_scale")
    if scale is None and size % 8 != 0:
        scale = size**-0.5
    tokens_per_key = integer(tokens_per_key, "tokens_per_key", 1, _MOST // max(kv.shape[1], 1))
    block_size = integer(block_size, "block_size", 1, max(_MOST // 2 // tokens_per_key, 1))
    rectifies = word(activation, "activation", "relu", "linear") == "relu"
    if target_pooling is not None:
        word(target_pooling, "target_pooling", "sum", "max")
    is_mla = size in (calls.KEY_SIZE, calls.LATENT_SIZE) and kv.shape[2] == 1
    is_plain = groups is None and block_size == tokens_per_key == 1 and target_pooling is None
    lightning = is_mla and is_plain and rectifies and lse is None
    rule = _Rule(
        causal, scale, group, block_size, tokens_per_key, target_pooling, rectifies, lightning
    )
    _check_keys(rule, index_k, kv)

    index_q, index_k = calls.pad_rows(index_q, index_k, "index_q", "index_k")
    q, kv = calls.pad_rows(q.detach(), kv.detach(), "q", "kv")
    # Any offset past the keys means the same, and a position can be added to this one.
    offset = min(offset, 2 * _MOST)
    if offsets is not None:
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"q_offset is {offsets.dtype} but must be torch.int32 or torch.int64")
        offsets = copyable(offsets, "q_offset").long().clamp(max=2 * _MOST)
    lse = None if lse is None else lse.detach()
    keys = [t.squeeze(2) for t in _shares(index_k, count)] if own_keys else [index_k] * count
    lists, of_attention = _lists_of(indices, groups, q), [_shares(t, count) for t in (q, kv, lse)]
    each = zip(
        _shares(index_q, count), keys, _shares(weights, count), lists, *of_attention, strict=True
    )
    parts = [_losses(rule, offset, offsets, _Heads(*heads)) for heads in each]
    losses = parts[0] if count == 1 else torch.stack(parts).mean(0)
    if reduction == "none":
        return losses
    return losses.sum() / (max(batches * queries, 1) if reduction == "mean" else 1)
