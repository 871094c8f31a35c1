"""A run's plan in the terminal."""

from collections.abc import Iterator

from reader.planning import Plan, SourceUse
from tokenmill.terminal import printable_lines

_MOST_EPOCHS = 4  # past this, more repeats teach little (Muennighoff et al., 2023)


def plan_text(plan: Plan) -> str:
    lines = []
    for stage in plan.stages:
        last_step = stage.first_step + stage.steps - 1
        lines.append(
            f"steps {stage.first_step:,} to {last_step:,}: batch {stage.batch_size:,}, {stage.tokens:,} tokens"
        )
        lines += _table(stage.sources)
    lines += [f"in all: {plan.steps:,} steps, {plan.tokens:,} tokens", *_table(plan.totals)]
    return printable_lines([*lines, *(f"warning: {text}" for text in plan_warnings(plan))])


def plan_warnings(plan: Plan) -> Iterator[str]:
    for name, use in plan.totals.items():
        if round(use.epochs, 6) > _MOST_EPOCHS:
            yield f"{name} repeats {use.epochs:,.1f} times, more than four. Lower its weight, or cap it."
    if plan.ends_early:
        yield f"The data ends after {plan.steps:,} steps, before the tokens that were asked for."


def _table(uses: dict[str, SourceUse]) -> list[str]:
    width = max(map(len, uses), default=0)
    total = max(1, sum(use.tokens for use in uses.values()))
    return [
        f"  {name:<{width}}  {each.tokens:>17,} tokens  {each.tokens / total:6.1%}  {each.epochs:10,.2f} epochs"
        for name, each in uses.items()
    ]
