"""Runs PyTorch's own samples of each recorded operation inside a mask and a score function.

It is a program, because importing the samples changes PyTorch's and Hypothesis's settings.
"""

import argparse
import collections
import itertools
import json
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import foveate
from foveate._binding.tensors import DTYPES
from foveate._functions.record.proxies import _OPERATIONS
from reference import kept_by_kernel, scores_by_kernel

REAL_DTYPES = DTYPES[: DTYPES.index(torch.float64) + 1]
TERNARY = {"where", "clamp", "lerp", "addcmul", "masked_fill"}
CASTS = {"byte", "char", "short", "int", "long"}
LARGEST = 12  # Beyond it, an elementwise sample is spread over the queries.

# PyTorch's versions choose different gradients where the operands of these are equal.
KINKED = {"clamp", "clamp_min", "clamp_max", "fmin", "fmax"}


def is_recorded(info):
    name = info.name.removeprefix("nn.functional.").removeprefix("special.").replace(".", "_")
    return name in _OPERATIONS


def spellings(info):
    method = lambda x, *args, **kwargs: getattr(x, info.name)(*args, **kwargs)
    if info.name.startswith("__"):  # A tensor's own take no other `self`.
        return [method]
    methods = [method] if info.method_variant is not None else []
    return [info.op, *[alias.op for alias in info.aliases], *methods]


def mixed_samples(info, dtype):
    """PyTorch's own have no tensors of two dtypes, and no vector beside a single value."""
    if not isinstance(info, BinaryUfuncInfo):
        return
    # Every float holds these. PyTorch's devices differ on whether a single factor is rounded.
    make = lambda shape, dtype: (torch.randint(8, 80, shape) / 8).to(dtype)
    for other, shapes in itertools.product(REAL_DTYPES, [((), ()), ((3,), ()), ((), (3,))]):
        yield SampleInput(make(shapes[0], dtype), make(shapes[1], other))


class Case:
    def __init__(self, info, sample, spelling):
        self.name, self.spelling = info.name, spelling
        self.arguments = tree_map_only(
            torch.Tensor, torch.Tensor.detach, ((sample.input, *sample.args), sample.kwargs)
        )
        tensors = self.tensors()
        elementwise = isinstance(info, (UnaryUfuncInfo, BinaryUfuncInfo)) or info.name in TERNARY
        self.spread = elementwise and max(t.numel() for t in tensors) > LARGEST
        if self.spread:
            shape = torch.broadcast_shapes(*[t.shape for t in tensors])
            flat = lambda t: t.expand(shape).flatten()[:2048]
            self.arguments = tree_map_only(torch.Tensor, flat, self.arguments)

    def __repr__(self):
        brief = lambda t: f"{t.dtype}{list(t.shape)}"
        return f"{self.name}{tree_map_only(torch.Tensor, brief, self.arguments)}"

    def tensors(self):
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    def run(self, convert):
        args, kwargs = tree_map_only(torch.Tensor, convert, self.arguments)
        results = self.spelling(*args, **kwargs)
        return list(results) if isinstance(results, (tuple, list)) else [results]

    def entry(self, which, expected, b, q):
        """Entry `q` of a result."""
        found = self.run(lambda t: t[q] if self.spread else t[None][b * 0])[which]
        assert found.dtype == expected.dtype, f"the dtype is {found.dtype}, not {expected.dtype}"
        if self.spread:
            return found
        assert found.shape == expected.shape, f"the shape is {found.shape}, not {expected.shape}"
        entry, *others = found.flatten()
        for at, other in enumerate(others, 1):
            entry = torch.where(q == at, other, entry)
        return entry


def allowance(expected, case):
    """Sums may cancel, so the operands' size counts too."""
    eps, tiny = torch.finfo(expected.dtype).eps, torch.finfo(expected.dtype).tiny
    size = expected.double().abs().nan_to_num(0, 0)
    fine = torch.finfo(torch.promote_types(expected.dtype, torch.float32)).eps
    return size * max(eps, 16 * fine) + 16 * fine + tiny


def check_as_mask(case, which, expected):
    wanted = expected.flatten()
    slack = allowance(wanted, case) if wanted.is_floating_point() else None

    def mask_mod(b, h, q, kv):
        found = case.entry(which, expected, b, q)
        same = (found == wanted[q]) | (found.isnan() & wanted[q].isnan())
        if slack is None:
            return same
        return same | (h == 1) & ((found.double() - wanted[q].double()).abs() <= slack[q])

    same, close = kept_by_kernel(mask_mod, (1, 2, len(wanted), 1), "cpu")[0, :, :, 0]
    assert close.all(), f"in a mask, {describe(case, ~close, wanted)}"
    if wanted.dtype.itemsize == 2:  # A difference in fp32's last digit seldom turns a rounding.
        assert (~same).sum() <= 1 + len(same) // 100, f"rounded, {describe(case, ~same, wanted)}"


def check_as_score(case, which, expected):
    wanted, zeros = expected.flatten().float(), torch.zeros(1, 1, expected.numel(), 8)
    score_mod = lambda s, b, h, q, kv: case.entry(which, expected, b, q)
    found = scores_by_kernel(score_mod, zeros, zeros[:, :, :1]).flatten()
    rtol = max(torch.finfo(expected.dtype).eps, 1e-4)
    close = found.isclose(wanted, rtol=rtol, atol=1e-4, equal_nan=True)
    assert close.all(), f"in a score, {describe(case, ~close, wanted, found)}"


