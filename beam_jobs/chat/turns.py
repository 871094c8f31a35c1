"""Where, within the text that a template wrote for an assistant's message, the model's own words start and end.

<|im_start|>assistant\\n Hello.<|im_end|> \\n
└─ the header          └─ trained       └─ after the terminator
"""

import re
from contextlib import suppress
from itertools import takewhile

from beam_jobs.chat import dialect as probes
from beam_jobs.chat.dialect import ANSWER, ANSWER_TURN, RESULT_TURN, USER_TURN, Dialect, call_turn
from beam_jobs.chat.markers import Markers
from beam_jobs.chat.messages import REASONING, Message
from beam_jobs.chat.rendering import Render, Span, Template
from beam_jobs.sources.reading import BadRecord
from shard_format import UsageError

_LATER = [USER_TURN, ANSWER_TURN]
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # a header never ends inside one


def no_span(why: str) -> BadRecord:
    return BadRecord("an assistant turn cannot be located", why, "Mend the record, or give another --chat-template")


class Turns:
    """Learns a template's headers and terminators from probes, and then applies them."""

    def __init__(self, template: Template, dialect: Dialect, markers: Markers, eos: str | None) -> None:
        self._template, self._dialect, self._markers = template, dialect, markers
        # By the role before: what every answer starts with, and what the generation prompt adds, such as `<think>\n`.
        self._headers: dict[str | None, tuple[str, str]] = {}
        self._trailers: set[tuple[str, str]] = set()  # a terminator, and text that the same step writes after it
        self._borrowed: set[str] = set()  # terminators that the next message's step writes, such as GLM's `<|user|>`
        try:
            self._learn_headers()
            self._learn_terminators(eos)
        except BadRecord as bad:
            raise UsageError(f"The chat template cannot be used: on a plain two-turn chat, {bad.cause}.") from None

    def spans(self, render: Render, number: int, role_before: str | None) -> list[Span]:
        """More than one if the template writes a tool's result in the middle of the turn."""
        text = render.text
        runs = [(start, stop) for start, stop in render.runs[number] if not text[start:stop].isspace()]
        if not runs:
            raise no_span("the template writes nothing for it, or not in a loop over the messages")
        start = self._after_header(text, *runs[0], role_before)
        spans = [(start, runs[0][1]), *runs[1:]]
        return [(start, max(start, self._after_terminator(text, start, stop))) for start, stop in spans]

    def _after_header(self, text: str, start: int, stop: int, role_before: str | None) -> int:
        candidates = (self._headers.get(role_before), self._headers["user"])
        fitting = [pair for pair in candidates if pair and text.startswith(pair[0], start, stop)]
        if not fitting:
            raise no_span("it does not start with the template's generation header")
        header, prefill = max(fitting, key=lambda pair: len(pair[0]))
        start += len(header)
        return start + len(prefill and _common(prefill, text[start : min(stop, start + len(prefill) + 64)]))

    def _after_terminator(self, text: str, start: int, stop: int) -> int:
        said = text[start:stop].rstrip()
        for terminator, trailer in self._trailers:
            if said.endswith(terminator + trailer):
                return start + len(said) - len(trailer)
        if self._borrowed and (after := self._markers.leading(text, stop)) and after[1] in self._borrowed:
            return after.end()
        return start + len(said)

    def _render(self, turns: list[Message], *, add_generation_prompt: bool = False) -> Render:
        tools = probes.TOOLS if any("tool_calls" in message for message in turns) else None
        return self._template.render(self._dialect.spoken(turns), tools, add_generation_prompt=add_generation_prompt)

    def _probe(self, before: list[Message], turn: Message, after: list[Message]) -> tuple[str, Span]:
        render = self._render([*before, turn, *after])
        runs = [run for run in render.runs[len(before)] if not render.text[slice(*run)].isspace()]
        if not runs or (turn["content"] and ANSWER not in render.text[slice(*runs[-1])]):
            raise no_span("the template does not write it in a loop over the messages")
        if any(other in render.text[slice(*runs[0])] for other in (probes.QUESTION, probes.RULE, probes.RESULT)):
            raise no_span("the template writes other turns in the same step")
        return render.text, runs[0]

    def _around(self, before: list[Message], after: list[Message], turn: Message = ANSWER_TURN) -> tuple[str, str]:
        """What the answer's step writes before and after its words."""
        text, run = self._probe(before, turn, after)
        lead, _, tail = text[slice(*run)].partition(ANSWER)
        return lead, tail

    def _generation_prompt(self, before: list[Message]) -> str:
        """As much of it as falls in the answer's step: some templates write it all in the step before."""
        text, (start, _) = self._probe(before, ANSWER_TURN, [])
        lead = self._around(before, [])[0]
        if "add_generation_prompt" not in self._template.source:
            return lead if lead.strip() else ""
        prompt = self._render(before, add_generation_prompt=True).text
        return prompt[start:] if prompt.startswith(text[:start]) else _from_header(prompt, lead)

    def _learn_header(self, before: list[Message]) -> tuple[str, str]:
        header = generation = self._generation_prompt(before)
        for after in ([], _LATER):
            header = _common(header, self._around(before, after)[0])
        with suppress(BadRecord):
            header = _common(header, self._around(before, [], ANSWER_TURN | {REASONING: "Qqzthought"})[0])
        return header, generation[len(header) :]

    def _learn_headers(self) -> None:
        header, prefill = self._headers["user"] = self._learn_header([USER_TURN])
        with suppress(BadRecord):  # the template forbids that order
            self._headers["tool"] = self._learn_header([USER_TURN, call_turn(), RESULT_TURN])
        # No model is prompted after these, so the header is whatever comes before the usual start of an answer.
        usual = self._around([USER_TURN], _LATER)[0].removeprefix(header)
        system = {"role": "system", "content": probes.RULE}
        for role, before in {None: [], "system": [system], "assistant": _LATER}.items():
            with suppress(BadRecord):
                if (lead := self._around(before, _LATER)[0]).endswith(usual):
                    self._headers[role] = lead.removesuffix(usual), prefill

    def _learn_terminators(self, eos: str | None) -> None:
        tail, last_tail = (self._around([USER_TURN], after)[1].rstrip() for after in (_LATER, []))
        for ending in (tail, last_tail):
            terminator = self._markers.through_first_run(ending, eos)
            if terminator != ending:
                self._trailers.add((terminator.lstrip(), ending[len(terminator) :]))
        if not tail:
            text, (_, stop) = self._probe([USER_TURN], ANSWER_TURN, _LATER)
            self._borrow(text, stop)
        with suppress(BadRecord):
            alone, run = self._probe([USER_TURN], call_turn(), [])
            text, (_, stop) = self._probe([USER_TURN], call_turn(), [RESULT_TURN, ANSWER_TURN])
            after, ending = self._markers.leading(text, stop), alone[slice(*run)].rstrip()
            if not tail or (after and ending.endswith(after[1]) and not text[:stop].rstrip().endswith(after[1])):
                self._borrow(text, stop)

    def _borrow(self, text: str, at: int) -> None:
        if after := self._markers.leading(text, at):
            self._borrowed.add(after[1])


def _common(first: str, second: str) -> str:
    pairs = zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _from_header(prompt: str, lead: str) -> str:
    """The part of a generation prompt, after the question, that starts as an assistant's turn does."""
    tail = prompt.rpartition(probes.QUESTION)[2].rpartition(probes.RESULT)[2]
    if not lead.strip():
        return ""
    if (at := tail.rfind(_ATOM.findall(lead.lstrip())[0])) < 0:
        raise no_span("the generation prompt does not start as an assistant's turn does")
    return lead[: len(lead) - len(lead.lstrip())] + tail[at:]
