"""Write a dataset for another trainer: as Parquet, as Megatron's token files, or as TFDS."""

import argparse

from tokenmill.terminal import printable_lines

EXAMPLE = """\
# Write out/pages-megatron.bin and out/pages-megatron.idx.
tokenmill export out/pages --to megatron --output out/pages-megatron
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(rest=[])
    parser.epilog = "Beam's own options, such as --runner=DataflowRunner, are passed on."
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--to", choices=["tfds", "megatron", "parquet"], required=True, help="The format.")
    parser.add_argument("--output", metavar="PATH", help="A folder, or for megatron a prefix. Default: DIR-FORMAT.")
    help_text = "Export pairs or labelled chats although their answers hold tools' results, which TRL cannot mask."
    parser.add_argument("--train-tool-results", action="store_true", help=help_text)
    parser.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")
    parser.add_argument("--workers", type=int, metavar="N", help="Default: 1, or the cores if the dataset is large.")


def run(options: argparse.Namespace) -> None:
    from beam_jobs.export.run import export
    from shard_format.snapshot import Snapshot

    snapshot = Snapshot.open(options.dataset, options.snapshot)
    output = options.output or f"{snapshot.root}-{options.to}"
    target, counts = export(
        snapshot, options.to, output, options.rest, options.workers, trains_tool_results=options.train_tool_results
    )
    written = ", ".join(f"{sum(own):,} {split} {target.example_name}" for split, own in counts.items())
    print(printable_lines([f"Wrote {written} to {target.output}.", *target.advice()]))
