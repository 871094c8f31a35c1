"""Preference pairs: a row is three segments, the prompt and then the chosen and the rejected answer."""

from functools import partial

import numpy as np

from beam_jobs.chat.encoding import Tokenized
from beam_jobs.chat.formatting import Formatted
from beam_jobs.chat.messages import ASSISTANT
from beam_jobs.chat.shapes import Pair
from beam_jobs.recipe import Overlong
from beam_jobs.sources.reading import BadRecord
from beam_jobs.tasks.chats import Dropped, Findings, Part, note_left_out, tokenize_with
from beam_jobs.tasks.sft import says_something
from beam_jobs.tasks.tools import Tools

_IDENTICAL = "the two answers are the same"


def _texts(pair: Pair, tools: Tools, findings: Findings) -> list[Formatted]:
    chats = (pair.chosen, pair.rejected)
    if pair.chosen == pair.rejected:
        raise Dropped(_IDENTICAL)
    for chat in chats:
        answer = chat.messages[pair.shared :]
        if not any(map(says_something, answer)):
            raise Dropped("an answer is empty")
        if other := next((message["role"] for message in answer if message["role"] != ASSISTANT), None):
            raise BadRecord("the two chats differ in more than their answers", f"a {other} turn would be trained")
    # Strings are taken as they are, unless a template was asked for and there is a prompt to put in it.
    if all(chat.is_strings for chat in chats) and not (pair.shared and tools.job.recipe.chat_template):
        return [tools.formatter.plain(chat) for chat in chats]
    return [note_left_out(tools.formatter.format(chat), findings) for chat in chats]


def _parts(pair: Pair, sides: list[Tokenized], tools: Tools, findings: Findings) -> list[Part]:
    recipe = tools.job.recipe
    first, second = (side.ids for side in sides)
    shorter = min(len(first), len(second))
    same = int(np.argmin(np.append(first[:shorter] == second[:shorter], False)))
    is_implicit_text = not pair.shared and pair.chosen.is_strings
    split = same if is_implicit_text else min(side.turns[pair.shared][0][0] for side in sides)
    if same < split and not pair.chosen.is_strings:
        raise BadRecord("the template renders the prompt differently for each answer")
    split = min(split, same)
    answers = [side.ids[split : side.turns[max(side.turns)][-1][1]] for side in sides]
    findings.lengths.append(split + max(map(len, answers)))
    prompt_room = recipe.prompt_length or 0
    room = recipe.max_target_length - prompt_room
    if np.array_equal(answers[0], answers[1]):
        raise Dropped(_IDENTICAL)
    if not all(map(len, answers)):
        raise Dropped("an answer is empty")
    if first[:split].tolist() in ([], [tools.job.bos_id]):
        raise Dropped("the two texts share no prompt")
    if over := sum(max(0, len(answer) - room) for answer in answers):
        if recipe.overlong is not Overlong.TRUNCATE:
            raise Dropped("an answer is longer than --max-target-length less --max-prompt-length")
        answers = [answer[:room] for answer in answers]
        if np.array_equal(answers[0], answers[1]):
            raise Dropped("the two answers are the same once cut")
        findings.notes.add("an answer was cut on the right")
    if start := max(0, split - prompt_room):
        findings.notes.add("the prompt was cut on the left")
    findings.tokens_cut += over + start
    return [Part(first[start:split], offset=start), *(Part(answer, offset=split) for answer in answers)]


tokenize = partial(tokenize_with, _texts, _parts)
