"""`plot_mask`."""

import os
from typing import TYPE_CHECKING

from torch.nn.attention.flex_attention import BlockMask

from foveate._binding.arguments import block_size_of
from foveate._functions import MaskMod
from foveate._plot.view import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_mask(
    mask: MaskMod | BlockMask,
    queries: int | range | None = None,
    keys: int | range | None = None,
    *,
    b: int = 0,
    h: int = 0,
    tile: int | tuple[int, int] = 128,
    title: str | None = None,
    path: str | os.PathLike[str] | None = None,
    axes: "Axes | None" = None,
) -> "Figure":
    """Draws a mask with its empty, partial and full tiles, and counts them.

    Args:
        mask: A mask function or a BlockMask.
        queries: A length, or a range to zoom in on. A BlockMask knows its length.
        keys: The same. For a function it defaults to `queries`.
        b: The batch to show.
        h: The head to show.
        tile: One size, or those of the queries and the keys. `explain(...).tile` is a kernel's.
        title: Shown as it is.
        path: Also save the picture there, in the format of its suffix.
        axes: Draw into these Matplotlib axes, in place of a new figure.
    """
    view = view_of(mask, queries, keys, b, h, block_size_of(tile, "tile"))
    from foveate._plot.picture import draw  # It imports Matplotlib, which is slow.

    figure = draw(view, title, axes)
    if path is not None:
        figure.savefig(path)
    return figure
