"""Reads a chat, a prompt or a completion from named columns."""

import re
from dataclasses import dataclass
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, REASONING, Chat
from beam_jobs.chat.records.image_values import image_columns
from beam_jobs.chat.records.message_reading import holds_messages, read_messages
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.columns import as_text, has, missing
from shard_format.reasons import Rejection
from shard_format.tally import Group

# The usual names of columns.
CONVERSATIONS = ("messages", "conversations", "conversation")
PAIR_PROMPTS = ("prompt", *CONVERSATIONS, "question", "instruction", "input")
PROMPTS = (*PAIR_PROMPTS, "query", "problem", "inputs")
PAIR_SIDES = ("chosen", "rejected")
_FIELD = re.compile(r"\{([^{}\n]+)\}")
_NAME = re.compile(r"[^\W\d][\w.]*")
_WORDS = re.compile(r"[^\W\d][\w. -]*")


@dataclass(frozen=True)
class ColumnSettings:
    """The user's own say in how a record is read."""

    columns: tuple[str, ...]
    prompt_template: str | None
    completion_template: str | None
    reasoning_separator: str | None
    system: str | None

    @property
    def wanted_columns(self) -> tuple[str, ...]:
        """The columns by which a file's header row can be recognised."""
        return self.columns or (*PROMPTS, *PAIR_SIDES, *_FIELD.findall(self.prompt_template or ""))

    @property
    def has_templates(self) -> bool:
        return bool(self.prompt_template or self.completion_template)

    @property
    def template_fields(self) -> list[str]:
        return _FIELD.findall(f"{self.prompt_template or ''}\n{self.completion_template or ''}")

    def chat(self, record: TrackedRecord, names: tuple[str, ...], *, needs_answer: bool) -> Chat:
        """Reads the columns as --columns names them. Without `needs_answer`, a prompt alone will do."""
        if len(names) == 1 and not self.has_templates and needs_answer:  # only a list of messages can hold both
            value = record.require(names[0])
            if isinstance(value, str) and not value.lstrip().startswith("["):
                remedy = "To train on whole texts, use --task pretrain"
                raise BadRecord(Rejection.NOT_MESSAGES, f"`{names[0]}` is text", remedy)
            return Chat(read_messages(value, names[0], record))
        completion_name = names[-1] if len(names) > 1 else ""
        chat = self.prompt(record, names[:-1] or names)
        if needs_answer or completion_name or self.completion_template:
            return followed_by(chat, self.completion(record, completion_name))
        return chat

    def prompt(self, record: TrackedRecord, names: tuple[str, ...]) -> Chat:
        """Returns the prompt: the filled template, one column's messages, or the columns' texts as a user's turn."""
        if self.prompt_template:
            return _one_turn("user", _fill(self.prompt_template, record))
        if record.image_folders:  # --columns may name the images too
            of_images = {str(name).casefold() for name in image_columns(record.columns)}
            if not (names := tuple(name for name in names if name.casefold() not in of_images)):
                return _one_turn("user", "")
        value = record.require(names[0])
        if names[0] in CONVERSATIONS or holds_messages(value):
            return Chat(read_messages(value, names[0], record))
        for name in names:
            if not has(record.columns, name):
                raise missing(f"no `{name}`", record.columns)
        if names == ("instruction",):  # Alpaca's two columns
            names = ("instruction", "input")
        values = {name: record.take(name) for name in names}
        texts = [_number_or_text(value, name) for name, value in values.items() if value is not None]
        return _one_turn("user", "\n\n".join(texts))

    def completion(self, record: TrackedRecord, name: str) -> Chat:
        """Returns the answer: the filled template, a column's messages, or its text, perhaps split into reasoning."""
        template, separator = self.completion_template, self.reasoning_separator
        if template and not separator:
            return _one_turn(ASSISTANT, _fill(template, record))
        value = record.require(name or "completion")
        if holds_messages(value):
            return Chat(read_messages(value, name, record))
        text = _number_or_text(value, name)
        if not separator:
            return _one_turn(ASSISTANT, text)
        if separator not in text:
            raise BadRecord(Rejection.NO_REASONING_SEPARATOR, f"no {separator!r} in `{name}`")
        reasoning, _, answer = (part.strip() for part in text.rpartition(separator))
        if template:
            return _one_turn(ASSISTANT, _fill(template, record, reasoning=reasoning, answer=answer))
        return Chat([{"role": ASSISTANT, "content": answer, REASONING: reasoning}])


def followed_by(prompt: Chat, completion: Chat) -> Chat:
    """Joins a prompt and its completion. Assistant turns in the prompt are context, and get no loss."""
    context = [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in prompt.messages]
    return Chat(context + completion.messages, is_strings=prompt.is_strings and completion.is_strings)


def _one_turn(role: str, text: str) -> Chat:
    return Chat([{"role": role, "content": text}], is_strings=True)


def _number_or_text(value: Any, name: str) -> str:
    return str(value) if type(value) in (int, float) else as_text(value, name)


def _fill(template: str, record: TrackedRecord, **given: str) -> str:
    """Replaces each `{column}`, once. Other braces, and braces in the data, stay text."""

    def value_of(field: re.Match[str]) -> str:
        name = field[1]
        if name in given:
            return given[name]
        if _NAME.fullmatch(name) or has(record.columns, name):
            return _number_or_text(record.require(name), name)
        if _WORDS.fullmatch(name):
            record.leave(Group.UNFILLED_FIELD, field[0])
        return field[0]

    return _FIELD.sub(value_of, template)
