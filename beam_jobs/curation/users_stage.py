"""`--stage MODULE:CLASS`: a stage of the user's own.

Every column of a file is read for it, and counts towards a block's size. So shards may end at other records than they
would with no stage.

Like a formatter, it runs once for a record, and not for one that an earlier step has dropped. The exceptions:

- The launch tries it on the first records that reach it: 8 as a rule, 200 to find the type of a kept column, and up to
  10,000 to find a column that a flag names. If the filters keep none of those, it is tried on dropped ones.
- A rerun after a kill repeats the unfinished work, and `verify --deep` and `--repair` repeat a shard's.
- `--replace-changed` repeats the duplicates that come back, and with a holdout and ids, the corrected file.
  `--exclude-removed` repeats the removed records.
- With `--dedup`, chats that hold values which JSON lacks, such as tuples or dates, go through it in both passes.
"""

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
                raise UsageError(f"--stage: there is more than one {name}. Give each class its own name.")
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
            raise UsageError(
                f"Creating the stage {self.users_code} failed: {error!r}. Its `__init__` is called with no arguments."
            ) from None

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
            remedy = "Fix it, or call document.drop(reason) for records that it cannot handle."
            raise QuotingError(f"{start}: {error!r}. {remedy}", f"{start}: {type(error).__name__}. {remedy}") from None
        if sorted(map(id, given)) != sorted(map(id, documents)) or not (result is None or result is given):
            raise UsageError(
                f"The stage {self.users_code} must change each document in place, and return nothing. "
                "To leave one out, call document.drop(reason)."
            )
