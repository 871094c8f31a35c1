"""The form in which one template needs its messages. It is learned by rendering probes, never from a model's name."""

import json
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

from beam_jobs.chat.messages import ASSISTANT, REASONING, Message, checked_json, from_json_text
from beam_jobs.chat.rendering import Template
from beam_jobs.sources.reading import BadRecord

QUESTION, ANSWER, RESULT, RULE = "Qqzquestion", "Qqzanswer", "Qqzresult", "Qqzrule"
_NAME, _KEY, _VALUE, _PURPOSE = "qqzname", "qqzkey", "Qqzvalue", "Qqzpurpose"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": [_KEY]}
TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _PURPOSE, "parameters": _PARAMETERS}}]
_NO_CONTENT: tuple[Message, ...] = ({"content": ""}, {"content": None}, {})
USER_TURN: Message = {"role": "user", "content": QUESTION}
ANSWER_TURN: Message = {"role": ASSISTANT, "content": ANSWER}
RESULT_TURN: Message = {"role": "tool", "content": RESULT}


def call_turn(arguments: Any = None) -> Message:
    function = {"name": _NAME, "arguments": arguments or {_KEY: _VALUE}}
    return {"role": ASSISTANT, "content": "", "tool_calls": [{"type": "function", "function": function}]}


@dataclass(frozen=True)
class Dialect:
    typed_parts: bool = False
    arguments: str = "object"  # or "text", or "either"
    no_content: Message = field(default_factory=lambda: {"content": ""})  # for a tool call with no words
    call_ids: bool = False
    reasoning_keys: tuple[str, ...] = (REASONING, "thinking")  # the two that transformers sets
    shows_tools: bool = True

    @classmethod
    def learn(cls, template: Template) -> Self:
        def text(dialect: Self, *turns: Message) -> str:
            try:
                tools = TOOLS if any("tool_calls" in turn for turn in turns) else None
                return template.render(dialect.spoken([USER_TURN, *turns]), tools).text
            except BadRecord:
                return ""

        dialect = cls()
        if ANSWER not in text(dialect, ANSWER_TURN):
            dialect = cls(typed_parts=True)
        thinking = ANSWER_TURN | {REASONING: RULE}
        other = replace(dialect, reasoning_keys=(*dialect.reasoning_keys, "reasoning"))
        if RULE not in text(dialect, thinking) and RULE in text(other, thinking):
            dialect = other
        for ids, no_content, arguments in product((False, True), _NO_CONTENT, ("object", "text")):
            trial = replace(dialect, call_ids=ids, no_content=no_content, arguments=arguments)
            shown = text(trial, call_turn(), RESULT_TURN, ANSWER_TURN) or (text(trial, call_turn()) if ids else "")
            if _VALUE in shown and f"{{'{_KEY}'" not in shown and f'\\"{_KEY}' not in shown:  # Python's, or twice JSON
                alike = text(replace(trial, arguments="text"), call_turn()) == text(trial, call_turn())
                dialect = replace(trial, arguments="either") if alike and arguments == "object" else trial
                break
        return replace(dialect, shows_tools=_PURPOSE in text(dialect, call_turn()))

    def parsed(self, message: Message) -> Message:
        """With arguments as objects, if they must be. It comes before all else, as JSON's escapes can spell markers."""
        if self.arguments != "object" or "tool_calls" not in message:
            return message
        name, calls = "a tool call's arguments", []
        for call in message["tool_calls"]:
            arguments = checked_json(from_json_text(call["function"]["arguments"], name), name)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def spoken(self, messages: list[Message]) -> list[Message]:
        """New messages, in this form."""
        result = []
        unanswered: list[dict[str, Any]] = []
        for number, message in enumerate(messages):
            message = dict(message)
            if REASONING in message:
                message |= dict.fromkeys(self.reasoning_keys, message[REASONING])
            if self.typed_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "tool_calls" in message:
                message["tool_calls"] = [self._call(c, number * 100 + n) for n, c in enumerate(message["tool_calls"])]
                unanswered = list(message["tool_calls"])
                if not message["content"]:
                    del message["content"]
                    message |= self.no_content
            elif message["role"] == "tool" and self.call_ids and unanswered:
                message.setdefault("tool_call_id", unanswered.pop(0)["id"])
            result.append(message)
        return result

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.arguments == "text" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
        return {"id": f"call{number:05d}"} | call if self.call_ids else call
