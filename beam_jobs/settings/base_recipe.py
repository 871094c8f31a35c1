"""The recipe: one frozen description of a job, whose settings are checked together, and handed to each step."""

import difflib
import json
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import Any, Self, TypeVar, cast

from pydantic import ValidationError, model_validator

from beam_jobs.settings.choices import Dedup, Overlong, Packing, TrainOn
from beam_jobs.settings.declared import RecipeSettings
from beam_jobs.settings.fields import FieldInfo, Input, flag
from shard_format import UsageError
from shard_format.rows.kinds import Task

NO_TEMPLATE = NO_IMAGES = "none"
IMAGE_SETTINGS = ("image_root", "image_args", "max_images_per_row")
Settings = TypeVar("Settings")
_NEEDS = {
    "formatter_args": "formatter",
    "holdout_key": "holdout_fraction",
    "fim_tokens": "fim_rate",
    "replace_changed": "append",
}
_OF_AN_INPUT = (  # the settings that one input may have for itself
    *("columns", "format", "encoding", "text_unit", "header", "csv_quotes", "csv_backslashes", "records_key"),
    *("token_dtype", "extractor", "split", "dataset_config", "dataset_revision", "data_dir"),
    *("system", "prompt_template", "completion_template", "reasoning_separator", "image_root"),
)


