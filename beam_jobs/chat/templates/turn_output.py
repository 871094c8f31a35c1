"""What a template's loop writes in its step for one turn, as probes show it."""

import re
from typing import NamedTuple

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import Message
from beam_jobs.chat.templates import probes
from beam_jobs.chat.templates.dialect import Dialect
from beam_jobs.chat.templates.probes import ANSWER_TURN, EXCHANGE, USER_TURN, Prober
from beam_jobs.chat.templates.rendering import Render
from shard_format.reasons import Rejection

# A marker, a word or a sign, and the white space after it. A header never ends inside one.
ATOM = re.compile(r"(<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S)(\s*)")


def no_span(why: str) -> BadRecord:
    return BadRecord(Rejection.TURN_NOT_LOCATED, why, "Mend the record, or give another --chat-template")


def atoms(text: str) -> list[str]:
    return [atom for atom, _ in ATOM.findall(text)]


def shared_atoms(first: list[str], second: list[str]) -> int:
    """Counts the atoms with which both start."""
    differing = (count for count, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def after_atoms(text: str, count: int) -> int:
    """Returns the place just after that many of a text's atoms."""
    return [0, *(found.end(1) for found in ATOM.finditer(text))][count]


class Step(NamedTuple):
    """A render in four parts. For a tool call, which has no words, `lead` is the whole step."""

    before: str
    lead: str  # what the step writes before the turn's words
    tail: str  # and after them
    after: str


class Steps:
    def __init__(self, prober: Prober, dialect: Dialect) -> None:
        self._prober = prober
        self._dialect = dialect
        self.knows_generation_flag = "add_generation_prompt" in prober.template.source

    def render(self, turns: list[Message], *, add_generation_prompt: bool = False) -> Render:
        return self._prober.render(turns, self._dialect.adapt_messages, add_generation_prompt=add_generation_prompt)

    def answer(self, before: list[Message], after: list[Message], turn: Message = ANSWER_TURN) -> Step:
        """Renders an assistant's turn between others, and returns its first step."""
        render = self.render([*before, turn, *after])
        runs = render.visible_runs(len(before))
        texts = [render.text[start:stop] for start, stop in runs]
        if not runs or (turn["content"] and probes.ANSWER not in texts[-1]):
            raise no_span("the template does not write it in a loop over the messages")
        if any(word in texts[0] for word in (probes.QUESTION, probes.RULE, probes.RESULT)):
            raise no_span("the template writes other turns in the same step")
        lead, _, tail = texts[0].partition(probes.ANSWER)
        start, stop = runs[0]
        return Step(render.text[:start], lead, tail, render.text[stop:])

    def user_header(self) -> list[str]:
        """Returns the atoms that a later question's own step writes before it."""
        return atoms(self.render([*EXCHANGE, *EXCHANGE]).text_of(2).partition(probes.QUESTION)[0])

    def before_first_question(self) -> str:
        return self.render([USER_TURN, ANSWER_TURN]).text.partition(probes.QUESTION)[0]
