"""A chat as text, with the place of each assistant turn in it."""

import datetime
import json
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.json_fields import without_keys
from beam_jobs.chat.messages import (
    ASSISTANT,
    LOSS_KEYS,
    OWN_TOOL_KEYS,
    PART_LENGTHS,
    REASONING,
    SETTING_ROLES,
    Chat,
    Message,
    given_parts,
    images_of,
)
from beam_jobs.chat.records.image_marks import check_marks
from beam_jobs.chat.records.tracked_record import is_empty
from beam_jobs.chat.templates.dialect import (
    PART_TEXTS,
    ArgumentForm,
    Dialect,
    learn_dialect,
    with_images_shown,
    with_inline_reasoning,
    with_parsed_arguments,
)
from beam_jobs.chat.templates.left_out import find_left_out
from beam_jobs.chat.templates.markers import IMAGE_SLOT, Markers
from beam_jobs.chat.templates.probes import DOCUMENTS, EXCHANGE, Prober
from beam_jobs.chat.templates.rendering import Render, Span, Template
from beam_jobs.chat.templates.turns import TurnFinder
from beam_jobs.input_images import InputImage
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.images.policy import MARK
from shard_format.reasons import Drop, LeftOut, Rejection
from shard_format.rows.payloads.images import IMAGES
from shard_format.saved_tokenizer import CHAT_TEMPLATE, TOOL_TEMPLATE
from shard_format.tally import Group, Tally

_TOOL_DEFINITIONS = -1  # their place among the message numbers
_KEYS_READ_BY_US = {
    *("role", "content", "tool_calls", "function_calls", "is_demo", REASONING, PART_LENGTHS, PART_TEXTS),
    *OWN_TOOL_KEYS,
    *LOSS_KEYS,
}
_SETTING_TEXT = {LeftOut.SYSTEM_TEXT, LeftOut.DEVELOPER_TEXT}
_LONGEST_OPTION = 24  # a longer string in a variable is free text


@dataclass(frozen=True)
class TemplateSettings:
    template_args: dict[str, Any]
    template_date: datetime.date
    rewrites: bool = True  # what a template would leave out or repeat. 0.2 did not.
    placeholder: str | None = None  # what a template writes for an image, if the job takes them


@dataclass(frozen=True)
class Formatted:
    text: str  # with placeholders where content spelled a marker
    turns: dict[int, list[Span]]  # by message number
    is_plain: bool = False  # no template made it, so BOS and EOS are still to be added
    left_out: dict[int, LeftOut] = field(default_factory=dict)  # by message number
    unused: set[tuple[Group, str]] = field(default_factory=set)  # variables and keys that nothing read
    is_rewritten: bool = False  # the messages as they are would give another text
    trained: frozenset[int] = frozenset()  # the answers that a task trains in this text, by their numbers
    images: tuple[InputImage, ...] = ()  # one for each placeholder


@dataclass(frozen=True)
class _Learned:
    dialect: Dialect
    turns: TurnFinder
    sample: str  # a render of a short chat


