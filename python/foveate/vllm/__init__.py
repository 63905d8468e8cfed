"""Foveate in vLLM, which finds `register` by its entry point."""

import warnings

__all__ = ["register"]

_BACKEND = "foveate.vllm._backend.FoveateBackend"


def register() -> None:
    """Makes `--attention-backend CUSTOM` mean Foveate, unless another plug-in has that name."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden() and custom.get_path() != _BACKEND:
        warnings.warn(
            f"vLLM's CUSTOM attention back end stays {custom.get_path()}: "
            "set VLLM_PLUGINS=foveate to use Foveate",
            stacklevel=2,
        )
    else:
        register_backend(custom, _BACKEND)
