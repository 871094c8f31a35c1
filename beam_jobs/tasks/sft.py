"""Supervised fine-tuning: a chat is one segment, with loss on what the assistant says."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.encoding import Tokenized
from beam_jobs.chat.formatting import ChatFormatter, Formatted
from beam_jobs.chat.layouts import read_chat
from beam_jobs.chat.messages import ASSISTANT, Chat, says_something
from beam_jobs.chat.offer import Offer
from beam_jobs.job import ROWS_OF_0_2
from beam_jobs.recipe import Recipe
from beam_jobs.recipe_choices import Overlong, TrainOn
from beam_jobs.sources.kept_columns import JSON, TRUTH, as_number, name_and_type
from beam_jobs.tasks.chat_parts import Findings, Part
from beam_jobs.tasks.chats import ChatTask
from shard_format.arithmetic import Array
from shard_format.kept_values import VERDICTS, verdict_column
from shard_format.reasons import Drop, LeftOut, Note, Rejection


@dataclass(frozen=True)
class _Masking:
    max_target_length: int
    train_on: TrainOn
    expand_turns: bool
    overlong: Overlong


class Sft(ChatTask[Chat]):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._settings = recipe.select(_Masking)
        self._kept = {name.casefold(): kind for name, kind in map(name_and_type, recipe.keep_columns)}
        self._trainers_verdict = next((name for name in VERDICTS if self._kept.get(name, JSON) != JSON), None)

    def read_example(self, offer: Offer) -> Chat:
        chat = read_chat(offer, self.shapes, needs_answer=True)
        if not self.shapes.columns:
            self._follow_verdict(offer)
        return chat

    def _follow_verdict(self, offer: Offer) -> None:
        """Drops a bad answer, unless a kept column tells the trainer that it is one."""
        said = {name: verdict for name in VERDICTS if (verdict := _verdict_in(offer, name)) is not None}
        if not said:
            return
        name, is_good = next(iter(said.items()))
        told = as_number(offer.peek(self._trainers_verdict)) if self._trainers_verdict else None
        if told == (not is_good):
            raise BadRecord(Rejection.VERDICTS_DIFFER, remedy=f"Give --keep-columns {name} too, which then decides")
        if told == is_good or name in self._kept:
            return
        if not is_good:
            raise Dropped(Drop.LABELLED_BAD)
        offer.take(name)

    def check_kept(self, example: Chat, values: dict[str, Any]) -> None:
        name = verdict_column(self._spec.layout)
        if name and values[name] not in (0, 1) and self._has_earlier_answers(example):
            remedy = f"For KTO, make it 0 or 1. To train every answer, rename it in a formatter, or keep {name}:json"
            raise BadRecord(Rejection.NOT_A_VERDICT, f"`{name}` is {values[name]}", remedy)

    def needs_template(self, example: Chat) -> bool:
        return not example.is_strings

    def texts(self, example: Chat, formatter: ChatFormatter, findings: Findings) -> list[Formatted]:
        """Returns the whole chat, or with `expand_turns`, the chat up to each trained turn."""
        answers = self._trained_turns(example)
        if self._settings.train_on is TrainOn.EVERYTHING:
            trained_messages = example.messages
        else:
            trained_messages = [example.messages[number] for number in answers]
        if not any(map(says_something, trained_messages)):
            raise Dropped(Drop.NO_ANSWER)
        if not all(says_something(example.messages[number]) for number in answers):
            findings.notes.add(Note.EMPTY_ANSWER)
        if self._has_earlier_answers(example):
            findings.notes.add(Note.ONLY_JUDGED_ANSWER)
        if self._settings.expand_turns:
            return [_up_to_turn(example, number, formatter, findings) for number in answers]
        return [findings.checked(formatter.format(example))]

    def parts(self, example: Chat, tokenized: list[Tokenized], findings: Findings) -> list[Part]:
        """Returns a segment for each text that fits. The record is dropped only if none does."""
        trained_turns = set(self._trained_turns(example))
        if self._is_judged and self._settings.overlong is Overlong.WHOLE_TURNS and len(trained_turns) > 1:
            _, end = tokenized[-1].turns[max(trained_turns)][-1]
            if end > self._settings.max_target_length:  # the verdict is not on a part of the answer
                raise Dropped(Drop.CHAT_TOO_LONG)
        parts = []
        drops = []
        for text in tokenized:
            try:
                parts.append(self._part(text, trained_turns, findings))
            except Dropped as dropped:
                drops.append(dropped)
        if drops and not parts:
            raise drops[-1]
        if drops:
            findings.notes.add(Note.TURNS_TOO_LONG)
        return parts

    def _trained_turns(self, chat: Chat) -> list[int]:
        """Returns the numbers of the assistant's messages that get a loss."""
        answers = [number for number, message in enumerate(chat.messages) if message["role"] == ASSISTANT]
        if self._settings.train_on is TrainOn.LAST:
            answers = answers[-1:]
        elif self._is_judged and answers:  # on all that follows the last question, tool calls too
            asked = [number for number in range(answers[-1]) if chat.messages[number]["role"] == "user"]
            answers = [number for number in answers if number > max(asked, default=-1)]
        return [number for number in answers if chat.messages[number].get("weight", 1)]

    @property
    def _is_judged(self) -> bool:
        """Whether each chat keeps a verdict on its last answer."""
        has_answers = self._settings.train_on is not TrainOn.EVERYTHING
        return has_answers and verdict_column(self._spec.layout) is not None and self._spec.rows_version > ROWS_OF_0_2

    def _has_earlier_answers(self, chat: Chat) -> bool:
        """Returns whether a verdict takes the loss off some."""
        if not self._is_judged or self._settings.train_on is TrainOn.LAST:
            return False
        earlier = chat.messages[: min(self._trained_turns(chat), default=0)]
        return any(turn["role"] == ASSISTANT and turn.get("weight", 1) for turn in earlier)

    def _part(self, text: Tokenized, trained_turns: set[int], findings: Findings) -> Part:
        size = len(text.ids)
        if text.is_glued:
            findings.notes.add(Note.GLUED)
        findings.lengths.append(size)
        mask = self._mask(text, trained_turns)
        kept = size if size <= self._settings.max_target_length else self._cut_place(text, trained_turns)
        if not mask[1:kept].any():  # a segment's first token is never a target
            raise Dropped(self._why_nothing_is_trained(mask))
        if kept < size:
            findings.notes.add(Note.CHAT_CUT)
            findings.tokens_cut += size - kept
        elif text.unterminated:
            findings.notes.add(Note.UNTERMINATED)
        return Part(text.ids[:kept], mask[:kept])

    def _mask(self, text: Tokenized, trained_turns: set[int]) -> Array:
        """Returns 1 for each trained token. An answer with a weight of 0 gets no loss even when everything does."""
        outside_answers = 1 if self._settings.train_on is TrainOn.EVERYTHING else 0
        mask = np.full(len(text.ids), outside_answers, np.uint8)
        for number, spans in text.turns.items():
            for start, stop in spans:
                mask[start:stop] = 1 if number in trained_turns else 0
        return mask

    def _cut_place(self, text: Tokenized, trained_turns: set[int]) -> int:
        """Returns how many tokens to keep of a chat that is longer than a row."""
        if self._settings.overlong is Overlong.DROP:
            raise Dropped(Drop.CHAT_TOO_LONG)
        if self._settings.overlong is Overlong.TRUNCATE:
            return self._settings.max_target_length
        turn_ends = [spans[-1][1] for number, spans in text.turns.items() if number in trained_turns]
        return max((end for end in turn_ends if end <= self._settings.max_target_length), default=0)

    def _why_nothing_is_trained(self, mask: Array) -> Drop:
        if len(mask) <= self._settings.max_target_length:
            return Drop.NO_ANSWER
        return Drop.NO_TURN_FITS if mask[1 : self._settings.max_target_length].any() else Drop.PROMPT_FILLS_ROW


def _verdict_in(offer: Offer, name: str) -> bool | None:
    """CSV has a verdict as text. A `label` of 0 or 1 may be a class."""
    value = offer.peek(name)
    if name == "kto_tag" and (number := as_number(value)) in (0, 1):
        return bool(number)
    return TRUTH.get(str(value).lower())


def _up_to_turn(chat: Chat, number: int, formatter: ChatFormatter, findings: Findings) -> Formatted:
    """Formats a chat as far as one answer, and marks only that answer."""
    text = formatter.format(replace(chat, messages=chat.messages[: number + 1]))
    # Earlier reasoning is left out on purpose here: the model would not see it at inference either.
    left_out = {at: what for at, what in text.left_out.items() if at == number or what is not LeftOut.REASONING}
    findings.checked(replace(text, left_out=left_out))
    return replace(text, turns={number: text.turns[number]})
