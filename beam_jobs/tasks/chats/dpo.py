"""Preference pairs: a row is three segments, the prompt and then the chosen and the rejected answer."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.messages import ASSISTANT, Message, answers_to_nothing, says_something
from beam_jobs.chat.records.pairs import Pair, read_pair
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.chat.templates.encoding import Tokenized
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted
from beam_jobs.job import Job
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine, Overlong
from beam_jobs.tasks.chats.base import ChatTask
from beam_jobs.tasks.chats.examples import PairExample
from beam_jobs.tasks.chats.parts import ChatNotes, ChatSegment
from beam_jobs.tasks.definition import BlockTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.arithmetic import Array
from shard_format.reasons import Drop, LeftOut, Note, Rejection
from shard_format.rows.layout import LOSS_MASK
from shard_format.rules import WHOLE_PAIRS


@dataclass(frozen=True)
class _Split:
    """A pair's tokens: those that both sides share, and each side's answer with its mask."""

    prompt: Array
    answers: list[Array]
    masks: list[Array]

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.answers))


class Dpo(ChatTask[Pair]):
    example_type = PairExample
    column_counts = (2, 3)
    column_forms = "[PROMPT,]CHOSEN,REJECTED"

    def __init__(self, recipe: BaseRecipe) -> None:
        super().__init__(recipe)
        self._overlong = recipe.overlong
        self._asks_for_template = bool(recipe.chat_template) or recipe.template_strings
        self._may_train_results = recipe.loss_mask is False

    def read_example(self, record: TrackedRecord) -> Pair:
        return read_pair(record, self.shapes)

    def load_tokenizer(self, job: Job, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        self._bos_id = saved.info.bos_id
        return super().load_tokenizer(job, saved, engine)

    def texts(self, example: Pair, formatter: ChatFormatter, noted: ChatNotes) -> list[Formatted]:
        """Returns both chats, each whole."""
        chats = (example.chosen, example.rejected)
        if example.chosen == example.rejected:
            raise Dropped(Drop.SAME_ANSWERS)
        for chat in chats:
            _check_answer(chat.messages[example.shared :])
        if noted.is_strict and example.shared and example.shared in answers_to_nothing(example.chosen.messages):
            raise Dropped(Drop.EMPTY_PROMPT)
        if example.has_results and not self._job.layout.has_loss_mask:
            if not self._may_train_results:
                remedy = "Prepare a new dataset, which has one"
                raise BadRecord(Rejection.NEEDS_LOSS_MASK, remedy=remedy)
            noted.notes.add(Note.RESULT_TRAINED)
        has_prompt = example.shared > 0  # two whole texts have no turns to put in a template
        templates_strings = self._job.rules.pair_rule == WHOLE_PAIRS or self._asks_for_template
        if all(chat.is_strings for chat in chats) and not (templates_strings and has_prompt):
            if formatter.has_template and has_prompt:
                noted.notes.add(Note.NO_TEMPLATE_USED)
            return [noted.checked(formatter.plain(chat)) for chat in chats]
        texts = [noted.checked(formatter.format(chat)) for chat in chats]
        lost = (at for text in texts for at, what in text.left_out.items() if what is LeftOut.REASONING)
        if noted.is_strict and max(lost, default=-1) >= example.shared:
            raise Dropped(Drop.REASONING_LEFT_OUT)
        return texts

    def parts(self, example: Pair, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns the prompt that both sides share, and the two answers."""
        whole = _split(example, tokenized)
        noted.lengths.append(whole.length)
        if np.array_equal(whole.answers[0], whole.answers[1]):
            raise Dropped(Drop.SAME_ANSWERS)
        if not all(map(len, whole.answers)):
            raise Dropped(Drop.EMPTY_ANSWER)
        is_only_bos = len(whole.prompt) == 1 and tokenized[0].starts_with_bos
        if len(whole.prompt) == 0 or is_only_bos:
            raise Dropped(Drop.NO_SHARED_PROMPT)
        if any(side.is_glued for side in tokenized):
            noted.notes.add(Note.GLUED)
        if self._job.remakes_0_2:
            split = self._with_fitting_answers(whole, noted)
            prompt = self._cut_on_the_left(split.prompt, noted)
        else:
            split = self._with_fitting_answers(self._with_fitting_turns(example, whole, noted), noted)
            prompt = ChatSegment(split.prompt)
        sides = zip(split.answers, split.masks, strict=True)
        return [prompt, *(ChatSegment(ids, mask[: len(ids)], offset=len(split.prompt)) for ids, mask in sides)]

    def _needs_shorter_prompt(self, split: _Split) -> bool:
        layout = self._job.layout
        return len(split.prompt) > layout.prompt_length if layout.prompt_length else split.length > layout.length

    def _with_fitting_turns(self, pair: Pair, whole: _Split, noted: ChatNotes) -> _Split:
        """Leaves out as few of the earliest exchanges as it must, but never a system turn or the last question."""
        if not self._needs_shorter_prompt(whole):
            return whole

        @cache
        def starting_at(question: int) -> _Split:
            shorter = pair.starting_at(question)
            return _split(shorter, self.tokenized_alone(shorter))

        split = whole
        if self._overlong is not Overlong.DROP and (questions := pair.later_questions()):
            first = bisect_left(questions[:-1], True, key=lambda at: not self._needs_shorter_prompt(starting_at(at)))
            split = starting_at(questions[first])
            noted.notes.add(Note.EARLY_TURNS_CUT)
            noted.tokens_cut += len(whole.prompt) - len(split.prompt)
        if self._job.layout.prompt_length and self._needs_shorter_prompt(split):
            raise Dropped(Drop.PAIR_PROMPT_TOO_LONG)
        return split

    def _with_fitting_answers(self, split: _Split, noted: ChatNotes) -> _Split:
        """Cuts the answers to their room if that is allowed, and otherwise drops a pair with a longer one."""
        layout = self._job.layout
        room = layout.length - (layout.prompt_length or len(split.prompt))
        excess = sum(max(0, len(answer) - room) for answer in split.answers)
        if excess == 0:
            return split
        if self._overlong is not Overlong.TRUNCATE or room <= 0:
            raise Dropped(Drop.ANSWER_TOO_LONG if layout.prompt_length else Drop.PAIR_TOO_LONG)
        answers = [answer[:room] for answer in split.answers]
        if np.array_equal(answers[0], answers[1]):
            raise Dropped(Drop.SAME_ANSWERS_ONCE_CUT)
        noted.notes.add(Note.ANSWER_CUT)
        noted.tokens_cut += excess
        return replace(split, answers=answers)

    def _cut_on_the_left(self, prompt: Array, noted: ChatNotes) -> ChatSegment:
        """Gives the prompt as a shard of 0.2 or before has it, so that such a shard can be checked and repaired."""
        room = self._job.layout.prompt_length or len(prompt)
        cut = len(prompt) - room
        if cut <= 0:
            return ChatSegment(prompt)
        if self._overlong is Overlong.DROP:
            raise Dropped(Drop.PAIR_PROMPT_TOO_LONG)
        noted.notes.add(Note.PROMPT_CUT)
        noted.tokens_cut += cut
        has_bos = prompt[0] == self._bos_id and self._bos_id not in prompt[1:] and room > 1
        return ChatSegment(np.concatenate([prompt[:1], prompt[cut + 1 :]]) if has_bos else prompt[cut:], offset=cut)


