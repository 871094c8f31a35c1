"""`--stage MODULE:CLASS`: a stage of the user's own."""

import traceback
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from beam_jobs.bad_records import QuotingError
from beam_jobs.document import Document
from beam_jobs.records.formatter import import_users_code, split_name
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import as_names, setting
from beam_jobs.stage import Curate, Stage
from shard_format import UsageError
from shard_format.reasons import USERS_STAGE
from shard_format.rules import Rules


def _as_list(value: Any) -> Any:
    return [name for each in value for name in as_names(str(each))] if isinstance(value, list) else as_names(value)


class UsersStage(Stage):
    stage: Annotated[
        tuple[str, ...],
        BeforeValidator(_as_list),
        setting("your own code", "A class that edits, measures or drops batches of documents.", each="MODULE:CLASS"),
    ] = ()

    @classmethod
    def of(cls, recipe: BaseRecipe, wanted: Collection[str] = ()) -> list[Stage]:
        """Returns one for each entry."""
        stages: list[Stage] = [cls(stage=(path,)) for path in getattr(recipe, "stage", ())]
        for name, count in Counter(stage.name for stage in stages).items():
            if count > 1:
                raise UsageError(f"--stage: each class needs a name of its own, and there is more than one {name}.")
        return stages

    @property
    def name(self) -> str:
        return USERS_STAGE + split_name(self.users_code)[1]

    @property
    def users_code(self) -> str:
        return self.stage[0]

    def sets(self) -> Collection[str]:
        return list(as_names(getattr(self._class(), "sets", ())))

    def load(self, assets: bytes, rules: Rules) -> Curate:
        kind = self._class()
        try:
            return partial(self._curate, kind())
        except Exception as error:
            raise UsageError(f"The stage {self.users_code} cannot be made with no arguments: {error!r}.") from None

    def _class(self) -> type:
        kind = import_users_code(self.users_code, "stage", "module:Class")
        if not isinstance(kind, type) or not any("__call__" in vars(base) for base in kind.__mro__):
            raise UsageError(f"--stage {self.users_code} must be a class with a method `__call__(self, documents)`.")
        return kind

    def _curate(self, instance: Callable[[list[Document]], Any], documents: list[Document]) -> None:
        given = list(documents)
        try:
            result = instance(given)
        except Exception as error:
            own, *inner = traceback.extract_tb(error.__traceback__)
            frame = next(iter(inner), own)
            start = f"The stage {self.users_code} failed, at line {frame.lineno} of {frame.filename}"
            remedy = "Fix it. For a record that it cannot take, it should call document.drop(reason)."
            raise QuotingError(f"{start}: {error!r}. {remedy}", f"{start}: {type(error).__name__}. {remedy}") from None
        if sorted(map(id, given)) != sorted(map(id, documents)) or not (result is None or result is given):
            raise UsageError(
                f"The stage {self.users_code} must change each document in place, and return nothing. "
                "To leave one out, call document.drop(reason)."
            )
