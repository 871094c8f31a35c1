"""How a field of the recipe is declared: the types that accept a flag's text, and what is recorded about each field."""

import os
import re
from typing import Annotated, Any, TypedDict

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from shard_format import UsageError
from shard_format.io.yaml_files import parse_yaml
from shard_format.rows.kinds import RowKind, Task

_ADDRESS_WITH_PASSWORD = re.compile(r"\w+://[^/]*:[^/]*@")


def _as_location(value: Any) -> Any:
    if isinstance(value, str) and _ADDRESS_WITH_PASSWORD.match(value):
        raise UsageError("An address holds a password, which the dataset would keep. Set it in fsspec's configuration.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_inputs(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike | dict | Input) else value


def _kind_of_input(value: Any) -> str:
    return "with settings" if isinstance(value, dict | Input) else "path"


def as_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def as_mapping(value: Any) -> Any:
    try:
        return parse_yaml(value) if isinstance(value, str) else value
    except yaml.YAMLError as error:
        raise ValueError("it must be a JSON object, with each key once") from error


Location = Annotated[str, BeforeValidator(_as_location), Field(min_length=1)]


class Input(BaseModel):
    """An input with settings of its own, such as `{path: qa.csv, columns: "ask,say"}`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    path: Location

    @property
    def settings(self) -> dict[str, Any]:
        return {name.replace("-", "_"): value for name, value in (self.model_extra or {}).items()}


_AnyInput = Annotated[
    Annotated[Location, Tag("path")] | Annotated[Input, Tag("with settings")], Discriminator(_kind_of_input)
]
Locations = Annotated[tuple[_AnyInput, ...], BeforeValidator(_as_inputs)]
Folders = Annotated[tuple[Location, ...], BeforeValidator(_as_inputs)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_names)]
Arguments = Annotated[dict[str, Any], BeforeValidator(as_mapping)]


class FieldInfo(TypedDict):
    section: str  # of --help
    rows: bool  # whether the value itself is part of the job's identity
    tasks: list[Task]  # those that it applies to
    value: str | None  # what --help calls its value
    is_repeated: bool


def setting(
    section: str,
    description: str,
    *,
    in_identity: bool = True,
    only_for: tuple[type[RowKind], ...] = (RowKind,),
    value: str | None = None,
    each: str | None = None,
) -> Any:
    """Declares a field. `only_for` limits it to some kinds of row. `each` is the `value` of a flag that may repeat."""
    tasks = [task for task in Task if isinstance(task.row_kind, only_for)]
    info: Any = FieldInfo(section=section, rows=in_identity, tasks=tasks, value=value or each, is_repeated=bool(each))
    return Field(description=description, json_schema_extra=info)


def flag(name: str) -> str:
    """Returns a field's flag: `max_target_length` gives `--max-target-length`."""
    return "--" + name.replace("_", "-")
