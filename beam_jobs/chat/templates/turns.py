"""Where, within the text that a template wrote for an assistant's message, the model's own words start and end.

<|im_start|>assistant\\n Hello.<|im_end|> \\n
└─ the header          └─ trained       └─ after the terminator
"""

from contextlib import suppress

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import shared_length
from beam_jobs.chat.templates import probes
from beam_jobs.chat.templates.headers import Headers, after_atoms, atoms
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.probes import ANSWER_TURN, CALL_TURN, EXCHANGE, RESULT_TURN, USER_TURN, Prober
from beam_jobs.chat.templates.rendering import Render, Span, no_span


class TurnFinder:
    """Learns a template's headers and terminators from probes. Raises `BadRecord` if they do not check out."""

    def __init__(self, prober: Prober, markers: Markers, eos: str | None) -> None:
        self._headers = Headers(prober)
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

    def __init__(self, prober: Prober, markers: Markers, eos: str | None, headers: Headers) -> None:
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
