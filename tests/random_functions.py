"""Random mask and score functions, as source text that runs on proxies and on tensors alike.

Integers, booleans and "exact" floats use operations that IEEE arithmetic fixes to the bit, so they
may feed comparisons and roundings. "Smooth" floats use all the others, on safe ranges, and only
ever reach the score.
"""

import random
import re

import torch

SHAPE = (2, 2, 70, 150)

RULES = {
    "integer": [
        "(<integer> + <integer>)", "(<integer> - <integer>)", "(<integer> * <integer>)",
        "(<integer> + <small>)", "(<small> - <integer>)", "(<integer> * <small>)",
        "(<integer>.long() * <large>)", "(<integer> // <divisor>)", "(<integer> % <divisor>)",
        "(<integer>.long() // -<divisor>)", "(<integer>.long() % -<divisor>)",
        "(<integer> // (<integer> % 9 * 2 - 7).long())", "(<integer> % (<integer> % 9 * 2 - 7).long())",
        "torch.div(<integer>, <divisor>, rounding_mode='trunc')", "torch.fmod(<integer>, <divisor>)",
        "(<integer> & <integer>)", "(<integer> | <integer>)", "(<integer> ^ <integer>)",
        "(<integer> & <small>)", "(~<integer>)", "(-<integer>)", "<integer>.abs()", "<integer>.sign()",
        "(<integer> << <shift>)", "(<integer> >> <shift>)", "(<integer> >> (<integer> % 7))",
        "(<integer> << (<integer> % 70))", "(<integer> ** 2)", "(<integer> ** 5)",
        "(<integer> ** (<integer> % 4))", "torch.minimum(<integer>, <integer>)",
        "torch.max(<integer>, <integer>)", "<integer>.clamp(3, 90)", "<integer>.floor()",
        "torch.where(<boolean>, <integer>, <integer>)", "torch.where(<boolean>, <small>, <integer>)",
        "<boolean>.to(<integers>)", "<integer>.to(<integers>)", "(<boolean> + <integer>)",
        "<exact>.float().nan_to_num().clamp(-99, 99).long()", "<integer_table>[<index>]",
        "grid[h][<index>]", "pairs[<index>].sum(-1)", "(pairs[q] - pairs[kv]).abs().amax(-1)",
    ],
    "boolean": [
        "(<integer> <compare> <integer>)", "(<integer> <compare> <small>)",
        "(<integer> <compare> <integer>)", "(<exact> <compare> <exact>)", "(<exact> <compare> <real>)",
        "(<integer> <compare> <exact>)", "(<boolean> & <boolean>)", "(<boolean> | <boolean>)",
        "(<boolean> ^ <boolean>)", "(~<boolean>)", "(<boolean> == <boolean>)", "(<boolean> * <boolean>)",
        "torch.logical_and(<integer>, <boolean>)", "torch.logical_not(<integer> % 3)",
        "torch.where(<boolean>, <boolean>, <boolean>)", "flags[<index>]", "<exact>.isnan()",
        "<exact>.isfinite()", "(pairs[q] == pairs[kv]).any(-1)", "(q.new_ones((), dtype=torch.bool) & <boolean>)",
    ],
    "exact": [
        "(<exact> + <exact>)", "(<exact> - <exact>)", "(<exact> * <exact>)", "(<exact> / <exact>)",
        "(<exact> * <real>)", "(<exact> + <real>)", "(<real> / <exact>)", "(<integer> / <divisor>)",
        "(<integer> * <real>)", "(<exact> + <integer>)", "(-<exact>)", "<exact>.abs()",
        "<exact>.floor()", "<exact>.ceil()", "<exact>.round()", "<exact>.trunc()",
        "(<tame> // 0.75)", "(<tame> % 1.5)", "torch.fmod(<tame>, 1.25)",
        "torch.div(<tame>, 0.75, rounding_mode='trunc')", "torch.minimum(<exact>, <exact>)",
        "<exact>.clamp(min=-2.5)", "<exact>.relu()", "torch.where(<boolean>, <exact>, <real>)",
        "<exact>.to(<reals>)", "<integer>.float()", "<real_table>[<index>]", "(<exact> ** 2)",
    ],
    "smooth": [
        "(<smooth> + <smooth>)", "(<smooth> - <smooth>)", "(<smooth> * <unit>)", "(<smooth> * <real>)",
        "(<smooth> / <real>)", "(<smooth> / <positive>)", "torch.where(<boolean>, <smooth>, <smooth>)",
        "torch.maximum(<smooth>, <smooth>)", "torch.<anywhere>(<smooth>)", "torch.<anywhere>(<smooth>)",
        "torch.<near_zero>(<unit>)", "torch.<near_zero>(<unit>)", "torch.<above_one>(<positive>)",
        "torch.<above_one>(<positive>)", "F.<activation>(<smooth>)", "torch.atan2(<smooth>, <positive>)",
        "(<positive> ** <unit>)", "(<positive> ** 0.3)", "(2 ** <unit>)", "<smooth>.detach()",
        "torch.dot(vectors[q], vectors[kv])",
    ],
}  # fmt: skip

