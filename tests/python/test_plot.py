import pytest
import torch
from matplotlib.figure import Figure

import foveate
from foveate import masks


def legend_of(figure):
    legend = figure.axes[0].get_legend()
    return [text.get_text() for text in (legend.get_title(), *legend.get_texts())]


def pixels_of(figure):
    return torch.tensor(figure.axes[0].images[0].get_array().data)


def test_a_short_mask_shows_every_pair(device):
    table = torch.rand(2, 3, 100, 70, device=device) < 0.5
    table[1, 2, :32], table[1, 2, 32:64, :16] = True, False
    figure = foveate.plot_mask(
        lambda b, h, q, kv: table[b, h, q, kv], 100, 70, b=1, h=2, tile=(32, 16)
    )
    assert legend_of(figure) == ["Tiles of 32 x 16", "5 full", "14 partial", "1 empty"]
    assert torch.equal(pixels_of(figure).mean(-1) < 0.7, table[1, 2].cpu())


def test_a_thin_window_shows_at_a_million_tokens():
    figure = foveate.plot_mask(masks.sliding_window(2), 2**20)
    assert legend_of(figure)[1:3] == ["0 full", "16,383 partial"]
    assert pixels_of(figure).amin(-1).diagonal().max() <= 0.5


def test_the_longest_mask_gets_larger_tiles():
    assert legend_of(foveate.plot_mask(masks.causal, 2**31 - 1))[::2] == [
        "Tiles of 262,144 x 262,144",
        "8,192 partial",
    ]


def test_zooming_keeps_the_tiles_in_place():
    figure = foveate.plot_mask(masks.causal, range(1000, 1280), range(700, 1152))
    assert legend_of(figure)[1:] == ["9 full", "2 partial", "1 empty"]
    assert (figure.axes[0].get_xlim(), figure.axes[0].get_ylim()) == ((640, 1152), (1280, 896))


def test_a_block_mask_obeys_its_lists(device):
    mask_mod = lambda b, h, q, kv: kv <= q + 64 * h
    blocks = foveate.create_block_mask(mask_mod, None, 2, 256, 256, device, 64)
    pictures = [foveate.plot_mask(mask, 256, h=1, tile=64) for mask in (mask_mod, blocks)]
    assert torch.equal(*map(pixels_of, pictures))
    blocks.kv_num_blocks.zero_()
    assert legend_of(foveate.plot_mask(blocks, h=1, tile=64))[1:3] == ["10 full", "0 partial"]


def test_it_draws_into_axes_and_files(tmp_path):
    axes, title = Figure().subplots(1, 2)[1], r"costs $5, \not $6"
    figure = foveate.plot_mask(
        masks.causal, 1, 9, axes=axes, title=title, path=tmp_path / "a b.png"
    )
    assert (figure, axes.get_title()) == (axes.figure, title)
    assert (tmp_path / "a b.png").read_bytes().startswith(b"\x89PNG")


BLOCKS = foveate.create_block_mask(masks.causal, 2, None, 200, 200, "cpu")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((masks.causal,), {}, TypeError, "queries is None"),
        ((masks.causal, 0), {}, ValueError, "queries is 0"),
        ((masks.causal, 9, range(0, 9, 2)), {}, ValueError, "keys is range"),
        ((masks.causal, 9), {"tile": 0}, ValueError, "tile is 0"),
        ((masks.documents(torch.zeros(5)), 9), {}, IndexError, "mask_mod"),
        ((torch.ones(9, 9), 9), {}, TypeError, "must be a function"),
        ((BLOCKS, 201), {}, ValueError, "within the mask's lengths"),
        ((BLOCKS,), {"b": 2}, ValueError, "b is 2"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        foveate.plot_mask(*arguments, **options)