class ChatFormatter:
    """Renders chats with a tokenizer's templates. Each is loaded and learned when a chat first needs it."""

    def __init__(self, saved: SavedTokenizer, markers: Markers, settings: TemplateSettings) -> None:
        self._saved = saved
        self._markers = markers
        self._settings = settings
        self._template = cache(self._load)
        self._learned = lru_cache(maxsize=256)(self._learn)
        self._names = [name for name in (CHAT_TEMPLATE, TOOL_TEMPLATE) if saved.template(name)]
        self.has_template = CHAT_TEMPLATE in self._names

    def check(self, first: Chat | None, remarks: Tally) -> None:
        """Refuses a template that serves no chat, and notes what it will not use or the tokenizer lacks."""
        read = {variable for name in self._names for variable in self._template(name).names}
        for variable in self._settings.template_args.keys() - read:
            remarks.mark(Group.UNUSED_SETTING, f"`{variable}` of --template-args")
        if not self.has_template:
            return
        chats = [first or Chat([]), Chat([], tools=[{}]), Chat([], variables={"documents": []})]
        problems = []
        for learned in map(self._learned_for, chats):  # it may need what only some records have
            if isinstance(learned, _Learned):
                for marker in self._markers.lacking(learned.sample):
                    remarks.mark(Group.NOT_A_TOKEN, marker)
                return
            problems.append(learned)
        furthest = min(problems, key=lambda problem: problem.reason is Rejection.TEMPLATE_REFUSES)
        raise UsageError(f"The chat template cannot be used: on a plain two-turn chat, {furthest.cause}.")

    def plain(self, chat: Chat) -> Formatted:
        """Returns the prompt and then the completion, with nothing between."""
        if not chat.is_strings:
            remedy = "Give --chat-template FILE or an instruct model's tokenizer"
            raise BadRecord(Rejection.NO_TEMPLATE, "messages, tools and reasoning need one", remedy)
        chat, images = _with_slots(chat)
        texts = (self._markers.protect(_plain_text(message), self._markers.untrusted) for message in chat.messages)
        parts = [text.replace(IMAGE_SLOT, self._settings.placeholder or "") for text in texts]
        text = "".join(parts)
        turns = {}
        if chat.is_answered:
            answer_start = len(text) - len(parts[-1])
            turns[len(parts) - 1] = [(answer_start, len(text))]
        return Formatted(text, turns, is_plain=True, unused=_unused(chat, set(), {}), images=images)

    def format(self, chat: Chat, *, for_generation: bool = False) -> Formatted:
        """Renders a chat and locates its answers. `for_generation` adds the generation header, and locates none."""
        if not self.has_template:
            return self.plain(chat)
        if not self._settings.placeholder:
            return self._in_any_form(chat, for_generation)
        slotted, images = _with_slots(chat)
        formatted = self._in_any_form(slotted, for_generation)
        if any(map(given_parts, chat.messages)):
            formatted = self._part_by_part(_with_given_parts(slotted, chat), formatted, for_generation)
        if formatted.text.count(self._settings.placeholder) != len(images):
            raise Dropped(Drop.IMAGE_LEFT_OUT)
        return replace(formatted, images=images)

    def _part_by_part(self, chat: Chat, joined: Formatted, for_generation: bool) -> Formatted:
        """Some templates trim or space each part, so a processor's ids depend on how the text was divided.

        Only white space may differ from the joined text. Otherwise the template has lost a part, as Gemma 3's does in a
        system turn, or has printed the list, or trimmed parts have met and spell a marker.
        """
        try:
            divided = self._in_any_form(chat, for_generation)
        except BadRecord:
            return joined
        has_same_words = "".join(divided.text.split()) == "".join(joined.text.split())
        has_same_markers = self._markers.pattern.findall(divided.text) == self._markers.pattern.findall(joined.text)
        return divided if has_same_words and has_same_markers else joined

    def _in_any_form(self, chat: Chat, for_generation: bool) -> Formatted:
        try:
            formatted = self._format(chat, for_generation)
            if _SETTING_TEXT.isdisjoint(formatted.left_out.values()) or not self._may_join_settings(chat):
                return formatted
        except BadRecord:
            if not self._may_join_settings(chat):
                raise
        return self._with_one_system_turn(chat, for_generation)

    def _may_join_settings(self, chat: Chat) -> bool:
        roles = [message["role"] for message in chat.messages]
        return self._settings.rewrites and ("developer" in roles or roles[:2] == ["system"] * 2)

    def _with_one_system_turn(self, chat: Chat, for_generation: bool) -> Formatted:
        """Most templates know no `developer`, and many only one turn of instructions."""
        messages = [each | {"role": "system"} if each["role"] in SETTING_ROLES else each for each in chat.messages]
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        if leading:
            joined = "\n\n".join(each["content"] for each in leading if each["content"])
            messages[: len(leading)] = [leading[-1] | {"content": joined}]
        formatted = self._format(replace(chat, messages=messages), for_generation)
        shift = len(chat.messages) - len(messages)
        return replace(
            formatted,
            turns={number + shift: spans for number, spans in formatted.turns.items()},
            left_out={at + shift if at > 0 else at: what for at, what in formatted.left_out.items()},
            is_rewritten=True,
        )

    def _format(self, chat: Chat, for_generation: bool) -> Formatted:
        learned = self._learned_for(chat)
        if isinstance(learned, BadRecord):
            raise learned.with_traceback(None)
        template = self._template(self._name_for(chat))
        variables = self._markers.protect(self._variables_of(chat), self._markers.untrusted)
        unused = _unused(chat, template.keys, variables)
        dialect, given, tools = learned.dialect, chat.messages, self._markers.protect(chat.tools)
        if self._settings.rewrites:
            given = [dialect.rewritten(each, inlines_reasoning=not for_generation) for each in given]
            if tools and any(key in each for key in dialect.own_tool_keys for each in given):
                tools = None
        is_rewritten = given != chat.messages or bool(chat.tools and not tools)
        if dialect.arguments is ArgumentForm.OBJECT:  # before markers are hidden, as JSON's escapes can spell one
            given = list(map(with_parsed_arguments, given))
        messages = [self._markers.protect_message(each) for each in given]

        def render(messages: list[Message]) -> Render:
            adapted = dialect.adapt_messages(messages)
            return template.render(adapted, tools, variables, add_generation_prompt=for_generation)

        whole = render(messages)
        left_out = find_left_out(messages, whole, render)
        for number, what in left_out.items():
            is_beside_call = what is LeftOut.ASSISTANT_TEXT and "tool_calls" in messages[number]
            if is_beside_call and not dialect.shows_words_beside_call:
                left_out[number] = LeftOut.WORDS_BESIDE_CALL
        if tools and not dialect.shows_tools:
            left_out[_TOOL_DEFINITIONS] = LeftOut.TOOL_DEFINITIONS
        if for_generation:
            return Formatted(whole.text, {}, left_out=left_out, unused=unused, is_rewritten=is_rewritten)
        turns = {}
        for number, message in enumerate(messages):
            if message["role"] == ASSISTANT and left_out.get(number) is not LeftOut.TOOL_CALL:
                turns[number] = learned.turns.spans(whole, number, messages[number - 1]["role"] if number else None)
        return Formatted(whole.text, turns, left_out=left_out, unused=unused)

    def _name_for(self, chat: Chat) -> str:
        return TOOL_TEMPLATE if chat.tools and TOOL_TEMPLATE in self._names else CHAT_TEMPLATE

    def _variables_of(self, chat: Chat) -> dict[str, Any]:
        """Returns those of a record's variables that the template reads. None can replace a special token."""
        if not chat.variables:
            return {}
        names = self._template(self._name_for(chat)).names - self._saved.info.named_tokens.keys()
        return {name: value for name, value in chat.variables.items() if name in names}

    def _learned_for(self, chat: Chat) -> _Learned | BadRecord:
        """Tools and variables may change the headers. Free text in a variable is taken not to."""
        stand_ins = {}
        for name, value in self._variables_of(chat).items():
            is_free_text = isinstance(value, str) and len(value) > _LONGEST_OPTION
            stand_ins[name] = "Qqzvariable" if is_free_text else value
        if "documents" in stand_ins:
            stand_ins["documents"] = DOCUMENTS
        return self._learned(self._name_for(chat), bool(chat.tools), json.dumps(stand_ins) if stand_ins else "{}")

    def _load(self, name: str) -> Template:
        variables = self._saved.info.named_tokens | self._settings.template_args
        return Template(self._saved.template(name), variables, self._settings.template_date)

    def _learn(self, name: str, with_tools: bool, variables: str) -> _Learned | BadRecord:
        prober = Prober(self._template(name), self._markers.protect(json.loads(variables)), with_tools)
        prober = prober.with_system_turn_if_needed()
        dialect = learn_dialect(prober)
        if self._settings.placeholder:
            dialect = with_images_shown(prober, dialect, self._settings.placeholder)
        prober = replace(prober, adapt=dialect.adapt_messages)
        try:
            turns = TurnFinder(prober, self._markers, self._saved.info.named_tokens.get("eos_token"))
            return _Learned(dialect, turns, prober.render(EXCHANGE * 2).text)
        except BadRecord as bad:
            return bad


