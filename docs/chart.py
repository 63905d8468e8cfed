"""Draws the README's chart from the field's table on the performance page."""

from pathlib import Path

from matplotlib.figure import Figure

from foveate._bench import field_rows, report
from foveate._bench.contenders import FOVEATE
from foveate._bench.throughput import Row

_FIRST_COLUMNS = {"Forward": 2, "Backward": 5}  # Each pass has a rate, a peer and a ratio.


def _row(name: str, rate: str, ratio: str) -> Row:
    row = Row(name, "TFLOP/s", float(rate), in_geomean=True)
    row.seconds = {FOVEATE: 1.0} | ({report.FASTEST: float(ratio)} if ratio else {})
    return row


def main() -> None:
    docs = Path(__file__).parent
    lines = (docs / "performance.md").read_text(encoding="utf-8").splitlines()
    start = next(at for at, line in enumerate(lines) if line.startswith("| Row | B Hq")) + 2
    table = [
        [cell.strip(" `*") for cell in line.split("|")[1:]]
        for line in lines[start : start + len(field_rows.CASES)]
    ]
    figure = Figure(figsize=(13, 6.8), layout="constrained")
    for place, (which, at) in enumerate(_FIRST_COLUMNS.items(), 1):
        rows = [_row(cells[0], cells[at], cells[at + 2]) for cells in table if cells[at]]
        report.draw(figure.add_subplot(2, 1, place), rows, f"{which} on an H100 80GB HBM3")
    figure.savefig(docs / "speed.png", dpi=120)


if __name__ == "__main__":
    main()
