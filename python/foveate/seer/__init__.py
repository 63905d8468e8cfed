"""SeerAttention (arXiv 2410.13276): a small learned gate chooses the blocks to attend to."""

from foveate.seer._checkpoint import load_gates, save_gates
from foveate.seer._gate import AttentionGate
from foveate.seer._loss import distillation_loss
from foveate.seer._selection import select_blocks
from foveate.seer._targets import attention_with_targets

__all__ = [
    "AttentionGate",
    "attention_with_targets",
    "distillation_loss",
    "load_gates",
    "save_gates",
    "select_blocks",
]
