"""The `foveate` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

import foveate
from foveate import _core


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
        support = "supported" if (gpu.major, gpu.minor) == (9, 0) else "but Foveate needs 9.0"
        print(f"GPU {index:<10}{gpu.name}, capability {gpu.major}.{gpu.minor}, {support}")
    if not torch.cuda.is_available():
        print("GPU           none")
    print(f"NVRTC         {nvrtc}")
    print(f"Kernel cache  {_core.cache_folder() or 'none: set FOVEATE_CACHE_DIR'}")


def _bench(options: argparse.Namespace) -> None:
    from foveate._bench import command  # It imports Matplotlib, which is slow.

    command.run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foveate", description=foveate.__doc__)
    parser.add_argument("--version", action="version", version=foveate.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show what Foveate finds on this machine").set_defaults(
        run=_info
    )
    bench = commands.add_parser("bench", help="check and time Foveate beside PyTorch's attention")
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
        ("blocks", "block-sparse attention, SeerAttention and create_block_mask"),
        ("deepseek", "DeepSeek's sparse attention"),
    ):
        subject.add_argument(
            f"--{name}",
            dest="subject",
            action="store_const",
            const=name,
            help=f"time {what} instead",
        )
    bench.set_defaults(run=_bench, subject="forward")
    bench.add_argument("--no-peers", dest="peers", action="store_false", help="time Foveate alone")
    bench.add_argument(
        "--chart", type=Path, default=Path("foveate-bench.png"), help="default: %(default)s"
    )
    bench.add_argument("--json", type=Path, help="also write the timings to this file")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, NotImplementedError, OSError) as error:
        parser.exit(2, f"foveate: {error}\n")
