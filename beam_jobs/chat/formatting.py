"""A chat as text, with the place of each assistant turn in it."""

from collections import Counter
from dataclasses import dataclass, field

from beam_jobs.chat.dialect import Dialect
from beam_jobs.chat.markers import Markers
from beam_jobs.chat.messages import ASSISTANT, REASONING, Message
from beam_jobs.chat.rendering import Render, Span, Template
from beam_jobs.chat.shapes import Chat
from beam_jobs.chat.turns import Turns, no_span
from beam_jobs.recipe import Recipe
from beam_jobs.sources.reading import BadRecord
from beam_jobs.tokenizer.reference import KEY
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.tokenizer_files import CHAT_TEMPLATE, TOOL_TEMPLATE

LEFT_OUT = "the template left out "
LEFT_OUT_CALLS = LEFT_OUT + "a tool call"


@dataclass(frozen=True)
class Formatted:
    text: str  # with placeholders where content spelled a marker
    turns: dict[int, list[Span]]  # by message number
    is_plain: bool = False  # no template made it, so BOS and EOS are still to be added
    left_out: dict[int, str] = field(default_factory=dict)  # by message number; -1 is the tool definitions


@dataclass(frozen=True)
class _Style:
    template: Template
    dialect: Dialect
    turns: Turns


class Formatter:
    """Raises `UsageError` when it is built from a template whose turns cannot be located."""

    def __init__(self, recipe: Recipe, saved: SavedTokenizer, markers: Markers) -> None:
        self._markers = markers
        named = saved.info.named_tokens
        self._styles = {}
        for name in (CHAT_TEMPLATE, TOOL_TEMPLATE):
            if source := saved.template(name):
                template = Template(source, named | recipe.template_args, recipe.template_date)
                dialect = Dialect.learn(template)
                self._styles[name] = _Style(
                    template, dialect, Turns(template, dialect, markers, named.get("eos_token"))
                )

    @property
    def has_template(self) -> bool:
        return CHAT_TEMPLATE in self._styles

    def plain(self, chat: Chat) -> Formatted:
        """The prompt and then the completion, with nothing between."""
        if not chat.is_strings:
            remedy = "Give --chat-template FILE or an instruct model's tokenizer"
            raise BadRecord("there is no chat template", "messages, tools and reasoning need one", remedy)
        parts = [self._markers.protect(message["content"], self._markers.pattern) for message in chat.messages]
        text = "".join(parts)
        is_answered = chat.messages[-1]["role"] == ASSISTANT
        turns = {len(parts) - 1: [(len(text) - len(parts[-1]), len(text))]} if is_answered else {}
        return Formatted(text, turns, is_plain=True)

    def format(self, chat: Chat, *, for_generation: bool = False) -> Formatted:
        if not self.has_template:
            return self.plain(chat)
        style = (chat.tools and self._styles.get(TOOL_TEMPLATE)) or self._styles[CHAT_TEMPLATE]
        messages = [self._markers.protect_message(style.dialect.parsed(message)) for message in chat.messages]
        tools = self._markers.protect(chat.tools)

        def render(messages: list[Message]) -> Render:
            return style.template.render(style.dialect.spoken(messages), tools, add_generation_prompt=for_generation)

        whole = render(messages)
        left_out, unseen = _missing(messages, whole)
        if unseen:  # one more render, with a tag in each, shows whether they were dropped, and where they went
            tagged = render(
                [m | {"content": m["content"] + _tag(n)} if n in unseen else m for n, m in enumerate(messages)]
            )
            left_out |= _follow_tags(messages, tagged, unseen)
        if tools and not style.dialect.shows_tools:
            left_out[-1] = LEFT_OUT + "the tool definitions"
        roles = [None, *(message["role"] for message in messages)]
        answers = [] if for_generation else [n for n, role in enumerate(roles[1:]) if role == ASSISTANT]
        turns = {n: style.turns.spans(whole, n, roles[n]) for n in answers if left_out.get(n) != LEFT_OUT_CALLS}
        return Formatted(whole.text, turns, left_out=left_out)


def _missing(messages: list[Message], render: Render) -> tuple[dict[int, str], set[int]]:
    """What is surely absent from the render, and the messages whose content is not where it should be."""
    left_out, unseen = {}, set()
    for number, (message, runs) in enumerate(zip(messages, render.runs, strict=True)):
        own = "".join([render.text[start:stop] for start, stop in runs])
        content = message["content"]
        if message["role"] == ASSISTANT:
            inline, _, content = content.rpartition("</think>")
            if any(part.strip() not in own for part in (message.get(REASONING, ""), inline.rpartition("<think>")[2])):
                left_out[number] = LEFT_OUT + "reasoning"
            if "tool_calls" in message and _lacks_a_call(message, own):
                left_out[number] = LEFT_OUT_CALLS
        elif number == 0 and not runs:  # a system turn is often written before the loop
            own = render.text[: next((later[0][0] for later in render.runs if later), 0)]
        if content.strip() not in own and left_out.get(number) != LEFT_OUT_CALLS:
            unseen.add(number)
    return left_out, unseen


def _lacks_a_call(message: Message, text: str) -> bool:
    """A name must stand once for each call, beside where the turn's own words mention it."""
    for words in (message["content"], message.get(REASONING, "")):
        text = text.replace(words.strip(), "", 1)
    names = Counter(call["function"]["name"] for call in message["tool_calls"])
    return any(text.count(name) < count for name, count in names.items())


def _tag(number: int) -> str:
    return f" t{KEY}{number}t{KEY}"


def _follow_tags(messages: list[Message], tagged: Render, unseen: set[int]) -> dict[int, str]:
    def tags_in(text: str) -> set[int]:
        return {int(number) for number in text.split(f"t{KEY}")[1::2] if number.isdigit()}

    answers = [runs for message, runs in zip(messages, tagged.runs, strict=True) if message["role"] == ASSISTANT]
    in_answers = tags_in("".join(tagged.text[start:stop] for runs in answers for start, stop in runs))
    if leaked := [messages[number]["role"] for number in in_answers if messages[number]["role"] != ASSISTANT]:
        raise no_span(f"the template writes a {leaked[0]} turn inside it")
    return {n: f"{LEFT_OUT}the text of a turn ({messages[n]['role']})" for n in unseen - tags_in(tagged.text)}
