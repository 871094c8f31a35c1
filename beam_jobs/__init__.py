"""The offline half of tokenmill: a recipe, and the Beam transforms that turn it into a dataset."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beam_jobs.bad_records import Dropped
    from beam_jobs.document import Document
    from beam_jobs.job import Job
    from beam_jobs.plan.launch import launch
    from beam_jobs.recipe import Recipe
    from beam_jobs.runners.prepare import prepare
    from beam_jobs.transforms import (
        BatchRecords,
        CommitDataset,
        DeduplicateInputs,
        DeduplicateRecords,
        EncodeText,
        FilterRecords,
        FormatAndTokenize,
        GatherRecords,
        Pack,
        PlanInputs,
        Prepare,
        ReadInputs,
        ReadUnits,
        TokenizeAndChunk,
        TokenizeAndTrim,
        WriteShards,
    )

__all__ = [
    "BatchRecords",
    "CommitDataset",
    "DeduplicateInputs",
    "DeduplicateRecords",
    "Document",
    "Dropped",
    "EncodeText",
    "FilterRecords",
    "FormatAndTokenize",
    "GatherRecords",
    "Job",
    "Pack",
    "PlanInputs",
    "Prepare",
    "ReadInputs",
    "ReadUnits",
    "Recipe",
    "TokenizeAndChunk",
    "TokenizeAndTrim",
    "WriteShards",
    "launch",
    "prepare",
]
_MODULES = {
    "Document": "document",
    "Dropped": "bad_records",
    "Job": "job",
    "Recipe": "recipe",
    "launch": "plan.launch",
    "prepare": "runners.prepare",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, as Beam takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "transforms")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
