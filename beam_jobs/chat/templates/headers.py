"""Where an answer's trained text starts: after as much of the generation prompt as the loop writes for it.

White space between a header's parts is not compared, as many templates write it differently in the two places.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, REASONING, Message, shared_length
from beam_jobs.chat.templates import probes
from beam_jobs.chat.templates.probes import ANSWER_TURN, CALL_TURN, EXCHANGE, RESULT_TURN, SYSTEM_TURN, USER_TURN
from beam_jobs.chat.templates.rendering import no_span

# A marker, a word or a sign, and the white space after it. A header never ends inside one.
_ATOM = re.compile(r"(<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S)(\s*)")
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_SPEAKER = re.compile("assistant|model|bot", re.IGNORECASE)
_MOST_NESTED = 100  # groups in a pattern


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


class Headers:
    """Raises `BadRecord` if the generation prompt and the answers do not bear each other out."""

    def __init__(self, prober: probes.Prober) -> None:
        self._prober = prober
        self.user_atoms = atoms(prober.render(EXCHANGE * 2).text_of(2).partition(probes.QUESTION)[0])  # of a later turn
        self._usual = self._learn([USER_TURN])
        self._by_role: dict[str | None, list[_TurnHeader]] = {}  # by the role before the answer
        with suppress(BadRecord):  # the template forbids that order
            self._by_role["tool"] = self._learn([USER_TURN, CALL_TURN, RESULT_TURN]) + self._usual
        for role, before in {None: [], "system": [SYSTEM_TURN], ASSISTANT: EXCHANGE}.items():
            with suppress(BadRecord):
                self._by_role[role] = self._learn_unprompted(before) + self._usual

    @property
    def usual_atoms(self) -> list[str]:
        """What every answer to a user starts with."""
        return atoms(self._usual[0].text)[: self._usual[0].required]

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
        is_opener = earlier_rest.strip() and _squeezed(earlier_rest) in _squeezed(opener)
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


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _with_closing_space_of(lead: str, header: str) -> str:
    """Returns the header with the answer's white space at its end, if that is another and not just more or less."""
    count = len(atoms(header))
    if count == 0 or _shared_atoms(header, lead) < count:
        return header
    ours, theirs = _ATOM.findall(header)[-1][1], _ATOM.findall(lead)[count - 1][1]
    return header if ours.startswith(theirs) or theirs.startswith(ours) else header.rstrip() + theirs
