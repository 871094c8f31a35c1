"""Finds what a template left out of its render of a chat, such as reasoning or a system turn."""

from collections import Counter
from collections.abc import Callable

from beam_jobs.chat.messages import ASSISTANT, END_THINK, REASONING, THINK, Message
from beam_jobs.chat.templates.markers import IMAGE_SLOT
from beam_jobs.chat.templates.rendering import Render, no_span
from beam_jobs.tokenizer.reference import KEY
from shard_format.reasons import LeftOut

_TAG = f"t{KEY}"
_TEXT_OF_ROLE = {
    "system": LeftOut.SYSTEM_TEXT,
    "developer": LeftOut.DEVELOPER_TEXT,
    "user": LeftOut.USER_TEXT,
    ASSISTANT: LeftOut.ASSISTANT_TEXT,
    "tool": LeftOut.TOOL_TEXT,
}


def find_left_out(
    messages: list[Message], whole: Render, render: Callable[[list[Message]], Render]
) -> dict[int, LeftOut]:
    """Returns what is absent from `whole`, by message number. It renders again only if some content is out of place."""
    left_out = {}
    out_of_place = set()
    for number, message in enumerate(messages):
        own_text = whole.text_of(number)
        content = message["content"]
        if message["role"] == ASSISTANT:
            inline, _, content = content.rpartition(END_THINK)
            thoughts = (message.get(REASONING, ""), inline.rpartition(THINK)[2])
            if any(thought.strip() not in own_text for thought in thoughts):
                left_out[number] = LeftOut.REASONING
            if "tool_calls" in message and _lacks_a_call(message, own_text):
                left_out[number] = LeftOut.TOOL_CALL
                continue
        elif number == 0 and not whole.runs[0]:  # a system turn is often written before the loop
            own_text = whole.text_before_messages()
        if any(piece.strip() not in own_text for piece in content.split(IMAGE_SLOT)):
            out_of_place.add(number)
    return _follow_tags(messages, out_of_place, render) | left_out if out_of_place else left_out


def _lacks_a_call(message: Message, text: str) -> bool:
    """Returns whether a tool's name stands less often than it is called, not counting the turn's own words."""
    for words in (message["content"], message.get(REASONING, "")):
        text = text.replace(words.strip(), "", 1)
    names = Counter(call["function"]["name"] for call in message["tool_calls"])
    return any(text.count(name) < count for name, count in names.items())


def _follow_tags(
    messages: list[Message], numbers: set[int], render: Callable[[list[Message]], Render]
) -> dict[int, LeftOut]:
    """Renders with a tag in each of these messages, and returns those whose tag is nowhere.

    Raises `BadRecord` if another role's text went into an assistant's turn, where it would be trained.
    """
    with_tags = list(messages)
    for number in numbers:
        with_tags[number] = messages[number] | {"content": f"{messages[number]['content']} {_TAG}{number}{_TAG}"}
    tagged = render(with_tags)
    roles = [message["role"] for message in messages]
    answers = "".join(tagged.text_of(number) for number, role in enumerate(roles) if role == ASSISTANT)
    for number in _tags_in(answers):
        if roles[number] != ASSISTANT:
            raise no_span(f"the template writes a {roles[number]} turn inside it")
    return {number: _TEXT_OF_ROLE[roles[number]] for number in numbers - _tags_in(tagged.text)}


def _tags_in(text: str) -> set[int]:
    between_tags = text.split(_TAG)[1::2]
    return {int(number) for number in between_tags if number.isdigit()}
