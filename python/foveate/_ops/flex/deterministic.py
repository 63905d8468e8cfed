"""`flex_attention` whose gradients repeat bitwise, whatever PyTorch's global setting is."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from foveate._machinery.tangents import refuse_tangents
from foveate._ops.flex import call as passes
from foveate._ops.flex.attention import as_requested, checked_call, seeded
from foveate._ops.flex.call import BackwardCall, Call, Gradients
from foveate._ops.flex.operators import _Attend, _Differentiate, gradients_by


class _AttendDeterministically(_Attend):
    schema = f"deterministic_{_Attend.schema}"

    def with_tangents(self, call: Call) -> NoReturn:
        refuse_tangents("attention with deterministic=True")

    def gradients(
        self, call: Call, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        (out, lse), (d_out, d_lse) = results, d_results
        return gradients_by(_differentiate, BackwardCall(call, out, lse, d_out, d_lse, trainable))


class _DifferentiateDeterministically(_Differentiate):
    schema = f"deterministic_{_Differentiate.schema}"

    def run(self, call: BackwardCall) -> Gradients:
        return passes.differentiate(call, deterministic=True)


_attend = _AttendDeterministically(Call)
_differentiate = _DifferentiateDeterministically(BackwardCall)


def deterministic_attention(*arguments: Any, **options: Any) -> Any:
    call = checked_call(*arguments, **options)
    return as_requested(_attend(seeded(call)), call.with_lse, None)
