"""The workloads of DeepSeek's attention."""

from functools import partial

import torch

from foveate._bench import indexers, mla
from foveate._bench.throughput import Measure

_SPREAD = range(100, 16384, 128)  # The lengths of 128 requests.


def workloads(device: str) -> dict[str, Measure]:
    if device == "cpu":
        few = partial(mla.prefill, queries=64, dtype=torch.float32)
        return {
            **{f"prefill_h{h}": partial(few, h, 576, 2048, 32768) for h in (16, 64, 128)},
            "prefill_h128_bf16": partial(few, 128, 576, 2048, 32768, dtype=torch.bfloat16),
            "backward": partial(mla.backward, queries=16, dtype=torch.float32),
            "dense_h16": partial(mla.dense_decode, 16, range(500, 4000, 500)),
            "indexer_32k": partial(indexers.deepseek_v32, 32768, queries=64),
            **{
                f"indexer_{name}_32k": partial(indexers.of_model, model, 32768, queries=64)
                for name, model in indexers.MODELS.items()
            },
        }
    return {
        **{f"prefill_{n}k": partial(mla.prefill, 128, 576, 2048, n << 10) for n in (8, 32, 128)},
        "prefill_h64": partial(mla.prefill, 64, 576, 2048, 32768),
        "prefill_h64_d512": partial(mla.prefill, 64, 512, 512, 32768),
        "prefill_d512": partial(mla.prefill, 128, 512, 1024, 32768),
        "prefill_h16": partial(mla.prefill, 16, 576, 2048, 32768),
        "backward": mla.backward,
        **{f"decode_b{n}": partial(mla.decode, n) for n in (2, 64, 128)},
        "dense_h16": partial(mla.dense_decode, 16, _SPREAD),
        "dense_h16_q2": partial(mla.dense_decode, 16, _SPREAD, queries=2),
        "dense_h16_one_long": partial(mla.dense_decode, 16, [128 << 10] + [1000] * 127),
        "dense_h128_q2": partial(mla.dense_decode, 128, _SPREAD, queries=2),
        **{f"indexer_{n}k": partial(indexers.deepseek_v32, n << 10) for n in (8, 32, 128)},
        **{
            f"indexer_{name}_{n}k": partial(indexers.of_model, model, n << 10)
            for name, model in indexers.MODELS.items()
            for n in (32, 128)
        },
    }