def _split(pair: Pair, sides: list[Tokenized]) -> _Split:
    start = _prompt_length(pair, sides)
    answers = [side.ids[start : _end_of_last_turn(side)] for side in sides]
    return _Split(sides[0].ids[:start], answers, [_own_turns(side, pair)[start:] for side in sides])


def _check_answer(messages: list[Message]) -> None:
    """Checks that what follows the shared prompt says something, and that no user speaks in it."""
    if not any(map(says_something, messages)):
        raise Dropped(Drop.EMPTY_ANSWER)
    for message in messages:
        if message["role"] not in (ASSISTANT, "tool"):
            raise BadRecord(Rejection.PAIR_DIFFERS_IN_PROMPT, f"a {message['role']} turn would be trained")


def _own_turns(side: Tokenized, pair: Pair) -> Array:
    """Returns 1 for each token of an answer that the model writes itself."""
    if not pair.has_results:
        return np.ones(len(side.ids), LOSS_MASK.dtype)
    mask = np.zeros(len(side.ids), LOSS_MASK.dtype)
    for start, stop in (span for spans in side.turns.values() for span in spans):
        mask[start:stop] = 1
    return mask


def _prompt_length(pair: Pair, sides: list[Tokenized]) -> int:
    """Returns where the answers start: at the first answer's turn, or for bare texts, where their tokens differ."""
    shared_tokens = _shared_tokens(sides[0].ids, sides[1].ids)
    if pair.chosen.is_strings and pair.shared == 0:
        return shared_tokens
    answer_start = min(side.turns[pair.shared][0][0] for side in sides)
    if shared_tokens < answer_start and not pair.chosen.is_strings:
        raise BadRecord(Rejection.PROMPT_RENDERS_DIFFER)
    return min(answer_start, shared_tokens)


def _shared_tokens(first: Array, second: Array) -> int:
    """Counts the tokens with which both start."""
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter


def _end_of_last_turn(side: Tokenized) -> int:
    _, stop = side.turns[max(side.turns)][-1]
    return stop
