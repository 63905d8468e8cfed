"""Faults in a tensor's values, which the CPU raises at once and a GPU from a later call."""

import contextlib
import os
from unittest import mock

import pytest
import torch

import foveate


def check_fault(device, call, error, message, caller, later_message=None):
    """On a GPU it returns what the faulty call gave."""
    result = None
    if device == "cuda":
        result = call()
        torch.cuda.synchronize()
        with pytest.raises(error, match=f"{later_message or message}.*earlier call.*{caller}"):
            foveate.topk(torch.zeros(3), 1)
        foveate.raise_faults()  # It is raised once.
    debug = mock.patch.dict(os.environ, FOVEATE_DEBUG="1")
    with debug if device == "cuda" else contextlib.nullcontext():
        with pytest.raises(error, match=message) as caught:
            call()
        assert "earlier" not in str(caught.value)
    return result