def check_gradients(case):
    """With one key, lse is the score."""
    if case.name in KINKED:
        moved = lambda t: t + torch.rand(t.shape) if t.dtype == torch.float32 else t
        case.arguments = tree_map_only(torch.Tensor, moved, case.arguments)
    leaves = [t.requires_grad_() for t in case.tensors() if t.dtype == torch.float32]
    expected = case.run(lambda t: t)[0]
    if expected.requires_grad and all((t.abs() < 1e4).all() for t in (expected, *leaves)):
        zeros = torch.zeros(1, 1, expected.numel(), 8)
        score_mod = lambda s, b, h, q, kv: s + case.entry(0, expected, b, q)
        key = zeros[:, :, :1].clone().requires_grad_()
        lse = foveate.flex_attention(zeros, key, key, score_mod, return_lse=True)[1]
        weights = torch.linspace(1, 2, expected.numel())
        ours, theirs = (
            torch.autograd.grad(y.flatten().float() @ weights, leaves, materialize_grads=True)
            for y in (lse, expected)
        )
        for found, wanted in zip(ours, theirs, strict=True):
            found, wanted = found.flatten(), wanted.flatten()
            close = found.isclose(wanted, rtol=2e-3, atol=2e-3) | ~wanted.isfinite()
            assert close.all(), f"in a gradient, {describe(case, ~close, wanted, found)}"
    for leaf in leaves:
        leaf.requires_grad_(False)


def is_differentiable(info, sample, tensors):
    """PyTorch's own gradients are coarse with 16-bit operands, and wrap with smaller ones."""
    first_operands = sample.args if info.name == "__rmod__" else [sample.input]
    has_formula = info.supports_autograd and all(map(torch.is_tensor, first_operands))
    least = 4 if isinstance(info, BinaryUfuncInfo) else 1
    return has_formula and all(least <= t.dtype.itemsize != 2 for t in tensors)


def describe(case, wrong, *results):
    at = int(wrong.nonzero()[0])
    operands = [t.flatten()[at].item() for t in case.tensors() if t.numel() == len(wrong)]
    values = " but is ".join(str(result[at].item()) for result in results)
    return f"{int(wrong.sum())} of {len(wrong)} differ: of {operands}, it must be {values}"


def check(info, sample, spelling):
    """Says whether the sample "agrees", is "refused" or is "skipped". Anything else raises."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    usable = lambda t: t.dtype in REAL_DTYPES and t.layout == torch.strided and t.numel() > 0
    if not tensors or not all(map(usable, tensors)):
        return "skipped"
    case = Case(info, sample, spelling)
    try:
        results = case.run(lambda t: t)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        return "skipped"
    if not all(isinstance(result, torch.Tensor) and usable(result) for result in results):
        return "skipped"
    dtype = results[0].dtype
    if info.name in CASTS and not all((t.double().abs() < 2**31).all() for t in tensors):
        return "skipped"  # PyTorch leaves the result undefined.
    if dtype in (torch.float16, torch.bfloat16) and (
        info.name in ("prod", "rsqrt") or "alpha" in case.arguments[1]
    ):
        # The CPU rounds after each step of these, or only at the end, depending on the length.
        wide = Case(info, sample, spelling)
        wide.arguments[1].pop("dtype", None)
        results = [wide.run(lambda t: t.to(dtype).float())[0].to(dtype)]
    try:
        for which, expected in enumerate(results[:2]):
            check_as_mask(case, which, expected)
            if expected.is_floating_point():
                check_as_score(case, which, expected)
        if results[0].dtype == torch.float32 and is_differentiable(info, sample, tensors):
            check_gradients(case)
    except (TypeError, ValueError, IndexError) as error:
        return f"refused: {error}"
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None
    return "agrees"


def outcomes(info, samples):
    ways = spellings(info)
    for sample in samples:
        try:
            yield check(info, sample, random.choice(ways))
        except Exception as error:
            yield f"WRONG: {type(error).__name__}: {error}"


def all_outcomes(info, dtypes):
    for dtype in dtypes:
        yield from outcomes(info, info.reference_inputs("cpu", dtype))
        yield from outcomes(info, mixed_samples(info, dtype))


def few_outcomes(info, dtypes):
    """Up to the first sample that agrees, in a float, in any dtype, and in two dtypes."""
    real = random.choice([dtype for dtype in dtypes if dtype.is_floating_point] or dtypes)
    other = random.choice(dtypes)
    for source in (
        *[info.sample_inputs("cpu", d) for d in (real, other)],
        mixed_samples(info, real),
    ):
        samples = [s for s in itertools.islice(source, 40) if is_small(s)]
        for outcome in outcomes(info, random.sample(samples, len(samples))):
            yield outcome
            if outcome == "agrees":
                break


def is_small(sample):
    return not isinstance(sample.input, torch.Tensor) or sample.input.numel() <= 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operations; all by default")
    parser.add_argument("--few", action="store_true", help="only a few samples of each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    for info in op_db:
        dtypes = [dtype for dtype in REAL_DTYPES if info.supports_dtype(dtype, "cpu")]
        if dtypes and is_recorded(info) and info.name in (options.names or [info.name]):
            random.seed(info.full_name)
            torch.manual_seed(0)
            found = list((few_outcomes if options.few else all_outcomes)(info, dtypes))
            totals.update(outcome.partition(":")[0] for outcome in found)
            totals["operations that agree"] += "agrees" in found
            for outcome in sorted({o for o in found if ":" in o})[:5]:
                print(info.name, outcome, flush=True)
    print(json.dumps(totals))
    sys.exit(totals["WRONG"] > 0)


if __name__ == "__main__":
    main()
