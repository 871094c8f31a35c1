"""Where, within the text that a template wrote for an assistant's message, the model's own words start and end.

<|im_start|>assistant\\n Hello.<|im_end|> \\n
└─ the header          └─ trained       └─ after the terminator

A header is what the generation prompt and the answers agree on, and a template on which they do not is refused. A token
that straddles its end is trained. GLM has no terminator: the next turn's role token ends an answer and is trained, and
the last answer has none.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, REASONING, Message, shared_length
from beam_jobs.chat.templates import probes
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.probes import (
    ANSWER_TURN,
    CALL_TURN,
    EXCHANGE,
    RESULT_TURN,
    SYSTEM_TURN,
    USER_TURN,
    Prober,
)
from beam_jobs.chat.templates.rendering import Render, Span, no_span

# A marker, a word or a sign, and the white space after it. A header never ends inside one.
_ATOM = re.compile(r"(<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S)(\s*)")
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_SPEAKER = re.compile("assistant|model|bot", re.IGNORECASE)
_MOST_NESTED = 100  # groups in a pattern


class TurnFinder:
    """Learns a template's headers and terminators from probes. Raises `BadRecord` if they do not check out."""

    def __init__(self, prober: Prober, markers: Markers, eos: str | None) -> None:
        self._headers = _Headers(prober)
        self._terminators = _Terminators(prober, markers, eos, self._headers)
        self._prove(prober.render(EXCHANGE * 3))

    def spans(self, render: Render, number: int, role_before: str | None) -> list[Span]:
        """Returns an answer's trained text. It has several spans if the template writes a tool's result inside it."""
        runs = render.visible_runs(number)
        if not runs:
            raise no_span("the template writes nothing for it, or not in a loop over the messages")
        first_start, first_stop = runs[0]
        runs[0] = (self._headers.end(render.text, first_start, first_stop, role_before), first_stop)
        return [(start, max(start, self._terminators.end(render.text, start, stop))) for start, stop in runs]

    def _prove(self, render: Render) -> None:
        """Applies what was learned to a longer chat than it was learned from."""
        header = "".join(self._headers.usual_atoms)
        for number in range(1, len(render.runs), 2):
            trained = "".join(render.text[start:stop] for start, stop in self.spans(render, number, "user"))
            opener, answer, _ = trained.partition(probes.ANSWER)
            if not answer or probes.QUESTION in trained or (header and header in "".join(atoms(opener))):
                raise no_span(f"the trained text would be {trained[:120]!r}")


class _Terminators:
    """An answer's trained text ends with its end-of-turn token, whichever iteration of the loop writes that."""

    def __init__(self, prober: Prober, markers: Markers, eos: str | None, headers: "_Headers") -> None:
        self._prober = prober
        self._markers = markers
        self._trailers: list[tuple[str, str]] = []  # a terminator, and text that the same iteration writes after it
        self._borrowed: set[str] = set()  # terminators that the next iteration writes, such as GLM's `<|user|>`
        earlier, last = prober.answer([USER_TURN], EXCHANGE), prober.answer([USER_TURN], [])
        # An iteration may end with the next turn's header: a user's, if that turn's own writes none.
        opening = "" if headers.user_atoms else prober.render(EXCHANGE).text.partition(probes.QUESTION)[0]
        for tail in (earlier.tail.rstrip(), last.tail.rstrip()):
            terminator = markers.through_first_run(self._without_header(tail, headers.usual_atoms, atoms(opening)), eos)
            if terminator != tail:
                self._trailers.append((terminator.lstrip(), tail[len(terminator) :]))
        self._trailers.sort(key=lambda pair: -len("".join(pair)))
        if not earlier.tail.strip() and (following := markers.leading(earlier.after, 0)):
            self._borrowed.add(following[1])
        if not last.tail.strip() and (following := markers.leading(last.after, 0)) and following[1] == eos:
            self._borrowed.add(following[1])
        with suppress(BadRecord):  # the template has no tool calls
            self._learn_call_terminator(answers_have_one=bool(earlier.tail.strip()))

    def end(self, text: str, start: int, stop: int) -> int:
        """Returns the place after the terminator of the answer from `start` to `stop`."""
        said = text[start:stop].rstrip()
        for terminator, trailer in self._trailers:
            if said.endswith(terminator + trailer):
                return start + len(said) - len(trailer)
        if self._borrowed:
            following = self._markers.leading(text, stop)
            if following and following[1] in self._borrowed:
                return following.end()
        return start + len(said)

    def _without_header(self, tail: str, answer_header: list[str], before_question: list[str]) -> str:
        """Cuts a header from the end of a tail. A first marker stays: with no other, it is what ends the turn."""
        own = atoms(tail)
        count = shared_length(own[::-1], before_question[::-1])
        if answer_header and own[-len(answer_header) :] == answer_header:
            count = len(answer_header)
        at_least = 1 if self._markers.leading(tail, 0) else 0
        return tail.removesuffix(after_atoms(tail, max(at_least, len(own) - count))) if count else tail

    def _learn_call_terminator(self, *, answers_have_one: bool) -> None:
        """Borrows the marker after a tool call, if the call's own iteration leaves it to the result's."""
        alone = self._prober.answer([USER_TURN], [], CALL_TURN)
        answered = self._prober.answer([USER_TURN], [RESULT_TURN, ANSWER_TURN], CALL_TURN)
        following = self._markers.leading(answered.after, 0)
        if following is None:
            return
        marker = following[1]
        ends_a_last_call = alone.lead.rstrip().endswith(marker)
        ends_an_answered_call = answered.lead.rstrip().endswith(marker)
        if not answers_have_one or (ends_a_last_call and not ends_an_answered_call):
            self._borrowed.add(marker)


