"""Tries Transformers' models, tiny and with random fp32 weights, on "foveate" against "eager".

    python scripts/model_sweep.py [--device cuda] [--scenarios forward,left] [--all] [model ...]

One line for each model and scenario, then a count. Exits with 1 if any is WRONG or ERROR.
    pass      agrees with eager
    refused   a NotImplementedError
    unused    agrees, but Foveate was never called
    upstream  "sdpa" fails the same way
    skip      the tiny model or the scenario does not run with eager either
    WRONG     differs in silence
    ERROR     raises, though eager does not
"""

import argparse
import collections
import copy
import dataclasses
import inspect
import signal
import sys
import tempfile
import traceback
import warnings

import huggingface_hub.constants
import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto as auto

import foveate
from foveate.hf._batching.attention import attend as attend_in_batch

DECODERS = """llama qwen2 qwen3 qwen3_moe qwen3_next qwen3_5_text mistral mixtral ministral3 phi
phi3 phimoe gemma gemma2 gemma3_text gemma3n_text gemma4_text llama4_text deepseek_v2 deepseek_v3
deepseek_v32 deepseek_v4 glm4 glm4_moe glm_moe_dsa minimax minimax_m2 olmo2 olmo3 olmoe falcon
falcon_h1 gpt_neox gpt2 gptj gpt_neo gpt_bigcode opt bloom mpt xglm codegen gpt_neox_japanese
gpt_oss cohere2 granite starcoder2 stablelm smollm3 lfm2 jamba nemotron_h doge diffllama
modernbert-decoder recurrent_gemma inkling2_text""".split()
ENCODERS = """bert roberta distilbert modernbert electra albert deberta-v2 mpnet esm nomic_bert
eurobert longformer big_bird roformer megatron-bert rembert convbert layoutlm markuplm
splinter""".split()
SEQ2SEQ = """t5 mt5 umt5 longt5 switch_transformers bart mbart marian pegasus pegasus_x m2m_100
t5gemma led mvp""".split()
OTHERS = """whisper wav2vec2 hubert vit deit dinov2 dinov3_vit beit swin clip siglip llava paligemma
gemma3 qwen2_vl qwen2_5_vl qwen3_vl gemma4""".split()
VLMS = {"llava", "paligemma", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
# These also get the slow scenarios.
MAIN = {"llama", "qwen3", "gemma3_text", "gpt_oss", "bert", "t5"}

VOCAB, L, IMAGE = 128, 24, 120
SMALL = {}
for value, names in {
    64: "hidden_size d_model n_embd embed_dim dim embedding_size emb_dim word_embed_proj_dim "
    "lru_width input_embedding_size output_embedding_size pooler_hidden_size "
    "out_hidden_size projection_dim projection_size cross_attention_hidden_size",
    32: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "moe_intermediate_size ffn_hidden_size shared_expert_intermediate_size "
    "intermediate_size_mlp shared_intermediate_size image_size dff expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size dense_intermediate_size mlp_dim "
    "index_n_heads",  # With few, many scores tie at 0, and PyTorch breaks ties in no fixed order.
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers depth num_key_value_heads num_experts_per_tok moe_topk moe_k "
    "o_groups num_global_key_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    16: "head_dim d_kv global_head_dim kv_lora_rank q_lora_rank o_lora_rank v_head_dim "
    "index_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "mamba_d_head mamba_head_dim",
    8: "sliding_window attention_chunk_size local_attention window_size attention_window_size "
    "attention_window qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size index_topk "
    "mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size "
    "laurel_rank local_radius block_size",
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size mamba_d_ssm",
    256: "max_position_embeddings n_positions",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}.items():
    SMALL |= dict.fromkeys(names.split(), value)
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TWO = ["sliding_attention", "full_attention"]
SPECIAL = {
    "gemma3_text": {"layer_types": TWO},
    "gemma3n_text": {
        "layer_types": TWO,
        "activation_sparsity_pattern": [0.0, 0.0],
        "intermediate_size": 32,
    },
    "gemma4_text": {
        "layer_types": TWO * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
    },  # Shared keys, as in E2B.
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "big_bird": {"attention_type": "original_full"},
    "esm": {"vocab_size": VOCAB, "position_embedding_type": "rotary"},
    "whisper": {"max_source_positions": 16, "num_mel_bins": 8, "begin_suppress_tokens": None},
    "swin": {
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [2, 2],
        "window_size": 2,
        "patch_size": 4,
    },
    "beit": {"use_relative_position_bias": True},
    "wav2vec2": {"conv_dim": (16,) * 7},
    "hubert": {"conv_dim": (16,) * 7},
    "qwen2_vl_text": MROPE,
    "qwen2_5_vl_text": MROPE,
    "qwen3_vl_text": MROPE,
    "qwen2_5_vl_vision": {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    "gemma3": {"mm_tokens_per_image": 4},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "index_topk": 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 4, "linear_num_heads": 2},
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["full_attention"] * 2},
    "hy_v4_vl_text": {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [2, 1, 1]}},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "index_n_heads": 2,
        "index_block_size": 8,
        "index_topk_blocks": 2,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
}


