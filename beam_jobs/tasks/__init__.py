"""Tasks: what is taken from a record, and how a block of such examples becomes segments."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from beam_jobs.block import Block
from beam_jobs.chat import shapes
from beam_jobs.recipe import Recipe, Task
from beam_jobs.sources.columns import describe
from beam_jobs.sources.reading import BadRecord, Extractor, Reading
from beam_jobs.tasks import dpo, pretrain, prompts, sft
from beam_jobs.tasks.tools import Tools
from shard_format import UsageError
from shard_format.rows import Chunks


@dataclass(frozen=True)
class TaskStages:
    reading: Callable[[Recipe], Reading]
    extractor: Callable[[Recipe, Any], Extractor]
    tokenize: Callable[[Block, Tools], Chunks]


TASKS = {
    Task.PRETRAIN: TaskStages(pretrain.reading, pretrain.extractor, pretrain.tokenize),
    Task.SFT: TaskStages(shapes.reading, shapes.extractor, sft.tokenize),
    Task.DPO: TaskStages(shapes.reading, shapes.extractor, dpo.tokenize),
    Task.PROMPTS: TaskStages(shapes.reading, shapes.extractor, prompts.tokenize),
}


def load_formatter(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if os.getcwd() not in sys.path:  # as for `python -m`, a module in the current folder can be named
        sys.path.append(os.getcwd())
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UsageError(f"Cannot import the formatter {path}: {error}. Give it as module:function.") from None
    return function


def formatted(recipe: Recipe) -> Callable[[Any], dict[str, Any] | None]:
    """Checks that a record is an object, and applies the user's formatter, which returns None to drop it."""
    formatter = partial(load_formatter(recipe.formatter), **recipe.formatter_args) if recipe.formatter else None

    def apply(record: Any) -> dict[str, Any] | None:
        if not isinstance(record, dict):
            raise BadRecord("the record is not an object", f"it is {describe(record)}")
        if formatter is None:
            return record
        try:
            result = formatter(record)
        except Exception as error:
            raise BadRecord("the formatter failed", repr(error), "Mend the formatter or the record") from None
        if result is not None and not isinstance(result, dict):
            raise BadRecord("the formatter did not return a dict", f"it gave {describe(result)}", "Mend the formatter")
        return result

    return apply
