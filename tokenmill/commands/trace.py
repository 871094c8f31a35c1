"""List what was in the batch at a step: files, record numbers and text."""

import argparse
import sys
from typing import TYPE_CHECKING

from reader.arguments import is_run_file
from shard_format import UsageError
from tokenmill.commands.plan import batched_run

if TYPE_CHECKING:
    from reader.tracing import Segment

_SETTINGS = ("batch_size", "seed", "window", "lanes", "epochs", "weights", "snapshot")

EXAMPLE = """\
# What step 100 trained on, in a run with .shuffle(seed=0) and .batch(16).
tokenmill trace out/pages --step 100 --batch-size 16 --seed 0
"""


def declare(parser: argparse.ArgumentParser) -> None:
    help_text = "The run's dataset, each of its mixture's, or its run file."
    parser.add_argument("datasets", nargs="+", metavar="DIR", help=help_text)
    parser.add_argument("--step", type=int, required=True, metavar="N", help="Counted from 0.")
    help_text = "A reader state as JSON, or a checkpoint's folder, from that step or later."
    parser.add_argument("--state", metavar="FILE", help=help_text)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    settings = parser.add_argument_group("with no state, the reader's settings")
    settings.add_argument("--batch-size", type=int, metavar="N", help="The global batch.")
    settings.add_argument("--seed", type=int, metavar="N", help="Default: no shuffle.")
    settings.add_argument("--window", type=int, metavar="N", help="As in shuffle(). Default: all rows.")
    settings.add_argument("--lanes", type=int, metavar="N", help="As in shuffle(). Default: none.")
    settings.add_argument("--epochs", type=int, metavar="N", help="Default: no end.")
    settings.add_argument("--weights", type=float, nargs="+", metavar="W", help="One for each DIR.")
    settings.add_argument("--snapshot", type=int, metavar="N", help="Default: the newest.")


def run(options: argparse.Namespace) -> None:
    from tokenmill.views.segments import print_segments

    given = {name for name in _SETTINGS if getattr(options, name) is not None}
    if options.state:
        if given:
            raise UsageError("A state holds the reader's settings: give one or the other.")
        segments = _from_state(options)
    elif any(map(is_run_file, options.datasets)):
        if len(options.datasets) > 1 or given - {"batch_size"}:
            raise UsageError("A run file holds the datasets and the reader's settings: give it alone.")
        segments = batched_run(options.datasets[0], options.batch_size).trace(options.step)
    else:
        segments = _from_settings(options)
    if not segments:
        raise UsageError(f"The data had ended before step {options.step}.")
    print_segments(segments, as_json=options.json, in_batch=True)


def _from_state(options: argparse.Namespace) -> "list[Segment]":
    from reader.run_file import RunFile
    from reader.tracing import trace_state
    from tokenmill.runs import load_state

    paths = []
    for path in options.datasets:
        paths += [source.path for source in RunFile.load(path).sources.values()] if is_run_file(path) else [path]
    return trace_state(load_state(options.state), paths, options.step)


def _from_settings(options: argparse.Namespace) -> "list[Segment]":
    from reader.builder import GrainPipelineBuilder

    paths = options.datasets
    if options.batch_size is None:
        raise UsageError("Give --state FILE, or the reader's settings: --batch-size and, if it shuffled, --seed.")
    if len(paths) > 1 and (len(options.weights or ()) != len(paths) or options.snapshot):
        raise UsageError(f"A mixture of {len(paths)} datasets needs {len(paths)} --weights, and takes no --snapshot.")
    if len(paths) > 1:
        builder = GrainPipelineBuilder.mix(dict(zip(paths, options.weights, strict=True)))
    else:
        builder = GrainPipelineBuilder(paths[0], options.snapshot)
    if options.seed is None and (options.window is not None or options.lanes is not None):
        raise UsageError("--window and --lanes belong to a shuffle. Give its --seed too.")
    if options.seed is not None:
        builder = builder.shuffle(options.seed, window=options.window, lanes=options.lanes)
    else:
        print("No --seed was given, so the run is taken to be unshuffled.", file=sys.stderr)
    return builder.repeat(options.epochs).batch(options.batch_size, drop_remainder=False).trace(options.step)
