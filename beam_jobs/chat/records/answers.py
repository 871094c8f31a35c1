"""What a reward function compares a sample with: a prompt's accepted answer, as plain text or a list of texts.

It is the first that the record has of: the last of --columns, a ground truth, `answer` and its like, a list in
`solution` or `targets`, and the reference completion. What comes before --reasoning-separator or `</think>` is cut.
"""

import json
from dataclasses import replace
from typing import Any

from beam_jobs.chat.messages import END_THINK, Chat, images_of
from beam_jobs.chat.records.layouts import GROUND_TRUTHS, read_chat
from beam_jobs.chat.records.message_reading import holds_messages
from beam_jobs.chat.records.shapes import ColumnSettings
from beam_jobs.chat.records.tracked_record import TrackedRecord, is_empty
from beam_jobs.columns import Record, find
from shard_format.images.policy import MARK
from shard_format.rows.payloads.kept_values import ANSWER, QUESTION

_ANSWERS = ("answer", "answers", "answers.text", "golden_answers")
_WORKED_OUT = ("solution", "targets")  # as text, these are a completion


def read_prompt(record: TrackedRecord, shapes: ColumnSettings) -> Chat:
    """Reads a prompt whose answer will be kept. A list of accepted answers is no completion, so it is left out."""
    name = _answer_column(record.columns, shapes)
    if name and isinstance(record.require(name), list):
        shapes = replace(shapes, columns=shapes.columns[:-1])
        record.columns = {key: value for key, value in record.columns.items() if key.casefold() != name.casefold()}
    return read_chat(record, shapes, needs_answer=False)


def question_and_answer(shapes: ColumnSettings, record: Record, chat: Chat) -> dict[str, Any]:
    """Returns the last user's turn, and the record's ground truth or else the words of the reference completion."""
    answer = None
    if name := _answer_column(record, shapes):
        answer = _as_answer(find(record, name), shapes.reasoning_separator)
    elif chat.is_answered:
        answer = _without_reasoning(chat.messages[-1]["content"], None)
    questions = (message for message in chat.messages if message["role"] == "user")
    asked = [each["content"].replace(MARK, "").strip() if images_of(each) else each["content"] for each in questions]
    return {QUESTION: asked[-1] if asked else None, ANSWER: answer}


def _answer_column(record: Record, shapes: ColumnSettings) -> str | None:
    """Returns the column that has the answer, unless that must be taken from the completion."""
    if shapes.columns:
        *others, last = shapes.columns
        return last if others and _is_list_of_answers(find(record, last)) else None
    for name in (*GROUND_TRUTHS, *_ANSWERS, *_WORKED_OUT):
        value = find(record, name)
        if _is_list_of_answers(value) or (name not in _WORKED_OUT and _is_an_answer(value)):
            return name
        if name in GROUND_TRUTHS and isinstance(value, list | dict) and value:
            return name
    return None


def _as_answer(value: Any, separator: str | None) -> str | list[str]:
    """An object with one value, such as `{"target": [...]}`, stands for that value. Any other becomes JSON."""
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if _is_list_of_answers(value):
        return [str(each) for each in value if _is_an_answer(each)]
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return _without_reasoning(str(value), separator)


def _without_reasoning(text: str, separator: str | None) -> str:
    for ending in filter(None, (separator, END_THINK)):
        if ending in text:
            text = text.rpartition(ending)[2].strip()
    return text


def _is_an_answer(value: Any) -> bool:
    is_plain = type(value) in (str, int, float, bool) and not holds_messages(value)
    return is_plain and not is_empty(value) and value == value


def _is_list_of_answers(value: Any) -> bool:
    """Some of them may be blank."""
    return (
        isinstance(value, list)
        and any(map(_is_an_answer, value))
        and not any(isinstance(each, list | dict) for each in value)
    )
