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

from foveate._machinery.calls import call_from, fields_of, record_functions
from foveate._machinery.dispatch import OPERATORS

_NAME = "foveate_with_functions"


class _WithFunctions(HigherOrderOperator):
    def __init__(self) -> None:
        super().__init__(_NAME)  # type: ignore[no-untyped-call]

    def __call__(
        self,
        probe: Tensor,
        target: tuple[str, ...],
        values: tuple[Any, ...],
        score_graph: Callable[..., Any],
        block_mask: tuple[Callable[..., Any]],
        scale: None,
        kernel_options: dict[str, Any],
        score_captures: tuple[Any, ...] = (),
        mask_captures: tuple[Any, ...] = (),
    ) -> Any:
        operator, fields = OPERATORS[target[0]], dict(zip(target[1:], values, strict=True))
        # The recorder needs `__torch_function__`, which is off in a graph that met a subclass.
        with torch._C._EnableTorchFunction():
            fields["score"], fields["mask"] = record_functions(
                lambda *inputs: score_graph(*inputs, *score_captures),
                lambda *inputs: block_mask[-1](None, *inputs, *mask_captures),
                probe.device,
            )
            return operator(call_from(operator.call_type, fields))


class _Variable(higher_order_ops.FlexAttentionHigherOrderVariable):
    def create_wrapped_node(self, tx: Any, query: Any, fn: Any, fn_name: str) -> Any:
        """A mask is traced like a score, since Dynamo's check of masks fails under `func.grad`."""
        return super().create_wrapped_node(tx, query, fn, "score_mod")


_with_functions = _WithFunctions()
higher_order_ops._hop_name_to_variable_class[_NAME] = _Variable


def _unchanged(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return score


def trace(name: str, call: Any) -> Any:
    """Records the call's functions and calls the named operator, as one node of Dynamo's graph."""
    fields = fields_of(call)
    score_mod = fields.pop("score").function if "score" in fields else None
    mask_mod = fields.pop("mask").function
    devices = [value.device for value in fields.values() if isinstance(value, Tensor)]
    # Dynamo's scores are made like it.
    probe = torch.empty((), dtype=torch.float32, device=devices[0])
    score_mod = _unchanged if score_mod is None else score_mod
    mask_mod = noop_mask if mask_mod is None else mask_mod
    # Dynamo's positions are int32, and it refuses `score += ...` on an input.
    wide_score = lambda s, b, h, q, kv: score_mod(
        s.clone(), b.long(), h.long(), q.long(), kv.long()
    )
    wide_mask = lambda _, b, h, q, kv: mask_mod(b.long(), h.long(), q.long(), kv.long())
    target, values = (name, *fields), tuple(fields.values())
    return _with_functions(probe, target, values, wide_score, (wide_mask,), None, {})
