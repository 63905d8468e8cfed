"""Other libraries' interfaces on Foveate's kernels."""

from foveate.compat import flash_attn, flash_mla

__all__ = ["flash_attn", "flash_mla"]
