"""What a stage of curation declares. Each is one file in `curation/`, and one line in its `STAGES`.

Stages act on whole blocks after gathering, so blocks end at the same records whatever is dropped. Three filters are not
stages with settings: `--where` also decides which columns are read, `--min-tokens` needs the tokens, and deduplication
needs a shuffle.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, PrivateAttr

from beam_jobs.document import Document
from beam_jobs.settings.base_recipe import BaseRecipe
from shard_format.rules import Rules
from shard_format.tally import Tally

# Changes a block's documents in place. It may return counts. They join the block's once, also with deduplication.
Curate = Callable[[list[Document]], Tally | None]


class Assets(NamedTuple):
    """What the launch has read for a stage."""

    content: bytes = b""  # for the workers, which may not reach the user's files. Each reads it in: see `LargeFile`.
    identity: dict[str, Any] = {}  # what decides the rows beside the settings, such as a hash of that content


class Limits(NamedTuple):
    lowest: float | None = None
    highest: float | None = None


class Stage(BaseModel):
    """Its fields are its settings, and become the recipe's. The first turns it on, and the others need that one."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    # False for a filter that only reads the text and drops. Its list of drops then stands for it in a repair, and in
    # the second pass of deduplication.
    changes_documents: ClassVar[bool] = True
    # False if it only ever gives a document another text, example or dict of columns. It then needs no copies of them.
    edits_in_place: ClassVar[bool] = True
    # What it can find out about a document, each with its type. It tells `Document.measure` at least the wanted ones.
    measures: ClassVar[Mapping[str, type]] = {}
    switches: ClassVar[int] = 1  # how many of its first settings each turn it on
    _wanted: tuple[str, ...] = PrivateAttr(())

    @classmethod
    def of(cls, recipe: BaseRecipe, wanted: Collection[str] = ()) -> list["Stage"]:
        """Returns it with the recipe's settings, if any is given or if one of its measures is wanted."""
        stage = cls.model_construct(**{name: getattr(recipe, name) for name in cls.model_fields})
        stage._wanted = tuple(name for name in cls.measures if name in wanted)
        return [stage] if stage.wanted or stage.model_dump(exclude_defaults=True) else []

    @property
    def wanted(self) -> tuple[str, ...]:
        """Its measures that become columns, for a corpus or for a setting that names them."""
        return self._wanted

    @property
    def edits(self) -> bool:
        return self.changes_documents or bool(self.wanted)

    def limits(self, language: str) -> Mapping[str, Limits]:
        """Returns the values of each measure that it keeps in a language, for the report."""
        return {}

    @property
    def name(self) -> str:
        """Starts the reason of each of its drops, which are stored. So never change one."""
        return type(self).__name__.lower()

    @property
    def users_code(self) -> str | None:
        """What it imports of the user's, which is tracked as a formatter is."""
        return None

    def sets(self) -> Collection[str]:
        """Returns any columns that it may write over, though the first records may not show it."""
        return self.wanted

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        """At launch, reads what it needs. Raises `UsageError` for settings that cannot work."""
        return Assets()

    def load(self, assets: bytes, rules: Rules) -> Curate:
        """Called once on each worker, with the content of its assets."""
        raise NotImplementedError


def users_code_of(recipe: BaseRecipe, stages: Iterable[Stage]) -> list[str]:
    """Returns the formatter and the user's own stages."""
    return list(filter(None, [recipe.formatter, *(stage.users_code for stage in stages)]))
