"""Extract, filter and deduplicate input files into a corpus of Parquet files, to look at and to prepare."""

import argparse

from tokenmill.commands import prepare

EXAMPLE = """\
# Keep the pages that pass the quality rules, each once, in a folder for each language.
tokenmill curate --input 'data/crawl/*.jsonl' --output out/pages-corpus \\
    --quality gopher,repetition --dedup near --partition-by language
"""


def declare(parser: argparse.ArgumentParser) -> None:
    prepare.declare(parser, for_a_corpus=True)


def run(options: argparse.Namespace) -> None:
    prepare.run(options, task="corpus")
