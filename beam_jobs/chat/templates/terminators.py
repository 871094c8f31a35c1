"""Where an answer's trained text ends: with its end-of-turn token, whichever step writes that."""

from contextlib import suppress

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.probes import ANSWER_TURN, CALL_TURN, EXCHANGE, RESULT_TURN, USER_TURN
from beam_jobs.chat.templates.turn_output import Steps, after_atoms, atoms, shared_atoms


class Terminators:
    def __init__(self, steps: Steps, markers: Markers, eos: str | None, answer_header: list[str]) -> None:
        self._steps = steps
        self._markers = markers
        self._trailers: list[tuple[str, str]] = []  # a terminator, and text that the same step writes after it
        self._borrowed: set[str] = set()  # terminators that the next message's step writes, such as GLM's `<|user|>`
        earlier, last = steps.answer([USER_TURN], EXCHANGE), steps.answer([USER_TURN], [])
        # A step may end with the next turn's header: a user's, if that turn's own step writes none.
        next_headers = [answer_header, [] if steps.user_header() else atoms(steps.before_first_question())]
        for tail in (earlier.tail.rstrip(), last.tail.rstrip()):
            terminator = markers.through_first_run(self._without_header(tail, *next_headers), eos)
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
        count = shared_atoms(own[::-1], before_question[::-1])
        if answer_header and own[-len(answer_header) :] == answer_header:
            count = len(answer_header)
        at_least = 1 if self._markers.leading(tail, 0) else 0
        return tail[: after_atoms(tail, max(at_least, len(own) - count))] if count else tail

    def _learn_call_terminator(self, *, answers_have_one: bool) -> None:
        """Borrows the marker after a tool call, if the call's own step leaves it to the result's step."""
        alone = self._steps.answer([USER_TURN], [], CALL_TURN)
        answered = self._steps.answer([USER_TURN], [RESULT_TURN, ANSWER_TURN], CALL_TURN)
        following = self._markers.leading(answered.after, 0)
        if following is None:
            return
        marker = following[1]
        ends_a_last_call = alone.lead.rstrip().endswith(marker)
        ends_an_answered_call = answered.lead.rstrip().endswith(marker)
        if not answers_have_one or (ends_a_last_call and not ends_an_answered_call):
            self._borrowed.add(marker)
