"""Exports any task as Parquet, with one example a row, and the user's own columns beside TRL's.

Kept numbers are float64. Other kept values, messages and tools have Arrow's JSON type, which `datasets` parses. A kept
column gets `kept_` before its name if that is taken, or if TRL would act on it, as on `messages` or a pair's `label`.
TRL's own numbers, `margin` and the `ref_*logps`, keep their names.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.export.images import with_images
from beam_jobs.export.target import Counts, Part, Target, parts_of
from beam_jobs.export.trl_columns import (
    READ_BY_TRL,
    as_json,
    as_lists,
    has_tool_results,
    images_of_examples,
    judged_by,
    trl_columns,
)
from shard_format import UsageError
from shard_format.io import storage
from shard_format.reasons import Note
from shard_format.rows.examples import Unpacked
from shard_format.rows.layout import Layout
from shard_format.rows.places import Place, places_in
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, RecordId, attachments_of_kind
from shard_format.tally import Group

_LAST_FILE = "_SUCCESS"
_TOKENS_IN_A_ROW_GROUP = 1 << 22


class Parquet(Target):
    def check(self) -> None:
        self.refuse_unless_empty()

    def write(self, part: Part, split: Snapshot, unpacked: Unpacked) -> int:
        layout = split.manifest.layout
        if not self.trains_tool_results and has_tool_results(unpacked, split, part.shard):
            raise UsageError(
                f"Some answers in {self.snapshot.root} hold tools' results, or the headers of several turns. TRL's "
                "DPO and KTO trainers would train on those as if the model had written them. The trainers in "
                "reader.pytorch.trainers mask them. To export anyway, as for a reward model, give --train-tool-results."
            )
        columns = trl_columns(unpacked, split, part.shard, as_messages=self._gives_messages)
        ids = split.ids(part.shard) if self._has_ids else None
        reserved = READ_BY_TRL | {"label"} if layout.row_kind.roles else READ_BY_TRL  # KTOTrainer labels a pair
        for name, values in _side_columns(unpacked, layout, ids):
            columns[f"kept_{name}" if name in columns or name in reserved else name] = values
        table = pa.table(columns)
        tokens = max(1, int(unpacked.chunks.segments["length"].sum()))
        path = f"{self.staging}/{_file_name(part)}"
        with storage.draft(path) as local:
            rows_in_a_group = max(1, len(table) * _TOKENS_IN_A_ROW_GROUP // tokens)
            parts = iter([table])
            if layout.images:
                parts = with_images(table, images_of_examples(unpacked, layout), split.shard_path(part.shard))
            first = next(parts)
            with pq.ParquetWriter(local, first.schema, use_dictionary=False, write_statistics=False) as writer:
                for each in chain([first], parts):
                    writer.write_table(each, rows_in_a_group)
            storage.publish(local, path)
        return len(table)

    def finish(self, counts: Counts) -> dict[str, str]:
        storage.write(f"{self.staging}/{_LAST_FILE}", b"")
        filled = [part for part in parts_of(counts) if counts[part.split][part.shard]]  # a removal may empty a shard
        return {name: f"{self.output}/{name}" for name in (*map(_file_name, filled), _LAST_FILE)}

    def advice(self) -> list[str]:
        layout, verdict = self.snapshot.manifest.layout, judged_by(self.snapshot)
        lines = [f"datasets.load_dataset({self.output!r}) loads it."]
        if layout.images and layout.row_kind.has_loss and not layout.row_kind.roles:
            lines[0] += " Its ids have every image's tokens, so a collator adds only the image processor's arrays."
        elif layout.row_kind.has_loss:
            lines[0] += f" Give TRL max_length={layout.length}, or it may truncate examples."
        else:
            lines += self._advice_on_prompts()
        if verdict:
            lines.append(f"For KTOTrainer, every `{verdict}` must be 0 or 1: any other row has null for its texts.")
        goes_as_text = verdict or layout.row_kind.roles or not layout.row_kind.has_loss
        spelled = [token for split in self.snapshot.splits() for token in split.manifest.counts.group(Group.AS_TEXT)]
        if goes_as_text and spelled:
            lines.append(f"Some records spell {spelled[0]}. TRL tokenizes them again, and makes that a real token.")
        return lines

    def _advice_on_prompts(self) -> Iterator[str]:
        manifest = self.snapshot.manifest
        if not manifest.layout.keeps_messages:
            yield "`prompt` is text, because the dataset has no chat template, or tokenmill 0.2 made it."
        elif not self._gives_messages:
            yield (
                "`prompt` is text, so reward functions get strings. GRPOTrainer could not rebuild every prompt from "
                "its messages: some use their record's chat_template_kwargs or message keys, or were adapted to the "
                "template."
            )
            yield (
                "TRL's built-in rewards need messages. To use those, rename `prompt_messages` to `prompt`, and give "
                "GRPOConfig the chat_template_kwargs that all records share. Also rename any `developer` turn that "
                "your template does not know, and remove <tool_response> tags from tools' results."
            )
        else:
            yield "GRPOTrainer shows the model only the `tools` that you pass as functions, not those in the column."
            if manifest.recipe.get("chat_template") or manifest.row_setting("template_args"):
                yield "TRL applies its own tokenizer's template to `prompt`. Give it your template and variables."

    @cached_property
    def _gives_messages(self) -> bool:
        """Whether `GRPOTrainer` would make every stored prompt of its messages alone."""
        key = Group.NOTED.key(Note.NEEDS_ITS_RECORD)
        return not any(split.manifest.counts[key] for split in self.snapshot.splits())

    @cached_property
    def _has_ids(self) -> bool:
        """Every file needs the same columns, although some shards may have no id."""
        lines = (line for split in self.snapshot.splits() for line in split.read_inputs())
        return any(attachments_of_kind(line.attachments, Kind.IDS) for line in lines)


def _file_name(part: Part) -> str:
    return f"{part.split}-{part.numbered}.parquet"


def _side_columns(unpacked: Unpacked, layout: Layout, ids: Mapping[Place, RecordId] | None) -> list[tuple[str, Any]]:
    """Returns the user's own columns, and the ids."""
    segments = unpacked.chunks.segments
    columns = [(each.name, as_lists(unpacked.column(each.name), segments["length"])) for each in layout.extra_columns]
    examples = unpacked.take(np.arange(0, len(segments), len(layout.row_kind.roles) or 1))
    shown = examples.columns(layout)
    for name in next(iter(shown), {}):
        values = [own[name] for own in shown]
        column = pa.array(np.array(values, np.float64)) if name in layout.kept_numbers else as_json(values)
        columns.append((name, column))
    if ids is not None:
        found = map(ids.get, places_in(examples.chunks.segments))
        columns.append(("id", pa.array([None if each is None else str(each) for each in found], pa.string())))
    return columns
