"""The online half of tokenmill: shuffles, batches and shifts prepared rows, and delivers them to JAX or PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from shard_format import DatasetError, UsageError

if TYPE_CHECKING:
    from reader.builder import GrainPipelineBuilder
    from reader.io.remote.working_sets import SlowReadWarning
    from reader.iterator import BatchDataset, BatchIterator
    from reader.ordering.state import RemovalWarning
    from reader.tracing import Segment

__all__ = [
    "BatchDataset",
    "BatchIterator",
    "DatasetError",
    "GrainPipelineBuilder",
    "RemovalWarning",
    "Segment",
    "SlowReadWarning",
    "UsageError",
]
_MODULES = {
    "RemovalWarning": "ordering.state",
    "GrainPipelineBuilder": "builder",
    "Segment": "tracing",
    "SlowReadWarning": "io.remote.working_sets",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use: Grain and JAX take seconds, and `tokenmill inspect` needs neither."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "iterator")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
