"""Show what a run file will read: the steps, and each source's tokens and epochs in each stage."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from shard_format import UsageError

if TYPE_CHECKING:
    from reader.builder import GrainPipelineBuilder

EXAMPLE = """\
# How many steps and epochs make a million tokens.
echo '{seed: 0, batch: 16, sources: {web: {path: out/pages}}}' > pages.yaml
tokenmill plan pages.yaml --tokens 1M
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_file", metavar="RUN.yaml", help="The run's sources, weights, batch sizes and seed.")
    parser.add_argument("--tokens", metavar="N", help="The run's length, such as 20B. Default: until its data ends.")
    parser.add_argument("--batch-size", type=int, metavar="N", help="If the file has no `batch`.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> None:
    from tokenmill.views.plan import plan_text, plan_warnings

    plan = batched_run(options.run_file, options.batch_size).plan(options.tokens)
    if not options.json:
        print(plan_text(plan))
        return
    totals = {name: asdict(reading) for name, reading in plan.totals.items()}
    facts = {"steps": plan.steps, "tokens": plan.tokens, "sources": totals, "warnings": list(plan_warnings(plan))}
    print(json.dumps(facts | {"stages": list(map(asdict, plan.stages))}, indent=2))


def batched_run(path: str, batch_size: int | None) -> "GrainPipelineBuilder":
    from reader.builder import builder_of
    from reader.run_file import RunFile

    run_file = RunFile.load(path)
    if (run_file.batch is None) == (batch_size is None):
        raise UsageError(f"Give the batch size once: as `batch` in {path}, or with --batch-size.")
    return builder_of(run_file) if batch_size is None else builder_of(run_file).batch(batch_size)
