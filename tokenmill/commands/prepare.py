"""Tokenize, chunk and pack input files into a dataset."""

import argparse
import gc
import logging
import os

from tokenmill.recipe_flags import declare_recipe, recipe_from
from tokenmill.terminal import printable


def declare(parser: argparse.ArgumentParser) -> None:
    declare_recipe(parser)
    parser.add_argument("--verbose", action="store_true", help="Show Beam's log.")


def run(options: argparse.Namespace) -> None:
    recipe, beam_args = recipe_from(options)
    set_up_logging(verbose=options.verbose)

    gc.set_threshold(200_000)  # importing Beam and transformers makes a million objects, and none is garbage
    from beam_jobs.running import Status, prepare
    from shard_format.manifest import load_manifest
    from tokenmill.summary import summary_text

    outcome = prepare(recipe, beam_args)
    if outcome.status is Status.SUBMITTED:
        print(f"The job was handed to the runner. `tokenmill inspect {outcome.job.root}` shows it once it is done.")
        return
    if outcome.status is Status.NOTHING_NEW:
        print("Nothing to do: the dataset already holds these inputs, and is unchanged.")
    print(printable(summary_text(outcome.job.root, load_manifest(outcome.job.root))))


def set_up_logging(*, verbose: bool) -> None:
    """Beam logs a worker's error with its traceback, and the command reports the same error in a sentence."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(level=logging.INFO) if verbose else logging.basicConfig(handlers=[logging.NullHandler()])
    logging.captureWarnings(True)
