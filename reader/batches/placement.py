"""Which rows of the global batch this host reads, and what it hands over."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from reader.batches.assembly import Batch
from shard_format import UsageError
from shard_format.arithmetic import Array


@dataclass(frozen=True)
class Placement:
    """The whole batch, as numpy, and the base of the other placements. `lead` is `Settings.lead_shape`."""

    has_fixed_shapes: ClassVar[bool] = True

    def check(self, lead: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> None:
        """Raises `UsageError` if arrays of these shapes cannot be divided among the hosts."""

    def own_rows(self, lead: tuple[int, ...]) -> Array:
        """Returns this host's rows along the last axis of `lead`, ascending."""
        return np.arange(lead[-1])

    def deliver(
        self, batch: Batch, lead: tuple[int, ...], own_rows: Array, whole: Container[str] = ()
    ) -> dict[str, Any]:
        """Turns this host's rows into what the trainer is given. The arrays in `whole` have no axis of tokens."""
        return batch

    def agree(self, lead: tuple[int, ...], facts: dict[str, object]) -> None:
        """Raises if the hosts' facts differ. Only a mesh has a way to reach the other hosts."""


@dataclass(frozen=True)
class HostSlice(Placement):
    """One of `count` equal slices of each batch, as numpy."""

    index: int
    count: int

    def check(self, lead: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> None:
        if lead[-1] % self.count:
            raise UsageError(f"A {describe(lead)} does not divide among {self.count} hosts.")

    def own_rows(self, lead: tuple[int, ...]) -> Array:
        return np.arange(lead[-1]).reshape(self.count, -1)[self.index]


def describe(lead: tuple[int, ...]) -> str:
    return f"{'microbatch' if len(lead) > 1 else 'batch'} of {lead[-1]} rows"
