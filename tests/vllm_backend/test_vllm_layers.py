"""The back end's classes, inside vLLM's own layers."""

import functools
import math

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import ChunkedLocalAttention, EncoderOnlyAttention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.utils import get_kv_cache_layout
from vllm.v1.attention.selector import AttentionSelectorConfig

import foveate.vllm
import user_functions
from foveate.vllm._backend import FoveateBackend
from served_layer import HEADS, PAGE, TOKENS, WIDTH, ServedLayer

# Prompts; a further chunk beside decoding; draft tokens; decoding.
STEPS = [(37, 1, 70), (50, 1, 1, 19), (3, 3, 3, 3), (1, 1, 1, 1)]
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.01])

causal = lambda b, h, q, kv: kv <= q
window = lambda b, h, q, kv: (kv <= q) & (q - kv < 20)
capped = lambda score, b, h, q, kv: 1.5 * torch.tanh(score / 1.5)
alibi = lambda score, b, h, q, kv: score + SLOPES[h] * (kv - q)


@pytest.fixture(scope="module")
def config(tiny_llama):
    return EngineArgs(
        tiny_llama, dtype="bfloat16", attention_backend="CUSTOM", skip_tokenizer_init=True,
        enforce_eager=True, block_size=PAGE, max_model_len=PAGE * WIDTH, max_num_seqs=8,
        max_num_batched_tokens=TOKENS,
    ).create_engine_config()  # fmt: skip


@pytest.fixture
def multimodal(config, monkeypatch):
    monkeypatch.setattr(type(config.model_config), "is_mm_prefix_lm", True)
    return config


def test_vllm_finds_the_plug_in(config):
    assert config.attention_config.backend.get_class() is FoveateBackend


def test_another_plug_in_keeps_its_place():
    register_backend(AttentionBackendEnum.CUSTOM, "other.Backend")
    try:
        with pytest.warns(UserWarning, match="VLLM_PLUGINS"):
            foveate.vllm.register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "other.Backend"
    finally:
        AttentionBackendEnum.CUSTOM.clear_override()
        foveate.vllm.register()


