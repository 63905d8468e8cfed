"""The indexers' rules written the obvious way, one list at a time."""

import torch

from reference import INF


def key_scores(q, k, weights=None, groups=1, activation="relu", k_scale=None, lse=None, scale=None):
    """`[B, groups, S, Skv]`, in fp32 at least."""
    k = (k if k.dim() == 4 else k[:, :, None]).expand(-1, -1, groups, -1)
    products = torch.einsum("btghd,bsgd->bgtsh", q.unflatten(2, (groups, -1)), k)
    products = products.to(torch.promote_types(q.dtype, torch.float32))
    per_head = lambda t: t.unflatten(2, (groups, -1)).transpose(1, 2)[:, :, :, None]
    if activation == "softmax":
        products = (products * (scale or q.shape[3] ** -0.5) - per_head(lse)).exp()
    elif activation == "relu":
        products = products.relu()
    scores = (products if weights is None else products * per_head(weights)).sum(-1)
    if k_scale is None:
        return scores
    return scores * (k_scale.mT[:, :, None] if k_scale.dim() == 3 else k_scale[:, None, None])


def one_list(
    scores,
    position,
    start,
    end,
    topk,
    tokens_per_key=1,
    block_size=1,
    block_score="max",
    init_blocks=0,
    local_blocks=0,
    tail=False,
):
    """`scores` is a list of numbers. Without causality, `position` is infinite."""
    own = position // tokens_per_key
    keys = [j for j in range(len(scores)) if (j + 1) * tokens_per_key - 1 <= position]
    if (tail or local_blocks) and 0 <= own <= len(scores) and (position + 1) % tokens_per_key:
        keys.append(own)
    keys = [j for j in keys if start <= j < end]
    members = {}
    for j in keys:
        members.setdefault(j // block_size, []).append(j)
    blocks, extra = list(members), []
    if tail and keys[-1:] == [own] and (position + 1) % (block_size * tokens_per_key):
        extra = [blocks.pop()]
    forced = {*blocks[:init_blocks], *blocks[::-1][:local_blocks]}
    pool = {"max": max, "sum": sum}[block_score]
    others = sorted(
        (block for block in blocks if block not in forced),
        key=lambda block: -pool(scores[j] for j in members[block]),
    )
    chosen = sorted([*forced, *others[: topk - len(forced)], *extra])
    return chosen + [-1] * (topk + tail - len(chosen))


def lists(scores, topk, causal=True, q_offset=0, k_start=0, k_end=INF, **rule):
    """From `key_scores`. The three ranges are numbers, or tensors `[B]` or `[B, S]`."""
    B, G, S, _ = scores.shape

    def per_query(value):
        if not isinstance(value, torch.Tensor):
            return [[value] * S] * B
        return (value if value.dim() == 2 else value[:, None]).expand(B, S).tolist()

    offsets, starts, ends = map(per_query, (q_offset if causal else 2**62, k_start, k_end))
    chosen = [
        one_list(row, offsets[b][t] + t, starts[b][t], ends[b][t], topk, **rule)
        for b, of_batch in enumerate(scores.tolist())
        for of_group in of_batch
        for t, row in enumerate(of_group)
    ]
    width = topk + rule.get("tail", False)
    return torch.tensor(chosen, dtype=torch.int32, device=scores.device).view(B, G, S, width)


def divergence(
    index_q,
    index_k,
    weights,
    indices,
    q,
    kv,
    sm_scale=None,
    *,
    causal=True,
    q_offset=0,
    groups=None,
    tokens_per_key=1,
    block_size=1,
    activation="relu",
    target_pooling=None,
    lse=None,
):
    """`[B, S]`, through masks over all keys."""
    arange = lambda n: torch.arange(n, device=q.device)
    (B, S, H, D), keys, G = q.shape, index_k.shape[1], groups or 1
    position = (torch.as_tensor(q_offset, device=q.device).view(-1, 1) + arange(S))[
        :, None, :, None
    ]

    def kept(rows, per_block, tokens):
        """`[B, G, S, rows]`"""
        seen = ((arange(rows) + 1) * tokens - 1 <= position) | (not causal)
        if indices is None:
            return seen.expand(B, G, S, rows)
        return seen & (indices.view(B, G, S, -1, 1) == arange(rows) // per_block).any(-2)

    per_key = tokens_per_key if target_pooling else 1
    attended = kept(kv.shape[1], block_size * per_key, tokens_per_key // per_key)
    logits = torch.einsum(
        "bthd,bshd->bhts", q.double(), kv.double().repeat_interleave(H // kv.shape[2], 2)
    )
    logits = (logits * (sm_scale or D**-0.5)).masked_fill(
        ~attended.repeat_interleave(H // G, 1), -INF
    )
    total = logits.logsumexp(-1) if lse is None else lse.transpose(1, 2)
    targets = (logits - total[..., None]).exp().nan_to_num().unflatten(1, (G, -1)).mean(2)
    targets = torch.nn.functional.pad(targets, (0, keys * per_key - kv.shape[1]))
    targets = targets.unflatten(-1, (keys, per_key))
    counts = kept(keys, block_size, tokens_per_key)
    targets = (targets.amax(-1) if target_pooling == "max" else targets.sum(-1)) * counts
    scores = key_scores(index_q, index_k, weights, G, activation)
    targets = (targets / targets.sum(-1, keepdim=True)).nan_to_num().to(scores.dtype)
    log_chances = scores.masked_fill(~counts, -1e30).log_softmax(-1)
    return (targets.xlogy(targets) - targets * log_chances).sum(-1).mean(1)
