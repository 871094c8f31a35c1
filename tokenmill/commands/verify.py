"""Check every shard, every row and the accounting. Exits with 1, and names what is wrong."""

import argparse
import sys
from typing import TYPE_CHECKING

from shard_format import UsageError
from tokenmill.terminal import counted, printable, printable_lines

if TYPE_CHECKING:
    from shard_format.snapshot import Snapshot

_SAMPLE = 3

EXAMPLE = """\
# Check every row, and make three shards again from their input files.
tokenmill verify out/pages --deep
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(rest=[])
    parser.epilog = "Above 1 GiB it runs on Beam. Beam's own options, such as --runner=DataflowRunner, are passed on."
    help_text = "A dataset's folder, or a run file. For that, also checks that no source trains on a holdout's records."
    parser.add_argument("dataset", metavar="DIR|RUN.yaml", help=help_text)
    help_text = "Also make some shards again from their input files, with the reference tokenizer, and compare them."
    parser.add_argument("--deep", action="store_true", help=help_text)
    parser.add_argument("--sample", metavar="N|all", help=f"How many shards --deep redoes. Default: {_SAMPLE}.")
    parser.add_argument("--repair", action="store_true", help="Rebuild missing or damaged shards from their sources.")
    help_text = "The dataset's formatter. --deep and --repair run it only if you name it here."
    parser.add_argument("--formatter", metavar="MODULE:FUNCTION", help=help_text)
    help_text = "The same for each of its stages. May be repeated."
    parser.add_argument("--stage", action="append", default=[], metavar="MODULE:CLASS", help=help_text)
    parser.add_argument("--workers", type=int, metavar="N", help="Default: 1, or the cores if the dataset is large.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> int:
    from reader.arguments import is_run_file
    from shard_format.snapshot import Snapshot

    if not is_run_file(options.dataset):
        return _check_dataset(Snapshot.open(options.dataset, options.snapshot), options)
    from reader.run_file import RunFile

    if options.snapshot is not None:
        raise UsageError("--snapshot applies to one dataset. A run file's sources are checked at their newest.")
    sources = [Snapshot.open(source.path) for source in RunFile.load(options.dataset).sources.values()]
    return max([_check_dataset(source, options) for source in sources]) or _check_holdouts(sources)


def _check_dataset(dataset: "Snapshot", options: argparse.Namespace) -> int:
    from beam_jobs.maintain.findings import Shards
    from beam_jobs.maintain.verify import verify
    from shard_format.tally import Count

    deep = _shards_to_compare(options)
    named = [options.formatter, *(name for each in options.stage for name in each.split(","))]
    status = 0
    for split in dataset.splits():
        findings = verify(split, options.rest, deep=deep, repair=options.repair, workers=options.workers, trusted=named)
        if findings.problems:
            may_help = not options.repair and findings.counts[Shards.DAMAGED] > 0
            advice = ["If its sources are unchanged, --repair rebuilds a damaged shard."] if may_help else []
            print(printable_lines(findings.problems + advice), file=sys.stderr)
            status = 1
            continue
        counts = findings.counts
        shards = counted(counts[Shards.CHECKED], "shard")
        facts = [f"{shards}, {counts[Count.ROWS]:,} rows and {counts[Count.TOKENS]:,} tokens"]
        expected = "the reference tokenizer's"
        if split.manifest.layout.is_a_corpus:
            facts, expected = [f"{shards} and {counted(counts[Count.RECORDS_KEPT], 'document')}"], "their sources'"
        if deep:
            facts.append(f"{counts[Shards.COMPARED]:,} shards equal {expected}")
        if older := counts[Shards.OF_ANOTHER_VERSION]:
            facts.append(f"{older:,} shards are intact, but from an older version of tokenmill, whose rows differ")
        if options.repair:
            facts.append(f"{counts[Shards.REPAIRED]:,} rebuilt")
        print(printable(f"{split.root} is valid: {'; '.join(facts)}."))
    return status


def _check_holdouts(sources: list["Snapshot"]) -> int:
    from beam_jobs.maintain.leaks import leaks_among
    from tokenmill.views.drops import record_name

    leaks = list(leaks_among(sources))
    for holder, trainer, records, held_out, trained in leaks:
        lines = [
            f"{trainer.root} trains on {counted(records, 'record')} that {holder.root} holds out, such as:",
            f"  held out: {record_name(*held_out.source)}",
            f"  trained:  {record_name(*trained.source)}",
        ]
        print(printable_lines(lines), file=sys.stderr)
    if leaks:  # one step at a time: two sources that are each prepared against the other lose what they share
        print(printable(f"{_remedy(leaks[0].holder, leaks[0].trainer)} Then verify again."), file=sys.stderr)
    elif holdouts := sum(source.held_out() is not None for source in sources):
        print(f"No source trains on a record of the run's {counted(holdouts, 'holdout')}.")
    else:
        print("No source has a holdout.")
    return 1 if leaks else 0


def _remedy(holder: "Snapshot", trainer: "Snapshot") -> str:
    if trainer.manifest.split:
        return f"Take {trainer.root} out of the sources."
    if holder is trainer:
        return f"Prepare {holder.root} again, into a new folder, with no --holdout-key or with --dedup near."
    return f"Prepare {trainer.root} again, into a new folder, with --dedup-against {holder.root}."


def _shards_to_compare(options: argparse.Namespace) -> int:
    """Returns how many shards to make again from their sources. --sample implies --deep."""
    if not options.sample:
        return _SAMPLE if options.deep else 0
    if options.sample == "all":
        return sys.maxsize
    if not options.sample.isdecimal():
        raise UsageError(f"--sample is a number of shards or `all`, not {options.sample}.")
    return int(options.sample)