def _with_slots(chat: Chat) -> tuple[Chat, tuple[InputImage, ...]]:
    """Takes the images out. Their marks become slots, which no text can spell."""

    def slotted(message: Message) -> Message:
        check_marks(message)  # a stage may have edited it
        return without_keys(message, {IMAGES}) | {"content": message["content"].replace(MARK, IMAGE_SLOT)}

    images = tuple(image for message in chat.messages for image in images_of(message))
    return replace(chat, messages=[slotted(each) if images_of(each) else each for each in chat.messages]), images


def _with_given_parts(slotted: Chat, given: Chat) -> Chat:
    messages = []
    for message, original in zip(slotted.messages, given.messages, strict=True):
        parts = [part.replace(MARK, IMAGE_SLOT) if images_of(original) else part for part in given_parts(original)]
        messages.append(message | {PART_TEXTS: parts} if parts else message)
    return replace(slotted, messages=messages)


def _unused(chat: Chat, keys: set[str], variables: dict[str, Any]) -> set[tuple[Group, str]]:
    """Returns the chat's variables and message keys that a template with these does not read."""
    unused = {(Group.UNUSED_VARIABLE, name) for name in chat.variables.keys() - variables.keys()}
    for message in chat.messages:
        if len(message) > 2:
            filled = (key for key in message.keys() - _KEYS_READ_BY_US - keys if not is_empty(message[key]))
            unused.update((Group.UNREAD_MESSAGE_KEY, key) for key in filled)
    return unused


def _plain_text(message: Message) -> str:
    if message["role"] == "system":
        return f"{message['content']}\n\n"
    return str((with_inline_reasoning(message) if REASONING in message else message)["content"])
