"""The way of every call: straight to the core, through autograd, or through `torch.ops.foveate`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import register_flop_formula

from foveate._machinery.autograd import SECOND_DERIVATIVE, differentiably
from foveate._machinery.calls import Unrecorded, arguments_of, call_of, field_of, tensors_in
from foveate._machinery.dispatch import OPERATORS, is_traced, needs_gradients
from foveate._machinery.tangents import has_tangents, refuse_tangents
from foveate._machinery.vmap import CannotFold, Samples

Call = TypeVar("Call", bound=tuple[Any, ...])
Results = TypeVar("Results")

_LIBRARY = torch.library.Library("foveate", "FRAGMENT")


class Operator(Generic[Call, Results]):
    """An operation says what it computes in a subclass. Its one instance registers itself.

    The schema's arguments are the call's fields, by name, with `functions`, `captured` and
    `integers` for its tapes. Exported programs hold it, so once released it may only gain last
    arguments, whose defaults are those of the fields.
    """

    schema: ClassVar[str]
    differentiable: ClassVar[int] = 1  # How many results are, from the first.
    saved_results: ClassVar[int] = 0  # How many `gradients` needs, from the first.
    batched: ClassVar[Sequence[str]] = ()  # Fields that start with the batch axis, as results do.
    shared: ClassVar[Sequence[str]] = ()  # Those in which that may also have size 1.
    any_leading_axes: ClassVar[bool] = False  # Then the one tensor needs no folding.

    def run(self, call: Call) -> Results:
        """On real tensors. A result that was not asked for may be None."""
        raise NotImplementedError

    def empty(self, call: Call) -> Results:
        """Results with the shapes, strides and dtypes of `run`'s."""
        raise NotImplementedError

    def flops(self, call: Call) -> int:
        return 0

    def gradients(
        self, call: Call, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        """By field. For `score`, a list of those of its tensors in the slots `trainable`."""
        raise NotImplementedError(f"foveate::{self.name} has no derivative")

    def with_tangents(self, call: Call) -> Any:
        """Dual results, for a call in which some tensor has a tangent."""
        refuse_tangents(f"foveate::{self.name}")

    def refusal(self, call: Call) -> str | None:
        """Why there is no derivative, if there is none. It may not read the call's tensors."""
        return None

    def for_training(self, call: Call) -> Call:
        """The call to run when gradients will be needed."""
        return call

    def saved(self, call: Call) -> Call:
        """What `gradients` gets of the call."""
        return call

    def folded(self, call: Call, samples: Samples) -> Any:
        """The results of all of vmap's samples from one call, or `CannotFold`."""
        if self.any_leading_axes:
            return self.traced(call)
        if not self.batched:
            raise CannotFold
        return samples.unfold(self.traced(samples.fold(call, self.batched, self.shared)))

    def check_devices(self, call: Call) -> None:
        """Before `empty`: one tensor on "meta" is enough to end up there."""
        first, *others = tensors_in(call)
        for other in others:
            if other.device != first.device and (other.dim() > 0 or not other.is_cpu):
                raise ValueError(
                    f"one tensor is on {other.device} but all must be on {first.device}"
                )

    def __call__(self, call: Call) -> Results:
        results: Results
        if is_dynamo_compiling():
            results = self._under_dynamo(call)
        elif is_traced(tensors := tensors_in(call)):
            results = self.traced(call)
        elif needs_gradients(tensors) and self.differentiable:
            results = differentiably(self, self.for_training(call), self.run)
        else:
            results = self.run(call)
        return results

    def traced(self, call: Call) -> Results:
        if needs_gradients(tensors_in(call)):
            call = self.for_training(call)
        results: Results = self._operator(*arguments_of(call, self._names))
        return results

    def __init__(self, call_type: type[Call]) -> None:
        self.call_type, self.name = call_type, self.schema.partition("(")[0]
        OPERATORS[self.name] = self
        _LIBRARY.define(self.schema, tags=[torch.Tag.pt2_compliant_tag])
        self._operator = getattr(torch.ops.foveate, self.name).default
        self._names = [argument.name for argument in self._operator._schema.arguments]
        _LIBRARY.impl(self.name, self._real, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(self._operator, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self._operator, self._under_vmap, lib=_LIBRARY)
        register_flop_formula(self._operator.overloadpacket, get_raw=True)(
            lambda *arguments, out_val: self.flops(self._call_of(arguments))
        )

    def _call_of(self, arguments: Sequence[Any]) -> Call:
        call: Call = call_of(self.call_type, self._names, arguments)
        return call

    @_disable_dynamo
    def _real(self, *arguments: Any) -> Any:
        return _all_tensors(self.run(self._call_of(arguments)))

    def _fake(self, *arguments: Any) -> Any:
        self.check_devices(call := self._call_of(arguments))
        return _all_tensors(self.empty(call))

    def _under_autograd(self, keys: Any, *arguments: Any) -> Any:
        def run_below(_: object = None) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        if self.differentiable:
            if has_tangents(tensors := tensors_in(arguments)):
                return self.with_tangents(self._call_of(arguments))
            if needs_gradients(tensors):
                return differentiably(self, self._call_of(arguments), run_below)
        return run_below()

    def _under_vmap(self, info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
        samples = Samples(info.batch_size)
        marked = lambda value, axis: value if axis is None else samples.mapped(value, axis)
        call = self._call_of(tree_map(marked, arguments, axes))
        try:
            results = self.folded(call, samples)
        except CannotFold:
            results = samples.loop(call, self.traced, lambda one: _all_tensors(self.empty(one)))
        return results, tree_map(lambda _: 0, results)

    def _under_dynamo(self, call: Call) -> Any:
        if not isinstance(field_of(call, "mask"), Unrecorded):
            return self._operator(*arguments_of(call, self._names))
        from foveate._machinery.dynamo import trace  # PyTorch takes long to import Dynamo.

        return trace(self.name, call)


class BackwardOperator(Operator[Call, Results]):
    def refusal(self, call: Call) -> str:
        return SECOND_DERIVATIVE


def _all_tensors(results: Any) -> Any:
    """A schema's results cannot be None."""
    if not isinstance(results, tuple):
        return results
    return tuple(results[0].new_empty(0, dtype=torch.float32) if t is None else t for t in results)
