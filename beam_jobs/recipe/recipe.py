"""The recipe: one frozen description of a job, whose settings are checked together, and handed to each stage."""

import difflib
import json
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, Self, TypeVar, cast

from pydantic import ValidationError, model_validator

from beam_jobs.recipe.choices import Dedup, Overlong, Packing, TrainOn
from beam_jobs.recipe.fields import FieldInfo, Input
from beam_jobs.recipe.settings import RecipeSettings
from shard_format import UsageError
from shard_format.io.yaml_files import load_mapping

NO_TEMPLATE = "none"
Settings = TypeVar("Settings")
_NEEDS = {
    **dict.fromkeys(("formatter_args", "formatter_files", "accept_formatter"), "formatter"),
    "holdout_key": "holdout_fraction",
    "quality_thresholds": "quality",
    "fim_tokens": "fim_rate",
    "replace_changed": "append",
}
_OF_AN_INPUT = (  # the settings that one input may have for itself
    *("columns", "format", "encoding", "text_unit", "header", "csv_quotes", "csv_backslashes", "records_key"),
    *("token_dtype", "split", "dataset_config", "dataset_revision", "data_dir"),
    *("system", "prompt_template", "completion_template", "reasoning_separator"),
)


class Recipe(RecipeSettings):
    """The settings of one job. An unknown key, a bad value or an impossible combination raises `UsageError`."""

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError(*map(_explain, error.errors())) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a YAML recipe, local or remote. Keyword arguments override its keys."""
        return cls(**load_mapping(path, "recipe") | overrides)

    @property
    def prompt_length(self) -> int | None:
        """The most tokens in a prompt, or None if this task has no such limit."""
        return self.max_prompt_length or self.task.row_kind.default_prompt_length(self.max_target_length)

    def inputs(self) -> Iterator[tuple[str, str]]:
        """Yields each input's path, and as JSON the settings that it has in place of the recipe's, or else ""."""
        for each in self.input:
            if isinstance(each, str):
                yield each, ""
                continue
            own = self._with(each.settings).model_dump(mode="json", include=set(each.settings))
            yield each.path, json.dumps(own, sort_keys=True) if own else ""

    def for_input(self, settings: str) -> "Recipe":
        """Returns the recipe as it applies to an input with these settings of its own."""
        return self._with(json.loads(settings)) if settings else self

    def _with(self, settings: dict[str, Any]) -> "Recipe":
        given = {name: getattr(self, name) for name in self.model_fields_set - {"input", "decontaminate"}}
        return Recipe(**given | settings)

    def select(self, kind: type[Settings], **others: Any) -> Settings:
        """Builds one stage's settings: a dataclass whose fields are named as the recipe's are, or are `others`."""
        names = [field.name for field in fields(cast(Any, kind)) if field.name not in others]
        names = [name for name in names if name in Recipe.model_fields]
        return kind(**{name: getattr(self, name) for name in names}, **others)

    def row_settings(self) -> dict[str, Any]:
        """Returns the settings that change rows. Defaults are left out, so a new setting keeps old fingerprints."""
        changed = self.model_dump(mode="json", exclude_defaults=True)
        return {name: value for name, value in changed.items() if field_info(name)["rows"]}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        for conflict in self._conflicts():
            raise ValueError(conflict)
        return self

    def _conflicts(self) -> Iterator[str]:
        """Yields a message for each combination of settings that cannot work."""
        kind = self.task.row_kind
        length = self.max_target_length
        for name in self.model_dump(exclude_defaults=True):
            tasks = field_info(name)["tasks"]
            if self.task not in tasks:
                yield f"{flag(name)} applies to --task {' or '.join(tasks)}, not {self.task}."
        if self.packing is Packing.CONCAT and not kind.holds_documents:
            yield f"--packing concat would split {self.task} examples across rows. Use best_fit, first_fit or none."
        if self.packing is Packing.CONCAT and self.bos_every_chunk:
            yield "--packing concat cuts anywhere, so it cannot keep --bos-every-chunk. Use best_fit."
        if self.bos_every_chunk and self.add_bos is False:
            yield "--bos-every-chunk contradicts --no-add-bos."
        if length < 2 and (self.bos_every_chunk or not kind.holds_documents):
            yield f"--max-target-length {length} leaves no room for this task."
        if self.max_prompt_length and self.max_prompt_length > kind.longest_prompt(length):
            yield f"--max-prompt-length {self.max_prompt_length} leaves no room in --max-target-length {length}."
        if self.expand_turns and self.train_on is not TrainOn.ASSISTANT:
            yield "--expand-turns trains one turn an example, so --train-on must stay assistant."
        if self.overlong is Overlong.WINDOWS and (kind.roles or self.train_on is TrainOn.EVERYTHING):
            yield "--overlong windows trains the assistant's turns of --task sft, and neither pairs nor everything."
        if self.dedup_threshold != Recipe.model_fields["dedup_threshold"].default and self.dedup is not Dedup.NEAR:
            yield "--dedup-threshold needs --dedup near."
        if (
            self.decontaminate_threshold != Recipe.model_fields["decontaminate_threshold"].default
            and not self.decontaminate
        ):
            yield "--decontaminate-threshold needs --decontaminate."
        if self.fim_tokens and len(set(self.fim_tokens)) != 3:
            yield "--fim-tokens takes three different tokens: PREFIX,SUFFIX,MIDDLE."
        for each in (each for each in (*self.input, *self.decontaminate) if isinstance(each, Input)):
            for name in each.settings.keys() - set(_OF_AN_INPUT):
                yield f"The input {each.path} cannot have `{name}`. Its own keys may be: {', '.join(_OF_AN_INPUT)}."
            try:
                self._with(each.settings)
            except UsageError as error:
                yield f"The input {each.path}: {error}"
        if self.loss_mask and self.bos_every_chunk:
            yield "--loss-mask cannot be used with --bos-every-chunk."
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                yield f"{flag(name)} needs {flag(needed)}."


def field_info(name: str) -> FieldInfo:
    """Returns a field's section, whether it is part of the identity, and the tasks that it applies to."""
    return cast(FieldInfo, Recipe.model_fields[name].json_schema_extra)


def flag(name: str) -> str:
    """Returns a field's flag: `max_target_length` gives `--max-target-length`."""
    return "--" + name.replace("_", "-")


def _explain(problem: Any) -> str:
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
        similar = difflib.get_close_matches(name, Recipe.model_fields, 1)
        hint = f" Did you mean `{similar[0]}`?" if similar else ""
        return f"The recipe has no key `{name}`.{hint} The keys are: {', '.join(Recipe.model_fields)}."
    return f"{flag(name)} cannot be {problem['input']!r}: {cause[0].lower()}{cause[1:]}."
