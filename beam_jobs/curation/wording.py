"""What curation reads of an example."""

from typing import NamedTuple


class Wording(NamedTuple):
    text: str  # a document, or what the turns of a chat say
    key_parts: tuple[str, ...] = ()  # each must be half alike too, in a near duplicate: a chat's last answer, for one
    setting: str = ""  # the system turns, which many chats share. They are no part of `text`.
    prompt: tuple[str, ...] = ()  # the turns of the user and of tools
    answers: str = ""  # those of the assistant
    form: bytes = b""  # who speaks when, which turns are trained, the tools and the template's variables
