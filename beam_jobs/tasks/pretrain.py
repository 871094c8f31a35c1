"""Pretraining: documents of text or token ids, cut into chunks of at most a row."""

from typing import Any

import numpy as np

from beam_jobs.block import Block
from beam_jobs.job import Job
from beam_jobs.recipe import Recipe
from beam_jobs.sources.columns import as_text, require
from beam_jobs.sources.reading import Extractor, Reading
from beam_jobs.tasks.token_ids import column_names, ids_extractor
from beam_jobs.tasks.tools import Tools
from shard_format.rows import TOKENS, TRAINED, Array, Chunks


def text_columns(recipe: Recipe) -> tuple[str, ...]:
    return recipe.columns or ("text",)


def reading(recipe: Recipe) -> Reading:
    return Reading(recipe, (*text_columns(recipe), *column_names(recipe)), only_these=not recipe.formatter)


def extractor(recipe: Recipe, job: Job | None) -> Extractor:
    names = text_columns(recipe)
    if job and job.reads_ids:
        return ids_extractor(names[0], job.layout)
    name, *others = names

    def extract(record: dict[str, Any]) -> tuple[str, str]:
        text = as_text(require(record, name), name)
        if others:
            text = "\n\n".join(filter(None, [text, *(as_text(require(record, n), n) for n in others)]))
        return text, text

    return extract


def tokenize(block: Block, tools: Tools) -> Chunks:
    job = tools.job
    values, lengths, examples = _documents(block, tools)
    block.note_lengths(lengths, job.layout.length)
    if job.recipe.use_truncation:
        kept = np.minimum(lengths, job.layout.length)
        block.tally["tokens_cut"] += int((lengths - kept).sum())
        return Chunks(values, np.cumsum(lengths) - lengths, block.segments(examples, kept))
    return _chunk(block, job, values, lengths, examples)


def _documents(block: Block, tools: Tools) -> tuple[dict[str, Array], Array, Array]:
    """The documents that are not empty, end to end with their BOS and EOS: columns, lengths, example numbers."""
    job = tools.job
    columns = [column for column in job.layout.columns if column.name != TRAINED]
    if job.reads_ids:
        parts = {column.name: [example[column.name] for example in block.examples] for column in columns}
    else:
        parts = {TOKENS: tools.tokenizer.encode(block.examples, block.tally)}
    lengths = np.fromiter(map(len, parts[TOKENS]), np.int64, len(block.examples))
    examples = np.flatnonzero(lengths)
    block.drop("the document is empty", len(lengths) - len(examples))
    kept = examples.tolist()

    def lacking(token: int | None, end: int) -> list[bool]:
        if token is None or not job.reads_ids:  # text cannot spell a special token
            return [token is not None] * len(kept)
        return [parts[TOKENS][example][end] != token for example in kept]

    add_bos, add_eos = lacking(job.bos_id, 0), lacking(job.eos_id, -1)
    values = {}
    for column in columns:
        edges = (job.bos_id or 0, job.eos_id or 0) if column.name == TOKENS else (0, 0)
        bos, eos = (np.full((1, *column.shape), edge, column.dtype) for edge in edges)
        run, documents = [bos[:0]], parts[column.name]
        for example, starts_with_bos, ends_with_eos in zip(kept, add_bos, add_eos, strict=True):
            if starts_with_bos:
                run.append(bos)
            run.append(documents[example])
            if ends_with_eos:
                run.append(eos)
        values[column.name] = np.concatenate(run, dtype=column.dtype, casting="unsafe")
    lengths = lengths[examples] + np.array(add_bos, np.int64) + np.array(add_eos, np.int64)
    if job.recipe.bos_every_chunk:
        values[TRAINED] = np.ones(len(values[TOKENS]), np.uint8)
    return values, lengths, examples


def _chunk(block: Block, job: Job, values: dict[str, Array], lengths: Array, examples: Array) -> Chunks:
    """With a row of 4, `a b c d e f` gives `a b c d` (next: e) and `e f`, or `B e f` with BOS in every chunk."""
    row, extra = job.layout.length, int(job.recipe.bos_every_chunk)
    step = row - extra
    counts = np.maximum(1, -((extra - lengths) // step))
    documents = np.repeat(np.arange(len(lengths)), counts)
    numbers = np.arange(len(documents)) - np.repeat(np.cumsum(counts) - counts, counts)
    offsets = np.where(numbers > 0, numbers * step + extra, 0)
    stops = np.minimum(row + numbers * step, lengths[documents])
    bases = (np.cumsum(lengths) - lengths)[documents]
    segments = block.segments(examples[documents], stops - offsets)
    segments["offset"] = offsets
    goes_on = stops < lengths[documents]
    segments["next"][goes_on] = values[TOKENS][(bases + stops)[goes_on]]
    chunks = Chunks(values, bases + offsets, segments)
    return _start_with_bos(chunks, job.bos_id or 0) if extra else chunks


def _start_with_bos(chunks: Chunks, bos_id: int) -> Chunks:
    """The added BOS is only context. The token after it is already the target of the chunk before."""
    later = chunks.segments["offset"] > 0
    places = chunks.starts[later]
    chunks.values[TRAINED][places] = 0
    values = {name: np.insert(v, places, bos_id if name == TOKENS else 0, axis=0) for name, v in chunks.values.items()}
    chunks.segments["length"] += later
    return Chunks(values, chunks.starts + np.cumsum(later) - later, chunks.segments)
