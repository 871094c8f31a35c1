"""The made-up chats from which a template's habits are learned. Each word is one that no template writes itself."""

from collections.abc import Callable
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, Message
from beam_jobs.chat.templates.rendering import Render, Template

Adapt = Callable[[list[Message]], list[Message]]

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


class Prober:
    """Renders probes as the chats that it stands for will be: with tools or without, and with their variables."""

    def __init__(self, template: Template, variables: dict[str, Any], *, with_tools: bool) -> None:
        self.template = template
        self._variables = variables
        self._with_tools = with_tools
        self._needs_system_turn = False
        self._needs_system_turn = not self._renders([USER_TURN]) and self._renders([SYSTEM_TURN, USER_TURN])

    def render(self, messages: list[Message], adapt: Adapt, *, add_generation_prompt: bool = False) -> Render:
        """Raises `BadRecord` if the template refuses the probe."""
        before = [SYSTEM_TURN] if self._needs_system_turn and messages[:1] != [SYSTEM_TURN] else []
        tools = TOOLS if self._with_tools or any("tool_calls" in message for message in messages) else None
        render = self.template.render(
            adapt(before + messages), tools, self._variables, add_generation_prompt=add_generation_prompt
        )
        return Render(render.text, render.runs[len(before) :])

    def _renders(self, messages: list[Message]) -> bool:
        try:
            self.render(messages, list)
        except BadRecord:
            return False
        return True
