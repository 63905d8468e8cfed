"""Tells the extension module where to look for NVRTC."""

import sys
from pathlib import Path

import torch

from foveate import _core

# NVIDIA's wheels, which PyTorch depends on, put their libraries beside the Python packages.
_core.set_nvrtc_folders(
    [
        str(Path(packages, "nvidia", package, "lib"))
        for packages in (str(Path(torch.__file__).parents[1]), *sys.path)
        for package in ("cu13", "cuda_nvrtc")
    ]
)
