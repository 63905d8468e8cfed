"""A view of a mask as a picture."""

from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from foveate._plot.view import Bits, View

_FULL, _PARTIAL, _WASTED, _EMPTY = (
    np.array(to_rgb(colour)) for colour in ("#0b63ce", "#e07b00", "#fde9cc", "#ffffff")
)
_PIXELS = 512  # Along each side, at most.
_TILES_WITH_PAIRS = 64  # Along each side. With more, a tile is too small to show what it keeps.
_FAINTEST = 0.5  # The opacity of a pixel with one kept tile among many, which must still show.

Pixels = NDArray[np.float64]


def draw(view: View, title: str | None, axes: Axes | None) -> Figure:
    if axes is None:
        axes = Figure(figsize=(6.4, 6.6), dpi=130, layout="constrained").add_subplot()
    kept, full = view.classify(view.tile)
    detailed = max(kept.shape) <= _TILES_WITH_PAIRS
    pixels, cell = (_pairs if detailed else _tiles)(view, kept, full)
    queries, keys = view.queries, view.keys
    right, bottom = keys.start + pixels.shape[1] * cell[1], queries.start + len(pixels) * cell[0]
    axes.imshow(pixels, extent=(keys.start, right, bottom, queries.start), aspect="auto")
    if detailed:
        style = {"color": "#c4c4c4", "linewidth": 0.4}
        axes.hlines(queries[:: view.tile[0]], keys.start, keys.stop, **style)  # type: ignore[arg-type]
        axes.vlines(keys[:: view.tile[1]], queries.start, queries.stop, **style)  # type: ignore[arg-type]
    axes.set(xlim=(keys.start, keys.stop), ylim=(queries.stop, queries.start))
    axes.set_box_aspect(min(max(len(queries) / len(keys), 0.25), 4))
    for axis, span, name in ((axes.xaxis, keys, "key"), (axes.yaxis, queries, "query")):
        axis.set_label_text(name)
        axis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        long = len(span) >= max(10**4, span.stop // 100)
        axis.set_major_formatter(EngFormatter(sep="") if long else StrMethodFormatter("{x:,.0f}"))
    if title is not None:
        axes.set_title(title, parse_math=False)
    _add_legend(axes, view, kept, full)
    return cast(Figure, axes.get_figure(root=True))


def _pairs(view: View, kept: Bits, full: Bits) -> tuple[Pixels, tuple[int, int]]:
    """Partial tiles are pale, and dark where they keep a pair."""
    cell = -(-len(view.queries) // _PIXELS), -(-len(view.keys) // _PIXELS)
    some = view.classify(cell)[0]
    tiles = np.ix_(*[np.arange(some.shape[a]) * cell[a] // view.tile[a] for a in (0, 1)])
    layers = [bits[..., None] > 0 for bits in (full[tiles], some, kept[tiles])]
    return np.select(layers, [_FULL, _PARTIAL, _WASTED], _EMPTY), cell


def _tiles(view: View, kept: Bits, full: Bits) -> tuple[Pixels, tuple[int, int]]:
    """Each pixel mixes the colours of its tiles."""
    steps = [-(-count // _PIXELS) for count in kept.shape]

    def pooled(bits: Bits) -> Pixels:
        padded = np.pad(bits, [(0, -bits.shape[a] % steps[a]) for a in (0, 1)])
        cells = padded.reshape(-1, steps[0], padded.shape[1] // steps[1], steps[1])
        return np.asarray(cells.sum(1, dtype=np.uint32).sum(-1) / (steps[0] * steps[1]))[..., None]

    some, whole = pooled(kept), pooled(full)
    colour = _PARTIAL + (_FULL - _PARTIAL) * whole / np.where(some > 0, some, 1)
    opacity = np.where(some > 0, _FAINTEST + (1 - _FAINTEST) * some, 0)
    pixels = np.clip(_EMPTY + (colour - _EMPTY) * opacity, 0, 1)
    return pixels, (steps[0] * view.tile[0], steps[1] * view.tile[1])


def _add_legend(axes: Axes, view: View, kept: Bits, full: Bits) -> None:
    some, whole = np.count_nonzero(kept), np.count_nonzero(full)
    kinds = [
        (whole, "full", _FULL),
        (some - whole, "partial", _PARTIAL),
        (kept.size - some, "empty", _EMPTY),
    ]
    axes.legend(
        handles=[
            Patch(facecolor=tuple(colour), edgecolor="#8c8c8c", label=f"{count:,} {name}")
            for count, name, colour in kinds
        ],
        title=f"Tiles of {view.tile[0]:,} x {view.tile[1]:,}",
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.2,
        ncols=3,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        handlelength=1,
        columnspacing=1,
    )
