"""Supervised fine-tuning: a chat is one segment, with loss on what the assistant says."""

from functools import cached_property
from typing import Any

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.messages import ASSISTANT, Chat, answers_to_nothing, says_something
from beam_jobs.chat.records.layouts import read_chat
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.chat.templates.encoding import Tokenized
from beam_jobs.chat.templates.formatting import Formatted
from beam_jobs.settings.choices import Overlong, TrainOn
from beam_jobs.tasks.chats.base import ChatNotes, ChatSegment, ChatTask
from beam_jobs.tasks.chats.examples import ChatExample
from beam_jobs.tasks.chats.expansion import alone, expanded
from beam_jobs.tasks.chats.verdicts import Verdicts
from beam_jobs.tasks.chats.windows import Windows
from shard_format.arithmetic import Array
from shard_format.reasons import Drop, Note, Rejection
from shard_format.rows.payloads.kept_values import verdict_column


class Sft(ChatTask[Chat]):
    @cached_property
    def _verdicts(self) -> Verdicts:
        return Verdicts(self.recipe, self.shapes.template_fields)

    def read_example(self, record: TrackedRecord) -> Chat:
        chat = read_chat(record, self.shapes, needs_answer=True)
        if not self.shapes.columns:
            self._verdicts.follow(record, may_stop=not self._began_with_0_2)
        return chat

    def check_kept(self, example: ChatExample, values: dict[str, Any]) -> None:
        name = verdict_column(self._job.layout)
        if name and values[name] not in (0, 1) and self._has_earlier_answers(example.value):
            remedy = f"For KTO, make it 0 or 1. To train every answer, rename it in a formatter, or keep {name}:json"
            raise BadRecord(Rejection.NOT_A_VERDICT, f"`{name}` is {values[name]}", remedy)

    def texts(self, example: Chat, noted: ChatNotes) -> list[Formatted]:
        """Returns the whole chat, and before it each shorter one that some answer needs to be trained whole."""
        answers = self._usable_turns(example, noted)
        if self._has_earlier_answers(example):
            noted.notes.add(Note.ONLY_JUDGED_ANSWER)
        if self.recipe.expand_turns:
            texts = [text for number in answers for text in alone(example, number, self._formatter, noted)]
        else:
            texts = expanded(example, answers, self._formatter, noted, self._far_answers)
        if not texts:
            raise Dropped(Drop.REASONING_LEFT_OUT)
        return texts

    def segments(self, example: Chat, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns a segment for each text that fits, and any windows. The record is dropped only if there is none."""
        recipe, last = self.recipe, tokenized[-1]
        if self._is_judged and recipe.overlong is Overlong.WHOLE_TURNS and len(self._trained_turns(example)) > 1:
            _, end = last.turns[max(last.trained or last.turns)][-1]
            if end > last.room(recipe.max_target_length):  # the verdict is not on a part of the answer
                raise Dropped(Drop.CHAT_TOO_LONG)
        segments, drops = [], []
        for text in tokenized:
            try:
                segments.append(self._segment(text, noted, is_whole_chat=text is last))
            except Dropped as dropped:
                drops.append(dropped)
        if recipe.overlong is Overlong.WINDOWS:
            segments += self._windows(example, tokenized, noted)
        elif drops or noted.far_turns:
            noted.notes.add(Note.TURNS_TOO_LONG)
        if not segments:
            raise drops[-1]
        return segments

    def _far_answers(self, text: Formatted) -> set[int]:
        length = self.recipe.max_target_length
        turns = self.tokenized_now([text])[0].turns if len(text.text) > length else {}
        return {at for at, spans in turns.items() if spans[0][0] >= length}

    def _windows(self, chat: Chat, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns the segments for the turns that end past the first row."""
        length = self.recipe.max_target_length
        late = [at for text in tokenized for at in text.trained if text.turns[at][-1][1] > text.room(length)]
        late += noted.far_turns
        if not late:
            return []
        noted.notes.add(Note.IN_WINDOWS)
        windows = Windows(chat, length, self._formatter, self.tokenized_now, noted).of(sorted(late))
        return [_start_of(text, self._mask(text, is_whole_chat=False), len(text.ids)) for text in windows]

    def _usable_turns(self, chat: Chat, noted: ChatNotes) -> list[int]:
        """Returns the turns to train, but for those that are empty or answer nothing. Drops a chat with none."""
        answers = self._trained_turns(chat)
        unasked = answers_to_nothing(chat.messages) if noted.is_strict else set()
        usable = [at for at in answers if says_something(chat.messages[at]) and at not in unasked]
        is_other_text_trained = self.recipe.train_on is TrainOn.EVERYTHING and not unasked
        if not usable and not (is_other_text_trained and any(map(says_something, chat.messages))):
            raise Dropped(Drop.EMPTY_PROMPT if unasked.intersection(answers) else Drop.NO_ANSWER)
        if len(usable) < len(answers):
            noted.notes.add(Note.TURN_NOT_TRAINED if noted.is_strict else Note.EMPTY_ANSWER)
        return usable if noted.is_strict else answers

    def _trained_turns(self, chat: Chat) -> list[int]:
        """Returns the numbers of the assistant's messages that get a loss."""
        answers = [number for number, message in enumerate(chat.messages) if message["role"] == ASSISTANT]
        if self.recipe.train_on is TrainOn.LAST:
            answers = answers[-1:]
        elif self._is_judged and answers:  # on all that follows the last question, tool calls too
            asked = [number for number in range(answers[-1]) if chat.messages[number]["role"] == "user"]
            answers = [number for number in answers if number > max(asked, default=-1)]
        return [number for number in answers if chat.messages[number].get("weight", 1)]

    @cached_property
    def _is_judged(self) -> bool:
        """Whether each chat keeps a verdict on its last answer."""
        has_answers = self.recipe.train_on is not TrainOn.EVERYTHING
        return has_answers and verdict_column(self._job.layout) is not None and not self._job.remakes_0_2

    def _has_earlier_answers(self, chat: Chat) -> bool:
        """Returns whether a verdict takes the loss off some."""
        if not self._is_judged or self.recipe.train_on is TrainOn.LAST:
            return False
        earlier = chat.messages[: min(self._trained_turns(chat), default=0)]
        return any(turn["role"] == ASSISTANT and turn.get("weight", 1) for turn in earlier)

    def _segment(self, text: Tokenized, noted: ChatNotes, *, is_whole_chat: bool) -> ChatSegment:
        size, length = len(text.ids), text.room(self.recipe.max_target_length)
        if text.is_glued:
            noted.notes.add(Note.GLUED)
        noted.lengths.append(size)
        mask = self._mask(text, is_whole_chat=is_whole_chat)
        kept = size if size <= length else self._cut_place(text, length)
        if not mask[1:kept].any():  # a segment's first token is never a target
            if size <= length:
                raise Dropped(Drop.NO_ANSWER)
            if mask[1:length].any():
                raise Dropped(Drop.NO_TURN_FITS)
            raise text.why_too_long(int(mask[1:].argmax()) + 1, Drop.PROMPT_FILLS_ROW)
        if kept < size and self.recipe.overlong is not Overlong.WINDOWS:
            noted.notes.add(Note.CHAT_CUT)
            noted.tokens_cut += size - kept
        elif kept == size and text.unterminated:
            noted.notes.add(Note.UNTERMINATED)
        return _start_of(text, mask, kept)

    def _mask(self, text: Tokenized, *, is_whole_chat: bool) -> Array:
        """Returns 1 for each trained token. An answer with a weight of 0 gets no loss even when everything does."""
        outside_answers = 1 if self.recipe.train_on is TrainOn.EVERYTHING and is_whole_chat else 0
        mask = np.full(len(text.ids), outside_answers, np.uint8)
        for number, spans in text.turns.items():
            for start, stop in spans:
                mask[start:stop] = 1 if number in text.trained else 0
        for start, stop, _ in text.images:
            mask[start:stop] = 0
        return mask

    def _cut_place(self, text: Tokenized, room: int) -> int:
        """Returns how many tokens to keep of a chat that is longer than a row."""
        if self.recipe.overlong is Overlong.DROP:
            raise Dropped(Drop.CHAT_TOO_LONG)
        if self.recipe.overlong is Overlong.TRUNCATE:
            return room
        turn_ends = [spans[-1][1] for number, spans in text.turns.items() if number in text.trained]
        return max((end for end in turn_ends if end <= room), default=0)


def _start_of(text: Tokenized, mask: Array, length: int) -> ChatSegment:
    return ChatSegment(text.ids[:length], mask[:length], images=text.images_before(length))
