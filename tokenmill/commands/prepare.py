"""Tokenize, chunk and pack input files into a dataset."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from shard_format.tally import Count
from tokenmill.terminal import counted, in_bytes, printable

if TYPE_CHECKING:
    from beam_jobs.recipe import Recipe

EXAMPLE = """\
# Pack the `text` of each line into rows of 512 tokens, and keep each page's URL.
tokenmill prepare --input 'data/web/*.jsonl' --output out/pages --id-column url \\
    --tokenizer openai-community/gpt2 --max-target-length 512
"""


def declare(parser: argparse.ArgumentParser, *, for_a_corpus: bool = False) -> None:
    from tokenmill.recipe_flags import declare_recipe

    declare_recipe(parser, for_a_corpus=for_a_corpus)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Estimate the job from a sample, and write nothing. A sampled compressed file is read to its end.",
    )
    parser.add_argument("--verbose", action="store_true", help="Show Beam's log.")


def run(options: argparse.Namespace, **fixed: str) -> None:
    from tokenmill.recipe_flags import recipe_from

    recipe, beam_args = recipe_from(options, **fixed)
    if options.dry_run:
        if beam_args:
            from beam_jobs.runners.options import parse_options

            parse_options(beam_args)  # a mistyped flag is among them
        _print_estimate(recipe)
        return
    from beam_jobs.runners.prepare import Status, prepare
    from shard_format.manifest import load_manifest
    from tokenmill.views.summary import summary_text

    outcome = prepare(recipe, beam_args)
    if outcome.status is Status.SUBMITTED:
        print(f"The job was handed to the runner. `tokenmill inspect {outcome.job.root}` shows it once it is done.")
        return
    if outcome.excluded:
        print(f"--exclude-removed took {counted(outcome.excluded, 'record')} out of the dataset.")
    elif outcome.status is Status.NOTHING_NEW:
        print("Nothing to do: the dataset already holds these inputs, and is unchanged.")
    if known := outcome.known_elsewhere:
        path, known_as = min(known)
        files = counted(len(known), "file")
        print(printable(f"Already in the dataset under other paths: {files}, such as {path}, as {known_as}."))
    if stranded := outcome.stranded:
        records, files = counted(sum(stranded.values()), "record"), counted(len(stranded), "file")
        print(
            f"Not read again: {records} that had been dropped as duplicates of a replaced file, in {files} that "
            f"cannot be found, such as {printable(min(stranded))}. Put such a file back, or give its new place to "
            "--input, and the next append takes them in."
        )
    print(summary_text(outcome.job.root, replace(load_manifest(outcome.job.root), remarks=outcome.job.remarks)))


def _print_estimate(recipe: "Recipe") -> None:
    from beam_jobs.dry_run.estimate import estimate
    from tokenmill.views.summary import NO_DUPLICATES_YET, sample_text

    found = estimate(recipe)
    held_out = f" and {found.held_out:,} are held out" if recipe.holdout_fraction else ""
    in_rows = [f"tokens    {found.tokens:,}", f"rows      {found.rows:,}"]
    print(
        f"An estimate, from {found.sampled_bytes / 1e6:,.1f} MB of text. Nothing was written.",
        f"inputs    {counted(found.files, 'file')}, {in_bytes(found.input_bytes)}",
        f"records   {found.records:,}, of which {found.bad_records:,} are bad{held_out}",
        f"dropped   {found.dropped:,}",
        *([f"text      {in_bytes(found.tokens)}"] if found.job.layout.is_a_corpus else in_rows),
        f"storage   {in_bytes(found.storage_bytes)} in about {counted(found.shards, 'shard')}",
        f"CPU hours {found.cpu_hours:,.4f}, on cores like this machine's, without start-up or network",
        sep="\n",
    )
    print(f"In the sample of {found.usage[Count.RECORDS_READ]:,} records:")
    print(sample_text(found.usage, found.job.layout, found.job.funnel))
    if recipe.dedup:
        print(NO_DUPLICATES_YET)
