"""`--where`: each part of a condition is tested as soon as its columns are set.

A *part* is those of the terms between its outermost ANDs that wait for the same stage. The parts that wait for none, or
only for the formatter, screen the records as they are read. DuckDB is imported only if there is a condition.

A column that the files have is tested before the formatter, and one that they lack after the formatter or the stage
that sets it. With a stage, the text is tested as the last one leaves it. The launch learns which stage sets or writes
over each column by trying the first records, and from each stage's `sets`. The dataset keeps that.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from beam_jobs.bad_records import Dropped
from beam_jobs.columns import has_plainly
from beam_jobs.document import Document
from beam_jobs.stage import Curate, Stage
from shard_format.reasons import StageName
from shard_format.rules import Rules

if TYPE_CHECKING:
    from beam_jobs.curation.where.condition import Condition
    from beam_jobs.job import Job

_RECORDS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 1 << 22

AS_READ, UNDECIDED = "", "undecided"  # in the place of a stage's name: before any, and at launch, after all
Screen = Callable[[Iterator[Any]], Iterator[Any]]  # of documents, and of the ends of their files


class ConditionPart(NamedTuple):
    text: str  # the whole condition
    terms: tuple[int, ...] | None = None  # which of those between its ANDs, if not all

    def load(self) -> "Condition":
        from beam_jobs.curation.where.condition import Condition

        return Condition(*self)


class Where(Stage):
    """It has no setting of its own, as the condition also decides which columns are read."""

    part: ConditionPart

    changes_documents = False

    def load(self, assets: bytes, rules: Rules) -> Curate:
        return self.part.load().judge


@cache
def columns_of(where: str | None) -> tuple[str, ...]:
    return ConditionPart(where).load().columns if where else ()


def divided(where: str | None, waits_for: Mapping[str, str], stages: Sequence[str]) -> dict[str, ConditionPart]:
    """Returns the parts by the stage that each follows. `waits_for` has the stage that sets a column."""
    if not where or not waits_for:
        return {AS_READ: ConditionPart(where)} if where else {}
    order = [AS_READ, StageName.FORMATTER, *stages, UNDECIDED]
    terms = defaultdict(list)
    for number, columns in enumerate(ConditionPart(where).load().columns_by_term):
        terms[max((waits_for.get(name, AS_READ) for name in columns), key=order.index, default=None)].append(number)
    constant = terms.pop(None, [])
    return {str(stage): ConditionPart(where, (*own, *constant)) for stage, own in terms.items()}


def screens_of(job: "Job") -> tuple[Screen, Screen, Callable[[Document], Dropped | None]]:
    """Returns what tests records as they are read, as the formatter gave them, and if no stage will see them."""
    where, waits_for = job.recipe.where, job.rules.where_after
    parts = divided(where, waits_for, [stage.name for stage in job.stages])
    loaded = cache(lambda terms: ConditionPart(str(where), terms).load())

    def unless_unwanted(document: Document) -> Dropped | None:
        """Tests an unusable record by all the terms whose columns it has."""
        if not (where and waits_for and job.has_editing_stages):
            return None
        record, by_term = document.raw | document.columns, enumerate(loaded(None).columns_by_term)
        terms = tuple(n for n, names in by_term if names and all(has_plainly(record, name) for name in names))
        (verdict,) = loaded(terms).verdicts([record]) if terms else (None,)
        return verdict if isinstance(verdict, Dropped) else None

    return screen_for(parts.get(AS_READ)), screen_for(parts.get(StageName.FORMATTER)), unless_unwanted


def screen_for(part: ConditionPart | None) -> Screen:
    """Returns a function that passes a stream on, with each document that fails the condition marked."""
    return partial(_screened, part.load().judge) if part else iter


def _screened(judge: Curate, items: Iterator[Any]) -> Iterator[Any]:
    """A batch may span many small files."""
    while batch := _next_batch(items):
        judge([each for each in batch if isinstance(each, Document) and each.problem is None])
        yield from batch


def _next_batch(items: Iterator[Any]) -> list[Any]:
    batch, characters = [], 0
    for item in islice(items, _RECORDS_AT_ONCE):
        batch.append(item)
        if isinstance(item, Document):
            characters += sum([len(value) for value in item.columns.values() if isinstance(value, str | list)])
        if characters >= _CHARACTERS_AT_ONCE:
            break
    return batch
