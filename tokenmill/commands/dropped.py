"""List every dropped record with its reason, and each duplicate beside the record that was kept."""

import argparse
import json
import sys
from itertools import islice

from shard_format import UsageError
from tokenmill.terminal import counted, printable

EXAMPLE = """\
# The records that deduplication dropped, as JSON Lines.
tokenmill dropped out/pages --reason duplicate --json
# The first five, with their text.
tokenmill dropped out/pages --text --limit 5
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--json", action="store_true", help="Print JSON Lines.")
    parser.add_argument("--reason", default="", metavar="TEXT", help="Only those whose reason contains this text.")
    help_text = (
        "Also read each one's whole text from its input file, and a duplicate's difference from the kept record."
    )
    parser.add_argument("--text", action="store_true", help=help_text)
    parser.add_argument("--limit", type=int, metavar="N", help="Only the first N.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from shard_format.snapshot import Snapshot
    from shard_format.tables.drop_lists import DropLists
    from tokenmill.views.drops import Shown, as_json, print_drop, with_texts

    if options.limit is not None and options.limit < 0:
        raise UsageError(f"--limit cannot be {options.limit}.")
    snapshot = Snapshot.open(options.dataset, options.snapshot)
    lists = DropLists(snapshot)
    wanted = (listed for listed in lists.all() if options.reason in listed.drop.reason)
    matched = lists.with_matches(islice(wanted, options.limit))
    count = 0
    for shown in with_texts(matched, snapshot) if options.text else map(Shown, matched):
        if options.json:
            print(json.dumps(as_json(shown)))
        else:
            print_drop(shown)
        count += 1
    if not options.json:
        which = f" with {options.reason!r} in the reason" if options.reason else ""
        more = ", and --limit leaves out more" if next(wanted, None) else ""
        print(printable(f"{counted(count, 'dropped record')}{which}{more}."))
    if snapshot.manifest.split:
        print("Filters and deduplication act before the holdout. The main dataset lists their drops.", file=sys.stderr)
    if lists.unlisted:
        print(f"{lists.unlisted:,} more were dropped by tokenmill 0.1, which kept no list.", file=sys.stderr)
    for split in snapshot.splits():
        for name in split.manifest.rejects:
            print(printable(f"Rejected records are listed in {split.root}/{name}."), file=sys.stderr)
