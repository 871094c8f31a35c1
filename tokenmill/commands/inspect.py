"""Show a dataset's summary."""

import argparse
import json

from tokenmill.terminal import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from shard_format.snapshot import Snapshot
    from tokenmill.summary import figures, summary_text

    snapshot = Snapshot.open(options.dataset, options.snapshot)
    if options.json:
        print(json.dumps(figures(snapshot.manifest), indent=2))
    else:
        print(printable(summary_text(snapshot.root, snapshot.manifest)))
