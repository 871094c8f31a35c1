"""Take records and their exact copies out of a dataset. No other row moves, so a run goes on from the same place."""

import argparse
from itertools import chain
from typing import TYPE_CHECKING

from shard_format import UsageError
from tokenmill.terminal import printable

if TYPE_CHECKING:
    from beam_jobs.snapshots.removal.takedown import Evidence
    from shard_format.snapshot import Snapshot
    from shard_format.tables.drop_lists import InputRecord

EXAMPLE = """\
# Take one page out. Every other token stays in its row.
tokenmill remove out/pages --id https://web.example/7
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--id, --ids, --record and --image may be repeated. If one matches nothing, nothing is removed."
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--id", action="append", default=[], help="A value of the dataset's --id-column.")
    parser.add_argument("--ids", action="append", default=[], metavar="FILE", help="A file with an id on each line.")
    help_text = "An input file and a record's number in it, as `trace` and `find` print them."
    parser.add_argument("--record", action="append", default=[], metavar="FILE:N", help=help_text)
    help_text = "An image, byte for byte. Removes every record that has it."
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=help_text)
    parser.add_argument("--purge", action="store_true", help="Also erase them from older snapshots, for good.")
    help_text = "Look them up in this snapshot, to purge a file's version that was replaced. Default: the newest."
    parser.add_argument("--snapshot", type=int, metavar="N", help=help_text)


def run(options: argparse.Namespace) -> None:
    from beam_jobs.snapshots.removal.record_names import RecordName
    from beam_jobs.snapshots.removal.remove import remove
    from shard_format.io import storage
    from shard_format.snapshot import Snapshot
    from tokenmill.image_files import hash_of_file
    from tokenmill.views.removal import near_copy_lines, removal_lines

    ids = [*options.id, *(line for path in options.ids for line in _lines_of(path))]
    if not (ids or options.record or options.image):
        raise UsageError("Say what to remove, with --id, --record, --image or a file of --ids that is not empty.")
    root = storage.locate(options.dataset)
    records = list(map(RecordName.parse, options.record))
    images = {hash_of_file(path): path for path in options.image}
    done = remove(root, ids, records, images=images, purge=options.purge, snapshot=options.snapshot, reread=_reread)
    after = Snapshot(root, done.after)
    for line in chain(removal_lines(done, after), near_copy_lines(done, after)):
        print(printable(line), flush=True)


def _reread(snapshot: "Snapshot", records: "list[InputRecord]") -> "Evidence":
    """Most removals read no input file, and so need not import the job."""
    from beam_jobs.plan.append.stored_sources import StoredSources

    return StoredSources(snapshot).keys_of(records)


def _lines_of(path: str) -> list[str]:
    from shard_format.io import storage

    try:
        lines = [line.decode("utf-8-sig").strip() for line in storage.read(storage.locate(path)).splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the ids in {path}: {error}") from None
    return list(filter(None, lines))