def atoms(text: str) -> list[str]:
    return [atom for atom, _ in _ATOM.findall(text)]


def after_atoms(text: str, count: int) -> str:
    """Returns what follows that many of a text's atoms."""
    ends = [0, *(found.end(1) for found in _ATOM.finditer(text))]
    return text[ends[count] :]


def _shared_atoms(first: str, second: str) -> int:
    return shared_length(atoms(first), atoms(second))


@dataclass(frozen=True)
class _TurnHeader:
    text: str
    required: int  # its first atoms, which every answer has. The rest, such as `<think>`, are untrained if present.
    ends_its_line: bool = False  # whether a newline must follow those, so that a longer header cannot pass for it

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        parts = _ATOM.findall(self.text)[: self.required + _MOST_NESTED]
        spaces = [self.text.removesuffix(self.text.lstrip()), *(space for _, space in parts)]
        rest = _any_start_of(spaces[-1])
        for number, (atom, _) in reversed(list(enumerate(parts))):
            spelled = r"\d+" if atom.isdigit() else re.escape(atom)  # a header may count the rounds
            if number < self.required:
                line_end = r"(?=[^\S\n]*\n)" if self.ends_its_line and number == self.required - 1 else ""
                rest = rf"\s*{spelled}{line_end}{rest}"
            else:
                word_end = r"\b" if atom[-1].isalnum() else ""
                rest = rf"(?:\s*{spelled}{word_end}{rest}|{_any_start_of(spaces[number])})"
        return re.compile(rest)


def _any_start_of(space: str) -> str:
    space = space[:_MOST_NESTED]
    return "".join(f"(?:{re.escape(character)}" for character in space) + ")?" * len(space)


