"""The recipe: one frozen, validated description of a job.

The YAML keys, the flags and the Flex Template's parameters are all these fields.
"""

import codecs
import datetime
import difflib
import os
import re
from enum import StrEnum
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from shard_format import UsageError


class Task(StrEnum):
    PRETRAIN = "pretrain"
    SFT = "sft"
    DPO = "dpo"
    PROMPTS = "prompts"


class Packing(StrEnum):
    BEST_FIT = "best_fit"
    FIRST_FIT = "first_fit"
    CONCAT = "concat"
    NONE = "none"


class Engine(StrEnum):
    AUTO = "auto"
    REFERENCE = "reference"


class Format(StrEnum):
    JSON = "json"
    JSONL = "jsonl"
    PARQUET = "parquet"
    ARROW = "arrow"
    CSV = "csv"
    TSV = "tsv"
    TEXT = "text"
    TFRECORD = "tfrecord"
    ARRAY_RECORD = "array_record"


class TextUnit(StrEnum):
    FILE = "file"
    LINE = "line"
    PARAGRAPH = "paragraph"


class TrainOn(StrEnum):
    ASSISTANT = "assistant"
    LAST = "last"
    EVERYTHING = "everything"


class Overlong(StrEnum):
    WHOLE_TURNS = "whole_turns"
    TRUNCATE = "truncate"
    DROP = "drop"


def _text(value: Any) -> Any:
    if isinstance(value, str) and re.match(r"\w+://[^/]*:[^/]*@", value):
        raise UsageError("An address holds a password, which the dataset would keep. Set it in fsspec's configuration.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _mapping(value: Any) -> Any:
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError as error:
        raise ValueError("it must be a JSON object") from error


Location = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | os.PathLike) else v)]
Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: [n.strip() for n in v.split(",")] if isinstance(v, str) else v)
]
Arguments = Annotated[dict[str, Any], BeforeValidator(_mapping)]

NO_TEMPLATE = "none"
_CHAT_TASKS = (Task.SFT, Task.DPO, Task.PROMPTS)


def _about(description: str, section: str, *, rows: bool = True, tasks: tuple[Task, ...] = tuple(Task)) -> Any:
    """`rows` says whether the value is part of the recipe's identity."""
    return Field(description=description, json_schema_extra={"section": section, "rows": rows, "tasks": list(tasks)})


def _job(description: str) -> Any:
    return _about(description, "job", rows=False)


def _source(description: str, *, rows: bool = True) -> Any:
    return _about(description, "sources", rows=rows)


def _chat(description: str, tasks: tuple[Task, ...] = _CHAT_TASKS, *, rows: bool = True) -> Any:
    return _about(description, "chats", rows=rows, tasks=tasks)


def _pretrain(description: str) -> Any:
    return _about(description, "rows", tasks=(Task.PRETRAIN,))


