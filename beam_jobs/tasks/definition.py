"""What a task must say for the pipeline to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from beam_jobs.block import DocumentBlock
from beam_jobs.document import Document, Example, Extractor
from beam_jobs.job import Job
from beam_jobs.records.usage import Usage
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine
from beam_jobs.sources.reading import Reading
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.arithmetic import Array
from shard_format.rows.layout import Column, KeptColumn
from shard_format.rows.segments import Chunks
from shard_format.tally import Tally

# Gives a block's segments. It counts in the block's tally, and may reject some of its examples.
BlockTokenizer = Callable[[DocumentBlock], Chunks]
Decode = Callable[[Array], str]  # gives the words of token ids


@dataclass(frozen=True)
class InputSample:
    """What the first usable record shows of the input."""

    example: Any = None
    reads_ids: bool = False
    extra_columns: tuple[Column, ...] = ()
    has_loss_mask: bool = False  # of an input that is a dataset
    kept_columns: tuple[KeptColumn, ...] = ()
    payloads: tuple[str, ...] = ()


class TaskDefinition(ABC):
    """One is built for the recipe, and one for each input that has settings of its own."""

    uses_templates: ClassVar[bool]
    reading: Reading
    text_column: str | None = None  # if an example is the text of one column
    own_columns: tuple[KeptColumn, ...] = ()  # those that `own_values` gives

    def __init__(self, recipe: BaseRecipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def sample(self, record: dict[str, Any]) -> InputSample | None:
        """At launch, returns what a record shows, or None to see another. Raises `BadRecord` if it is unusable."""

    @abstractmethod
    def check(self, job: Job, saved: SavedTokenizer, sample: InputSample, remarks: Tally) -> None:
        """At launch, raises `UsageError` if the tokenizer cannot serve these records, and notes what it lacks."""

    @abstractmethod
    def extractor(self, job: Job, usage: Usage, decode: Decode) -> Extractor:
        """Returns the function that takes an example from each record, and notes in `usage` what it read."""

    def extractor_of_0_2(self) -> Extractor | None:
        """Returns one that reads a record as 0.2 did, if that may give another example."""
        return None

    def encoders(self, job: Job) -> Mapping[str, Callable[[Document, Tally], bytes]]:
        """Returns, by their names, what makes a finished document's part of each payload that is the task's own."""
        return {}

    def own_values(self, record: dict[str, Any], example: Any) -> dict[str, Any]:
        """Returns what the task itself keeps of an example, beside --keep-columns."""
        return {}

    def check_kept(self, example: Any, values: dict[str, Any]) -> None:  # noqa: B027
        """Raises `BadRecord` if an example cannot be trained with these kept values."""

    @abstractmethod
    def restored(self, job: Job, decode: Decode, saved: bytes) -> Example:
        """Returns the example that was `saved`."""

    def is_surely_kept(self, example: Any) -> bool:
        """Returns whether tokenizing cannot drop an example. Deduplication tokenizes any other first, to find out."""
        return False

    @abstractmethod
    def load_tokenizer(self, job: Job, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        """Loads all that tokenizing needs. A worker calls it once."""
