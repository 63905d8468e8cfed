"""Foveate in Hugging Face Transformers."""

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="foveate"` work.

    A model then gives eager attention's result, or a `NotImplementedError` names it and the cause.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from foveate.hf import _attention, _loading, _mask
    from foveate.hf._batching import switching

    AttentionInterface.register("foveate", _attention.attend)
    # Without this, Transformers would pass no mask at all.
    AttentionMaskInterface.register("foveate", _mask.make_mask)
    _loading.install_checks()
    switching.install()
