"""Supervised fine-tuning: a chat is one segment, with loss on what the assistant says."""

from dataclasses import replace
from functools import partial

import numpy as np

from beam_jobs.chat.encoding import Tokenized
from beam_jobs.chat.formatting import LEFT_OUT, Formatted
from beam_jobs.chat.messages import ASSISTANT, REASONING, Message
from beam_jobs.chat.shapes import Chat
from beam_jobs.recipe import Overlong, Recipe, TrainOn
from beam_jobs.tasks.chats import Dropped, Findings, Part, note_left_out, tokenize_with
from beam_jobs.tasks.tools import Tools


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get(REASONING) or message.get("tool_calls"))


def _trained_turns(chat: Chat, recipe: Recipe) -> list[int]:
    answers = [number for number, message in enumerate(chat.messages) if message["role"] == ASSISTANT]
    answers = answers[-1:] if recipe.train_on is TrainOn.LAST else answers
    return [number for number in answers if chat.messages[number].get("weight", 1)]


def _texts(chat: Chat, tools: Tools, findings: Findings) -> list[Formatted]:
    recipe = tools.job.recipe
    answers = _trained_turns(chat, recipe)
    candidates = chat.messages if recipe.train_on is TrainOn.EVERYTHING else [chat.messages[n] for n in answers]
    if not any(map(says_something, candidates)):
        raise Dropped("there is no answer to train")
    if not recipe.expand_turns:
        return [note_left_out(tools.formatter.format(chat), findings)]
    texts = []
    for number in answers:
        text = tools.formatter.format(replace(chat, messages=chat.messages[: number + 1]))
        # Earlier reasoning is left out on purpose here: the model would not see it at inference either.
        left_out = {n: what for n, what in text.left_out.items() if n == number or what != LEFT_OUT + "reasoning"}
        note_left_out(replace(text, left_out=left_out), findings)
        texts.append(replace(text, turns={number: text.turns[number]}))
    return texts


def _parts(chat: Chat, examples: list[Tokenized], tools: Tools, findings: Findings) -> list[Part]:
    recipe = tools.job.recipe
    trained, parts, problem = set(_trained_turns(chat, recipe)), [], None
    for example in examples:
        try:
            parts.append(_part(chat, example, trained, recipe, findings))
        except Dropped as dropped:
            problem = dropped
    if problem and not parts:
        raise problem
    if problem:
        findings.notes.add("some of the chat's turns were too long to become examples")
    return parts


def _part(chat: Chat, example: Tokenized, trained: set[int], recipe: Recipe, findings: Findings) -> Part:
    size, limit = len(example.ids), recipe.max_target_length
    findings.lengths.append(size)
    mask = np.full(size, recipe.train_on is TrainOn.EVERYTHING, np.uint8)
    for number, spans in example.turns.items():
        for start, stop in spans:
            mask[start:stop] = number in trained
    kept = size
    if size > limit:
        if recipe.overlong is Overlong.DROP:
            raise Dropped("the chat is longer than a row")
        ends = [spans[-1][1] for number, spans in example.turns.items() if number in trained]
        kept = limit if recipe.overlong is Overlong.TRUNCATE else max((end for end in ends if end <= limit), default=0)
    if not mask[1:kept].any():
        if size <= limit:
            raise Dropped("there is no answer to train")
        raise Dropped("no whole assistant turn fits in a row" if mask[1:limit].any() else "the prompt fills the row")
    if kept < size:
        findings.notes.add("the chat was cut to fit a row")
        findings.tokens_cut += size - kept
    elif example.unterminated:
        findings.notes.add("the last answer has no end-of-turn token")
    return Part(example.ids[:kept], mask[:kept])


tokenize = partial(tokenize_with, _texts, _parts)