def shrunk(default):
    """Keyword arguments that make a tiny form of the configuration `default`."""
    fields = (
        {f.name: f.default for f in dataclasses.fields(default)}
        if dataclasses.is_dataclass(default)
        else {}
    )
    have = default.to_dict()
    new = {}
    for name, value in have.items():
        sub = vars(default).get(name)
        if isinstance(sub, transformers.PreTrainedConfig):
            new[name] = type(sub)(**shrunk(sub))
        elif name in SMALL and type(value) is int and (name in fields or not fields):
            new[name] = SMALL[name]
        elif name.endswith(("_token_id", "_token_index")) and name in fields:
            known = {
                "pad_token_id": 0,
                "bos_token_id": 1,
                "eos_token_id": 2,
                "decoder_start_token_id": 1,
            }
            if name in known or value is not None:
                new[name] = known.get(
                    name, IMAGE if name.startswith("image_token") else IMAGE + 1 + ("start" in name)
                )
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            new[name] = 0.0
    if "num_key_value_heads" in have:
        new["num_key_value_heads"] = 4 if "kv_lora_rank" in have else 2
    if "qk_rope_head_dim" in have and "kv_lora_rank" in have:
        new.pop("head_dim", None)
    if "num_experts_per_tok" in have:
        new["num_experts_per_tok"] = 2
    if "head_dim" in have and have["head_dim"] is None:
        new["head_dim"] = 16
    if default.is_encoder_decoder:
        new["decoder_start_token_id"] = 1
    if (
        len(kinds := list(dict.fromkeys(have.get("layer_types") or []))) > 1
        and "num_hidden_layers" in new
    ):
        new["layer_types"], new["num_hidden_layers"] = kinds, len(kinds)
    return new | SPECIAL.get(default.model_type, {})


def kind_of(name):
    if name in VLMS:
        return "vlm", transformers.AutoModelForImageTextToText
    if name in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:  # Run on text alone.
        return "decoder", transformers.AutoModelForImageTextToText
    if name == "whisper":
        return "speech", transformers.AutoModelForSpeechSeq2Seq
    if name in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return "seq2seq", transformers.AutoModelForSeq2SeqLM
    if (
        name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and name not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    ):
        return "decoder", transformers.AutoModelForCausalLM
    return "encoder", transformers.AutoModel


