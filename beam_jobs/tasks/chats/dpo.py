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
from beam_jobs.chat.templates.formatting import Formatted
from beam_jobs.settings.choices import Overlong
from beam_jobs.tasks.chats.base import ChatNotes, ChatSegment, ChatTask
from beam_jobs.tasks.chats.examples import PairExample
from shard_format.arithmetic import Array
from shard_format.reasons import Drop, LeftOut, Note, Rejection
from shard_format.rows.layout import LOSS_MASK
from shard_format.rules import WHOLE_PAIRS


@dataclass(frozen=True)
class _PairTokens:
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

    def read_example(self, record: TrackedRecord) -> Pair:
        return read_pair(record, self.shapes)

    def texts(self, example: Pair, noted: ChatNotes) -> list[Formatted]:
        """Returns both chats, each whole."""
        chats = (example.chosen, example.rejected)
        if example.chosen == example.rejected:
            raise Dropped(Drop.SAME_ANSWERS)
        for chat in chats:
            _check_answer(chat.messages[example.shared :])
        if noted.is_strict and example.shared and example.shared in answers_to_nothing(example.chosen.messages):
            raise Dropped(Drop.EMPTY_PROMPT)
        if example.has_results and not self._job.layout.has_loss_mask:
            if self.recipe.loss_mask is not False:
                raise BadRecord(Rejection.NEEDS_LOSS_MASK, remedy="Prepare a new dataset, which has one")
            noted.notes.add(Note.RESULT_TRAINED)
        has_prompt = example.shared > 0  # two whole texts have no turns to put in a template
        is_asked_for = self.recipe.chat_template or self.recipe.template_strings
        templates_strings = self._job.rules.pair_rule == WHOLE_PAIRS or is_asked_for
        if all(chat.is_strings for chat in chats) and not (templates_strings and has_prompt):
            if self._formatter.has_template and has_prompt:
                noted.notes.add(Note.NO_TEMPLATE_USED)
            return [noted.checked(self._formatter.plain(chat)) for chat in chats]
        texts = [noted.checked(self._formatter.format(chat)) for chat in chats]
        lost = (at for text in texts for at, what in text.left_out.items() if what is LeftOut.REASONING)
        if noted.is_strict and max(lost, default=-1) >= example.shared:
            raise Dropped(Drop.REASONING_LEFT_OUT)
        return texts

    def segments(self, example: Pair, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns the prompt that both sides share, and the two answers."""
        whole = _pair_tokens(example, tokenized)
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
        images = tokenized[0].images_before(len(whole.prompt))
        if len(images) > tokenized[0].most_images:
            raise Dropped(Drop.TOO_MANY_IMAGES)
        if self._job.remakes_0_2:
            tokens = self._with_fitting_answers(whole, noted)
            prompt = self._cut_on_the_left(tokens.prompt, noted)
        else:
            tokens = self._with_fitting_answers(self._with_fitting_turns(example, whole, noted), noted)
            prompt = ChatSegment(tokens.prompt, images=images)
        sides = zip(tokens.answers, tokens.masks, strict=True)
        return [prompt, *(ChatSegment(ids, mask[: len(ids)], offset=len(tokens.prompt)) for ids, mask in sides)]

    def _needs_shorter_prompt(self, tokens: _PairTokens) -> bool:
        layout = self._job.layout
        return len(tokens.prompt) > layout.prompt_length if layout.prompt_length else tokens.length > layout.length

    def _with_fitting_turns(self, pair: Pair, whole: _PairTokens, noted: ChatNotes) -> _PairTokens:
        """Leaves out as few of the earliest exchanges as it must, but never a system turn or the last question."""
        if not self._needs_shorter_prompt(whole):
            return whole

        @cache
        def starting_at(question: int) -> _PairTokens:
            shorter = pair.starting_at(question)
            return _pair_tokens(shorter, self.tokenized_now(self.texts(shorter, ChatNotes([]))))

        tokens = whole
        if self.recipe.overlong is not Overlong.DROP and (questions := pair.later_questions()):
            first = bisect_left(questions[:-1], True, key=lambda at: not self._needs_shorter_prompt(starting_at(at)))
            tokens = starting_at(questions[first])
            noted.notes.add(Note.EARLY_TURNS_CUT)
            noted.tokens_cut += len(whole.prompt) - len(tokens.prompt)
        if self._job.layout.prompt_length and self._needs_shorter_prompt(tokens):
            raise Dropped(Drop.PAIR_PROMPT_TOO_LONG)
        return tokens

    def _with_fitting_answers(self, tokens: _PairTokens, noted: ChatNotes) -> _PairTokens:
        """Cuts the answers to their room if that is allowed, and otherwise drops a pair with a longer one."""
        layout = self._job.layout
        room = layout.length - (layout.prompt_length or len(tokens.prompt))
        excess = sum(max(0, len(answer) - room) for answer in tokens.answers)
        if excess == 0:
            return tokens
        if self.recipe.overlong is not Overlong.TRUNCATE or room <= 0:
            raise Dropped(Drop.ANSWER_TOO_LONG if layout.prompt_length else Drop.PAIR_TOO_LONG)
        answers = [answer[:room] for answer in tokens.answers]
        if np.array_equal(answers[0], answers[1]):
            raise Dropped(Drop.SAME_ANSWERS_ONCE_CUT)
        noted.notes.add(Note.ANSWER_CUT)
        noted.tokens_cut += excess
        return replace(tokens, answers=answers)

    def _cut_on_the_left(self, prompt: Array, noted: ChatNotes) -> ChatSegment:
        """Gives the prompt as a shard of 0.2 or before has it, so that such a shard can be checked and repaired."""
        room = self._job.layout.prompt_length or len(prompt)
        cut = len(prompt) - room
        if cut <= 0:
            return ChatSegment(prompt)
        if self.recipe.overlong is Overlong.DROP:
            raise Dropped(Drop.PAIR_PROMPT_TOO_LONG)
        noted.notes.add(Note.PROMPT_CUT)
        noted.tokens_cut += cut
        bos_id = self._job.tokenizer.bos_id
        has_bos = prompt[0] == bos_id and bos_id not in prompt[1:] and room > 1
        return ChatSegment(np.concatenate([prompt[:1], prompt[cut + 1 :]]) if has_bos else prompt[cut:], offset=cut)


def _pair_tokens(pair: Pair, sides: list[Tokenized]) -> _PairTokens:
    start = _prompt_length(pair, sides)
    last_spans = [side.turns[max(side.turns)][-1] for side in sides]
    answers = [side.ids[start:stop] for side, (_, stop) in zip(sides, last_spans, strict=True)]
    return _PairTokens(sides[0].ids[:start], answers, [_own_turns(side, pair)[start:] for side in sides])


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
    first, second = (side.ids for side in sides)
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    shared_tokens = int(differing[0]) if len(differing) else shorter
    if pair.chosen.is_strings and pair.shared == 0:
        return shared_tokens
    answer_start = min(side.turns[pair.shared][0][0] for side in sides)
    if shared_tokens < answer_start and not pair.chosen.is_strings:
        raise BadRecord(Rejection.PROMPT_RENDERS_DIFFER)
    return min(answer_start, shared_tokens)
