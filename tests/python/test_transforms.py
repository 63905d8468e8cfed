"""`torch.func`, against autograd and Python's loops."""

import pytest
import torch
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import foveate
from every_operation import (
    ALL,
    DIFFERENTIABLE,
    decode,
    dense_loss,
    each,
    inputs_of,
    paged,
    with_derivatives,
)
from foveate import masks, scores, seer
from tiny_models import DECODERS, batch, pair

# PyTorch warns where an operator has no rule of its own.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")

TRAINABLE = [*DIFFERENTIABLE, dense_loss]
SAMPLES = 3


def close(found, expected):
    """A folded batch may be split among thread blocks, and so rounded, in another way."""
    if isinstance(expected, torch.Tensor):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        error = 2**-6 if found.is_cuda and found.is_floating_point() else 1e-6
        scale = expected.float().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(found, expected, atol=error * scale, rtol=0)
    else:
        for one, other in zip(found, expected, strict=True):
            close(one, other)


def looped(function, *mapped):
    results = [function(*sample) for sample in zip(*mapped, strict=True)]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results)
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def samples_of(tensor):
    """They differ, and are as valid as the tensor."""
    if tensor.is_floating_point():
        return torch.randn(SAMPLES, *tensor.shape, device=tensor.device).to(tensor.dtype)
    return torch.stack([tensor, tensor // 2, tensor.flip(-1)])


def total(results):
    return sum(t.float().nan_to_num(0, 0, 0).sin().sum() for t in results)


def by_autograd(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves)


def as_function(operation, inputs, names):
    return lambda *tensors: operation(**inputs | dict(zip(names, tensors, strict=True)))


def random(device, *shape):
    return torch.randn(shape, device=device).to(torch.float32 if device == "cpu" else torch.half)


@each(TRAINABLE)
def test_grad_and_vjp(device, operation):
    inputs = inputs_of(operation, device, 2)
    names = with_derivatives(operation, inputs)
    loss = lambda *tensors: total(as_function(operation, inputs, names)(*tensors))
    primals = [inputs[name] for name in names]
    expected = by_autograd(loss, *primals)
    close(grad(loss, tuple(range(len(names))))(*primals), expected)
    value, pull = vjp(loss, *primals)
    close(pull(torch.ones_like(value)), expected)


@pytest.mark.parametrize("B", [1, 2])
@each([*ALL, dense_loss])
def test_vmap_over_each_tensor_and_over_all(device, operation, B):
    inputs = inputs_of(operation, device, B)
    for names in (*zip(inputs), tuple(inputs)):
        function = as_function(operation, inputs, names)
        mapped = [samples_of(inputs[name]) for name in names]
        found = vmap(function, -1)(*[tensor.movedim(0, -1) for tensor in mapped])
        close(found, looped(function, *mapped))


@each(TRAINABLE)
def test_each_sample_gets_its_own_gradients(device, operation):
    inputs = inputs_of(operation, device, 2)
    names = with_derivatives(operation, inputs)
    loss = lambda *tensors: total(as_function(operation, inputs, names)(*tensors))
    for at, name in enumerate(names):
        every = lambda x, name=name: [x if n == name else inputs[n] for n in names]
        mapped = samples_of(inputs[name])
        expected = looped(lambda x, every=every: by_autograd(loss, *every(x)), mapped)
        gradients = grad(loss, tuple(range(len(names))))
        close(vmap(lambda x, every=every, of=gradients: of(*every(x)))(mapped), expected)
        summed = lambda xs, every=every: vmap(lambda x: loss(*every(x)))(xs).sum()
        close(grad(summed)(mapped), expected[at])
        close(by_autograd(summed, mapped)[0], expected[at])


@each(TRAINABLE)
def test_jacrev(device, operation):
    inputs = inputs_of(operation, device, 2)
    names = with_derivatives(operation, inputs)
    primals = tuple(inputs[name] for name in names)

    def some(*tensors):
        out = as_function(operation, inputs, names)(*tensors)[0].float().flatten()
        return out[len(out) // 2 :: len(out) // 4 + 1]

    expected = torch.autograd.functional.jacobian(some, primals)
    found = jacrev(some, tuple(range(len(names))))(*primals)
    close([a.to(b.dtype) for a, b in zip(found, expected, strict=True)], expected)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "foveate"
        return func(*args, **kwargs or {})


def layer(x, table, gain, lengths):
    """Its functions read `b`, and tensors of no, one and two axes."""
    score_mod = lambda s, b, h, q, kv: s * gain + table[b, kv] * (b + 1)
    mask_mod = lambda b, h, q, kv: kv < lengths[b]
    return foveate.flex_attention(x, x, x, score_mod, mask_mod=mask_mod)


def layer_inputs(device, *samples):
    table, gain = torch.randn(*samples, 2, 20, device=device), torch.rand(samples, device=device)
    lengths = torch.randint(1, 21, (*samples, 2), device=device)
    return random(device, *samples, 2, 2, 20, 16), table, gain, lengths


def test_folded_samples_see_their_own_batch_and_tensors(device):
    inputs = layer_inputs(device, 2, SAMPLES)
    gradients = grad(lambda *tensors: total([layer(*tensors)]), (0, 1, 2))
    with Launches() as launches:
        found = vmap(vmap(gradients))(*inputs)
    assert launches.count == 2
    close(found, looped(lambda *inner: looped(gradients, *inner), *inputs))


@pytest.mark.parametrize("key_batch", [1, 2])
def test_keys_that_the_batch_shares(device, key_batch):
    query, value = random(device, 2, 4, 9, 16), random(device, 1, 2, 30, 16)
    attend = lambda *qkv: total([foveate.flex_attention(*qkv, enable_gqa=True)])
    gradients = lambda key: grad(attend, (0, 1, 2))(query, key, value)
    keys = random(device, SAMPLES, key_batch, 2, 30, 16)
    close(vmap(gradients)(keys), looped(gradients, keys))


def test_a_block_mask_for_each_sample(device):
    x = random(device, 1, 2, 40, 16)

    def attend(ids):
        blocks = foveate.create_block_mask(masks.documents(ids), 1, 1, 40, 40, device, 16)
        return (
            foveate.flex_attention(x, x, x, block_mask=blocks),
            blocks.kv_num_blocks,
            foveate.flex_attention(x, x, x, block_mask=blocks),
        )

    ids = torch.arange(40, device=device) // torch.tensor([[7], [20], [40]], device=device)
    close(vmap(attend)(ids), looped(attend, ids))


def test_ragged_queries_and_a_buffer(device):
    _, cache, table, lengths, *_ = inputs_of(paged, device, 2).values()
    starts = torch.tensor([0, 1, 2], dtype=torch.int32, device=device)
    attend = lambda query: foveate.paged_attention(
        query, cache, cache, table, lengths, cu_seqlens_q=starts, out=torch.empty_like(query)
    )
    queries = torch.randn(SAMPLES, 2, 2, 16, device=device).bfloat16()
    close(vmap(attend)(queries), looped(attend, queries))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_rule_for_randomness(device, randomness):
    x = random(device, 1, 1, 16, 16).expand(SAMPLES, -1, -1, -1, -1)
    eye = torch.eye(16, dtype=x.dtype, device=device)[None, None]

    def weights_twice(x):
        weights, pull = vjp(lambda value: foveate.flex_attention(x, x, value, dropout_p=0.5), eye)
        return weights, pull(eye)[0].mT

    forward, backward = vmap(weights_twice, randomness=randomness)(x)
    assert torch.equal(forward == 0, backward == 0)
    assert torch.equal(forward[0], forward[1]) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(weights_twice)(x)


def test_tensors_that_outlive_a_transform():
    x, kept = torch.randn(1, 2, 9, 16, requires_grad=True), []
    grad(lambda y: kept.append(x * 1) or y)(torch.ones(()))
    attend = lambda key: foveate.flex_attention(x.detach(), key, key).sum()
    close(torch.autograd.grad(attend(kept[0]), x), by_autograd(attend, x))


def test_no_samples_and_bad_ones():
    x, attend = torch.randn(2, 2, 9, 16), foveate.flex_attention
    assert vmap(lambda y: attend(y, x, x))(torch.empty(0, *x.shape)).shape == (0, *x.shape)
    assert vmap(lambda s: attend(x, x, x, sinks=s))(torch.empty(0, 2)).shape == (0, *x.shape)
    with pytest.raises(ValueError, match=r"key has shape \[2, 2, 9, 16\]"):
        vmap(lambda y: attend(y[None], x, x))(x)


def test_a_ready_function_checks_every_sample():
    x = torch.randn(1, 1, 9, 16)
    documents = lambda starts: masks.documents(cu_seqlens=starts, length=9)
    attend = lambda starts: foveate.flex_attention(x, x, x, mask_mod=documents(starts))
    starts = torch.tensor([[0, 4, 9], [0, 6, 9]])
    close(vmap(attend)(starts), looped(attend, starts))
    with pytest.raises(ValueError, match="cu_seqlens"):
        vmap(attend)(torch.tensor([[0, 4, 9], [0, 9, 6]]))


@each([*TRAINABLE, paged, decode])
def test_missing_derivatives_are_refused(operation):
    inputs = inputs_of(operation, "cpu")
    name = with_derivatives(operation, inputs)[0]
    loss = lambda x: total(operation(**inputs | {name: x * inputs[name]}))
    missing = "second derivative" if operation in TRAINABLE else "no derivative"
    for second in (grad(grad(loss)), jacrev(jacrev(loss))):
        with pytest.raises(NotImplementedError, match=missing):
            second(torch.ones(()))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.hessian(loss)(torch.ones(()))


def test_compiled_and_exported_programs():
    class Layer(torch.nn.Module):
        def forward(self, x, table):
            return (
                foveate.flex_attention(x, x, x, scores.relative_bias(table), mask_mod=masks.causal)
                .sin()
                .sum()
            )

    xs, table = torch.randn(SAMPLES, 2, 2, 20, 16), torch.randn(2, 9)
    expected = looped(lambda x: by_autograd(Layer(), x, table), xs)
    per_sample = lambda module: vmap(grad(module, (0, 1)), (0, None))
    close(per_sample(torch.export.export(Layer(), (xs[0], table)).module())(xs, table), expected)
    close(
        torch.compile(per_sample(Layer()), fullgraph=True, backend="aot_eager")(xs, table), expected
    )


def test_a_gate_gets_gradients_for_each_sample():
    gate = seer.AttentionGate(2, 2, 16, block_size=16)
    parameters, xs = dict(gate.named_parameters()), torch.randn(SAMPLES, 1, 2, 48, 16)

    def loss(parameters, x):
        _, targets = seer.attention_with_targets(x, x, x, block_size=16)
        return seer.distillation_loss(functional_call(gate, parameters, (x, x)), targets)

    expected = looped(
        lambda x: torch.autograd.grad(loss(parameters, x), [*parameters.values()]), xs
    )
    found = vmap(grad(loss), (None, 0))(parameters, xs)
    torch.testing.assert_close([*found.values()], expected)


def test_a_transformers_model():
    model, _ = pair("gemma2", DECODERS["gemma2"], "cpu")
    tokens, real = batch("cpu", "right")
    parameters = dict(model.model.layers[0].self_attn.named_parameters("model.layers.0.self_attn"))

    def loss(parameters, tokens, real):
        logits = functional_call(model, parameters, (tokens[None], real[None])).logits[0]
        return (logits.logsumexp(-1) * real).sum()

    def expected_of(*sample):
        named = lambda *tensors: dict(zip(parameters, tensors, strict=True))
        return by_autograd(lambda *tensors: loss(named(*tensors), *sample), *parameters.values())

    expected = looped(expected_of, tokens, real)
    close(grad(loss)(parameters, tokens[0], real[0]).values(), [t[0] for t in expected])
    found = vmap(grad(loss), (None, 0, 0))(parameters, tokens, real)
    torch.testing.assert_close([*found.values()], expected, atol=1e-4, rtol=1e-4)