class _Headers:
    """An answer's trained text starts after as much of the generation prompt as the loop writes for it.

    White space between a header's parts is not compared, as many templates write it differently in the two places.
    Raises `BadRecord` if the generation prompt and the answers do not bear each other out.
    """

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self.user_atoms = atoms(prober.render(EXCHANGE * 2).text_of(2).partition(probes.QUESTION)[0])  # of a later turn
        self._usual = self._learn([USER_TURN])
        self.usual_atoms = atoms(self._usual[0].text)[: self._usual[0].required]  # every answer to a user has them
        self._by_role: dict[str | None, list[_TurnHeader]] = {}  # by the role before the answer
        with suppress(BadRecord):  # the template forbids that order
            self._by_role["tool"] = self._learn([USER_TURN, CALL_TURN, RESULT_TURN]) + self._usual
        for role, before in {None: [], "system": [SYSTEM_TURN], ASSISTANT: EXCHANGE}.items():
            with suppress(BadRecord):
                self._by_role[role] = self._learn_unprompted(before) + self._usual

    def end(self, text: str, start: int, stop: int, role_before: str | None) -> int:
        """Returns the place after the header of the iteration from `start` to `stop`."""
        end = -1
        for header in self._by_role.get(role_before, self._usual):
            if found := header.pattern.match(text, start, stop):
                end = max(end, found.end())
        if end < 0:
            raise no_span("it does not start with the template's generation header")
        return end

    def _learn(self, before: list[Message]) -> list[_TurnHeader]:
        """Returns each spelling of the header, and then that of an earlier answer if it is another."""
        last = self._prober.answer(before, [])
        call = None
        with suppress(BadRecord):
            call = self._prober.answer(before, [], CALL_TURN).lead
        header = self._in_generation_prompt(before, last)
        if self._is_never_prompted(header, last):
            header = self._without_opener(last.lead, call)
        self._check(header, last.lead)

        matched = partial(_shared_atoms, header)
        counts = [matched(last.lead)]
        with suppress(BadRecord):
            counts.append(matched(self._prober.answer(before, [], ANSWER_TURN | {REASONING: probes.THOUGHT}).lead))
        if call is not None and self._names_the_speaker(atoms(header)[: matched(call)]):
            counts.append(matched(call))
        earlier = self._prober.answer(before, EXCHANGE).lead
        earlier_rest = after_atoms(earlier, matched(earlier))
        opener = after_atoms(last.lead, counts[0])
        is_opener = earlier_rest.strip() and "".join(earlier_rest.split()) in "".join(opener.split())
        headers = []
        if matched(earlier) < counts[0] and earlier_rest and not is_opener:
            headers.append(_TurnHeader(earlier, len(atoms(earlier))))
        else:
            counts.append(matched(earlier))
        spellings = {_with_closing_space_of(lead, header) for lead in (last.lead, earlier, call or last.lead)}
        required = min(counts)
        leads = [lead for lead in (header, last.lead, earlier, call) if lead and matched(lead) >= required > 0]
        ends_its_line = bool(leads) and all("\n" in _ATOM.findall(lead)[required - 1][1] for lead in leads)
        return [_TurnHeader(spelling, required, ends_its_line) for spelling in sorted(spellings)] + headers

    def _learn_unprompted(self, before: list[Message]) -> list[_TurnHeader]:
        """No model is prompted after these, so the header is whatever comes before the usual start of an answer."""
        usual = self._prober.answer([USER_TURN], EXCHANGE).lead
        end = self.end(usual, 0, len(usual), "user")
        lead = self._prober.answer(before, EXCHANGE).lead
        if not lead.endswith(usual[end:]):
            return []
        header = lead.removesuffix(usual[end:])
        whole = self._usual[0].text
        prefill = after_atoms(whole, _shared_atoms(whole, usual)).lstrip()
        return [_TurnHeader(header + prefill, len(atoms(header)))]

    def _in_generation_prompt(self, before: list[Message], answer: probes.Iteration) -> str:
        """Returns what the answer's iteration has of the generation prompt. The one before may write it all."""
        prompt = _after_last_words(self._prober.render(before, add_generation_prompt=True).text)
        written = _after_last_words(answer.before)
        count = _shared_atoms(prompt, written)
        follows_it = count == len(atoms(written))  # or else the turn before ends differently when it is the last
        if follows_it:
            prompt = after_atoms(prompt, count).removeprefix(written.removeprefix(written.rstrip()))
        elif count == len(atoms(prompt)) or not answer.lead.strip():
            return ""
        # The prompt may also have turns of its own, such as a reminder from the system.
        own, lead = atoms(prompt), atoms(answer.lead)
        matches = [shared_length(own[first : first + len(lead)], lead) for first in range(len(own))]
        best = max(matches, default=0)
        if follows_it and (best == 0 or best == matches[0] or (matches[0] == 0 and _THINKING.search(prompt))):
            return prompt
        if best == 0:
            raise no_span("the generation prompt does not start as an assistant's turn does")
        first = max(first for first, count in enumerate(matches) if count == best)
        return after_atoms(prompt, first)

    def _is_never_prompted(self, header: str, answer: probes.Iteration) -> bool:
        """Returns whether the iteration writes a header that the generation prompt lacks, or has only the start of."""
        prompted, lead = atoms(header), atoms(answer.lead)
        if prompted:
            return prompted == lead[: len(prompted)] != lead and not self._names_the_speaker(prompted)
        if not lead or "add_generation_prompt" not in self._prober.template.source:
            return bool(lead)
        written = _after_last_words(answer.before)  # it may hold the header, and then the lead is an opener
        if _SPEAKER.search(answer.lead):
            return not _SPEAKER.search(written)
        return (not written.strip() or lead[:1] == self.user_atoms[:1]) and not _THINKING.search(answer.lead)

    def _without_opener(self, lead: str, call: str | None) -> str:
        """Where an answer and a call start differently, the model has the choice, and must write it."""
        count = _shared_atoms(lead, call or lead)
        is_only_an_opener = count == 0 and not _SPEAKER.search(lead) and self.user_atoms[:1] != atoms(lead)[:1]
        if count == len(atoms(lead)) or not (is_only_an_opener or self._names_the_speaker(atoms(lead)[:count])):
            return lead
        return lead.removesuffix(after_atoms(lead, count).lstrip())

    def _names_the_speaker(self, start: list[str]) -> bool:
        """Returns whether these atoms are more than a user's header starts with too."""
        return start != self.user_atoms[: len(start)]

    def _check(self, header: str, lead: str) -> None:
        """Refuses a generation prompt that parts from the answer before it has said whose turn it is."""
        count = _shared_atoms(header, lead)
        do_part = count < min(len(atoms(header)), len(atoms(lead)))
        is_prefill = _THINKING.search(after_atoms(header, count)) and count == 0
        if do_part and not is_prefill and not self._names_the_speaker(atoms(header)[:count]):
            raise no_span(f"the generation prompt ends with {header[:80]!r}, but an answer starts with {lead[:80]!r}")


def _after_last_words(text: str) -> str:
    return text.rpartition(probes.QUESTION)[2].rpartition(probes.RESULT)[2]


def _with_closing_space_of(lead: str, header: str) -> str:
    """Returns the header with the answer's white space at its end, if that is another and not just more or less."""
    count = len(atoms(header))
    if count == 0 or _shared_atoms(header, lead) < count:
        return header
    ours, theirs = _ATOM.findall(header)[-1][1], _ATOM.findall(lead)[count - 1][1]
    return header if ours.startswith(theirs) or theirs.startswith(ours) else header.rstrip() + theirs
