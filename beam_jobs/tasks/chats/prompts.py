"""Prompts for sampling and distillation: each ends with the generation header, and carries its reference answer."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.json_fields import without_keys
from beam_jobs.chat.messages import PART_LENGTHS, REASONING, Chat, Message, answers_to_nothing, as_parts, images_of
from beam_jobs.chat.records.answers import question_and_answer, read_prompt
from beam_jobs.chat.records.layouts import read_chat
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.chat.templates.dialect import with_parsed_arguments
from beam_jobs.chat.templates.encoding import Tokenized
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted
from beam_jobs.chat.templates.probes import ANSWER_TURN
from beam_jobs.columns import Record
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.tasks.chats.base import ChatNotes, ChatSegment, ChatTask
from beam_jobs.tasks.chats.examples import ChatExample
from shard_format.images.policy import MARK
from shard_format.reasons import Drop, Note, Rejection
from shard_format.rows.layout import KeptColumn
from shard_format.rows.payloads.images import IMAGES
from shard_format.rows.payloads.kept_values import ANSWER, MESSAGES, QUESTION

_KEYS_OF_A_MESSAGE = ("role", "content", REASONING, "tool_calls", "tool_call_id", "name")  # any other is not stored


class PromptsTask(ChatTask[Chat]):
    def __init__(self, recipe: BaseRecipe) -> None:
        super().__init__(recipe)
        if recipe.keep_answers:
            self.own_columns = (KeptColumn(QUESTION, is_number=False), KeptColumn(ANSWER, is_number=False))

    def read_example(self, record: TrackedRecord) -> Chat:
        chat = (
            read_prompt(record, self.shapes) if self.own_columns else read_chat(record, self.shapes, needs_answer=False)
        )
        if chat.is_answered and images_of(chat.messages[-1]):
            raise BadRecord(Rejection.IMAGE_IN_ANSWER)
        return chat

    def own_values(self, record: Record, example: ChatExample) -> Record:
        chat = example.value
        values = question_and_answer(self.shapes, record, chat) if self.own_columns else {}
        if values and self._job.has_editing_stages and (edited := question_and_answer(self.shapes, {}, chat)) != values:
            with suppress(BadRecord, Dropped):  # an answer that was the completion goes with it
                as_read = self.read_example(self.tracked(record))
                if question_and_answer(self.shapes, {}, as_read)[ANSWER] == values[ANSWER]:
                    values = edited
        messages = [_as_transformers_takes_it(each, bool(example.images())) for each in _prompt_of(chat).messages]
        return values | {MESSAGES: [messages, chat.tools]}

    def texts(self, example: Chat, noted: ChatNotes) -> list[Formatted]:
        """Returns the prompt alone, and then the whole chat if it ends in an answer."""
        prompt = _prompt_of(example)
        is_unasked = noted.is_strict and len(prompt.messages) in answers_to_nothing([*prompt.messages, ANSWER_TURN])
        if is_unasked or not any(message["content"] for message in prompt.messages):
            raise Dropped(Drop.EMPTY_PROMPT)
        texts = [noted.checked(self._formatter.format(prompt, for_generation=True))]
        if self._job.layout.keeps_messages and _needs_its_record(prompt, texts[0], self._formatter):
            noted.notes.add(Note.NEEDS_ITS_RECORD)
        if example.is_answered:
            texts.append(noted.checked(self._formatter.format(example)))
        return texts

    def segments(self, example: Chat, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns the prompt as one segment, with the answer's tokens as its completion."""
        prompt = tokenized[0].ids
        noted.lengths.append(len(prompt))
        if len(prompt) == 0:
            raise Dropped(Drop.EMPTY_PROMPT)
        if len(prompt) > tokenized[0].room(self._job.layout.prompt_length or 0):
            raise tokenized[0].why_too_long(len(prompt), Drop.PROMPT_TOO_LONG)
        completion = []
        if example.is_answered:
            whole = tokenized[1]
            completion = [whole.ids[start:stop] for start, stop in whole.turns[len(example.messages) - 1]]
        images = tokenized[0].images_before(len(prompt))
        return [ChatSegment(prompt, completion=np.concatenate([prompt[:0], *completion]), images=images)]


def _prompt_of(chat: Chat) -> Chat:
    return replace(chat, messages=chat.messages[:-1]) if chat.is_answered else chat


def _as_transformers_takes_it(message: Message, in_parts: bool) -> Message:
    """In a chat with images every turn has parts, or TRL would put the images into the first that has none."""
    with suppress(BadRecord):  # arguments that are not JSON stay text, which some templates take
        message = with_parsed_arguments(message)
    stored = without_keys(_as_stored(message), {PART_LENGTHS})
    if stored.pop(IMAGES, None):
        stored["content"] = as_parts(stored["content"], MARK)
    elif in_parts:
        stored["content"] = [{"type": "text", "text": stored["content"]}]
    return stored


def _needs_its_record(prompt: Chat, text: Formatted, formatter: ChatFormatter) -> bool:
    """Returns whether the stored messages and tools alone would give another text."""
    if text.is_rewritten:
        return True
    stored = replace(prompt, messages=list(map(_as_stored, prompt.messages)), variables={})
    try:
        return stored != prompt and formatter.format(stored, for_generation=True).text != text.text
    except BadRecord:
        return True


def _as_stored(message: Message) -> Message:
    keys = (*_KEYS_OF_A_MESSAGE, IMAGES) if images_of(message) else _KEYS_OF_A_MESSAGE
    return {key: value for key, value in message.items() if key in keys or key == PART_LENGTHS}
