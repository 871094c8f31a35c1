"""`--where`: each part of a condition is tested as soon as its columns are set.

A *part* is those of the terms between its outermost ANDs that wait for the same stage. The parts that wait for none, or
only for the formatter, screen the records as they are read. DuckDB is imported only if there is a condition.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from beam_jobs.bad_records import Dropped
from beam_jobs.columns import has_plainly
from beam_jobs.document import Document
from beam_jobs.stage import Curate, Stage
from shard_format.reasons import StageName
from shard_format.rules import Rules

if TYPE_CHECKING:
    from beam_jobs.curation.where.condition import Condition

_RECORDS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 1 << 22

AS_READ, UNDECIDED = "", "undecided"  # in the place of a stage's name: before any, and at launch, after all
Item = TypeVar("Item")


class ConditionPart(NamedTuple):
    text: str  # the whole condition
    terms: tuple[int, ...] | None = None  # which of those between its ANDs, if not all


class Where(Stage):
    """It has no setting of its own, as the condition also decides which columns are read."""

    part: ConditionPart

    edits = False

    def load(self, assets: bytes, rules: Rules) -> Curate:
        return condition_of(self.part).judge


@cache
def columns_of(where: str | None) -> tuple[str, ...]:
    return condition_of(ConditionPart(where)).columns if where else ()


def divided(where: str | None, waits_for: Mapping[str, str], stages: Sequence[str]) -> dict[str, ConditionPart]:
    """Returns the parts by the stage that each follows. `waits_for` has the stage that sets a column."""
    if not where or not waits_for:
        return {AS_READ: ConditionPart(where)} if where else {}
    order = [AS_READ, StageName.FORMATTER, *stages, UNDECIDED]
    terms = defaultdict(list)
    for number, columns in enumerate(condition_of(ConditionPart(where)).columns_by_term):
        terms[max((waits_for.get(name, AS_READ) for name in columns), key=order.index, default=None)].append(number)
    constant = terms.pop(None, [])
    return {str(stage): ConditionPart(where, (*own, *constant)) for stage, own in terms.items()}


def screen_for(part: ConditionPart | None) -> Callable[[Iterable[Any]], Iterator[Any]]:
    """Returns a function that passes a stream on, with each document that fails the condition marked."""
    return partial(_screened, condition_of(part).judge) if part else iter


def drop_if_unwanted(
    where: str, condition: Callable[[ConditionPart], "Condition"], document: Document
) -> Dropped | None:
    """Tests an unusable record, which no stage will see, by all the terms whose columns it has."""
    record, by_term = document.raw | document.columns, condition(ConditionPart(where)).columns_by_term
    terms = tuple(n for n, names in enumerate(by_term) if names and all(has_plainly(record, name) for name in names))
    (verdict,) = condition(ConditionPart(where, terms)).verdicts([record]) if terms else (None,)
    return verdict if isinstance(verdict, Dropped) else None


def condition_of(part: ConditionPart) -> "Condition":
    from beam_jobs.curation.where.condition import Condition

    return Condition(*part)


def _screened(judge: Curate, items: Iterable[Item]) -> Iterator[Item]:
    """A batch may span many small files."""
    for batch in _batches(items):
        judge([each for each in batch if isinstance(each, Document) and each.problem is None])
        yield from batch


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    characters = 0
    for item in items:
        batch.append(item)
        if isinstance(item, Document):
            characters += sum([len(value) for value in item.columns.values() if isinstance(value, str | list)])
        if len(batch) >= _RECORDS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            characters = 0
    yield batch
