"""Real prose, code and chats, each with edits that leave what it teaches, and with edits that change that."""

import random
import re
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]
Edit = Callable[[Any, random.Random], Any]  # gives None where it does not apply

_OPERATORS = {" + ": " - ", " - ": " + ", " < ": " <= ", " > ": " < ", " == ": " != ", " * ": " / "}
_WORD = re.compile(r"(?<= )[a-z]{4,}(?= )")


class Kind(NamedTuple):
    copies: dict[str, Edit]
    others: dict[str, Edit]

    def pairs(self, originals: list[Any], edits: dict[str, Edit]) -> Iterator[tuple[str, Any, Any]]:
        """Gives each original one of the edits, in turn."""
        rng, names = random.Random(0), list(edits)
        for number, original in enumerate(originals):
            name = names[number % len(names)]
            if (edited := edits[name](original, rng)) not in (None, original):
                yield name, original, edited


def python_files() -> list[str]:
    """Python's own library, without what is installed beside it."""
    files = sorted(path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "-packages" not in str(path))
    return [path.read_text(errors="ignore") for path in files]


def _replaced(text: str, pattern: str | re.Pattern[str], by: Callable[[str], str], rng: random.Random) -> str:
    found = list(re.finditer(pattern, text))
    if not found:
        return text
    one = rng.choice(found)
    return text[: one.start()] + by(one[0]) + text[one.end() :]


def _with_typos(text: str, rng: random.Random) -> str:
    """Makes one in every 150 words."""
    for _ in range(len(text.split()) // 150):
        text = _replaced(text, _WORD, lambda word: word[1:], rng)
    return text


def _with_another_number(text: str, rng: random.Random) -> str:
    return _replaced(text, r"(?<![\w.,])\d{1,3}(?![\w.,])", lambda number: str(int(number) + 1), rng)


def _with_another_operator(text: str, rng: random.Random) -> str:
    return _replaced(text, "|".join(map(re.escape, _OPERATORS)), _OPERATORS.__getitem__, rng)


def _without_a_line(code: str, rng: random.Random) -> str:
    return _replaced(code, r"\n +[a-z].*", lambda _: "", rng)


def _in_turn(place: int, edit: Edit) -> Edit:
    return lambda turns, rng: [edit(text, rng) if at == place % len(turns) else text for at, text in enumerate(turns)]


PROSE = Kind(
    {
        "typos": _with_typos,
        "a header and a footer": lambda text, _: f"Posted 2021-03-04 (News)\n{text}\nShare this - 12 comments",
        "typography": lambda text, _: textwrap.fill(text.replace("'", "’").replace(" - ", " – ").upper(), 60),
        "Markdown": lambda text, rng: "> " + _replaced(text, _WORD, "**{}** [1]".format, rng).replace("\n", "\n> "),
        "its end cut off": lambda text, _: text[: len(text) * 24 // 25],
    },
    {
        "another number, under 300 words": lambda text, rng: (
            _with_another_number(text, rng) if len(text.split()) < 250 else None
        )
    },
)
CODE = Kind(
    {
        "tabs and CRLF": lambda code, _: code.replace("    ", "\t").replace("\n", "\r\n"),
        "a comment": lambda code, _: f"# Vendored from upstream (version 3.1); do not edit.\n{code}",
        "a line less": _without_a_line,
        "typos": _with_typos,
    },
    {"another operator": _with_another_operator},
)
CHATS = Kind(  # each is a list of turns
    {
        "case and spacing": lambda turns, _: [" ".join(text.lower().split()) for text in turns],
        "thanks": _in_turn(0, lambda text, _: f"{text}\nThanks!"),
        "typos in the answer": _in_turn(-1, _with_typos),
        "a last line": _in_turn(-1, lambda text, _: f"{text} I hope that helps." if len(text.split()) > 80 else text),
    },
    {
        "another word in the question": _in_turn(0, lambda text, rng: _replaced(text, _WORD, lambda _: "quietly", rng)),
        "another question": _in_turn(0, lambda text, _: f"{text} Is any of that disputed?"),
        "another number in the question": _in_turn(0, _with_another_number),
        "another number in the answer": _in_turn(-1, _with_another_number),
    },
)
