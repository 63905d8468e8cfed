"""Draws the README's chart from `--json` files of `foveate bench --field`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from foveate._bench import field, field_rows, report
from foveate._bench.throughput import Row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    runs = [json.loads(path.read_bytes()) for path in parser.parse_args().results]
    figure = Figure(figsize=(13, 6.8), layout="constrained")
    for place, which in enumerate((field.FORWARD, field.BACKWARD), 1):
        found = {row["workload"]: Row(**row) for run in runs for row in run[which]["rows"]}
        rows = report.beside_fastest([found[name] for name in field_rows.CASES if name in found])
        title = f"{which.capitalize()} on {runs[0]['hardware']}"
        report.draw(figure.add_subplot(2, 1, place), rows, title)
    figure.savefig(Path(__file__).with_name("speed.png"), dpi=120)


if __name__ == "__main__":
    main()
