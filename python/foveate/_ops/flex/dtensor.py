"""`flex_attention` on DTensors: each rank attends with its own batches and heads."""

from collections.abc import Callable

from torch.distributed.tensor import DTensor

from foveate._machinery.dtensor import BATCH, HEADS, Layout
from foveate._ops.flex.call import Call, Results


def attend_sharded(call: Call, attend: Callable[[Call], Results]) -> Results:
    query, sinks, seed = call.query, call.sinks, call.seed
    assert isinstance(query, DTensor)
    layout = Layout(query)
    if seed is not None:  # The kernel adds the batch to it.
        seed = seed + layout.starts[HEADS] * query.shape[BATCH] + layout.starts[BATCH]
    local = call._replace(
        block_lists=[
            layout.part(t, "a list of block_mask", BATCH, HEADS) for t in call.block_lists
        ],
        sinks=None if sinks is None else layout.part(sinks, "sinks", HEADS),
        query=query.to_local(),
        key=layout.keys(call.key, "key"),
        value=layout.keys(call.value, "value"),
        score=layout.function(call.score),
        mask=layout.function(call.mask),
        seed=seed,
    )
    out, lse, max_scores = map(layout.result, attend(local))
    return out, lse, max_scores
