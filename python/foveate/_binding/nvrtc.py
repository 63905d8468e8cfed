"""Tells the extension module where to look for NVRTC, and for which."""

import sys
from pathlib import Path

import torch

from foveate import _core

# NVIDIA's wheels, which PyTorch depends on, put their libraries beside the Python packages.
_WHEELS = [
    str(Path(packages, "nvidia", package, "lib"))
    for packages in (str(Path(torch.__file__).parents[1]), *sys.path)
    for package in ("cu13", "cuda_nvrtc")
]
_core.set_nvrtc_folders(
    [*_WHEELS, str(Path(sys.prefix, "lib"))], int((torch.version.cuda or "0").partition(".")[0])
)