class BaseRecipe(RecipeSettings):
    """A recipe but for its stages' settings. It is all that the steps below the stages know of one."""

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError(*(_explain(problem, type(self).model_fields) for problem in error.errors())) from None

    @property
    def prompt_length(self) -> int | None:
        """The most tokens in a prompt, or None if this task has no such limit."""
        return self.max_prompt_length or self.task.row_kind.default_prompt_length(self.max_target_length)

    @property
    def takes_images(self) -> bool:
        """The launch gives a policy to a recipe whose records have images."""
        return self.image_policy not in (None, NO_IMAGES)

    def inputs(self) -> Iterator[tuple[str, str]]:
        """Yields each input's path, and as JSON the settings that it has in place of the recipe's, or else ""."""
        for each in self.input:
            if isinstance(each, str):
                yield each, ""
                continue
            own = self._with(each.settings).model_dump(mode="json", include=set(each.settings))
            yield each.path, json.dumps(own, sort_keys=True) if own else ""

    def for_input(self, settings: str) -> "BaseRecipe":
        """Returns the recipe as it applies to an input with these settings of its own."""
        return self._with(json.loads(settings)) if settings else self

    def _with(self, settings: dict[str, Any]) -> "BaseRecipe":
        given = {name: getattr(self, name) for name in self.model_fields_set - {"input"}}
        for name in given.keys() & dict(self._inputs_with_settings()).keys():
            given[name] = [getattr(each, "path", each) for each in given[name]]
        return type(self)(**given | settings)

    def _inputs_with_settings(self) -> Iterator[tuple[str, Input]]:
        """Yields each with the name of its field."""
        for name, value in self:
            if isinstance(value, tuple):
                yield from ((name, each) for each in value if isinstance(each, Input))

    @classmethod
    def field_info(cls, name: str) -> FieldInfo:
        return cast(FieldInfo, cls.model_fields[name].json_schema_extra)

    def select(self, kind: type[Settings], **others: Any) -> Settings:
        """Builds one step's settings: a dataclass whose fields are named as the recipe's are, or are `others`."""
        names = [field.name for field in fields(cast(Any, kind)) if field.name not in others]
        names = [name for name in names if name in type(self).model_fields]
        return kind(**{name: getattr(self, name) for name in names}, **others)

    def first_given(self, *names: str) -> str | None:
        return next((name for name in names if getattr(self, name)), None)

    def row_settings(self) -> dict[str, Any]:
        """Returns the settings that change rows. Defaults are left out, so a new setting keeps old fingerprints."""
        changed = self.model_dump(mode="json", exclude_defaults=True)
        return {name: value for name, value in changed.items() if self.field_info(name)["rows"]}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if conflict := next(self._conflicts(), None):
            raise ValueError(conflict)
        return self

    def _conflicts(self) -> Iterator[str]:
        """Yields a message for each combination of settings that cannot work."""
        kind = self.task.row_kind
        length = self.max_target_length
        if kind.is_tokenized and not length:
            yield "--max-target-length is required, as a flag or as `max_target_length` in the recipe."
        for name in self.model_dump(exclude_defaults=True):
            tasks = self.field_info(name)["tasks"]
            if self.task not in tasks and not kind.is_tokenized:
                yield f"{flag(name)} does not apply to a corpus, which is text. Give it when you prepare the corpus."
            elif tasks == [Task.CORPUS] and kind.is_tokenized:
                yield f"{flag(name)} applies to `tokenmill curate`."
            elif self.task not in tasks:
                yield f"{flag(name)} applies to --task {' or '.join(tasks)}, not {self.task}."
        if self.packing is Packing.CONCAT and not kind.holds_documents:
            yield f"--packing concat would split {self.task} examples across rows. Use best_fit, first_fit or none."
        if self.packing is Packing.CONCAT and self.bos_every_chunk:
            yield "--packing concat cuts anywhere, so it cannot keep --bos-every-chunk. Use best_fit."
        if self.bos_every_chunk and self.add_bos is False:
            yield "--bos-every-chunk contradicts --no-add-bos."
        if length < 2 and (self.bos_every_chunk or not kind.holds_documents):
            yield f"--max-target-length {length} is too short for this task. Give at least 2."
        if self.max_prompt_length and self.max_prompt_length > kind.longest_prompt(length):
            yield f"--max-prompt-length {self.max_prompt_length} leaves no room in --max-target-length {length}."
        if self.expand_turns and self.train_on is not TrainOn.ASSISTANT:
            yield "--expand-turns trains one answer in each example, so leave --train-on out."
        if self.overlong is Overlong.WINDOWS and (kind.roles or self.train_on is TrainOn.EVERYTHING):
            yield "--overlong windows needs --task sft, and cannot be used with --train-on everything."
        if self.dedup_threshold != BaseRecipe.model_fields["dedup_threshold"].default and self.dedup is not Dedup.NEAR:
            yield "--dedup-threshold needs --dedup near."
        if self.fim_tokens and len(set(self.fim_tokens)) != 3:
            yield "--fim-tokens takes three different tokens: PREFIX,SUFFIX,MIDDLE."
        for _, each in self._inputs_with_settings():
            for name in each.settings.keys() - set(_OF_AN_INPUT):
                yield f"The input {each.path} cannot have `{name}`. Its own keys may be: {', '.join(_OF_AN_INPUT)}."
            try:
                self._with(each.settings)
            except UsageError as error:
                yield f"The input {each.path}: {error}"
        if self.image_policy == NO_IMAGES and (given := self.first_given(*IMAGE_SETTINGS)):
            yield f"{flag(given)} contradicts --image-policy none."
        if self.loss_mask and self.bos_every_chunk:
            yield "--loss-mask cannot be used with --bos-every-chunk."
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                yield f"{flag(name)} needs {flag(needed)}."


def _explain(problem: Any, names: Collection[str]) -> str:
    """Turns one of pydantic's errors into a sentence that names the flag."""
    cause: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return cause
    name = problem["loc"][0]
    hides_its_value = isinstance(problem.get("ctx", {}).get("error"), UsageError)
    if hides_its_value:
        return f"{flag(name)}: {cause}"
    if problem["type"] == "missing":
        return f"{flag(name)} is required, as a flag or as `{name}` in the recipe."
    if problem["type"] == "extra_forbidden":
        similar = difflib.get_close_matches(name, names, 1)
        hint = f" Did you mean `{similar[0]}`?" if similar else ""
        return f"The recipe has no key `{name}`.{hint} The keys are: {', '.join(names)}."
    return f"{flag(name)} cannot be {problem['input']!r}: {cause[0].lower()}{cause[1:]}."
