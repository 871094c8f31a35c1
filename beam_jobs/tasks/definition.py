"""What a task must say for the pipeline to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from beam_jobs.block import ExampleBlock
from beam_jobs.curation.wording import Wording
from beam_jobs.job import ROWS_OF_0_2, ROWS_VERSION, WHOLE_PAIRS, Job
from beam_jobs.recipe.choices import Engine
from beam_jobs.recipe.recipe import Recipe
from beam_jobs.records.gathering import Extractor
from beam_jobs.records.usage import Usage
from beam_jobs.sources.reading import Reading
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.rows.layout import Chunks, Column, KeptColumn, Layout
from shard_format.tally import Tally

# Gives a block's segments. It counts in the block's tally, and may reject some of its examples.
BlockTokenizer = Callable[[ExampleBlock], Chunks]


@dataclass(frozen=True)
class RowSpec:
    """What launch decided about the rows that a task must make."""

    layout: Layout
    bos_id: int | None  # these go around plain text; None adds nothing
    eos_id: int | None
    reads_ids: bool
    has_whole_pairs: bool = True
    rows_version: int = ROWS_VERSION
    began_with_0_2: bool = False

    @property
    def is_as_by_0_2(self) -> bool:
        """Whether a shard of 0.2 or before is being made again, to check or repair it."""
        return self.rows_version <= ROWS_OF_0_2

    @classmethod
    def of(cls, job: Job) -> Self:
        has_whole_pairs = job.identity.get("pair_rule") == WHOLE_PAIRS
        return cls(
            job.layout, job.bos_id, job.eos_id, job.reads_ids, has_whole_pairs, job.rows_version, job.began_with_0_2
        )


@dataclass(frozen=True)
class Sample:
    """What the first usable record shows of the input."""

    example: Any = None
    reads_ids: bool = False
    extra_columns: tuple[Column, ...] = ()
    has_loss_mask: bool = False  # of an input that is a dataset
    kept_columns: tuple[KeptColumn, ...] = ()


class TaskDefinition(ABC):
    """A subclass takes its settings from the recipe when it is built, and hands each stage only its own."""

    uses_templates: ClassVar[bool]
    reading: Reading
    own_columns: tuple[KeptColumn, ...] = ()  # those that `own_values` gives

    @abstractmethod
    def __init__(self, recipe: Recipe) -> None: ...

    @abstractmethod
    def sample(self, record: dict[str, Any]) -> Sample | None:
        """At launch, returns what a record shows, or None to see another. Raises `BadRecord` if it is unusable."""

    def sample_without_records(self) -> Sample:
        """At launch, returns what to assume if no record gave a sample."""
        return Sample()

    def check(self, spec: RowSpec, saved: SavedTokenizer, sample: Sample, remarks: Tally) -> None:  # noqa: B027
        """At launch, raises `UsageError` if the tokenizer cannot serve these records, and notes what it lacks."""

    @abstractmethod
    def extractor(self, spec: RowSpec, usage: Usage) -> Extractor:
        """Returns the function that takes an example from each record, and notes in `usage` what it read."""

    def extractor_of_0_2(self) -> Extractor | None:
        """Returns one that reads a record as 0.2 did, if that may give another example."""
        return None

    def own_values(self, record: dict[str, Any], example: Any) -> dict[str, Any]:
        """Returns what the task itself keeps of an example, beside --keep-columns."""
        return {}

    def check_kept(self, example: Any, values: dict[str, Any]) -> None:  # noqa: B027
        """Raises `BadRecord` if an example cannot be trained with these kept values."""

    def tested_text(self, example: Any, wording_of: Callable[[Any], Wording]) -> str:
        """Returns what a model would be tested on. Its hash is the example's essence."""
        return wording_of(example).text

    def second_rule_text(self, example: Any, content: str | bytes) -> str | bytes:
        """Returns what the holdout's second rule hashes: what is the same in any layout of an example's record."""
        return content

    @abstractmethod
    def content(self, example: Any) -> bytes:
        """Returns all that decides an example's tokens and mask. Its hash is part of the format."""

    @abstractmethod
    def wording_reader(self, spec: RowSpec, load_saved: Callable[[], SavedTokenizer]) -> Callable[[Any], Wording]:
        """Returns the function that gives an example's words."""

    def is_surely_kept(self, example: Any) -> bool:
        """Returns whether tokenizing cannot drop an example. Deduplication tokenizes any other first, to find out."""
        return False

    @abstractmethod
    def load_tokenizer(self, spec: RowSpec, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        """Loads all that tokenizing needs. A worker calls it once."""
