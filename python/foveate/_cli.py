"""The `foveate` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

import foveate
from foveate import _core
from foveate._tune import command as tuning


def _info(_: argparse.Namespace) -> None:
    try:
        nvrtc = _core.nvrtc_version()
    except RuntimeError as error:
        nvrtc = str(error)
    print(f"Foveate       {foveate.__version__}")
    print(f"PyTorch       {torch.__version__}")
    instruction_sets = ", ".join(_core.cpu_instruction_sets())
    print(f"CPU           {torch.get_num_threads()} threads; {instruction_sets}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        support = "supported" if gpu.major >= 8 else "but Foveate needs 8.0 or later"
        print(f"GPU {index:<10}{gpu.name}, capability {gpu.major}.{gpu.minor}, {support}")
    if not torch.cuda.is_available():
        print("GPU           none")
    print(f"NVRTC         {nvrtc}")
    print(f"Kernel cache  {_core.cache_folder() or 'none: set FOVEATE_CACHE_DIR'}")


def _bench(options: argparse.Namespace) -> None:
    from foveate._bench import command  # It imports Matplotlib, which is slow.

    command.run(options)


def _define_bench(bench: argparse.ArgumentParser) -> None:
    bench.add_argument("workloads", nargs="*", help="such as causal or window (default: all)")
    bench.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    bench.add_argument(
        "--rounds", type=int, default=3, help="timings to take the median of (default: 3)"
    )
    subject = bench.add_mutually_exclusive_group()
    for name, what in (
        ("backward", "the backward pass"),
        ("batches", "paged attention on a server's batches, against FlashAttention 3,"),
        ("blocks", "block-sparse attention, SeerAttention and create_block_mask"),
        ("deepseek", "DeepSeek's sparse attention"),
        ("field", "both passes of attention as real models call it, beside every peer,"),
        ("fp8", 'precision="fp8", beside 16 bits and the FP8 of FlashAttention 3,'),
        ("host", "what small calls cost the host"),
        ("jvp", "forward-mode derivatives, beside the forward pass alone,"),
        ("layers", "a layer of each model that selects its keys, trained at 128K tokens,"),
        ("models", "a 1B Llama in Transformers, against its sdpa,"),
        ("paged", "paged attention"),
        ("portable", "the kernels for other GPUs, against FlashAttention 2"),
        ("selected", "selected attention"),
        ("tuned", "the default configurations against tuned ones"),
        ("vllm", "a 1B Llama in vLLM, against its default attention back end,"),
    ):
        subject.add_argument(
            f"--{name}",
            dest="subject",
            action="store_const",
            const=name,
            help=f"time {what} instead",
        )
    bench.set_defaults(run=_bench, subject="forward")
    peers = bench.add_mutually_exclusive_group()
    peers.add_argument(
        "--no-peers", dest="with_peers", action="store_false", help="time Foveate alone"
    )
    peers.add_argument(
        "--peers",
        type=lambda names: names.split(","),
        metavar="NAME,...",
        help="with --field: some of cudnn, flash, efficient, math, fa3, fa4, flex and flex-fa4",
    )
    bench.add_argument(
        "--jobs",
        type=int,
        help="with --field: rows that compile at once (default: as cores and memory allow)",
    )
    shapes = bench.add_mutually_exclusive_group()
    shapes.add_argument(
        "--shape",
        nargs=6,
        type=int,
        action="append",
        metavar=("B", "Hq", "Hkv", "L", "S", "E"),
        help="with --field: each row's kind at this shape; may be repeated",
    )
    shapes.add_argument(
        "--around",
        type=int,
        metavar="COUNT",
        help="with --field or --batches: in each row's place, this many others of its kind",
    )
    bench.add_argument("--seed", type=int, help="of the shapes of --around (default: 0)")
    bench.add_argument(
        "--kernels",
        action="store_true",
        help="with --layers or --models: also show each kernel's time",
    )
    bench.add_argument(
        "--chart", type=Path, default=Path("foveate-bench.png"), help="default: %(default)s"
    )
    bench.add_argument("--json", type=Path, help="also write the timings to this file")


def _define_tune(tune: argparse.ArgumentParser) -> None:
    tune.set_defaults(run=tuning.tune)
    tune.add_argument(
        "--shape",
        nargs=6,
        type=int,
        action="append",
        default=[],
        metavar=("B", "Hq", "Hkv", "L", "S", "E"),
        help="tune attention of this shape",
    )
    tune.add_argument("--causal", action="store_true", help="with masks.causal")
    tune.add_argument("--window", type=int, help="with masks.sliding_window of this size")
    tune.add_argument("--backward", action="store_true", help="and its backward pass")
    tune.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    tune.add_argument("script", nargs="?", help="run this Python file, and tune all its calls")
    tune.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")


def _define_cache(cache: argparse.ArgumentParser) -> None:
    cache.set_defaults(run=tuning.show_cache)
    actions = cache.add_subparsers(metavar="action")
    actions.add_parser("clear", help="remove the compiled kernels").set_defaults(
        run=tuning.clear_kernels
    )
    actions.add_parser("forget", help="remove the tuning results, damaged or not").set_defaults(
        run=tuning.forget_results
    )
    merge = actions.add_parser("merge", help="add the tuning results of another machine")
    merge.add_argument("file", type=Path)
    merge.set_defaults(run=tuning.merge_results)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foveate", description=foveate.__doc__)
    parser.add_argument("--version", action="version", version=foveate.__version__)
    add = parser.add_subparsers(required=True, metavar="command").add_parser
    add("info", help="show what Foveate finds on this machine").set_defaults(run=_info)
    _define_bench(add("bench", help="check and time Foveate beside PyTorch's attention"))
    _define_tune(add("tune", help="find and store the fastest GPU configurations"))
    _define_cache(add("cache", help="show or change the stored kernels and tuning results"))
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, NotImplementedError, OSError) as error:
        parser.exit(2, f"foveate: {error}\n")
