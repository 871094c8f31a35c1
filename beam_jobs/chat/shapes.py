"""Record shapes: which columns hold a chat or a preference pair."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import orjson

from beam_jobs.chat.messages import (
    ASSISTANT,
    REASONING,
    Message,
    from_json_text,
    holds_messages,
    not_supported,
    read_messages,
    read_tools,
)
from beam_jobs.recipe import Recipe, Task
from beam_jobs.sources.columns import as_text, check_nesting, find, has, missing, require
from beam_jobs.sources.reading import BadRecord, Extractor, Reading, bad_encoding
from shard_format import UsageError

_CONVERSATIONS = ("messages", "conversations", "conversation")
_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))
_PROMPTS = ("prompt", *_CONVERSATIONS, "question", "instruction", "input")
_ANSWERS = ("chosen", "rejected")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_FIELD = re.compile(r"\{([^\W\d][\w.]*)\}")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    is_strings: bool = False  # a prompt and maybe a completion, so it can also be read with no template


@dataclass(frozen=True)
class Pair:
    """Two chats that share their first `shared` messages. Strings with an implicit prompt share none."""

    chosen: Chat
    rejected: Chat
    shared: int


def reading(recipe: Recipe) -> Reading:
    known = (*_PROMPTS, *_ANSWERS, *_FIELD.findall(recipe.prompt_template or ""))
    return Reading(recipe, recipe.columns or known, only_these=False)


def extractor(recipe: Recipe, job: object) -> Extractor:
    counts = (2, 3) if recipe.task is Task.DPO else (1, 2, 3)
    if recipe.columns and len(recipe.columns) not in counts:
        forms = "[PROMPT,]CHOSEN,REJECTED" if recipe.task is Task.DPO else "MESSAGES or PROMPT,[INPUT,]COMPLETION"
        raise UsageError(f"For --task {recipe.task}, --columns is {forms}.")
    shape = _pair if recipe.task is Task.DPO else _chat

    def extract(record: dict[str, Any]) -> tuple[Chat | Pair, bytes]:
        check_nesting(record, recipe.max_nesting)
        if media := [name for name in record if str(name).lower() in _MEDIA and record[name]]:
            raise not_supported(f"the record has `{media[0]}`")
        example = shape(record, recipe)
        try:
            return example, orjson.dumps(example, default=str, option=orjson.OPT_NON_STR_KEYS)
        except TypeError as error:
            if "surrogate" in str(error):
                raise bad_encoding("a message has a bad byte or a lone surrogate") from None
            return example, ascii(example).encode()  # a number past 64 bits

    return extract


def _first(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if find(record, name) is not None), None)


def _recognise(record: dict[str, Any], recipe: Recipe) -> tuple[str, ...]:
    if name := _first(record, _CONVERSATIONS):
        return (name,)
    for prompt, completion in _EXCHANGES:
        if _first(record, (prompt,)) and _first(record, (completion,)):
            return prompt, completion
    if recipe.task is Task.PROMPTS and (name := _first(record, _PROMPTS)):
        return (name,)
    if recipe.prompt_template:
        return ("", _first(record, tuple(name for _, name in _EXCHANGES)) or "")
    shapes = ", ".join((*_CONVERSATIONS[:2], *map(" with ".join, _EXCHANGES)))
    raise missing(f"no known shape ({shapes})", record)


def _chat(record: dict[str, Any], recipe: Recipe) -> Chat:
    names = recipe.columns or _recognise(record, recipe)
    if len(names) == 1 and not recipe.prompt_template and not recipe.completion_template:
        value = require(record, names[0])
        if recipe.task is Task.SFT and isinstance(value, str) and not value.lstrip().startswith("["):
            raise BadRecord("a column is not a list of messages", f"`{names[0]}` is text")
        return _with_context(record, _prompt(record, recipe, names, is_chat=recipe.task is Task.SFT))
    prompt = _prompt(record, recipe, names[:-1] or names)
    name = names[-1] if len(names) > 1 else ""
    if not name and not recipe.completion_template and recipe.task is Task.PROMPTS:
        return _with_context(record, prompt)
    return _with_context(record, _followed_by(prompt, _completion(record, recipe, name)))


def _prompt(record: dict[str, Any], recipe: Recipe, names: tuple[str, ...], *, is_chat: bool = False) -> Chat:
    if recipe.prompt_template:
        return _said("user", _filled(recipe.prompt_template, record))
    value = require(record, names[0])
    if is_chat or names[0] in _CONVERSATIONS or holds_messages(value):
        return Chat(read_messages(value, names[0]))
    if absent := [name for name in names if not has(record, name)]:
        raise missing(f"no `{absent[0]}`", record)
    if names == ("instruction",):  # Alpaca's
        names = ("instruction", "input") if find(record, "input") is not None else names
    return _said("user", "\n\n".join(filter(None, (as_text(find(record, n) or "", n) for n in names))))


def _completion(record: dict[str, Any], recipe: Recipe, name: str) -> Chat:
    template, separator = recipe.completion_template, recipe.reasoning_separator
    if template and not separator:
        return _said(ASSISTANT, _filled(template, record))
    value = require(record, name or "completion")
    if holds_messages(value):
        return Chat(read_messages(value, name))
    text = _scalar(value, name)
    if not separator:
        return _said(ASSISTANT, text)
    reasoning, _, answer = (part.strip() for part in text.rpartition(separator))
    if separator not in text:
        raise BadRecord("a completion lacks the reasoning separator", f"no {separator!r} in `{name}`")
    if template:
        return _said(ASSISTANT, _filled(template, record | {"reasoning": reasoning, "answer": answer}))
    return Chat([{"role": ASSISTANT, "content": answer, REASONING: reasoning}])


def _pair(record: dict[str, Any], recipe: Recipe) -> Pair:
    *prompts, chosen, rejected = recipe.columns or (*filter(None, [_first(record, _PROMPTS)]), *_ANSWERS)
    answers = [_completion(record, recipe, name) for name in (chosen, rejected)]
    if not prompts and has(record, "prompt") and answers[0].is_strings:
        raise BadRecord("a column is null", "`prompt`")
    starts = {answer.messages[0]["role"] for answer in answers if answer.messages}
    # Some sets give a prompt beside answers that are whole conversations already.
    if (prompts or recipe.prompt_template) and starts <= {ASSISTANT}:
        prompt = _prompt(record, recipe, tuple(prompts))
        answers = [_followed_by(prompt, answer) for answer in answers]
    if has(record, "system"):  # even an empty one, so that all of a file's pairs take one form
        answers = [replace(answer, is_strings=False) for answer in answers]
    first, second = (_with_context(record, answer) for answer in answers)
    if not first.is_strings and not any(message["role"] == "user" for message in first.messages):
        raise missing("no prompt", record)
    same = takewhile(lambda turns: turns[0] == turns[1], zip(first.messages, second.messages, strict=False))
    return Pair(first, second, sum(1 for _ in same))


def _with_context(record: dict[str, Any], chat: Chat) -> Chat:
    """Adds what the `system`, `history` and `tools` columns hold."""
    before = []
    system = find(record, "system")
    if system and not any(message["role"] == "system" for message in chat.messages):
        before.append({"role": "system", "content": as_text(system, "system")})
    if chat.is_strings and (history := from_json_text(find(record, "history") or None, "history")):
        if not isinstance(history, list) or not all(
            isinstance(exchange, list) and len(exchange) == 2 for exchange in history
        ):
            raise BadRecord("`history` is not a list of [prompt, completion]")
        for prompt, completion in history:
            before += _said("user", as_text(prompt, "history")).messages
            before += _said(ASSISTANT, as_text(completion, "history")).messages
    tools = read_tools(find(record, "tools") or find(record, "functions"))
    is_strings = chat.is_strings and not before and not tools
    return replace(chat, messages=before + chat.messages, tools=tools, is_strings=is_strings)


def _said(role: str, text: str) -> Chat:
    return Chat([{"role": role, "content": text}], is_strings=True)


def _followed_by(prompt: Chat, completion: Chat) -> Chat:
    """Assistant turns in a prompt are context, and are not trained."""
    context = [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in prompt.messages]
    return Chat(context + completion.messages, is_strings=prompt.is_strings and completion.is_strings)


def _scalar(value: Any, name: str) -> str:
    return str(value) if type(value) in (int, float) else as_text(value, name)


def _filled(template: str, record: dict[str, Any]) -> str:
    """Only `{column}` is replaced, and only once: other braces, and braces in the data, stay text."""
    return _FIELD.sub(lambda field: _scalar(require(record, field[1]), field[1]), template)
