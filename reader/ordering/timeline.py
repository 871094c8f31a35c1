"""A setting that changes during a run: at a step, or once the run has had so many tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from reader.arguments import token_count, whole
from shard_format import UsageError

T = TypeVar("T")


class Moment(NamedTuple):
    amount: int
    is_in_tokens: bool = False

    @classmethod
    def of(cls, key: Any, name: str) -> "Moment":
        """`1000` is a step, and `"20B"` or `"1000 tokens"` is a number of tokens."""
        if isinstance(key, str) and not key.strip().isdecimal():
            return cls(token_count(name, key), is_in_tokens=True)
        return cls(whole(name, int(key) if isinstance(key, str) else key, 0))


StepOf = Callable[[Moment], int]


@dataclass(frozen=True)
class Timeline(Generic[T]):
    first: T
    later: tuple[tuple[Moment, T], ...] = ()

    @classmethod
    def of(cls, values: Mapping[Any, T], name: str) -> "Timeline[T]":
        by_moment = {Moment.of(key, f"Each key of {name}"): value for key, value in values.items()}
        if Moment(0) not in by_moment or len(by_moment) < len(values):
            raise UsageError(f"{name} must have a value from step 0, and each step once. It has: {list(values)}.")
        first = by_moment.pop(Moment(0))
        return cls(first, tuple((moment, by_moment[moment]) for moment in sorted(by_moment)))

    @property
    def values(self) -> list[T]:
        return [self.first, *(value for _, value in self.later)]

    def at(self, step: int, step_of: StepOf) -> T:
        """Returns the value that began last."""
        by_step = sorted(self.later, key=lambda change: step_of(change[0]))
        begun = [value for moment, value in by_step if step_of(moment) <= step]
        return begun[-1] if begun else self.first

    def changes_after(self, step: int, step_of: StepOf) -> list[int]:
        return [first_step for moment, _ in self.later if (first_step := step_of(moment)) > step]
