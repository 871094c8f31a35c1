"""Subclasses of transformers' and TRL's trainers that take the reader's datasets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reader.pytorch.trainers.trainer import Trainer
    from reader.pytorch.trainers.trl_trainers import DPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "SFTTrainer", "Trainer"]


def __getattr__(name: str) -> Any:
    """Imports TRL only for its own trainers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'trainer' if name == 'Trainer' else 'trl_trainers'}"), name)
