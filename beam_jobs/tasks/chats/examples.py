"""Chats and pairs as examples: what is hashed of them, what curation reads, and what a stage may edit."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

import orjson

from beam_jobs.bad_records import BadRecord, bad_encoding, too_large
from beam_jobs.chat.messages import ASSISTANT, END_THINK, SETTING_ROLES, Chat, Message, images_of, said_in
from beam_jobs.chat.opening import opening_question
from beam_jobs.chat.records.message_reading import read_messages
from beam_jobs.chat.records.pairs import Pair
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.columns import as_text, spelled
from beam_jobs.document import Example, Wording
from beam_jobs.input_images import InputImage
from shard_format.reasons import Rejection


class Conversation(Example):
    """A subclass has a chat or a pair as its `value`."""

    __slots__ = ()
    value: Any

    def chats(self) -> list[Chat]:
        raise NotImplementedError

    def answers(self) -> list[list[Message]]:
        """Returns the turns of each answer that sets it apart from others with the same start."""
        raise NotImplementedError

    def content(self) -> bytes:
        chats = [(chat.messages, chat.tools, chat.is_strings, chat.variables) for chat in self.chats()]
        return json.dumps(chats, sort_keys=True, default=_as_content).encode()

    def images(self) -> list[InputImage]:
        return [image for turn in self.turns() for image in images_of(turn)]

    def measured(self) -> bytes:
        """Returns the bytes that stand for it in the block's size, and under the holdout's first rule."""
        try:
            options = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
            return orjson.dumps(self.value, default=_hashed_fields, option=options)
        except TypeError as error:
            if "surrogate" in str(error):
                raise bad_encoding("a message has a bad byte or a lone surrogate") from None
            return ascii(self.value).encode()  # a number past 64 bits

    def saved(self) -> bytes | None:
        if self.images():
            return None
        saved = json.dumps(self.value, default=lambda each: vars(each) if type(each) in (Chat, Pair) else None).encode()
        return saved if restored(saved).value == self.value else None  # a template tells a tuple from a list

    def tested_text(self) -> str:
        """All that is asked about one image is on one side, and one question about many images on both."""
        if first_images := next(filter(None, map(images_of, self.turns())), None):
            return " ".join(sorted(set(map(_as_content, first_images))))
        return opening_question(self.chats())

    def second_rule_text(self, measured: str | bytes) -> str:
        """Returns the turns' words. Layouts differ in their roles, white space, system turns and reasoning."""
        messages = [message for chat in self.chats() for message in chat.messages]
        turns = [message["content"] for message in messages if message["role"] not in SETTING_ROLES]
        spoken = "".join(turn.rpartition(END_THINK)[2] for turn in turns)
        return "".join(spoken.split())

    def wording(self) -> Wording:
        turns = self.turns()
        spoken = [turn for turn in turns if turn["role"] not in SETTING_ROLES]
        text = said_in(spoken)
        setting = said_in(turn for turn in turns if turn["role"] in SETTING_ROLES)
        subject = setting if len(setting) > len(text) else ""  # as where the system turn holds a document to work on
        chat, speakers = self.chats()[0], [(turn["role"], turn.get("weight", 1)) for turn in spoken]
        return Wording(
            text,
            (subject, *map(said_in, self.answers())),
            setting,
            prompt=tuple(turn["content"] for turn in spoken if turn["role"] != ASSISTANT),
            answers=said_in(turn for turn in spoken if turn["role"] == ASSISTANT),
            form=spelled([speakers, chat.tools or None, chat.variables, *map(_as_content, self.images())]),
        )

    def edited(self, before: Example, most_bytes: int) -> "Conversation":
        """A turn that has changed in more than its words is read as a file's is."""
        for turn, old in zip(self.turns(), chain(before.turns(), repeat({})), strict=False):
            if not isinstance(turn, dict) or turn | {"content": ""} != old | {"content": ""}:
                read = read_messages([turn], "turns", TrackedRecord({}))
                if len(read) != 1:
                    raise BadRecord(Rejection.NOT_MESSAGES, "each turn must be one message")
                turn.clear()
                turn.update(read[0])
            as_text(turn.get("content"), "content")
        if len(self.measured()) > most_bytes:
            raise too_large(most_bytes)
        return self


@dataclass(slots=True)
class ChatExample(Conversation):
    value: Chat

    def chats(self) -> list[Chat]:
        return [self.value]

    def turns(self) -> list[Message]:
        return self.value.messages

    def answers(self) -> list[list[Message]]:
        return [[turn for turn in self.value.messages if turn["role"] == ASSISTANT][-1:]]

    def with_turns(self, turns: Sequence[Message]) -> "ChatExample":
        return ChatExample(replace(self.value, messages=list(turns)))

    def with_each_part(self, change: Callable[[Any], Any]) -> "ChatExample":
        chat = _with_each_part(self.value, change)
        return self if chat is self.value else ChatExample(chat)

    def editable(self) -> "ChatExample":
        return self.with_turns(copy.deepcopy(self.value.messages))

    def edited(self, before: Example, most_bytes: int) -> "ChatExample":
        """Only a prompt and its completion can be joined with no template."""
        Conversation.edited(self, before, most_bytes)
        is_plain = [turn["role"] for turn in self.turns()] in (["user"], ["user", ASSISTANT])
        return self if is_plain or not self.value.is_strings else ChatExample(replace(self.value, is_strings=False))


@dataclass(slots=True)
class PairExample(Conversation):
    value: Pair

    def chats(self) -> list[Chat]:
        return [self.value.chosen, self.value.rejected]

    def turns(self) -> tuple[Message, ...]:
        """A tuple, as no turn can be added or taken out."""
        return (*self.value.chosen.messages, *self.value.rejected.messages[self.value.shared :])

    def answers(self) -> list[list[Message]]:
        return [chat.messages[self.value.shared :] for chat in self.chats()]

    def with_each_part(self, change: Callable[[Any], Any]) -> "PairExample":
        chosen, rejected = (_with_each_part(chat, change) for chat in self.chats())
        is_same = chosen is self.value.chosen and rejected is self.value.rejected
        return self if is_same else PairExample(Pair(chosen, rejected, self.value.shared))

    def editable(self) -> "PairExample":
        """Both sides get the very same turns for their prompt, so that an edit reaches both."""
        shared = self.value.shared
        chosen, rejected = (replace(chat, messages=copy.deepcopy(chat.messages)) for chat in self.chats())
        rejected.messages[:shared] = chosen.messages[:shared]
        return PairExample(Pair(chosen, rejected, shared))


def _with_each_part(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    parts = {name: change(part) for name, part in vars(chat).items()}
    return chat if all(part is getattr(chat, name) for name, part in parts.items()) else Chat(**parts)


def restored(saved: bytes) -> Conversation:
    fields = json.loads(saved)
    if "chosen" in fields:
        return PairExample(Pair(Chat(**fields["chosen"]), Chat(**fields["rejected"]), fields["shared"]))
    return ChatExample(Chat(**fields))


def _as_content(value: Any) -> str:
    return value.checked().digest.hex() if isinstance(value, InputImage) else str(value)


def _hashed_fields(value: Any) -> Any:
    return value.hashed_fields() if hasattr(value, "hashed_fields") else str(value)
