"""The stages from a block of examples to a shard and its receipt, as plain functions."""

from dataclasses import replace

import numpy as np

from beam_jobs.block import Block
from beam_jobs.job import Job
from beam_jobs.packing import pack
from beam_jobs.receipts import Receipt
from beam_jobs.recipe import Task
from beam_jobs.rejects import enforce_budget
from beam_jobs.statistics import measure
from beam_jobs.tasks import TASKS
from beam_jobs.tasks.tools import Tools
from shard_format.rows import encode_rows
from shard_format.shards import write_shard


def tokenize_block(block: Block, tools: Tools) -> Block:
    block = replace(block, tally=block.tally.copy(), rejects=list(block.rejects))
    chunks = TASKS[tools.job.recipe.task].tokenize(block, tools)
    enforce_budget(tools.job, block)
    return replace(block, chunks=chunks, examples=[], example_pieces=[], example_records=[])


def pack_block(block: Block, job: Job) -> Block:
    recipe = job.recipe
    assert block.chunks is not None, "a block is tokenized before it is packed"
    if recipe.task is Task.DPO:  # a row is a prompt and its two answers
        return replace(block, bounds=np.arange(0, len(block.chunks.segments) + 1, 3))
    chunks, bounds = pack(block.chunks, recipe.packing, recipe.max_target_length, recipe.max_segments_per_seq)
    return replace(block, chunks=chunks, bounds=bounds)


def block_records(block: Block, job: Job) -> list[bytes]:
    assert block.chunks is not None and block.bounds is not None, "a block is packed before it is written"
    return list(encode_rows(job.layout, block.chunks, block.bounds))


def write_block(block: Block, job: Job) -> Receipt:
    """The shard is whole before its receipt exists."""
    folder, records = job.folder(block.split), block_records(block, job)
    shard = write_shard(folder, f"{block.unit}-{block.number:05d}", records) if records else None
    tally, by_piece = measure(block, job)
    rejects = sorted(block.rejects, key=lambda reject: (reject.piece, reject.record))
    receipt = Receipt(block.unit, block.number, block.split, block.is_last, shard, tally, by_piece, rejects)
    receipt.save(folder)
    return receipt
