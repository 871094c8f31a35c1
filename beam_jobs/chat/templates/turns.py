"""Where, within the text that a template wrote for an assistant's message, the model's own words start and end.

<|im_start|>assistant\\n Hello.<|im_end|> \\n
└─ the header          └─ trained       └─ after the terminator
"""

from beam_jobs.chat.templates import probes
from beam_jobs.chat.templates.headers import Headers
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.rendering import Render, Span
from beam_jobs.chat.templates.terminators import Terminators
from beam_jobs.chat.templates.turn_output import Steps, atoms, no_span


class Turns:
    """Learns a template's headers and terminators from probes. Raises `BadRecord` if they do not check out."""

    def __init__(self, steps: Steps, markers: Markers, eos: str | None) -> None:
        self._headers = Headers(steps)
        self._terminators = Terminators(steps, markers, eos, self._headers.usual_atoms)
        self._prove(steps.render(probes.EXCHANGE * 3))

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