FEATURES = {
    "causal": ({}, causal, None),
    "window": ({"per_layer_sliding_window": 20}, window, None),
    "soft_cap": ({"logits_soft_cap": 1.5}, causal, capped),
    "alibi": ({"alibi_slopes": SLOPES.tolist()}, causal, alibi),
    "root_alibi": (
        {"alibi_slopes": SLOPES.tolist(), "use_alibi_sqrt": True},
        causal,
        lambda score, b, h, q, kv: score - SLOPES[h] * (q - kv).abs().sqrt(),
    ),
    "chunks": (
        {"kind": functools.partial(ChunkedLocalAttention, attention_chunk_size=32)},
        lambda b, h, q, kv: (kv <= q) & (kv // 32 == q // 32),
        None,
    ),
    "ready_functions": (
        {"extras": {"mask_mod": "user_functions:streaming", "score_mod": "user_functions:bias"}},
        user_functions.streaming,
        user_functions.bias,
    ),
    "all_in_order": (
        {
            "per_layer_sliding_window": 20,
            "logits_soft_cap": 1.5,
            "alibi_slopes": SLOPES.tolist(),
            "extras": {
                "mask_mod": "user_functions:streaming",
                "score_mod": "user_functions:sharpened",
            },
        },
        user_functions.streaming & window,
        lambda score, *at: user_functions.sharpened(alibi(capped(score, *at), *at), *at),
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_mixed_batches(feature, config, device):
    options, keep, score = FEATURES[feature]
    served = ServedLayer(config, device, **options)
    for counts in STEPS:
        served.check(served.step(counts), keep, score)


def test_sinks_that_are_loaded_later(config, device):
    sinks = torch.nn.Parameter(torch.zeros(HEADS).to(device, torch.bfloat16), requires_grad=False)
    served = ServedLayer(config, device, sinks=sinks, per_layer_sliding_window=20)
    sinks.normal_(3, 1)
    for counts in STEPS:
        served.check(served.step(counts), window, sinks=sinks)


def test_freed_and_shared_pages(config, device):
    served = ServedLayer(config, device, per_layer_sliding_window=20)
    served.step((64,))
    served.history[1], served.table[1, :4] = served.history[0], served.table[0, :4]
    served.table[:2, :2] = 0  # vLLM's null page, which holds NaN here.
    served.check(served.step((1, 30)), window)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_writes_go_to_their_slots_alone(layout, config, device, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    get_kv_cache_layout.cache_clear()
    served = ServedLayer(config, device)
    get_kv_cache_layout.cache_clear()
    cache = served.layer.kv_cache
    assert cache.is_contiguous() == (layout == "NHD")
    served.check(served.step((21, 5, 0), padding=6), causal)
    slots = served.slots[:26]
    assert torch.equal(
        cache[slots // PAGE, :, slots % PAGE].flatten(1, 2), served.rows[:26, HEADS:]
    )
    assert cache.isfinite().sum() == served.rows[:26, HEADS:].numel()


@pytest.mark.parametrize("scales", [[0.02, 0.05], [[0.02, 0.001], [0.3, 0.05]]])
def test_fp8_caches(scales, config, device):
    served = ServedLayer(config, device, cache_dtype="fp8", logits_soft_cap=1.5)
    scales = torch.tensor(scales)
    served.layer._k_scale, served.layer._v_scale = scales.to(device)

    def stored(*both):
        for rows, scale in zip(both, scales[..., None], strict=True):
            yield (rows.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale

    for counts in STEPS:
        served.check(served.step(counts), causal, capped, stored=stored)


def test_drafts_that_see_each_other(config, device):
    served = ServedLayer(config, device)
    served.step((40, 9))
    served.check(served.step((5, 5), causal=False), lambda b, h, q, kv: kv >= 0)


@pytest.mark.parametrize("size", [None, 9])
def test_encoders(size, config, device):
    served = ServedLayer(config, device, EncoderOnlyAttention, per_layer_sliding_window=size)
    served.check(served.step((37, 1, 70)), lambda b, h, q, kv: (q - kv).abs() < (size or math.inf))


def within_spans(ranges, otherwise):
    def keep(b, h, q, kv):
        kept = otherwise(b, h, q, kv)
        for first, last in ranges.get(b, ()):
            kept = kept | ((q >= first) & (q <= last) & (kv >= first) & (kv <= last))
        return kept

    return keep


@pytest.mark.parametrize(("size", "keep"), [(None, causal), (20, window)])
def test_multimodal_prefixes(size, keep, multimodal, device):
    served = ServedLayer(multimodal, device, per_layer_sliding_window=size)
    ranges = {0: [(3, 30), (40, 60)], 1: [], 2: [(0, 9), (10, 14), (66, 90)]}
    for counts in STEPS:
        metadata = served.builder.build(0, served.schedule(counts))
        metadata.mm_prefix_range = ranges
        served.check(served.run(metadata), within_spans(ranges, keep))
    metadata.mm_prefix_range = None  # As Gemma 4 does in some layers.
    served.check(served.run(metadata), keep)


def test_a_graph_replays_any_batch(multimodal, device):
    """Without a GPU, running on the captured metadata shows that it holds nothing of its step."""
    served = ServedLayer(multimodal, device, per_layer_sliding_window=20)
    served.config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    captured = served.builder.build_for_cudagraph_capture(served.schedule((1,) * 4, padding=124))
    captured.mm_prefix_range = {}
    out = served.run(captured)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = served.run(captured)
    for counts, ranges in [((90, 1, 30, 0), {0: [(5, 50)]}), ((70, 3, 3, 3), {})]:
        common = served.schedule(counts, padding=128 - sum(counts))
        served.builder.build(0, common).mm_prefix_range = ranges
        if device == "cuda":
            graph.replay()
        served.check(
            out if device == "cuda" else served.run(captured), within_spans(ranges, window)
        )


def test_layers_share_plans_within_one_pass_alone(config, device):
    served, twin = ServedLayer(config, device), ServedLayer(config, device)
    local = ServedLayer(config, device, per_layer_sliding_window=20)
    metadata = served.builder.build_for_cudagraph_capture(served.schedule((70, 1, 40, 1)))
    # As a drafter may, these change the batch under its metadata, and start at another layer.
    for after, counts in [((local, twin), (1, 69, 2, 40)), ((twin, local), (3, 3, 36, 70))]:
        served.check(served.run(metadata, after=after), causal)
        served.schedule(counts)
    served.check(served.run(metadata), causal)


def test_prefill_is_planned_only_as_far_as_the_longest_request(config, device):
    served = ServedLayer(config, device)
    for counts, pages in [((2 * PAGE, 3), 2), ((1, 3), 3)]:
        metadata = served.builder.build(0, served.schedule(counts))
        assert metadata.block_table.shape == (2, pages)
        served.check(served.run(metadata), causal)
    captured = served.builder.build_for_cudagraph_capture(served.schedule((2, 2)))
    assert captured.block_table.shape == (2, WIDTH)


def test_rows_that_pad_a_piecewise_graph(config, device):
    served = ServedLayer(config, device)
    served.check(served.run(served.builder.build(0, served.schedule((9, 2))), tokens=16), causal)


def test_dummy_batches_are_no_faults(config, device):
    served = ServedLayer(config, device)
    served.layer.kv_cache.zero_()
    common = served.schedule((1, 0, 0), padding=2)
    for starts in (common.query_start_loc, common.query_start_loc_cpu):
        starts[2:] = 90  # From an earlier step.
    common.seq_lens[0] = common.max_seq_len = PAGE * WIDTH + 1
    assert served.run(served.builder.build(0, common)).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"head_size": 576}, "head_size"),
        ({"head_size": 100}, "divisible by 8"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "divisible by 16"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "needs a model of that dtype"),
        ({"kv_cache_dtype": "fp8", "dtype": torch.float32}, "FP8 cache needs"),
        ({"device_capability": DeviceCapability(7, 5)}, "compute capability"),
    ],
)
def test_what_it_lacks_is_refused(settings, reason):
    usual = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)._asdict()
    usual["device_capability"] = DeviceCapability(8, 0)
    assert FoveateBackend.validate_configuration(**usual) == []
    (found,) = FoveateBackend.validate_configuration(**usual | settings)
    assert reason in found


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"extras": {"mask": "user_functions:streaming"}}, ValueError, "has 'mask'"),
        ({"extras": ["user_functions:streaming"]}, TypeError, "must be a dict"),
        ({"extras": {"mask_mod": 3}}, TypeError, "must be a name"),
        ({"extras": {"mask_mod": "user_functions:missing"}}, ValueError, "cannot be imported"),
        ({"extras": {"mask_mod": "math:pi"}}, TypeError, "must be a function"),
        ({"extras": {"mask_mod": "user_functions:branching"}}, TypeError, "torch.where"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, NotImplementedError, "dual_chunk"),
        ({"head_size_v": 32}, NotImplementedError, "head size"),
        (FEATURES["chunks"][0] | FEATURES["ready_functions"][0], NotImplementedError, "renumbers"),
    ],
)
def test_bad_settings_stop_the_start_up(options, error, message, config):
    with pytest.raises(error, match=message):
        ServedLayer(config, "cpu", **options)
