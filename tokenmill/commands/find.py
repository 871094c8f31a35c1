"""Find a document by its id, a phrase or an image: its source record, its rows, and the steps that train on it."""

import argparse
import json
import shlex
from typing import TYPE_CHECKING, Any

from shard_format import DataError, UsageError
from tokenmill.terminal import printable

if TYPE_CHECKING:
    from beam_jobs.snapshots.search.lookup import Located

_LISTED = 30  # rows or steps on a line

EXAMPLE = """\
# The file, line and rows of one page.
tokenmill find out/pages --id https://web.example/7
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if nothing matches."
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    by = parser.add_mutually_exclusive_group(required=True)
    by.add_argument("--id", help="A value of the dataset's --id-column.")
    by.add_argument("--text", help="A phrase, in any letter case. This decodes the whole dataset.")
    by.add_argument("--image", metavar="FILE", help="An image, byte for byte. This reads every shard.")
    help_text = "A reader state as JSON, or a checkpoint's folder. Adds the steps that read the record, past and next."
    parser.add_argument("--state", metavar="FILE", help=help_text)
    parser.add_argument("--json", action="store_true", help="Print JSON Lines.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from beam_jobs.snapshots.search.lookup import Lookup, rows_of
    from shard_format.snapshot import Snapshot
    from tokenmill.image_files import hash_of_file
    from tokenmill.runs import RunSteps, load_state

    if options.text is not None and not options.text.strip():
        raise UsageError("--text is empty.")
    snapshot = Snapshot.open(options.dataset, options.snapshot)
    steps = RunSteps(load_state(options.state), snapshot) if options.state else None
    lookup = Lookup(snapshot)
    count = 0
    if options.image is not None:
        records, what = lookup.by_images({hash_of_file(options.image)}), "that image"
    elif options.text is not None:
        records, what = lookup.by_text(options.text), "that text"
    else:
        records, what = lookup.by_ids({options.id}), f"the id {options.id!r}"
    for record in records:
        # Programs read these keys, so none may be removed.
        facts = record.source._asdict() | {"held_out": record.is_held_out, "reason": record.reason}
        facts["rows"] = list(dict.fromkeys(each.row for each in rows_of(record.block, record.place)))
        if steps:
            facts["steps"], facts["next_steps"] = steps.of(record)
        print(json.dumps(facts) if options.json else _as_text(record, facts, options.snapshot))
        count += 1
    if not count:
        raise DataError(f"No record of {snapshot.root} has {what}.")


def _as_text(record: "Located", facts: dict[str, Any], snapshot: int | None) -> str:
    from beam_jobs.snapshots.removal.record_names import RecordName
    from tokenmill.views.drops import record_name

    lines = [f"── {record_name(*record.source)}" + (" (held out)" if facts["held_out"] else "")]
    if record.reason:
        lines.append(f"   not in the dataset: {record.reason}")
    elif not record.block.main.manifest.layout.is_a_corpus:
        lines.append(f"   rows: {_listed(facts['rows'])}")
    if "steps" in facts:
        lines.append(f"   trained at steps: {_listed(facts['steps'])}")
        lines.append(f"   next at steps: {_listed(facts['next_steps'])}")
    if not record.reason:
        flags = ["--record", str(RecordName.of(record)), *(["--snapshot", str(snapshot)] if snapshot else [])]
        lines.append(f"   to remove it: {shlex.join(flags)}")
    return "\n".join(map(printable, lines))


def _listed(numbers: list[int] | None) -> str:
    if numbers is None:
        return "not known, as a purge has erased where it was"
    more = f" and {len(numbers) - _LISTED:,} more" if len(numbers) > _LISTED else ""
    return (", ".join(map(str, numbers[:_LISTED])) or "none") + more
