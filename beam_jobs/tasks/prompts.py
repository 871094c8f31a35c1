"""Prompts for sampling and distillation: each ends with the generation header, and carries its reference answer."""

from dataclasses import replace
from functools import partial

import numpy as np

from beam_jobs.chat.encoding import Tokenized
from beam_jobs.chat.formatting import Formatted
from beam_jobs.chat.messages import ASSISTANT
from beam_jobs.chat.shapes import Chat
from beam_jobs.tasks.chats import Dropped, Findings, Part, note_left_out, tokenize_with
from beam_jobs.tasks.tools import Tools


def _texts(chat: Chat, tools: Tools, findings: Findings) -> list[Formatted]:
    """The prompt alone, and then the whole chat if it ends in an answer."""
    is_answered = bool(chat.messages) and chat.messages[-1]["role"] == ASSISTANT
    prompt = replace(chat, messages=chat.messages[: -1 if is_answered else None])
    if not any(message["content"] for message in prompt.messages):
        raise Dropped("the prompt is empty")
    texts = [note_left_out(tools.formatter.format(prompt, for_generation=True), findings)]
    return [*texts, note_left_out(tools.formatter.format(chat), findings)] if is_answered else texts


def _parts(chat: Chat, texts: list[Tokenized], tools: Tools, findings: Findings) -> list[Part]:
    prompt, *answered = texts
    findings.lengths.append(len(prompt.ids))
    if not len(prompt.ids):
        raise Dropped("the prompt is empty")
    if len(prompt.ids) > (tools.job.recipe.prompt_length or 0):
        raise Dropped("the prompt is longer than --max-prompt-length")
    completion = [whole.ids[start:stop] for whole in answered for start, stop in whole.turns[len(chat.messages) - 1]]
    return [Part(np.concatenate([prompt.ids, *completion]), completion=sum(map(len, completion)))]


tokenize = partial(tokenize_with, _texts, _parts)
