"""What a stage of curation declares. Each is one file in `curation/`, and one line in its `STAGES`."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict

from beam_jobs.document import Document
from beam_jobs.settings.base_recipe import BaseRecipe
from shard_format.rules import Rules
from shard_format.tally import Tally

Curate = Callable[[list[Document]], None]  # changes a block's documents in place


class Assets(NamedTuple):
    """What the launch has read for a stage."""

    content: bytes = b""  # for the workers, which may not reach the user's files
    identity: dict[str, Any] = {}  # what decides the rows beside the settings, such as a hash of that content


class Stage(BaseModel):
    """Its fields are its settings, and become the recipe's. The first turns it on, and the others need that one."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    # False for a filter that only reads the text and drops. Its list of drops then stands for it in a repair, and in
    # the second pass of deduplication.
    edits: ClassVar[bool] = True

    @classmethod
    def of(cls, recipe: BaseRecipe) -> list["Stage"]:
        """Returns it with the recipe's settings, if that turns it on."""
        values = {name: getattr(recipe, name) for name in cls.model_fields}
        switch, field = next(iter(cls.model_fields.items()))
        return [] if values[switch] == field.default else [cls.model_construct(**values)]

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
        return ()

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        """At launch, reads what it needs. Raises `UsageError` for settings that cannot work."""
        return Assets()

    def load(self, assets: bytes, rules: Rules) -> Curate:
        """Called once on each worker, with the content of its assets."""
        raise NotImplementedError


def users_code_of(recipe: BaseRecipe, stages: Iterable[Stage]) -> list[str]:
    """Returns the formatter and the user's own stages."""
    return list(filter(None, [recipe.formatter, *(stage.users_code for stage in stages)]))
