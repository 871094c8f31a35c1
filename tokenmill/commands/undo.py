"""Take back the last append or removal, by committing a new snapshot without it."""

import argparse

from tokenmill.terminal import counted

EXAMPLE = """\
# After a `remove` or an append that was a mistake.
tokenmill undo out/pages
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A second undo goes one change further back."
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")


def run(options: argparse.Namespace) -> None:
    from beam_jobs.snapshots.undo import undo
    from shard_format.io import storage
    from shard_format.manifest import Operation
    from shard_format.tally import Count
    from tokenmill.views.summary import records_kept

    undone, restored = undo(storage.locate(options.dataset))
    has_read_nothing = undone.counts[Count.RECORDS_READ] == restored.counts[Count.RECORDS_READ]
    if undone.operation in (Operation.REMOVE, Operation.PURGE) or (not undone.operation and has_read_nothing):
        back = counted(records_kept(restored) - records_kept(undone), "record")
        print(f"Undid snapshot {undone.snapshot}, which was a removal. {back} came back; purged records never do.")
        return
    print(
        f"Undid snapshot {undone.snapshot}, which added {counted(undone.rows - restored.rows, 'row')}. "
        f"Snapshot {restored.snapshot} has the {restored.rows_to_read:,} rows of snapshot {restored.restores}.",
        "The next --append adds those files again, unless they are taken out of its --input.",
        sep="\n",
    )
    if undone.counts[Count.RECORDS_REMOVED] > restored.counts[Count.RECORDS_REMOVED]:
        print("The old versions of the files that it replaced are back.")
