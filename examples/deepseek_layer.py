"""Runs one attention layer of DeepSeek V3.2 on Foveate: index, attend, train a step, then decode.

The layer has the model's real sizes and random weights. Each result is compared with that of
Transformers' layer, which forms every head's keys and all S x S scores.
"""

import argparse
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.deepseek_v32.configuration_deepseek_v32 import DeepseekV32Config

import foveate

PAGE_SIZE, DECODED = 64, 4


class Projections(NamedTuple):
    q: Tensor  # [B, S, 128, 576]
    kv: Tensor  # [B, S, 1, 576]
    index_q: Tensor  # [B, S, 64, 128]
    index_k: Tensor  # [B, S, 128]
    weights: Tensor  # [B, S, 64]


def up_projections(layer: Any) -> tuple[Tensor, ...]:
    """From the latent row to each head's key and value."""
    weight: Tensor = layer.kv_b_proj.weight.view(layer.num_heads, -1, layer.kv_lora_rank)
    return tuple(weight.split([layer.qk_nope_head_dim, layer.v_head_dim], 1))


def project(layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Projections:
    """The keys' projection moves to the queries, so that all heads share one row of `kv`."""
    rotary, indexer = layer.qk_rope_head_dim, layer.indexer
    low_rank = layer.q_a_layernorm(layer.q_a_proj(x))
    q, kv = (
        layer.q_b_proj(low_rank).unflatten(2, (layer.num_heads, -1)),
        layer.kv_a_proj_with_mqa(x)[:, :, None],
    )
    q_turned, k_turned = deepseek.apply_rotary_pos_emb_interleave(
        q[..., -rotary:], kv[..., -rotary:], cos, sin, unsqueeze_dim=2
    )
    q_latent = torch.einsum("bshd,hdc->bshc", q[..., :-rotary], up_projections(layer)[0])
    q, kv = (
        torch.cat([q_latent, q_turned], -1),
        torch.cat([layer.kv_a_layernorm(kv[..., :-rotary]), k_turned], -1),
    )

    # The indexer learns from its own loss alone.
    x, low_rank = x.detach(), low_rank.detach()
    index_q = indexer.wq_b(low_rank).unflatten(2, (indexer.n_heads, -1))
    index_k = indexer.k_norm(indexer.wk(x))[:, :, None]
    q_turned, k_turned = deepseek.apply_rotary_pos_emb(
        index_q[..., :rotary], index_k[..., :rotary], cos, sin, unsqueeze_dim=2
    )
    return Projections(
        q,
        kv,
        torch.cat([q_turned, index_q[..., rotary:]], -1),
        torch.cat([k_turned, index_k[..., rotary:]], -1)[:, :, 0],
        indexer.weights_proj(x).float() * (indexer.n_heads * indexer.head_dim) ** -0.5,
    )


def project_out(layer: Any, latent: Tensor) -> Tensor:
    out: Tensor = layer.o_proj(
        torch.einsum("bshc,hdc->bshd", latent, up_projections(layer)[1]).flatten(2)
    )
    return out


def prefill(layer: Any, p: Projections) -> tuple[Tensor, Tensor]:
    """The layer's output, and the indexer's loss."""
    indices = foveate.indexer_topk(p.index_q, p.index_k, p.weights, layer.indexer.index_topk)
    latent, _ = foveate.sparse_mla(p.q, p.kv, indices, layer.scaling)
    loss = foveate.indexer_loss(p.index_q, p.index_k, p.weights, indices, p.q, p.kv, layer.scaling)
    return project_out(layer, latent), loss


@torch.no_grad()
def decode(layer: Any, p: Projections) -> Tensor:
    """The last tokens of one request, one at a time, from pages in any order."""
    length, device = p.q.shape[1], p.q.device
    table = torch.randperm(-(-length // PAGE_SIZE), device=device).int()
    cache = torch.empty(len(table), PAGE_SIZE, 1, 656, dtype=torch.uint8, device=device)
    index_cache = p.index_k.new_empty(len(table), PAGE_SIZE, p.index_k.shape[2])

    def store(start: int, end: int) -> None:
        at = torch.arange(start, end, device=device)
        places = table[at // PAGE_SIZE], at % PAGE_SIZE
        cache[places], index_cache[places] = (
            foveate.quantize_mla_cache(p.kv[0, at]),
            p.index_k[0, at],
        )

    store(0, length - DECODED)
    outputs = []
    for t in range(length - DECODED, length):
        store(t, t + 1)
        slots = foveate.indexer_topk(
            p.index_q[:, [t]], index_cache, p.weights[:, [t]], layer.indexer.index_topk,
            q_offset=t, block_table=table[None], return_slots=True,
        )  # fmt: skip
        latent, _ = foveate.sparse_mla_decode(p.q[:, [t]].bfloat16(), cache, slots, layer.scaling)
        outputs.append(project_out(layer, latent.to(p.q.dtype)))
    return torch.cat(outputs, 1)


def run_transformers(model: Any, tokens: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """What the attention layer was given, and what it gave."""
    seen = []

    def record(_: Any, __: Any, given: dict[str, Any], results: tuple[Tensor, ...]) -> None:
        seen.append(((given["hidden_states"].detach(), *given["position_embeddings"]), results[0]))

    with model.layers[0].self_attn.register_forward_hook(record, with_kwargs=True):
        model(tokens, use_cache=False)
    return seen[0]


def difference(ours: Tensor, theirs: Tensor) -> str:
    return f"{(ours - theirs).float().norm() / theirs.float().norm():.1e}"


def main() -> None:
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--tokens", type=int, help="default: 4096 on a GPU, 128 on a CPU")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    length = options.tokens if options.tokens is not None else 128 if on_cpu else 4096
    if length < DECODED:
        parser.error(f"--tokens must be at least {DECODED}")

    torch.manual_seed(0)
    topk = min(2048, length // 2)
    config = DeepseekV32Config(
        num_hidden_layers=1, vocab_size=length, intermediate_size=8, index_topk=topk
    )
    with torch.device(options.device):
        model: Any = deepseek.DeepseekV32Model(config)
        model.to(torch.float32 if on_cpu else torch.bfloat16)
        tokens, layer = torch.arange(length)[None], model.layers[0].self_attn
    table = Table(
        "",
        "relative difference",
        title=f"{topk} of {length} tokens, against Transformers",
        box=box.SIMPLE_HEAD,
    )

    inputs, expected = run_transformers(model, tokens)
    out, index_loss = prefill(layer, project(layer, *inputs))
    table.add_row("prefill", difference(out.detach(), expected.detach()))

    pull, watched = (
        torch.randn_like(out),
        {"query": layer.q_a_proj.weight, "key": layer.kv_a_proj_with_mqa.weight},
    )
    expected_gradients = torch.autograd.grad(expected, list(watched.values()), pull)
    torch.autograd.backward((out, index_loss), (pull, torch.ones_like(index_loss)))
    for (name, weight), theirs in zip(watched.items(), expected_gradients, strict=True):
        table.add_row(f"gradient of the {name} weights", difference(weight.grad, theirs))
    torch.optim.SGD(
        [{"params": layer.indexer.parameters(), "lr": 0.05}, {"params": watched.values()}], 1e-6
    ).step()

    with torch.no_grad():
        inputs, expected = run_transformers(model, tokens)
        projections = project(layer, *inputs)
        table.add_row(
            "decode from the FP8 cache",
            difference(decode(layer, projections), expected[:, -DECODED:]),
        )
        trained_loss = prefill(layer, projections)[1]
    Console().print(table)
    before, after = index_loss.item(), trained_loss.item()
    print(f"One step took the indexer's loss from {before:.4f} to {after:.4f}")


if __name__ == "__main__":
    main()
