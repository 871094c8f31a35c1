"""A job: a recipe with all that had to be looked up, ready to be sent to workers."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from beam_jobs.recipe import Recipe
from shard_format import storage
from shard_format.manifest import HOLDOUT, TokenizerInfo
from shard_format.rows import Layout

ALGORITHMS_VERSION = 1  # raise it when the same inputs and recipe would give other rows
MAIN = ""


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    tokenizer: TokenizerInfo
    layout: Layout
    identity: dict[str, Any]  # all that decides the rows, and nothing else
    run_id: str
    started: float

    @property
    def fingerprint(self) -> str:
        return digest(self.identity)

    @property
    def root(self) -> str:
        return storage.locate(self.recipe.output)

    @property
    def splits(self) -> tuple[str, ...]:
        return (MAIN, HOLDOUT) if self.recipe.holdout_fraction else (MAIN,)

    def folder(self, split: str) -> str:
        return f"{self.root}/{split}" if split else self.root

    @property
    def bos_id(self) -> int | None:
        """What starts plain text, if anything does."""
        return self.tokenizer.bos_id if self.identity["add_bos"] else None

    @property
    def eos_id(self) -> int | None:
        return self.tokenizer.eos_id if self.identity["add_eos"] else None

    @property
    def reads_ids(self) -> bool:
        """Whether the input is tokenized already."""
        return bool(self.identity["reads_ids"])
