"""What `verify` found."""

from dataclasses import dataclass
from enum import StrEnum

from shard_format import UsageError
from shard_format.tally import Tally


class CodeNotNamed(UsageError):
    """A dataset is data, so the code that it names runs only if the user names it too."""


class Shards(StrEnum):
    """Counts of shards. They stand beside the `Count`s of what the shards hold."""

    CHECKED = "checked"
    COMPARED = "compared"  # with what the reference tokenizer makes of their sources
    OF_ANOTHER_VERSION = "of_another_version"  # they differ from that, but another version of the algorithms made them
    DAMAGED = "damaged"  # missing, or not the bytes that were written
    REPAIRED = "repaired"
    BAD = "bad"


@dataclass
class Findings:
    problems: list[str]
    counts: Tally
