"""One engine on a GPU, as a program: it reads a job as JSON, and writes its results."""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.model_executor.layers.attention import Attention

import foveate


def back_ends(model):
    return [type(layer.impl).__name__ for layer in model.modules() if isinstance(layer, Attention)]


def main(job_file, results_file):
    job = json.loads(Path(job_file).read_text())
    llm = LLM(**job["engine"])
    prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
    sampling = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5)
        for count in job["new_tokens"]
    ]
    results = llm.generate(prompts, sampling, use_tqdm=False)
    torch.cuda.synchronize()
    foveate.raise_faults()
    answers = [result.outputs[0] for result in results]
    found = {
        "back_ends": sorted(set(*llm.apply_model(back_ends))),
        "graphs": compilation_counter.num_cudagraph_captured,
        "cached_tokens": sum(result.num_cached_tokens for result in results),
        "tokens": [list(answer.token_ids) for answer in answers],
        "logprobs": [
            [[(token, each.logprob) for token, each in best.items()] for best in answer.logprobs]
            for answer in answers
        ],
    }
    Path(results_file).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
