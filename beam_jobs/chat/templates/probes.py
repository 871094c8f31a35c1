"""The made-up chats from which a template's habits are learned. Each word is one that no template writes itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, Message
from beam_jobs.chat.templates.rendering import Render, Template, no_span

QUESTION = "Qqzquestion"
ANSWER = "Qqzanswer"
RESULT = "Qqzresult"
RULE = "Qqzrule"
THOUGHT = "Qqzthought"
ARGUMENT_KEY = "qqzkey"
ARGUMENT_VALUE = "Qqzvalue"
TOOL_PURPOSE = "Qqzpurpose"
_TOOL_NAME = "qqzname"

USER_TURN: Message = {"role": "user", "content": QUESTION}
ANSWER_TURN: Message = {"role": ASSISTANT, "content": ANSWER}
RESULT_TURN: Message = {"role": "tool", "content": RESULT}
SYSTEM_TURN: Message = {"role": "system", "content": RULE}
CALL_TURN: Message = {
    "role": ASSISTANT,
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": _TOOL_NAME, "arguments": {ARGUMENT_KEY: ARGUMENT_VALUE}}}],
}
EXCHANGE = [USER_TURN, ANSWER_TURN]
DOCUMENTS = [{"title": "Qqztitle", "text": "Qqztext"}]

_PARAMETERS = {
    "type": "object",
    "properties": {ARGUMENT_KEY: {"type": "string", "description": "A key."}},
    "required": [ARGUMENT_KEY],
}
TOOLS = [{"type": "function", "function": {"name": _TOOL_NAME, "description": TOOL_PURPOSE, "parameters": _PARAMETERS}}]


class Iteration(NamedTuple):
    """A render, cut around what the template's loop writes for one answer. A tool call has no words: all is `lead`."""

    before: str
    lead: str  # what the iteration writes before the answer's words
    tail: str  # and after them
    after: str


@dataclass(frozen=True)
class Prober:
    """Renders probes as the chats that it stands for will be: with tools or without, and with their variables."""

    template: Template
    variables: dict[str, Any]
    with_tools: bool
    needs_system_turn: bool = False
    adapt: Callable[[list[Message]], list[Message]] = list  # to the template's dialect

    def with_system_turn_if_needed(self) -> Self:
        is_needed = self.text([USER_TURN]) is None and self.text([SYSTEM_TURN, USER_TURN]) is not None
        return replace(self, needs_system_turn=is_needed)

    def render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> Render:
        """Raises `BadRecord` if the template refuses the probe."""
        before = [SYSTEM_TURN] if self.needs_system_turn and messages[:1] != [SYSTEM_TURN] else []
        tools = TOOLS if self.with_tools or any("tool_calls" in message for message in messages) else None
        adapted = self.adapt(before + messages)
        render = self.template.render(adapted, tools, self.variables, add_generation_prompt=add_generation_prompt)
        return Render(render.text, render.runs[len(before) :])

    def text(self, messages: list[Message]) -> str | None:
        """Returns the render's text, or None if the template refuses the probe."""
        try:
            return self.render(messages).text
        except BadRecord:
            return None

    def answer(self, before: list[Message], after: list[Message], turn: Message = ANSWER_TURN) -> Iteration:
        """Renders an assistant's turn between others, and returns the first iteration that writes it."""
        render = self.render([*before, turn, *after])
        runs = render.visible_runs(len(before))
        texts = [render.text[start:stop] for start, stop in runs]
        if not runs or (turn["content"] and ANSWER not in texts[-1]):
            raise no_span("the template does not write it in a loop over the messages")
        if any(word in texts[0] for word in (QUESTION, RULE, RESULT)):
            raise no_span("the template writes other turns in the same step")
        lead, _, tail = texts[0].partition(ANSWER)
        start, stop = runs[0]
        return Iteration(render.text[:start], lead, tail, render.text[stop:])
