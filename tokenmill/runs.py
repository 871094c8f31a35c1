"""A reader's state as a command is given it, and the steps at which that run reads a record."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from beam_jobs.snapshots.search.lookup import Located, rows_of
from reader.ordering.finding import steps_of
from reader.ordering.state import parse_state
from reader.sources import Source
from shard_format import UsageError
from shard_format.io import storage
from shard_format.reasons import StageName, stage_of
from shard_format.snapshot import Snapshot
from tokenmill.terminal import printable

_STATE_NAME = re.compile(r"(process_0(-of-\d+)?|tokenmill_reader)\.json")


def load_state(path: str) -> Any:
    try:
        return json.loads(storage.read(_state_file(storage.locate(path))))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the state {path}: {error}") from None


def _state_file(path: str) -> str:
    """Returns a file itself, or the reader's state in a checkpoint's folder. Of several steps', it takes the last."""
    if not storage.is_folder(path):
        return path
    names = [name for name in storage.listing(path) if _STATE_NAME.fullmatch(name.rpartition("/")[2])]
    if not names:
        raise ValueError("the folder holds no process_0.json or tokenmill_reader.json")
    name = max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name.rpartition("/")[0])])
    print(printable(f"The state is {path}/{name}."), file=sys.stderr)
    return f"{path}/{name}"


class RunSteps:
    def __init__(self, state: Mapping[str, Any], dataset: Snapshot) -> None:
        self._schedule, self._step = parse_state(state)
        self._source_at = cache(lambda root, number, view: replace(Source.open(root, number), view=view))
        known = self._schedule.phases[-1].cursors
        if all(split.manifest.id not in known for split in dataset.splits()):
            raise UsageError(f"The state is from a run that has not read {dataset.root}.")

    def of(self, record: Located) -> tuple[list[int] | None, list[int]]:
        """Returns the steps that have trained on a record (None if a purge hides them), and those that next will.

        Each snapshot that the run has been in is looked at by itself, as a removal moves or ends a row's segments.
        """
        key = record.block.split.manifest.id
        cursors = [phase.cursors[key] for phase in self._schedule.phases if key in phase.shares]
        found = set()
        for number, digest, view in {(cursor.snapshot, cursor.digest, cursor.view) for cursor in cursors}:
            source = self._source_at(record.block.split.root, number, view)
            there = record.block._replace(split=source.snapshot_on_disk())
            if there.first_line < len(there.split.inputs) and there.unit == record.block.unit:
                rows = rows_of(there, record.place)
                if not rows and digest != source.digest and stage_of(record.reason or "") == StageName.REMOVED:
                    return None, []
                for row, start, length in rows:
                    found.update(steps_of(self._schedule, self._step, source, row, range(start, start + length)))
        return sorted(step for step in found if step < self._step), sorted(step for step in found if step >= self._step)
