"""Write one self-contained HTML page about a dataset or a corpus."""

import argparse

from tokenmill.terminal import printable

EXAMPLE = """\
# A page to open in a browser, or to send to a colleague.
tokenmill report out/pages --output out/pages.html
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--output", required=True, metavar="FILE.html", help="Where to write it.")
    help_text = "Show the text of the examples of dropped records, as their input files have it."
    parser.add_argument("--text", action="store_true", help=help_text)
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from shard_format.io import storage
    from shard_format.snapshot import Snapshot
    from tokenmill.views.report import report_page

    page = report_page(Snapshot.open(options.dataset, options.snapshot), with_text=options.text)
    storage.write(storage.locate(options.output), page.encode())
    print(printable(f"Wrote {options.output}"))
