"""What each kind of export must say for `run.py` to make it."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from shard_format import UsageError
from shard_format.io import storage
from shard_format.rows.examples import Unpacked
from shard_format.snapshot import Snapshot
from shard_format.tally import Count

SPLIT_NAMES = TRAIN, _ = "train", "validation"


class Part(NamedTuple):
    """One shard's share of an export."""

    split: str
    shard: int
    shards: int  # in its split

    @property
    def numbered(self) -> str:
        return f"{self.shard:05d}-of-{self.shards:05d}"


Counts = dict[str, list[int]]  # for each split, the examples in each part


@dataclass(frozen=True)
class Target(ABC):
    """Files are made in `staging`, and moved to `output` only when all are there."""

    snapshot: Snapshot
    output: str
    staging: str
    trains_tool_results: bool = False

    example_name: ClassVar[str] = "examples"
    is_a_folder: ClassVar[bool] = True

    @abstractmethod
    def check(self) -> None:
        """Raises `UsageError` if the export would lose what decides training, or would replace something."""

    @abstractmethod
    def write(self, part: Part, split: Snapshot, unpacked: Unpacked) -> int:
        """On a worker, writes a shard's examples, and returns how many there are."""

    def join(self, counts: Counts) -> None:  # noqa: B027
        """On one worker, once every part is written."""

    @abstractmethod
    def finish(self, counts: Counts) -> dict[str, str]:
        """In the launcher, returns the place of each staged file. The last is the mark of a whole export."""

    @abstractmethod
    def advice(self) -> list[str]:
        """Returns how to use the export, and what it lacks."""

    def refuse_unless_empty(self) -> None:
        """For an export that is a folder."""
        is_a_local_folder = storage.is_local(self.output) and os.path.isdir(self.output)
        names = os.listdir(self.output) if is_a_local_folder else storage.listing(self.output)
        if names or storage.is_file(self.output):
            raise UsageError(f"{self.output} is not empty. Choose another --output.")

    def refuse_unless_only_ids(self, format_name: str) -> None:
        """For a format that holds nothing but token ids, all of which are trained."""
        manifest = self.snapshot.manifest
        layout = manifest.layout
        has_masked_tokens = manifest.rules.loss_mask and any(map(_has_masked_tokens, self.snapshot.splits()))
        if has_masked_tokens or not layout.row_kind.holds_documents:
            lost = "its loss mask"
        elif layout.extra_columns:
            lost = f"the column {layout.extra_columns[0].name}"
        else:
            return
        raise UsageError(
            f"An export of {self.snapshot.root} ({layout.task}) would lose {lost}: {format_name} holds only token ids, "
            "and trains them all. Export it --to parquet, or read it with reader.maxtext_adapter."
        )

    def kept_columns_left_out(self) -> list[str]:
        layout = self.snapshot.manifest.layout
        names = [*(column.name for column in layout.kept_columns), *layout.payloads]
        return [f"This format has no place for the kept columns: {', '.join(names)}."] if names else []


def _has_masked_tokens(split: Snapshot) -> bool:
    counts = split.manifest.counts
    return counts[Count.TOKENS_TRAINED] != counts[Count.TOKENS] - counts[Count.RECORDS_KEPT]


def parts_of(counts: Counts) -> list[Part]:
    return [Part(split, shard, len(own)) for split, own in counts.items() for shard in range(len(own))]