LEAVES = {
    "integer": ["q", "kv", "q", "kv", "(q - kv)", "b", "h", "torch.ones_like(q)"],
    "boolean": ["(q >= kv)", "(kv < 64)", "(q - kv < 20)"],
    "exact": ["(q / 8)", "kv.float()", "float32[kv]", "((q - kv) * 0.37)"],
    "smooth": ["score", "score", "(<tame> % 3.0)"],
    "tame": ["<exact>.float().nan_to_num().clamp(-500, 500)"],
    "unit": ["<smooth>.clamp(-0.8, 0.8)"],
    "positive": ["(<smooth>.abs() + 1.5)"],
    "index": ["q", "kv", "(q - kv)", "(<integer>.long() % 300 - 150)"],
    "small": ["0", "1", "2", "7", "33", "100"],
    "large": ["2654435761", "40503", "-6364136223846793005"],
    "divisor": ["1", "2", "3", "7", "16", "64"],
    "shift": ["0", "1", "3", "6"],
    "real": ["0.5", "-1.25", "2.0", "0.75"],
    "compare": ["<", "<=", ">", ">=", "==", "!="],
    "integers": ["torch.uint8", "torch.int8", "torch.int16", "torch.int32", "torch.int64"],
    "reals": ["torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"],
    "integer_table": ["uint8", "int8", "int16", "int32", "int64"],
    "real_table": ["float16", "bfloat16", "float32", "float64"],
    "anywhere": ["sin", "cos", "atan", "tanh", "asinh", "sigmoid", "erf", "erfc"],
    "near_zero": ["exp", "exp2", "expm1", "log1p", "tan", "asin", "acos", "sinh", "cosh", "atanh"],
    "above_one": ["log", "log2", "log10", "sqrt", "rsqrt", "acosh", "reciprocal"],
    "activation": ["gelu", "silu", "relu", "softplus", "elu", "mish", "logsigmoid", "leaky_relu"],
}


def _draw(kind, depth, rng):
    nested = kind in RULES and depth > 0 and rng.random() < 0.85
    rule = rng.choice(RULES[kind] if nested else LEAVES[kind])
    return re.sub(r"<(\w+)>", lambda found: _draw(found[1], depth - nested, rng), rule)


def draw_mask(seed, depth=4):
    rng = random.Random(seed)
    return f"lambda b, h, q, kv: {_draw('boolean', depth, rng)} ^ {_draw('boolean', depth, rng)}"


def draw_score(seed):
    rng = random.Random(seed)
    return f"lambda score, b, h, q, kv: {' + '.join(_draw('smooth', 3, rng) for _ in range(3))}"


def trainable_vectors(device):
    values = torch.randn(150, 3, generator=torch.Generator().manual_seed(1)) / 2
    return values.to(device).requires_grad_()


def build(source, device, vectors=None):
    generator = torch.Generator().manual_seed(0)
    rising = torch.randint(0, 2, (150,), generator=generator).cumsum(0)
    noise = torch.randn(150, generator=generator) * 4
    noise[[7, 77, 140]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    tensors = {
        **{name: (rising * 3 - 100).to(getattr(torch, name)) for name in LEAVES["integer_table"]},
        **{name: noise.to(getattr(torch, name)) for name in LEAVES["real_table"]},
        "flags": rising % 20 < 12,
        "grid": torch.stack([rising // 9, -rising]).int(),
        "pairs": torch.randint(0, 9, (150, 2), generator=generator),
    }
    scope = {name: tensor.to(device) for name, tensor in tensors.items()}
    scope["vectors"] = trainable_vectors(device).detach() if vectors is None else vectors
    return eval(source, {"torch": torch, "F": torch.nn.functional, **scope})


def eagerly(source, shape=SHAPE, *scores, vectors=None):
    """On whole CPU tensors of positions."""
    positions = torch.meshgrid(*[torch.arange(size) for size in shape], indexing="ij")
    source = source.replace("grid[h][", "grid[h, ").replace("torch.dot(", "torch.linalg.vecdot(")
    return build(source, "cpu", vectors)(*scores, *positions)
