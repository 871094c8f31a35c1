"""Check every shard, every row and the accounting. Exits with 1, and names what is wrong."""

import argparse
import sys

from shard_format import UsageError
from tokenmill.terminal import printable, set_up_logging

_SAMPLE = 3


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(rest=[])
    parser.epilog = "Beam's own options, such as --runner=DataflowRunner, are passed on."
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("--deep", action="store_true", help="Also tokenize sources again, with the reference.")
    parser.add_argument("--sample", metavar="N|all", help=f"How many shards --deep redoes. Default: {_SAMPLE}.")
    parser.add_argument("--repair", action="store_true", help="Rebuild missing or damaged shards from their sources.")
    parser.add_argument("--workers", type=int, metavar="N", help="Default: 1, or the cores if the dataset is large.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> int:
    set_up_logging()
    from beam_jobs.verify_job import verify
    from shard_format.snapshot import Snapshot

    sample = options.sample or str(_SAMPLE * options.deep)
    if sample != "all" and not sample.isdecimal():
        raise UsageError(f"--sample is a number of shards or `all`, not {sample}.")
    deep = sys.maxsize if sample == "all" else int(sample)
    main, status = Snapshot.open(options.dataset, options.snapshot), 0
    for snapshot in [main, *([main.held_out()] if main.manifest.holdout else [])]:
        findings = verify(snapshot, options.rest, deep=deep, repair=options.repair, workers=options.workers)
        counts = findings.counts
        if findings.problems:
            advice = [] if options.repair else ["If its sources are unchanged, --repair rebuilds a damaged shard."]
            print(printable("\n".join(findings.problems + advice)), file=sys.stderr)
            status = 1
            continue
        facts = [f"{snapshot.manifest.shards:,} shards, {counts['rows']:,} rows and {counts['tokens']:,} tokens"]
        facts += [f"{counts['compared']:,} shards equal the reference tokenizer's"] * bool(deep)
        facts += [f"{counts['repaired']:,} rebuilt"] * options.repair
        print(printable(f"{snapshot.root} is sound: {'; '.join(facts)}."))
    return status
