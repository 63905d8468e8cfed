"""Foveate in Hugging Face Transformers."""

from typing import TypeVar

from torch.nn import Module

__all__ = ["accelerate", "register"]

_Model = TypeVar("_Model", bound=Module)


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


def accelerate(model: _Model) -> _Model:
    """Puts a model on Foveate, with the indexers and other modules that would build L x S tensors.

    It changes the model in place and returns it. Parameters and `state_dict` stay as they are, and
    under any other attention implementation the modules run their own code again.
    """
    from foveate.hf._accelerate.installing import install

    register()
    install(model)
    return model
