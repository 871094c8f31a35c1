"""Show what a run file will read: the steps, and each source's tokens and epochs in each stage."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from shard_format import UsageError
from tokenmill.terminal import printable_lines

if TYPE_CHECKING:
    from reader.builder import GrainPipelineBuilder
    from reader.planning import Plan, SourceUse

_MOST_EPOCHS = 4  # past this, more repeats teach little (Muennighoff et al., 2023)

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
    plan = batched_run(options.run_file, options.batch_size).plan(options.tokens)
    if not options.json:
        print(_as_text(plan))
        return
    totals = {name: asdict(reading) for name, reading in plan.totals.items()}
    facts = {"steps": plan.steps, "tokens": plan.tokens, "sources": totals, "warnings": list(_warnings(plan))}
    print(json.dumps(facts | {"stages": list(map(asdict, plan.stages))}, indent=2))


def batched_run(path: str, batch_size: int | None) -> "GrainPipelineBuilder":
    from reader.builder import builder_of
    from reader.run_file import RunFile

    run_file = RunFile.load(path)
    if (run_file.batch is None) == (batch_size is None):
        raise UsageError(f"Give the batch size once: as `batch` in {path}, or with --batch-size.")
    return builder_of(run_file) if batch_size is None else builder_of(run_file).batch(batch_size)


def _as_text(plan: "Plan") -> str:
    lines = []
    for stage in plan.stages:
        steps = f"steps {stage.first_step:,} to {stage.first_step + stage.steps - 1:,}"
        lines.append(f"{steps}: batch {stage.batch_size:,}, {stage.tokens:,} tokens")
        lines += _table(stage.sources) if len(plan.stages) > 1 else ()
    lines += [f"in all: {plan.steps:,} steps, {plan.tokens:,} tokens", *_table(plan.totals)]
    return printable_lines([*lines, *(f"warning: {text}" for text in _warnings(plan))])


def _warnings(plan: "Plan") -> Iterator[str]:
    for name, use in plan.totals.items():
        if round(use.epochs, 6) > _MOST_EPOCHS:
            yield f"{name} repeats {use.epochs:,.1f} times, more than four. Lower its weight, or cap it."
    if plan.ends_early:
        yield f"The data ends after {plan.steps:,} steps, before the tokens that were asked for."


def _table(uses: dict[str, "SourceUse"]) -> list[str]:
    width = max(map(len, uses), default=0)
    total = max(1, sum(use.tokens for use in uses.values()))
    return [
        f"  {name:<{width}}  {each.tokens:>17,} tokens  {each.tokens / total:6.1%}  {each.epochs:10,.2f} epochs"
        for name, each in uses.items()
    ]
