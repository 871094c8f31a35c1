"""Show the first records of a recipe, tokenized and masked. Writes nothing, and starts no job."""

import argparse
from itertools import islice
from typing import Any

from shard_format import UsageError
from tokenmill.recipe_flags import declare_recipe, recipe_from
from tokenmill.terminal import printable, set_up_logging

_CHUNKS_SHOWN = 3  # of one document


def declare(parser: argparse.ArgumentParser) -> None:
    declare_recipe(parser)
    parser.usage = (parser.usage or "").replace(" --output DIR", "")
    parser.add_argument("--records", type=int, default=3, metavar="N", help="How many to show. Default: 3.")


def run(options: argparse.Namespace) -> int:
    recipe, rest = recipe_from(options, output="preview")
    if rest or options.records < 1:
        raise UsageError(f"preview does not take {' '.join(rest) or '--records below 1'}.")
    set_up_logging()

    from beam_jobs.launching import resolve
    from beam_jobs.recipe import Engine
    from beam_jobs.sampling import tokenize_pieces
    from beam_jobs.sources import read_piece
    from beam_jobs.sources.listing import list_inputs
    from beam_jobs.tasks import TASKS
    from beam_jobs.tasks.tools import Tools
    from reader.decoding import load_decoder
    from tokenmill.segments_view import LEGEND

    files = list_inputs(recipe)
    job, saved = resolve(recipe, files)
    tools, decode = Tools(job, saved, Engine.REFERENCE), load_decoder(saved.info.kind, saved.files)
    reading = TASKS[recipe.task].reading(recipe)
    records = ((file, pair) for file in files for pair in read_piece(file, reading) if pair[1] is not None)
    print(LEGEND)
    rejected = 0
    for file, (position, record) in islice(records, options.records):
        block = tokenize_pieces(tools, {file: [(position, record)]})
        _show_block(f"{file.path}, record {position + 1}", block, decode, recipe.task.value)
        rejected += len(block.rejects)
    return 1 if rejected else 0


def _show_block(source: str, block: Any, decode: Any, task: str) -> None:
    import numpy as np

    from reader.decoding import decode_runs
    from shard_format.manifest import tally_group
    from shard_format.rows import TOKENS, TRAINED
    from tokenmill.segments_view import show

    values, count = block.chunks.values, len(block.chunks.segments)
    shown = min(count, _CHUNKS_SHOWN) if task == "pretrain" else count
    for number, (start, segment) in enumerate(zip(block.chunks.starts[:shown], block.chunks.segments, strict=False)):
        stop = start + segment["length"]
        is_trained = task != "dpo" or number > 0
        trained = values[TRAINED][start:stop] if TRAINED in values else np.full(stop - start, is_trained)
        role = ("prompt", "chosen", "rejected")[number] if task == "dpo" else f"segment {number + 1} of {count}"
        title = f"{source}, {role}: {stop - start} tokens, {trained.sum()} trained"
        show(title, decode_runs(decode, values[TOKENS][start:stop], trained))
        if completion := values[TOKENS][stop : stop + segment["completion"]].tolist():
            show("its reference completion", [(decode(completion), False)])
    remarks = [f"{group}: {what}" for group in ("dropped", "noted") for what in tally_group(block.tally, group)]
    for remark in remarks + [f"rejected: {reject.cause}. {reject.remedy}" for reject in block.rejects]:
        print(printable(f"── {source}, {remark}."))
