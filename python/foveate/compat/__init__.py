"""Other libraries' interfaces on Foveate's kernels."""

from foveate.compat import flash_mla

__all__ = ["flash_mla"]
