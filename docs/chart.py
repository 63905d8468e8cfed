"""Draws the README's chart from the `--json` files of `foveate bench`, forward and backward."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from foveate._bench import report
from foveate._bench.throughput import Row

# TFLOP/s, forward and backward. It does not come with PyTorch, and was timed separately on an H100.
FLASH_ATTENTION_3 = {
    "dense": (673, 599),
    "causal": (628, 566),
    "window": (467, 396),
    "softcap": (524, 483),
    "documents": (506, 442),
    "gqa": (627, 546),
    "dim64": (454, 485),
    "dim256": (698, 446),
    "short": (431, 308),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs=2)
    figure = Figure(figsize=(11.5, 6.4), layout="constrained")
    for index, path in enumerate(parser.parse_args().results):
        results = json.loads(path.read_bytes())
        rows = [Row(**row) for row in results["rows"] if row["in_geomean"]]
        for row in rows:
            row.seconds.pop("cuDNN", None)
            if row.workload in FLASH_ATTENTION_3:
                row.seconds["FlashAttention 3"] = row.work / FLASH_ATTENTION_3[row.workload][index]
        title = f"{('Forward', 'Backward')[index]} on {results['hardware']}"
        report.draw(figure.add_subplot(2, 1, index + 1), rows, title)
    figure.savefig(Path(__file__).with_name("speed.png"), dpi=120)


if __name__ == "__main__":
    main()
