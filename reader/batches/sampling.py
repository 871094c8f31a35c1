"""Batches of prompts to sample from: one to a row, padded on the left, and on request also as text."""

import numpy as np

from reader.batches.assembly import Batch, arrays_by_role
from reader.sources import Source
from shard_format import UsageError
from shard_format.rows.kinds import Role
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.table import as_columns, decoded_payloads
from shard_format.rows.segments import TOKENS, Rows
from shard_format.saved_tokenizer import TokenizerModel
from shard_format.tally import Count

PROMPTS = "prompts"
_PROMPT = Role("prompt", is_prompt=True)


def check_sources(sources: list[Source], *, with_text: bool) -> None:
    """Raises `UsageError` unless all hold prompts, one to a row, and give the same arrays."""
    for source in sources:
        if source.layout.row_kind.has_loss:
            raise UsageError(f"for_sampling() is for --task prompts, and {source.name} is of {source.layout.task}.")
        manifest = source.snapshot_on_disk().manifest
        if manifest.counts[Count.SEGMENTS] + manifest.counts[Count.SEGMENTS_REMOVED] > source.stored_rows:
            raise UsageError(f"{source.name} has several prompts in a row. To sample, prepare it with --packing none.")
        if source.layout.prompt_length != sources[0].layout.prompt_length:
            raise UsageError(f"{sources[0].name} and {source.name} differ in their --max-prompt-length.")
        if with_text and set(source.layout.kept_columns) != set(sources[0].layout.kept_columns):
            raise UsageError(f"{sources[0].name} and {source.name} differ in their kept columns.")


def sampling_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("prompt_ids", "prompt_mask"), (layout.prompt_length or 0,))


def left_padded(rows: Rows, layout: Layout) -> Batch:
    return arrays_by_role(rows, layout, {_PROMPT: layout.prompt_length or 0})


def as_text(rows: Rows, layout: Layout, model: TokenizerModel) -> Batch:
    """Returns each row's prompt, and its kept values that are not numbers. An empty row has "" and None."""
    prompts = (tokens[:length].tolist() for tokens, length in zip(rows.values[TOKENS], rows.lengths, strict=True))
    batch = {PROMPTS: np.fromiter(map(model.decode, prompts), object)}
    columns = as_columns(layout, decoded_payloads(layout, rows.payloads), len(rows.segments))
    by_row = dict(zip(rows.segment_rows().tolist(), columns, strict=True))
    for column in layout.kept_columns:
        if not column.is_number:
            batch[column.name] = np.fromiter(
                (by_row.get(row, {}).get(column.name) for row in range(len(rows.lengths))), object
            )
    return batch
