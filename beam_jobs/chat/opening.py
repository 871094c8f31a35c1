"""A chat's opening question, which is what a model would be tested on. What is taken here is part of the format."""

import os
import re
from itertools import groupby

from beam_jobs.chat.messages import ASSISTANT, SETTING_ROLES, Chat, said_in

_TELLING_WORDS = 3
_TELLING_LETTERS = 12
_DIGIT = re.compile(r"\d")
_LETTER = re.compile(r"[^\W\d]")
_SYLLABLE = re.compile("[\u3040-\u9fff\uac00-\ud7a3]")  # each says as much as three letters
_SENTENCE_END = re.compile(r"(?<=[.?!\n。？！])")


def opening_question(chats: list[Chat]) -> str:
    """Takes a chat, or a pair's two. After a greeting it adds later questions, the system turn or the first answer.

    Answers come last, so that a prompt stays together with all its answers, and a chat with its continuations.
    """
    messages = chats[0].messages
    spoken = [message for message in messages if message["role"] not in SETTING_ROLES]
    runs = groupby(spoken, key=lambda message: message["role"])
    questions = [said_in(run) for role, run in runs if role == "user"]
    if not questions and len(chats) > 1:  # two whole texts, which start with their prompt
        shared = os.path.commonprefix([said_in(chat.messages) for chat in chats])  # noqa: RUF071
        questions = _SENTENCE_END.split(shared)
    opening = ""
    for question in questions:
        opening += f" {question}"
        if _tells_records_apart(opening):
            return opening
    setting = said_in(message for message in messages if message["role"] in SETTING_ROLES)
    return opening + (setting or said_in([message for message in spoken if message["role"] == ASSISTANT][:1]))


def _tells_records_apart(text: str) -> bool:
    """`Who is Ada?`, `7*8?` and `Define entropy` do. `Hi there!` does not."""
    if len(text.split(maxsplit=_TELLING_WORDS)) >= _TELLING_WORDS or _DIGIT.search(text):
        return True
    return len(_LETTER.findall(text)) + 2 * len(_SYLLABLE.findall(text)) >= _TELLING_LETTERS