class Recipe(BaseModel):
    """Raises `UsageError` when it is built from an unknown key, a bad value or an impossible combination."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    input: Annotated[Locations, _job("A file, glob, folder, hf:NAME, tfds:NAME or dataset. May be repeated.")] = ()
    output: Annotated[Location, _job("The dataset's folder, local or gs://.")]
    tokenizer: Annotated[
        Location | None, _job("A Hugging Face name or folder, a SentencePiece model or a tiktoken file.")
    ] = None
    tokenizer_revision: Annotated[str | None, _job("The branch, tag or commit of a Hugging Face tokenizer.")] = None
    tiktoken_encoding: Annotated[
        str | None, _job("llama3, r50k_base, cl100k_base or o200k_base. Default: known by the number of ranks.")
    ] = None
    engine: Annotated[Engine, _job("auto uses a fast, audited tokenizer engine where one agrees.")] = Engine.AUTO
    max_bad_records: Annotated[int, Field(ge=0), _job("How many bad records may go to the rejects file.")] = 0
    append: Annotated[bool, _job("Add only the new input files, as a new snapshot.")] = False
    workers: Annotated[int | None, Field(ge=1), _job("Worker processes. Default: the machine's cores.")] = None

    task: Annotated[Task, _about("What the rows are for.", "rows")] = Task.PRETRAIN
    max_target_length: Annotated[int, Field(ge=1, le=1 << 24), _about("Tokens in a row.", "rows")]
    packing: Annotated[Packing, _about("How segments share rows. DPO pairs never do.", "rows")] = Packing.BEST_FIT
    max_segments_per_seq: Annotated[int | None, Field(ge=1), _about("The most segments in a row.", "rows")] = None
    use_truncation: Annotated[bool, _pretrain("Cut long documents at one row, where the default chunks them.")] = False
    add_bos: Annotated[
        bool | None, _about("Start plain text with BOS. Default: as the tokenizer does.", "rows", rows=False)
    ] = None
    add_eos: Annotated[bool | None, _about("End plain text with EOS. Default: on.", "rows", rows=False)] = None
    bos_every_chunk: Annotated[bool, _pretrain("Start every chunk with BOS, as Gemma needs.")] = False
    holdout_fraction: Annotated[
        float, Field(ge=0, lt=1), _about("The share of records, chosen by hash, for OUTPUT/holdout.", "rows")
    ] = 0.0
    block_bytes: Annotated[
        int | None, Field(ge=1, le=1 << 29), _about("Input bytes for each shard. Default: 1 to 256 MiB.", "rows")
    ] = None

    columns: Annotated[Names, _source("The columns to read. Default: text, or recognised from the records.")] = ()
    token_columns: Annotated[Names, _pretrain("Per-token columns beside token ids, each NAME or NAME:DTYPE.")] = ()
    format: Annotated[Format | None, _source("The files' format, where their names do not tell.")] = None
    encoding: Annotated[str, _source("The encoding of JSON, CSV and text files.")] = "utf-8"
    text_unit: Annotated[TextUnit, _source("What one document of a text file is.")] = TextUnit.FILE
    header: Annotated[Names, _source("Column names for CSV or TSV files that have no header row.")] = ()
    csv_quotes: Annotated[bool, _source("Whether double quotes enclose CSV and TSV cells.")] = True
    split: Annotated[str, _source("The split of a TFDS or Hugging Face dataset.", rows=False)] = "train"
    dataset_config: Annotated[str | None, _source("The config of a Hugging Face dataset.", rows=False)] = None
    dataset_revision: Annotated[str | None, _source("The revision of a Hugging Face dataset.", rows=False)] = None
    data_dir: Annotated[Location | None, _source("Where tfds:NAME is looked up.", rows=False)] = None
    max_record_bytes: Annotated[int, Field(ge=1), _source("The limit on a record's size.", rows=False)] = 128 << 20
    max_nesting: Annotated[int, Field(ge=1, le=250), _source("The limit on a column's nesting.", rows=False)] = 64

    chat_template: Annotated[
        Location | None, _chat("A Jinja file, or none for plain text. Default: the tokenizer's.", rows=False)
    ] = None
    template_args: Annotated[Arguments, _chat('Variables for the template: {"enable_thinking": false}.')] = {}
    template_date: Annotated[datetime.date, _chat("The template's today.")] = datetime.date(2025, 1, 1)
    trust_content: Annotated[bool, _chat("Let special tokens spelled in messages become those tokens.")] = False
    prompt_template: Annotated[str | None, _chat("Makes the prompt from columns: 'Solve: {question}'.")] = None
    completion_template: Annotated[
        str | None, _chat("Makes the completion from columns, {reasoning} and {answer}.", (Task.SFT, Task.PROMPTS))
    ] = None
    reasoning_separator: Annotated[
        str | None, _chat("Splits a completion into reasoning and answer: ####.", (Task.SFT, Task.PROMPTS))
    ] = None
    formatter: Annotated[str | None, _about("module:function, which maps each record to a new one.", "chats")] = None
    formatter_args: Annotated[Arguments, _about("Keyword arguments for the formatter, as JSON.", "chats")] = {}
    train_on: Annotated[TrainOn, _chat("Which tokens are trained.", (Task.SFT,))] = TrainOn.ASSISTANT
    expand_turns: Annotated[bool, _chat("Make one example for each assistant turn.", (Task.SFT,))] = False
    overlong: Annotated[Overlong, _chat("What becomes of a chat or answer that is too long.", (Task.SFT, Task.DPO))] = (
        Overlong.WHOLE_TURNS
    )
    max_prompt_length: Annotated[
        int | None, Field(ge=1), _chat("Default: half the row for dpo, all but a token for prompts.", _CHAT_TASKS[1:])
    ] = None

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError("\n".join(_explain(problem) for problem in error.errors())) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a YAML recipe, local or remote. Keyword arguments override its keys."""
        from shard_format import storage  # not at the top: --help needs this module, and not fsspec

        try:
            settings = yaml.safe_load(storage.read(storage.locate(path))) or {}
        except (OSError, yaml.YAMLError) as error:
            raise UsageError(f"Cannot read the recipe {path}: {error}") from None
        if not isinstance(settings, dict):
            raise UsageError(f"The recipe {path} must be a YAML mapping of settings to values.")
        return cls(**{str(key).replace("-", "_"): value for key, value in settings.items()} | overrides)

    @property
    def prompt_length(self) -> int | None:
        defaults = {Task.DPO: self.max_target_length // 2, Task.PROMPTS: self.max_target_length - 1}
        return self.max_prompt_length or defaults.get(self.task)

    def row_settings(self) -> dict[str, Any]:
        """The settings that change rows. Defaults are left out, so that a new setting keeps old fingerprints."""
        changed = self.model_dump(mode="json", exclude_defaults=True)
        return {name: value for name, value in changed.items() if about(name)["rows"]}

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError("Python knows no such text encoding") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @field_validator("format")
    @classmethod
    def _one_json(cls, name: Format | None) -> Format | None:
        return Format.JSON if name is Format.JSONL else name  # the content tells the two apart

    @model_validator(mode="after")
    def _possible(self) -> Self:
        for name in self.model_dump(exclude_defaults=True):
            if self.task not in (tasks := about(name)["tasks"]):
                raise ValueError(f"{flag(name)} applies to --task {' or '.join(tasks)}, not {self.task}.")
        length, concat = self.max_target_length, self.packing is Packing.CONCAT
        conflicts = {
            f"--packing concat would split {self.task} examples across rows. Use best_fit, first_fit or none.": (
                concat and self.task is not Task.PRETRAIN
            ),
            "--packing concat cuts anywhere, so it cannot keep --bos-every-chunk. Use best_fit.": (
                concat and self.bos_every_chunk
            ),
            "--bos-every-chunk contradicts --no-add-bos.": self.bos_every_chunk and self.add_bos is False,
            f"--max-target-length {length} leaves no room for this task.": (
                length < 2 and (self.bos_every_chunk or self.task is not Task.PRETRAIN)
            ),
            f"--max-prompt-length {self.max_prompt_length} leaves no room in --max-target-length {length}.": (
                (self.max_prompt_length or 0) > length - (self.task is Task.DPO)
            ),
            "--expand-turns trains one turn an example, so --train-on must stay assistant.": (
                self.expand_turns and self.train_on is not TrainOn.ASSISTANT
            ),
            "--formatter-args needs --formatter.": bool(self.formatter_args) and not self.formatter,
        }
        for message, found in conflicts.items():
            if found:
                raise ValueError(message)
        return self


def about(name: str) -> Any:
    """A field's section, whether it changes rows, and the tasks that it applies to."""
    return Recipe.model_fields[name].json_schema_extra


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _explain(problem: Any) -> str:
    cause = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(cause)
    name = problem["loc"][0]
    if isinstance(problem.get("ctx", {}).get("error"), UsageError):  # the value is not to be shown
        return f"{flag(name)}: {cause}"
    if problem["type"] == "missing":
        return f"{flag(name)} is required, as a flag or as `{name}` in the recipe."
    if problem["type"] == "extra_forbidden":
        hint = "".join(f" Did you mean `{near}`?" for near in difflib.get_close_matches(name, Recipe.model_fields, 1))
        return f"The recipe has no key `{name}`.{hint} The keys are: {', '.join(Recipe.model_fields)}."
    return f"{flag(name)} cannot be {problem['input']!r}: {cause[0].lower()}{cause[1:]}."