class Models:
    """The same weights under each implementation, made on demand."""

    def __init__(self, name, device, accelerated):
        self.name, self.device, self.accelerated, self.made = name, device, accelerated, {}
        self.kind, self.auto = kind_of(name)
        default = AutoConfig.for_model(name)
        self.config = type(default)(**shrunk(default))
        with torch.device("meta"):
            size = sum(p.numel() for p in self.build("eager").parameters())
        if size > 2e7:
            raise MemoryError(f"{size} parameters")
        torch.manual_seed(0)
        self.made["eager"] = eager = self.build("eager").to(device).eval()
        # The default weights give attention so flat that a wrong mask hardly shows.
        with torch.no_grad():
            for key, p in eager.named_parameters():
                if "sink" in key:
                    p.normal_(2, 1)
                elif p.dim() >= 2 and p.is_floating_point():
                    p.normal_(0, 0.08)

    def build(self, which):
        return self.auto.from_config(
            copy.deepcopy(self.config), attn_implementation=which, dtype=torch.float32
        )

    def __getitem__(self, which):
        if which not in self.made:
            model = self.build(which).to(self.device).eval()
            model.load_state_dict(self.made["eager"].state_dict())
            if which == "foveate" and self.accelerated:
                foveate.hf.accelerate(model)
            self.made[which] = model
        return self.made[which].eval()

    def inputs(self, side=None):
        torch.manual_seed(1)
        takes = inspect.signature(self["eager"].forward).parameters
        ids, real = torch.randint(3, 100, (2, L)), torch.ones(2, L, dtype=torch.long)
        if side:
            real[1, slice(0, 7) if side == "left" else slice(L - 7, L)] = 0
        x = {"input_ids": ids * real, "attention_mask": real} if "input_ids" in takes else {}
        if self.kind == "speech":
            x = {"input_features": torch.randn(2, 8, 32)}
        if "input_values" in takes:
            x = {
                "input_values": torch.randn(2, 4800),
                "attention_mask": real.repeat_interleave(200, 1),
            }
        if self.kind in ("seq2seq", "speech"):
            x["decoder_input_ids"] = torch.randint(3, 100, (2, 10))
        if self.kind == "vlm":
            count = 4 if "qwen" in self.name or self.name == "gemma3" else 16
            first = 8 if count == 4 else 7 if side == "left" else 0
            x["input_ids"][:, first : first + count] = IMAGE
            images = (x["input_ids"] == IMAGE).long()
            if "qwen" in self.name:
                x["input_ids"][:, first - 1] = IMAGE + 2
                x |= {
                    "pixel_values": torch.randn(32, 384),
                    "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
                }
                x["mm_token_type_ids"] = images
            elif "gemma" in self.name:
                x["token_type_ids"] = images if self.name == "gemma3" else 1 - images
        if (
            "pixel_values" in takes
            and "pixel_values" not in x
            and (self.kind == "vlm" or self.kind == "encoder")
        ):
            x["pixel_values"] = torch.randn(2, 3, 32, 32)
        return {key: value.to(self.device) for key, value in x.items()}


def result(out, x):
    for name in ("logits", "logits_per_text", "last_hidden_state"):
        if (y := getattr(out, name, None)) is not None:
            real = x.get("attention_mask")
            return y[real.bool()] if real is not None and y.shape[:2] == real.shape else y
    raise KeyError("no output")


def forward(side):
    def run(models, which):
        x = models.inputs(side)
        if side is None:
            x.pop("attention_mask", None)
        return result(models[which](**x), x)

    return run


def backward(checkpointing):
    def run(models, which):
        model, x = models[which], models.inputs("right")
        model.zero_grad()
        if checkpointing:
            model.gradient_checkpointing_enable()
            model.train()
        try:
            with torch.enable_grad():
                transformers.set_seed(2)  # SpecAugment draws from NumPy.
                y = result(model(**x), x)
                (y * torch.randn(y.shape).to(y)).sum().backward()
        finally:
            if checkpointing:
                model.gradient_checkpointing_disable()
        return torch.cat(
            [(p * 0 if p.grad is None else p.grad).detach().flatten() for p in model.parameters()]
        )

    return run


def generate(assisted=False, **options):
    def run(models, which):
        x = models.inputs(None if assisted else "right" if models.kind == "seq2seq" else "left")
        x.pop("decoder_input_ids", None)
        more = {}
        if assisted:
            x = {key: value[:1, :8].repeat(1, 3) for key, value in x.items()}
            more = (
                {"assistant_model": models["eager"]}
                if assisted == "model"
                else {"prompt_lookup_num_tokens": 3}
            )
        out = models[which].generate(
            **x,
            max_new_tokens=4,
            min_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            disable_compile=True,
            **options,
            **more,
        )
        return torch.stack(out.logits)

    return run


