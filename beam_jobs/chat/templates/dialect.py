"""The form in which one template needs its messages. It is learned by rendering probes, never from a model's name."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from itertools import product

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import checked_json, from_json_text, without_keys
from beam_jobs.chat.messages import ASSISTANT, END_THINK, OWN_TOOL_KEYS, REASONING, THINK, Message, as_parts
from beam_jobs.chat.records.tools import Call, with_arguments, with_each_call
from beam_jobs.chat.records.written_calls import RESULT_TAG, untagged, with_calls_parsed
from beam_jobs.chat.templates import probes
from beam_jobs.chat.templates.markers import IMAGE_SLOT
from beam_jobs.chat.templates.probes import ANSWER_TURN, CALL_TURN, RESULT_TURN, Prober

PART_TEXTS = f"parts {IMAGE_SLOT}"  # a message with this key reaches the template as these parts. No data can spell it.
_EMPTY_PART = {"type": "text", "text": ""}
_NO_CONTENT: tuple[Message, ...] = ({"content": ""}, {"content": None}, {})


class ArgumentForm(Enum):
    """How a template needs a tool call's arguments."""

    OBJECT = auto()
    JSON_TEXT = auto()
    EITHER = auto()


@dataclass(frozen=True)
class Dialect:
    typed_parts: bool = False  # content is a list of {"type": "text", ...}
    arguments: ArgumentForm = ArgumentForm.OBJECT
    no_content: Message = field(default_factory=lambda: {"content": ""})  # for a tool call with no words
    call_ids: bool = False
    reasoning_keys: tuple[str, ...] = (REASONING, "thinking")  # the two that transformers sets
    shows_tools: bool = True
    needs_reasoning: bool = False  # on every answer, even if it is empty
    shows_reasoning: bool = True  # if not, it goes into the content, in <think> tags
    words_beside_reasoned_call: bool = True  # gpt-oss takes only one of the two
    shows_words_beside_call: bool = True  # Llama 3.1 does not
    parses_think_tags: bool = False  # for a template that has a place for reasoning, and does not know those tags
    needs_calls: bool = False  # before a result, so calls that are written in tags must be parsed
    result_role: str = "tool"
    tags_results: bool = False  # it writes <tool_response> itself
    own_tool_keys: tuple[str, ...] = ()  # those under which it shows a message's own tools
    placeholder: str | None = None  # an image's, for a template that has no parts for them

    def rewritten(self, message: Message, *, inlines_reasoning: bool) -> Message:
        """Returns the message itself, or what it must become for the template to show all of it, once."""
        content = message["content"]
        if message["role"] == "tool" and (self.tags_results or self.needs_calls):
            return message if (result := untagged(content)) is content else message | {"content": result}
        if message["role"] != ASSISTANT:
            return message
        if self.needs_calls and "tool_calls" not in message:
            message = with_calls_parsed(message)
        if self.parses_think_tags:
            message = _with_reasoning_apart(message)
        if not message.get(REASONING):
            return message
        if not self.shows_reasoning:
            return with_inline_reasoning(message) if inlines_reasoning else message
        if message["content"] and "tool_calls" in message and not self.words_beside_reasoned_call:
            return message | {"content": "", REASONING: f"{message[REASONING]}\n\n{message['content']}"}
        return message

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Returns new messages, in the form that the template needs."""
        adapted = []
        unanswered_calls: list[Call] = []
        for number, original in enumerate(messages):
            message = dict(original)
            if self.needs_reasoning and message["role"] == ASSISTANT:
                message.setdefault(REASONING, "")
            if REASONING in message:
                message |= dict.fromkeys(self.reasoning_keys, message[REASONING])
            if self.placeholder:
                message["content"] = message["content"].replace(IMAGE_SLOT, self.placeholder)
            parts = message.pop(PART_TEXTS, None)
            if parts and "".join(parts) == message["content"]:  # and so nothing has rewritten it
                message["content"] = [each for part in parts for each in as_parts(part, IMAGE_SLOT) or [_EMPTY_PART]]
            elif IMAGE_SLOT in message["content"]:
                message["content"] = as_parts(message["content"], IMAGE_SLOT)
            elif self.typed_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "tool_calls" in message:
                message["tool_calls"] = self._adapt_calls(message["tool_calls"], number)
                unanswered_calls = list(message["tool_calls"])
                if not message["content"]:
                    del message["content"]
                    message |= self.no_content
            elif message["role"] == "tool" and self.call_ids and unanswered_calls:
                message.setdefault("tool_call_id", unanswered_calls.pop(0)["id"])
            if message["role"] == "tool":
                message["role"] = self.result_role
            adapted.append(message)
        return adapted

    def _adapt_calls(self, calls: list[Call], message_number: int) -> list[Call]:
        adapted = []
        for place, call in enumerate(calls):
            arguments = call["function"]["arguments"]
            if self.arguments is ArgumentForm.JSON_TEXT and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            made_up_id = {"id": f"call{message_number * 100 + place:05d}"} if self.call_ids else {}
            adapted.append(made_up_id | with_arguments(call, arguments))
        return adapted


def with_inline_reasoning(message: Message) -> Message:
    content = f"{THINK}\n{message[REASONING].strip()}\n{END_THINK}\n\n{message['content']}"
    return without_keys(message, {REASONING}) | {"content": content}


def _with_reasoning_apart(message: Message) -> Message:
    content = message["content"].lstrip()
    if not content.startswith(THINK) or END_THINK not in content or REASONING in message:
        return message
    reasoning, _, answer = content.removeprefix(THINK).partition(END_THINK)
    return message | {"content": answer.lstrip()} | ({REASONING: reasoning.strip()} if reasoning.strip() else {})


def with_parsed_arguments(message: Message) -> Message:
    """Returns the message with its calls' arguments as objects, or raises `BadRecord`."""
    return with_each_call(message, _parsed)


