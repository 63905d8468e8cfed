"""What the tests name in `additional_config`."""

import torch

import foveate

streaming = foveate.masks.streaming(sinks=2, window=9)
bias = foveate.scores.relative_bias(torch.linspace(-2, 2, 4 * 11).view(4, 11))


def sharpened(score, b, h, q, kv):
    return score * (1 + h / 2) + (kv % 3 == 0)


def branching(b, h, q, kv):
    return True if q > kv else False  # noqa: SIM210
