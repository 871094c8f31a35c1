"""What the families of MaxText share. It has no processor files, and writes each chat format by hand."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from shard_format.arithmetic import Array
from shard_format.images.families.family import Family, Pixels

_HALF = np.float32(127.5)


@dataclass(frozen=True)
class MaxTextFamily(Family):
    models: ClassVar[tuple[str, ...]]  # its values of `model_name`
    side: ClassVar[int]  # of every image, in pixels
    known_ids: ClassVar[dict[str, int]]  # that its code takes for granted

    def features_in(self, pixels: Pixels) -> int:
        return self.runs(self.stand_in)[0]


def normalised(image: Any) -> Array:
    return (np.asarray(image, np.float32) - _HALF) / _HALF


def turns_template(start: str, opener: str, speaker: str, closer: str, *, has_system_turn: bool) -> str:
    """Returns MaxText's format for one exchange, repeated for each further one. A newline comes between turns."""
    system = "{% set setting, turns = '', messages %}"
    if not has_system_turn:  # it starts the first question, as in Gemma's own template
        system += (
            "{% if messages and messages[0].role == 'system' %}"
            "{% set setting, turns = messages[0].content + '\\n\\n', messages[1:] %}{% endif %}"
        )
    return (
        f"{start}{system}{{% for message in turns %}}"
        "{% if message.role not in ('system', 'user', 'assistant') %}"
        "{{ raise_exception('MaxText has no format for a ' + message.role + ' turn') }}{% endif %}"
        f"{opener}{{{{ '{speaker}' if message.role == 'assistant' else message.role }}}}{{{{ '\\n' }}}}"
        f"{{{{ setting if loop.first }}}}{{{{ message.content }}}}{closer}"
        "{{ '\\n' if add_generation_prompt or not loop.last }}{% endfor %}"
        f"{{{{ '{opener}{speaker}\\n' if add_generation_prompt }}}}"
    )