def _parsed(call: Call) -> Call:
    what = "a tool call's arguments"
    return with_arguments(call, checked_json(from_json_text(call["function"]["arguments"], what), what))


def learn_dialect(prober: Prober) -> Dialect:
    """Tries each form on the template, and returns the first in which it shows what it was given."""
    forms = (Dialect(typed_parts=typed, needs_reasoning=needs) for needs in (False, True) for typed in (False, True))
    dialect = next((form for form in forms if probes.ANSWER in _render(prober, form, ANSWER_TURN)), Dialect())
    dialect = _learn_reasoning_key(prober, dialect)
    dialect = _learn_tool_calls(prober, dialect)
    dialect = _learn_results(prober, dialect)
    render = partial(_render, prober, dialect)
    shown_call = render(CALL_TURN)
    worded_call = CALL_TURN | {"content": probes.ANSWER}
    return replace(
        dialect,
        shows_tools=probes.TOOL_PURPOSE in shown_call,
        words_beside_reasoned_call=bool(render(worded_call | {REASONING: probes.THOUGHT}) or not shown_call),
        shows_words_beside_call=probes.ANSWER in render(worded_call),
        needs_calls=bool(render(CALL_TURN, RESULT_TURN) and not render(ANSWER_TURN, RESULT_TURN)),
        own_tool_keys=tuple(key for key in OWN_TOOL_KEYS if _shows_own_tools(prober, dialect, key)),
    )


def with_images_shown(prober: Prober, dialect: Dialect, placeholder: str) -> Dialect:
    """A template for text alone prints a list of parts, or refuses it. So it gets the placeholder as text."""
    question = probes.USER_TURN | {"content": IMAGE_SLOT + probes.QUESTION}
    text = replace(prober, adapt=dialect.adapt_messages).text([question, ANSWER_TURN]) or ""
    takes_parts = text.count(placeholder) == 1 and probes.QUESTION in text
    return dialect if takes_parts else replace(dialect, placeholder=placeholder)


def _learn_results(prober: Prober, dialect: Dialect) -> Dialect:
    """OLMo 3's thinking models know a result only by the role `environment`."""
    for role in ("tool", "environment"):
        trial = replace(dialect, result_role=role)
        before, result, _ = _render(prober, trial, CALL_TURN, RESULT_TURN, ANSWER_TURN).partition(probes.RESULT)
        if result:
            return replace(trial, tags_results=RESULT_TAG in before.rpartition(probes.QUESTION)[2])
    return dialect


def _shows_own_tools(prober: Prober, dialect: Dialect, key: str) -> bool:
    tools = json.dumps(probes.TOOLS) if key == "functions" else probes.TOOLS
    with suppress(BadRecord):
        messages = dialect.adapt_messages([probes.SYSTEM_TURN | {key: tools}, *probes.EXCHANGE])
        return probes.TOOL_PURPOSE in prober.template.render(messages).text
    return False


def _learn_reasoning_key(prober: Prober, dialect: Dialect) -> Dialect:
    """Some of Gemma 4's templates show reasoning only before a call."""
    for keys in (dialect.reasoning_keys, (*dialect.reasoning_keys, "reasoning")):
        trial = replace(dialect, reasoning_keys=keys)
        if probes.THOUGHT in _render(prober, trial, ANSWER_TURN | {REASONING: probes.THOUGHT}):
            return replace(trial, parses_think_tags=END_THINK not in prober.template.source)
    before_a_call = _render(prober, dialect, CALL_TURN | {REASONING: probes.THOUGHT})
    return replace(dialect, shows_reasoning=probes.THOUGHT in before_a_call)


def _learn_tool_calls(prober: Prober, dialect: Dialect) -> Dialect:
    forms = product((False, True), _NO_CONTENT, (ArgumentForm.OBJECT, ArgumentForm.JSON_TEXT))
    for call_ids, no_content, arguments in forms:
        trial = replace(dialect, call_ids=call_ids, no_content=no_content, arguments=arguments)
        text = _render(prober, trial, CALL_TURN, RESULT_TURN, ANSWER_TURN)
        if not text and call_ids:  # the template may allow a call, but not its result
            text = _render(prober, trial, CALL_TURN)
        if not _shows_arguments(text):
            continue
        as_text = replace(trial, arguments=ArgumentForm.JSON_TEXT)
        renders_alike = _render(prober, as_text, CALL_TURN) == _render(prober, trial, CALL_TURN)
        if arguments is ArgumentForm.OBJECT and renders_alike:
            return replace(trial, arguments=ArgumentForm.EITHER)
        return trial
    return dialect


def _shows_arguments(text: str) -> bool:
    """Returns whether a render holds the probe's arguments, and in a form that a model should learn."""
    is_python_dict = f"{{'{probes.ARGUMENT_KEY}'" in text
    is_encoded_twice = f'\\"{probes.ARGUMENT_KEY}' in text
    return probes.ARGUMENT_VALUE in text and not is_python_dict and not is_encoded_twice


def _render(prober: Prober, dialect: Dialect, *turns: Message) -> str:
    """Renders a question and then these turns. Returns "" if the template refuses them."""
    return replace(prober, adapt=dialect.adapt_messages).text([probes.USER_TURN, *turns]) or ""
