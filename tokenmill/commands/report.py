"""Write one self-contained HTML page about a dataset."""

import argparse

from tokenmill.terminal import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("--output", required=True, metavar="FILE.html")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from reader.sources import Source
    from shard_format import storage
    from tokenmill.report_page import report_page

    page = report_page(Source.open(options.dataset, options.snapshot))
    storage.write(storage.locate(options.output), page.encode())
    print(printable(f"Wrote {options.output}"))
