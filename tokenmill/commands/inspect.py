"""Show a dataset's summary, or one row with its masks and sources."""

import argparse
import json

EXAMPLE = """\
# The counts and warnings; then the text of the first row.
tokenmill inspect out/pages
tokenmill inspect out/pages --row 0
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The skipped files and unused flags that it lists are those of the latest job."
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with up to 40 names of each kind in `usage`.")
    parser.add_argument("--row", type=int, metavar="N", help="Decode this row, from 0.")
    parser.add_argument("--show-tokens", action="store_true", help="With --row, end each token with ¦.")
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from shard_format.snapshot import Snapshot
    from tokenmill.views.summary import figures, summary_text

    if options.row is not None:
        from reader.sources import Source
        from reader.tracing import row_segments
        from tokenmill.views.segments import print_segments

        source = Source.open(options.dataset, options.snapshot)
        segments = list(row_segments(source, options.row))
        if segments or options.json:
            print_segments(segments, as_json=options.json, with_edges=options.show_tokens)
        else:
            print(f"Row {options.row} is empty: its records were removed.")
        return
    snapshot = Snapshot.open(options.dataset, options.snapshot)
    if options.json:
        print(json.dumps(figures(snapshot.manifest), indent=2))
    else:
        print(summary_text(snapshot.root, snapshot.manifest))
