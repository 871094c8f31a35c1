"""The offline half of tokenmill: a recipe, and the Beam transforms that turn it into a dataset."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beam_jobs.job import Job
    from beam_jobs.launching import launch
    from beam_jobs.recipe import Recipe
    from beam_jobs.running import prepare
    from beam_jobs.transforms import (
        BatchRecords,
        CommitDataset,
        FormatAndTokenize,
        Pack,
        Prepare,
        ReadInputs,
        TokenizeAndChunk,
        TokenizeAndTrim,
        WriteShards,
    )

__all__ = [
    "BatchRecords",
    "CommitDataset",
    "FormatAndTokenize",
    "Job",
    "Pack",
    "Prepare",
    "ReadInputs",
    "Recipe",
    "TokenizeAndChunk",
    "TokenizeAndTrim",
    "WriteShards",
    "launch",
    "prepare",
]
_MODULES = {"Job": "job", "Recipe": "recipe", "launch": "launching", "prepare": "running"}


def __getattr__(name: str) -> Any:
    """Beam takes seconds to import, so it waits until a name needs it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'transforms')}"), name)
