"""Delete the files that killed runs left behind. No snapshot loses anything."""

import argparse

from shard_format import UsageError
from tokenmill.terminal import counted, in_bytes, printable

EXAMPLE = """\
# List what a killed run left more than a day ago; then delete it.
tokenmill clean out/pages --grace-hours 24 --dry-run
tokenmill clean out/pages --grace-hours 24
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    help_text = "Keep newer files, and all that a run which started since then may use. Default: 168, a week."
    parser.add_argument("--grace-hours", type=float, default=168, metavar="H", help=help_text)
    parser.add_argument("--dry-run", action="store_true", help="Only list the files.")


def run(options: argparse.Namespace) -> None:
    from beam_jobs.snapshots.clean import clean, old_leftovers
    from beam_jobs.snapshots.locks import Busy
    from shard_format.io import storage

    if not options.grace_hours >= 0:
        raise UsageError(f"--grace-hours cannot be {options.grace_hours}.")
    root = storage.locate(options.dataset)
    if options.dry_run:
        sizes = old_leftovers(root, options.grace_hours * 3600)
        for path in sizes:
            print(printable(path))
        print(f"Would delete {_amount(sizes)}.")
        return
    try:
        print(f"Deleted {_amount(clean(root, options.grace_hours * 3600))}.")
    except Busy as busy:  # no failure: a nightly `clean` can leave it to the next night's
        print(printable(str(busy)))


def _amount(sizes: dict[str, int]) -> str:
    return f"{counted(len(sizes), 'file')}, {in_bytes(sum(sizes.values()))}"
