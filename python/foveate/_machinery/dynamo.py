"""Lets `torch.compile` through. Only Dynamo imports this, and it uses private parts of Dynamo.

Dynamo cannot trace the recorder, nor pass it a closure. But it knows how to turn the functions of
PyTorch's FlexAttention operator into graphs with explicit captures, so ours poses as that one.
The graphs are then recorded like any other function.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._ops import HigherOrderOperator
from torch.nn.attention.flex_attention import noop_mask

from foveate._ops.block_mask import record_and_list
from foveate._ops.flex.attention import record_and_attend
from foveate._ops.paged import record_and_attend_paged
from foveate.distributed._operators import record_and_attend_across

_NAME = "foveate_with_functions"
_TARGETS: dict[str, Callable[..., Any]] = {
    "attend": record_and_attend,
    "list": record_and_list,
    "paged": record_and_attend_paged,
    "across": record_and_attend_across,
}


class _WithFunctions(HigherOrderOperator):
    def __init__(self) -> None:
        super().__init__(_NAME)  # type: ignore[no-untyped-call]

    def __call__(
        self,
        probe: Tensor,
        target: str,
        arguments: tuple[Any, ...],
        score_graph: Callable[..., Any],
        block_mask: tuple[Callable[..., Any]],
        scale: None,
        kernel_options: dict[str, Any],
        score_captures: tuple[Any, ...] = (),
        mask_captures: tuple[Any, ...] = (),
    ) -> Any:
        # The recorder needs `__torch_function__`, which is off in a graph that met a subclass.
        with torch._C._EnableTorchFunction():
            return _TARGETS[target](
                lambda *inputs: score_graph(*inputs, *score_captures),
                lambda *inputs: block_mask[-1](*inputs, *mask_captures),
                *arguments,
            )


_with_functions = _WithFunctions()
higher_order_ops._hop_name_to_variable_class[_NAME] = (
    higher_order_ops.FlexAttentionHigherOrderVariable
)


def _unchanged(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return score


def trace(target: str, device: torch.device, score_mod: Any, mask_mod: Any, *arguments: Any) -> Any:
    """Calls the target with the two functions and `arguments`, as one node of Dynamo's graph."""
    probe = torch.empty((), dtype=torch.float32, device=device)  # Dynamo's scores are made like it.
    score_mod = _unchanged if score_mod is None else score_mod
    mask_mod = noop_mask if mask_mod is None else mask_mod
    # Dynamo's positions are int32, and it refuses `score += ...` on an input.
    wide_score = lambda s, b, h, q, kv: score_mod(
        s.clone(), b.long(), h.long(), q.long(), kv.long()
    )
    wide_mask = lambda b, h, q, kv: mask_mod(b.long(), h.long(), q.long(), kv.long())
    return _with_functions(probe, target, arguments, wide_score, (wide_mask,), None, {})
