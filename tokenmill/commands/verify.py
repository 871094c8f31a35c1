"""Check every shard, every row and the accounting. Exits with 1, and names what is wrong."""

import argparse
import sys
from collections.abc import Mapping

from shard_format import UsageError
from tokenmill.terminal import counted, printable, printable_lines

_SAMPLE = 3

EXAMPLE = """\
# Check every row, and make three shards again from their input files.
tokenmill verify out/pages --deep
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(rest=[])
    parser.epilog = "Beam's own options, such as --runner=DataflowRunner, are passed on."
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--deep", action="store_true", help="Also tokenize sources again, with the reference.")
    parser.add_argument("--sample", metavar="N|all", help=f"How many shards --deep redoes. Default: {_SAMPLE}.")
    parser.add_argument("--repair", action="store_true", help="Rebuild missing or damaged shards from their sources.")
    parser.add_argument("--formatter", metavar="MODULE:FUNCTION", help="Let --deep and --repair run the dataset's own.")
    parser.add_argument("--workers", type=int, metavar="N", help="Default: 1, or the cores if the dataset is large.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> int:
    from beam_jobs.maintain.findings import Shards
    from beam_jobs.maintain.verify import verify
    from shard_format.snapshot import Snapshot

    deep = _shards_to_compare(options)
    status = 0
    for snapshot in Snapshot.open(options.dataset, options.snapshot).splits():
        findings = verify(
            snapshot,
            options.rest,
            deep=deep,
            repair=options.repair,
            workers=options.workers,
            formatter=options.formatter,
        )
        if findings.problems:
            may_help = not options.repair and findings.counts[Shards.DAMAGED] > 0
            advice = ["If its sources are unchanged, --repair rebuilds a damaged shard."] if may_help else []
            print(printable_lines(findings.problems + advice), file=sys.stderr)
            status = 1
        else:
            checked = _what_was_checked(findings.counts, is_deep=deep > 0, repair=options.repair)
            print(printable(f"{snapshot.root} is valid: {checked}."))
    return status


def _shards_to_compare(options: argparse.Namespace) -> int:
    """Returns how many shards to make again from their sources. --sample implies --deep."""
    if not options.sample:
        return _SAMPLE if options.deep else 0
    if options.sample == "all":
        return sys.maxsize
    if not options.sample.isdecimal():
        raise UsageError(f"--sample is a number of shards or `all`, not {options.sample}.")
    return int(options.sample)


def _what_was_checked(counts: Mapping[str, int], *, is_deep: bool, repair: bool) -> str:
    from beam_jobs.maintain.findings import Shards
    from shard_format.tally import Count

    facts = [
        f"{counted(counts[Shards.CHECKED], 'shard')}, {counts[Count.ROWS]:,} rows and {counts[Count.TOKENS]:,} tokens"
    ]
    if is_deep:
        facts.append(f"{counts[Shards.COMPARED]:,} shards equal the reference tokenizer's")
    if count := counts[Shards.OF_ANOTHER_VERSION]:
        facts.append(f"{count:,} shards are intact, but from an older version of the algorithms, whose rows differ")
    if repair:
        facts.append(f"{counts[Shards.REPAIRED]:,} rebuilt")
    return "; ".join(facts)