def packed(positions=True, cu_seqlens=False, **options):
    """The reference is each document alone. So eager gets no say in what packing means."""

    def run(models, which):
        torch.manual_seed(3)
        documents = [torch.randint(3, 100, (n,)) for n in (11, 3, 14)]
        model, device = models[which], models.device
        if which == "eager":
            return torch.cat([model(d[None].to(device)).logits for d in documents], 1)
        collate = transformers.DataCollatorWithFlattening(
            return_position_ids=positions, return_flash_attn_kwargs=cu_seqlens
        )
        x = collate([{"input_ids": d.tolist()} for d in documents])
        return model(
            **{k: v.to(device) if torch.is_tensor(v) else v for k, v in x.items()}, **options
        ).logits

    return run


def continuous(models, which):
    prompts = [list(range(5, 50)), [11, 12, 13]]
    config = transformers.GenerationConfig(
        max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    if which == "eager":  # Its own continuous batching drops soft caps.
        rows = [torch.tensor([prompt], device=models[which].device) for prompt in prompts]
        return (
            torch.cat([models[which].generate(row, config)[:, -3:] for row in rows]).cpu().float()
        )
    counted = lambda *a, **k: (CALLS.update(["calls"]), attend_in_batch(*a, **k))[1]
    transformers.AttentionInterface.register("foveate_paged", counted)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    out = models[which].generate_batch(
        prompts, generation_config=config, continuous_batching_config=sizes, progress_bar=False
    )
    if error := next((r.error for r in out.values() if r.error), None):  # From another thread.
        raise (NotImplementedError if "cannot use attn_impl" in error else RuntimeError)(error)
    return torch.tensor([r.generated_tokens for r in out.values()]).float()


def trainer(models, which):
    torch.manual_seed(4)
    data = [{"input_ids": torch.randint(3, 100, (n,)).tolist()} for n in (11, 3, 14, 9, 7, 12)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=3,
            per_device_train_batch_size=2,
            logging_steps=1,
            report_to=[],
            save_strategy="no",
            use_cpu=models.device == "cpu",
            disable_tqdm=True,
            gradient_checkpointing=True,
            learning_rate=1e-3,
        )
        run = transformers.Trainer(
            copy.deepcopy(models[which]),
            arguments,
            transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
            data,
        )
        run.remove_callback(transformers.PrinterCallback)
        with torch.enable_grad():
            run.train()
    return torch.tensor([entry["loss"] for entry in run.state.log_history if "loss" in entry])


ANY, GENERATES, DECODER = None, ("decoder", "seq2seq", "speech", "vlm"), ("decoder",)
SCENARIOS = {  # name: (function, kinds of model, only for MAIN)
    "forward": (forward(None), ANY, False),
    "left": (forward("left"), ANY, False),
    "right": (forward("right"), ANY, False),
    "backward": (backward(False), ANY, False),
    "checkpointing": (backward(True), ANY, False),
    "greedy": (generate(), GENERATES, False),
    "static": (generate(cache_implementation="static"), GENERATES, False),
    "beam": (generate(num_beams=2), GENERATES, False),
    "assisted": (generate("model"), DECODER, False),
    "lookup": (generate("lookup"), DECODER, True),
    "chunked_prefill": (generate(prefill_chunk_size=10), DECODER, True),
    "packed": (packed(use_cache=False), DECODER, False),
    # The collator's batch as it comes: use_cache is the config's.
    "packed_cu": (packed(cu_seqlens=True), DECODER, True),
    "packed_cu_only": (packed(False, True, use_cache=False), DECODER, True),
    "generate_batch": (continuous, DECODER, True),
    "trainer": (trainer, DECODER, True),
}
CALLS = collections.Counter()


def brief(error):
    frames = traceback.extract_tb(error.__traceback__)
    where = next((f for f in reversed(frames) if "/models/" in f.filename), frames[-1])
    message = " ".join(str(error).split())[:150]
    return f"{type(error).__name__}: {message} @{where.filename.split('/')[-1]}:{where.lineno}"


def distance(a, b):
    return float((a - b).abs().max() / b.abs().max()) if a.shape == b.shape else float("inf")


def judge(models, name, tolerance):
    run = SCENARIOS[name][0]
    try:
        expected = run(models, "eager")
        assert expected.isfinite().all(), "eager is not finite"
    except Exception as error:
        return "skip", brief(error)
    CALLS.clear()
    try:
        off = distance(run(models, "foveate"), expected)
        if off <= tolerance or (not CALLS and name.startswith("packed")):
            return "pass" if CALLS else "unused", f"{off:.0e}"
        verdict, note = "WRONG", f"{off:.1e}, {CALLS['calls']} calls"
    except NotImplementedError as error:
        return "refused", brief(error)
    except Exception as error:
        verdict, note, off = "ERROR", brief(error), None
    try:
        models["sdpa"]
    except Exception:
        if not name.startswith("packed"):
            return verdict, note + " [no sdpa]"
        models.made["sdpa"] = models["eager"]  # Under that name, it gets the documents packed.
    try:
        control = distance(run(models, "sdpa"), expected)
    except Exception as error:
        return "upstream" if off is None else verdict, note + f" [sdpa: {type(error).__name__}]"
    # Flash attention honours cu_seq_lens, so that SDPA ignores them too is no excuse.
    same = off is not None and abs(control - off) <= 0.05 * off and not name.startswith("packed_cu")
    return "upstream" if same else verdict, note + f" [sdpa: {control:.0e}]"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=DECODERS + ENCODERS + SEQ2SEQ + OTHERS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scenarios", default=",".join(SCENARIOS))
    parser.add_argument(
        "--all",
        action="store_true",
        help="every other model that Transformers has, in place of the list",
    )
    parser.add_argument("--accelerate", action="store_true", help="with foveate.hf.accelerate")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--seconds", type=int, default=60, help="for one scenario")
    arguments = parser.parse_args()
    if arguments.all:
        every = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
        every |= {*auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_MAPPING_NAMES}
        arguments.models = sorted(every - set(arguments.models))
    huggingface_hub.constants.HF_HUB_OFFLINE = (
        True  # Some default configurations would fetch a backbone's.
    )
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    foveate.hf.register()
    attend = transformers.AttentionInterface()["foveate"]
    counted = lambda *a, **k: (CALLS.update(["calls"]), attend(*a, **k))[1]

    def too_long(*_):
        raise TimeoutError("too slow")

    signal.signal(signal.SIGALRM, too_long)
    counts = collections.Counter()

    def report(model, scenario, verdict, note):
        counts[verdict] += 1
        print(f"{model:24} {scenario:16} {verdict:9} {note}", flush=True)

    for model in arguments.models:
        signal.alarm(arguments.seconds)
        try:
            models = Models(model, arguments.device, arguments.accelerate)
        except Exception as error:
            report(model, "build", "skip", brief(error))
            continue
        try:
            models["foveate"]
        except Exception as error:
            report(
                model,
                "build",
                "refused" if isinstance(error, NotImplementedError) else "ERROR",
                brief(error),
            )
            continue
        transformers.AttentionInterface.register("foveate", counted)
        for name in arguments.scenarios.split(","):
            _, kinds, slow = SCENARIOS[name]
            if (kinds is None or models.kind in kinds) and (not slow or model in MAIN):
                signal.alarm(arguments.seconds)
                verdict, note = judge(models, name, arguments.tolerance)
                report(model, name, verdict, note)
                if name == "forward" and verdict in ("skip", "refused"):
                    break
    signal.alarm(0)
    print(
        f"{len(arguments.models)} models:",
        ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()),
    )
    return int(bool(counts["WRONG"] or counts["ERROR"]))


if __name__ == "__main__":
    sys.exit(main())
