"""A chat's opening question, which is what a model would be tested on. What is taken here is part of the format."""

import os
import re
from itertools import groupby

from beam_jobs.chat.messages import ASSISTANT, SETTING_ROLES, Chat, said_in

_TELLING_LETTERS = 12
_WORDS_OF_A_GREETING = 9
_TELLING = re.compile(r"[\d?？]")
_LETTER = re.compile(r"[^\W\d]")
_SYLLABLE = re.compile("[\u3040-\u9fff\uac00-\ud7a3]")  # each says as much as three letters
_GREETING = re.compile(
    r"\b(?:hi|hello|hey|greetings|good (?:morning|afternoon|evening|day)|thanks|thank you|ok|okay|你好吗?|您好)"
    r"(?: there| again| to you| a lot| so much| very much)?\b",
    re.IGNORECASE,
)
_NAME_AND_COURTESY = re.compile(r"\W*+(?:[a-z]++\W*+)?(?:how are you(?: doing)?(?: today)?\W*)?", re.IGNORECASE)
_WORD = re.compile(r"\w")
_SENTENCE_END = re.compile(r"(?<=[.?!\n。？！])")
_USER_IN_A_TRANSCRIPT = re.compile(r"(?:\A\s*|\n)(?:#+ )?(?:Human|User|USER): ")
_ASSISTANT_IN_A_TRANSCRIPT = re.compile(r"\s(?:#+ )?(?:Assistant|ASSISTANT):")


def opening_question(chats: list[Chat]) -> str:
    """Takes a chat, or a pair's two. It skips greetings. If that is all, it adds the system turn or an answer.

    Answers come last, so that a prompt stays together with all its answers, and a chat with its continuations.
    """
    messages = chats[0].messages
    spoken = [message for message in messages if message["role"] not in SETTING_ROLES]
    runs = groupby(spoken, key=lambda message: message["role"])
    turns = (said_in(run) for role, run in runs if role == "user")
    questions = [question for turn in turns for question in _in_transcript(turn) or [turn]]
    if not questions and len(chats) > 1:  # two whole texts, which start with their prompt
        shared = os.path.commonprefix([said_in(chat.messages) for chat in chats])  # noqa: RUF071
        questions = _in_transcript(shared) or _SENTENCE_END.split(shared)
    if question := next(filter(_tells_records_apart, questions), None):
        return question
    setting = said_in(message for message in messages if message["role"] in SETTING_ROLES)
    return "".join(questions) + (setting or said_in([each for each in spoken if each["role"] == ASSISTANT][:1]))


def _in_transcript(text: str) -> list[str]:
    """Returns the user's turns of a string such as `Human: ... Assistant: ...`, or none of any other."""
    if not _USER_IN_A_TRANSCRIPT.match(text):
        return []
    return [_ASSISTANT_IN_A_TRANSCRIPT.split(turn, 1)[0] for turn in _USER_IN_A_TRANSCRIPT.split(text)[1:]]


def _tells_records_apart(text: str) -> bool:
    """`Why?`, `7*8` and `Define DNA` do. `Hi there!` and `Continue` do not."""
    words = text.split(maxsplit=_WORDS_OF_A_GREETING)
    if len(words) <= _WORDS_OF_A_GREETING and _is_a_greeting(" ".join(words)):
        return False
    if len(words) > 1 or _TELLING.search(text):
        return True
    return len(_LETTER.findall(text)) + 2 * len(_SYLLABLE.findall(text)) >= _TELLING_LETTERS


def _is_a_greeting(text: str) -> bool:
    before, *after = _GREETING.split(text)
    return bool(after and not _WORD.search(before) and _NAME_AND_COURTESY.fullmatch("".join(after)))
