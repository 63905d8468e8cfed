"""Models that select their keys, as they come and after `accelerate`, against eager attention."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveate
from selecting_models import SELECTING, pair
from tiny_models import DECODER, assert_agree, attend, build, flattened

LENGTH = 43
MINIMAX, QWEN, V4 = "minimax_m3_vl_text", "qwen4_exp_text", "deepseek_v4"
# Later versions count each token's keys, and leave packing to `cu_seq_lens_q`.
COUNTS_KEYS = hasattr(transformers.masking_utils, "create_compression_mask")
CASES = [(name, True) for name in SELECTING] + [("hy_v4", False), ("glm5_next", False)]
CASES += [(MINIMAX, False)]
every_case = pytest.mark.parametrize(("name", "accelerated"), CASES)


def batch(device, side):
    tokens = torch.randint(2, 99, (2, LENGTH), device=device)
    real = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [5]], device=device)
    return tokens, (real if side == "left" else real.flip(1)).long()


def logits_and_gradients(model, tokens, real=None):
    logits = model(tokens, attention_mask=real, use_cache=False).logits
    logits = logits if real is None else logits[real.bool()]
    logits.logsumexp(-1).sum().backward()
    gradients = [
        weights.grad.flatten() for weights in model.parameters() if weights.grad is not None
    ]
    return logits, torch.cat(gradients)


def assert_trains_alike(ours, eager, *inputs):
    for results in zip(*(logits_and_gradients(m, *inputs) for m in (ours, eager)), strict=True):
        assert_agree(*results)


@every_case
@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_gradients(device, name, accelerated, side):
    assert_trains_alike(*pair(name, device, accelerated), *batch(device, side))


@every_case
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, name, accelerated, cache):
    if name == V4 and cache == "static" and not COUNTS_KEYS:
        pytest.skip("it has no static cache")
    tokens, real = batch(device, "left")
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    options |= {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (
        torch.stack(model.generate(tokens, attention_mask=real, **options).logits)
        for model in pair(name, device, accelerated)
    )
    assert_agree(ours, eager)


@pytest.mark.parametrize("name", SELECTING)
@pytest.mark.parametrize("length", [1, 3])
def test_fewer_tokens_than_a_pool(name, length):
    assert_trains_alike(*pair(name), torch.randint(2, 99, (2, length)))


@pytest.mark.parametrize("name", ["axk2", QWEN])
@torch.no_grad()
def test_padding_between_tokens(name):
    tokens, real = batch("cpu", "left")
    real[0, 9:12] = 0
    assert_agree(*[m(tokens, attention_mask=real).logits[real.bool()] for m in pair(name)])


@pytest.mark.parametrize(("name", "accelerated"), [*CASES, (V4, False), (QWEN, False)])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_packed_documents_are_kept_apart_or_refused(name, accelerated, use_cache):
    ours, eager = pair(name, accelerated=accelerated)
    documents = [torch.randint(2, 99, (n,)) for n in (18, 1, 3, 21)]
    inputs = flattened(documents, return_flash_attn_kwargs=True) | {"use_cache": use_cache}
    try:
        found = ours(**inputs).logits
    except NotImplementedError:
        assert name in (MINIMAX, V4, "glm5_next") or not accelerated
    else:
        assert_agree(found, torch.cat([eager(each[None]).logits for each in documents], 1))


@pytest.mark.parametrize("name", ["axk2", QWEN])
@torch.no_grad()
@pytest.mark.skipif(COUNTS_KEYS, reason="eager attention does not pack by positions either")
def test_positions_alone_mark_documents(name):
    ours, eager = pair(name)
    documents = [torch.randint(2, 99, (n,)) for n in (18, 3, 21)]
    found = ours(**flattened(documents), use_cache=name != QWEN).logits
    assert_agree(found, torch.cat([eager(each[None]).logits for each in documents], 1))


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.bytes = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        self.operators.add(func.name())
        tensors = [each for each in tree_leaves(results) if type(each) is torch.Tensor]
        self.bytes += sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        return results


def watch_training(model, length, padding=0):
    tokens, real = torch.randint(2, 99, (1, length)), torch.arange(length)[None] >= padding
    model.zero_grad()
    with Allocations() as seen:
        model(tokens, attention_mask=real if padding else None).logits.sum().backward()
    return seen


def curvature(model, padding=0):
    """Zero only if no tensor grows faster than the length."""
    a, b, c = (watch_training(model, length, padding).bytes for length in (16, 32, 48))
    return (c - b) - (b - a)


@pytest.mark.parametrize("name", SELECTING)
def test_memory_is_linear_in_the_length(name):
    assert curvature(pair(name)[0], padding=3 * (name in (MINIMAX, QWEN, "axk2"))) == 0


def test_without_accelerate_it_is_not():
    assert curvature(pair("axk2", accelerated=False)[0]) > 0


@every_case
def test_the_selection_reaches_the_kernels(name, accelerated):
    if name == "glm5_next" and not accelerated and not COUNTS_KEYS:
        pytest.skip("it hands over only a mask")
    wanted = "sparse_mla" if name == "deepseek_v32" else "selected_attention"
    operators = watch_training(pair(name, accelerated=accelerated)[0], 20).operators
    assert any(each.startswith(f"foveate::{wanted}") for each in operators)
    is_replaced = accelerated or (name == MINIMAX and COUNTS_KEYS)
    assert is_replaced == any(each.startswith("foveate::indexer") for each in operators)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm5_next"])
def test_latents_in_pieces_under_checkpointing(device, name, monkeypatch):
    monkeypatch.setattr("foveate.hf._latents.ROWS_AT_ONCE", 2 * 4 * 16)
    ours, eager = pair(name, device)
    ours.gradient_checkpointing_enable()
    assert_trains_alike(ours.train(), eager, batch(device, "right")[0])


def test_pools_of_wide_latents(device):
    sizes = SELECTING["glm5_next"]
    wide = sizes | {"text_config": sizes["text_config"] | {"kv_lora_rank": 512}}
    eager = build("glm5_next", wide, "eager", transformers.AutoModelForImageTextToText).to(device)
    ours = foveate.hf.accelerate(copy.deepcopy(eager))
    assert_trains_alike(ours, eager, *batch(device, "right"))


def test_an_adapter_on_the_latents_counts():
    ours, eager = pair("axk2")
    for model in (ours, eager):
        for layer in model.model.layers:
            layer.self_attn.kv_b_proj.register_forward_hook(lambda _, x, y: y + x[0][..., :1])
    assert_trains_alike(ours, eager, *batch("cpu", "left"))
    attention = ours.model.layers[0].self_attn
    attention.kv_b_proj = torch.nn.Sequential(torch.nn.Dropout(), attention.kv_b_proj)
    with pytest.raises(NotImplementedError, match="`kv_b_proj` has dropout"):
        ours.train()(batch("cpu", "left")[0])


@pytest.mark.parametrize("name", ["deepseek_v32", QWEN, V4])
def test_dropout_is_obeyed(name):
    """So little of it drops nothing, but takes the way through a mask."""
    (ours, eager), inputs = pair(name), batch("cpu", "right")
    layers = [each for each in ours.train().modules() if hasattr(each, "attention_dropout")]
    for layer in layers:
        layer.attention_dropout = 1e-12
    assert_trains_alike(ours, eager, *inputs)
    for layer in layers:
        layer.attention_dropout = 0.5
    assert not torch.equal(ours(inputs[0]).logits, ours(inputs[0]).logits)


@pytest.mark.skipif(COUNTS_KEYS, reason="the model takes no such mask")
def test_a_mask_of_four_axes_is_obeyed_or_refused():
    tokens, _ = batch("cpu", "left")
    bias = torch.randn(2, 1, LENGTH, LENGTH) + torch.full((LENGTH, LENGTH), -1e30).triu(1)
    assert_agree(*[m(tokens, attention_mask=bias).logits for m in pair("axk2")])
    with pytest.raises(NotImplementedError, match="its mask is not the model's own"):
        pair(V4)[0](tokens, attention_mask=bias)


@torch.no_grad()
def test_it_compiles_whole():
    ours, eager = pair("glm_moe_dsa")
    tokens, real = batch("cpu", "left")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_agree(*[m(tokens, attention_mask=real).logits[real.bool()] for m in (compiled, eager)])


@pytest.mark.parametrize("name", ["glm5_next", V4])
@torch.no_grad()
def test_weights_stay_and_eager_attention_comes_back(name):
    ours, eager = pair(name)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0, atol=0)
    tokens, again = batch("cpu", "left")[0], copy.deepcopy(foveate.hf.accelerate(ours))
    for weights in ours.parameters():
        weights.zero_()
    assert_agree(again(tokens).logits, eager(tokens).logits)
    again.set_attn_implementation("eager")
    assert torch.equal(again(tokens).logits, eager(tokens).logits)


@torch.no_grad()
def test_a_hook_in_the_place_of_forward_stays():
    """As Accelerate adds for a `device_map`."""
    model, calls = pair("axk2")[1], []
    indexer = model.model.layers[0].self_attn.indexer
    indexer._old_forward = indexer.forward
    indexer.forward = lambda *a, **k: calls.append(indexer._old_forward(*a, **k)) or calls[0]
    foveate.hf.accelerate(model)(batch("cpu", "left")[0])
    assert type(calls[0]).__name__ == "Selection"


def test_what_accelerate_refuses():
    with pytest.raises(TypeError, match="model is Linear but must be"):
        foveate.hf.accelerate(torch.nn.Linear(1, 1))
    model = pair("axk2")[1]
    model.model.layers[1].self_attn.indexer = torch.nn.Identity()
    with pytest.raises(NotImplementedError, match=r"Identity.*does not know how it selects"):
        foveate.hf.accelerate(model)
    assert model.config._attn_implementation == "eager"
    plain = foveate.hf.accelerate(build("llama", DECODER, "sdpa"))
    assert plain.config._attn_implementation == "foveate"


@pytest.mark.parametrize("is_causal", [False, True])
def test_indices_without_a_mask(is_causal):
    q, indices = torch.randn(2, 4, 9, 16), torch.randint(-1, 9, (2, 2, 9, 5))
    keep = (indices[..., None] == torch.arange(9)).any(3).repeat_interleave(2, 1)
    found = attend(q, q, q, None, indices=indices, is_causal=is_causal)
    assert_agree(found, attend(q, q, q, keep.tril() if is_causal else keep))


def test_many_queries_on_expanded_keys_take_a_mask():
    ours, eager = pair("axk2", accelerated=False)
    assert "foveate::selected_attention" not in watch_training(ours, 130).operators
    ours.zero_grad()
    assert_trains_alike(ours, eager, torch.randint(2, 99, (1, 130)))
