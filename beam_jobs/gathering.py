"""Gathers a work unit's records into blocks of bounded size."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from beam_jobs.block import Block
from beam_jobs.job import Job
from beam_jobs.planning import Unit
from beam_jobs.rejects import enforce_budget
from beam_jobs.sources import read_piece
from beam_jobs.sources.reading import BadRecord, too_large
from beam_jobs.tasks import TASKS, formatted
from shard_format.rows import TOKENS

_RECORD_BYTES = 8  # added to each record's size, so that a block of empty records has an end too


def read_blocks(job: Job, unit: Unit) -> Iterator[Block]:
    """A block for each split, then the next. Blocks that have receipts already are read, but not yielded."""
    reading = TASKS[job.recipe.task].reading(job.recipe)
    pieces = (read_piece(piece, reading) for piece in unit.pieces)
    return (block for block in gather(job, unit, pieces) if block.number not in unit.finished_blocks)


def gather(job: Job, unit: Unit, pieces: Iterable[Iterable[tuple[int, Any]]]) -> Iterator[Block]:
    recipe = job.recipe
    format_record, extract = formatted(recipe), TASKS[recipe.task].extractor(recipe, job)
    threshold = int(recipe.holdout_fraction * 2**64)
    limit, has_columns = recipe.max_record_bytes, bool(job.identity["token_columns"])
    full = unit.cutting["block_bytes"] * 3 // 2  # above the size that units are planned for, so that most are one block

    def begin(number: int) -> list[Block]:
        return [Block(unit.key, number, split, unit.pieces) for split in job.splits]

    blocks, size, read = begin(0), 0, 0

    def finish() -> list[Block]:
        blocks[0].tally.update(records_read=read, content_bytes=size - read * _RECORD_BYTES)
        for held_out in blocks[1:]:
            held_out.tally["records_read"] = len(held_out.examples)
            blocks[0].drop("held out", len(held_out.examples))
        return blocks

    for piece, records in enumerate(pieces):
        position = -1
        for position, record in records:
            if record is None:
                continue
            if size >= full:
                yield from finish()
                blocks, size, read = begin(blocks[0].number + 1), 0, 0
            block, read, size = blocks[0], read + 1, size + _RECORD_BYTES
            try:
                if isinstance(record, BadRecord):
                    raise record
                if (record := format_record(record)) is None:
                    block.drop("the formatter returned None")
                    continue
                example, content = extract(record)
                if len(content) > limit:
                    raise too_large(limit)
            except BadRecord as bad:
                block.reject(piece, position, bad)
                enforce_budget(job, block)
                continue
            size += len(content)
            if has_columns:
                size += sum(values.nbytes for name, values in example.items() if name != TOKENS)
            if threshold and _hash(content) < threshold:
                block = blocks[1]
            block.examples.append(example)
            block.example_pieces.append(piece)
            block.example_records.append(position)
        for block in blocks:
            block.positions[piece] = position + 1
    for block in finish():
        block.is_last = True
        yield block


def _hash(content: str | bytes) -> int:
    return int.from_bytes(hashlib.sha256(content.encode() if isinstance(content, str) else content).digest()[:8])
