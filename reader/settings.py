"""The settings that a builder's calls have given, and what follows from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from reader.arguments import token_count, whole
from reader.batches.assembly import batch_shapes, sampling_shapes
from reader.batches.images import PixelMaker, pixel_maker
from reader.batches.placement import Placement
from reader.ordering.lanes.strands import Strands
from reader.ordering.order import Order
from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.images.policy import ImagePolicy
from shard_format.rows.layout import Layout

_LARGE_BATCH = 1 << 18  # positions on one host: a second loading thread is slower at half of this, and faster from here
_MOST_ROWS_AT_ONCE = 128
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


@dataclass(frozen=True)
class Timeline(Generic[T]):
    """A setting that changes during a run: at a step, or once the run has had so many tokens."""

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

    def at(self, step: int, step_of: Callable[[Moment], int]) -> T:
        """Returns the value that began last."""
        by_step = sorted(self.later, key=lambda change: step_of(change[0]))
        begun = [value for moment, value in by_step if step_of(moment) <= step]
        return begun[-1] if begun else self.first

    def changes_after(self, step: int, step_of: Callable[[Moment], int]) -> list[int]:
        return [first_step for moment, _ in self.later if (first_step := step_of(moment)) > step]


class Ending(Enum):
    """What happens when the rows run out."""

    DROP_REMAINDER = auto()
    FILL_LAST = auto()
    PAD_FOREVER = auto()


class WeightsBy(StrEnum):
    """What a mixture's weights are shares of."""

    TOKENS = "tokens"
    EXAMPLES = "examples"


@dataclass(frozen=True)
class Cap:
    """The most that a run reads of a source."""

    epochs: float | None = None
    tokens: int | None = None

    def rows(self, source: Source, never_read: int) -> int:
        """Returns where the source ends, as a cursor counts rows. That count includes some that were never read."""
        by_epochs = math.inf if self.epochs is None else round(self.epochs * source.rows)
        by_tokens = math.inf if self.tokens is None else never_read + self.tokens * source.rows // source.tokens
        return int(min(by_epochs, by_tokens))


@dataclass(frozen=True)
class ReadLimits:
    threads: int | None = None
    prefetch: int = 2
    max_open_shards: int | None = None
    timeout: float = 120.0
    attempts: int = 3
    cache_dir: str | None = None
    cache_bytes: int | None = None


@dataclass(frozen=True)
class Settings:
    sources: dict[str, Source]  # by id
    weights: Timeline[dict[str, float]]  # by id
    weights_by: WeightsBy = WeightsBy.TOKENS
    caps: dict[str, Cap] = field(default_factory=dict)
    is_mixture: bool = False
    is_pinned: bool = False  # the user named the snapshot, so a state may not choose another
    rebuilt: tuple[str, ...] = ()  # the folders of a mixture's sources that may be other datasets than a state knew
    order: Order = Order()
    epochs: int | None = 1
    is_repeated: bool = False  # repeat() gave the epochs, so a trainer may not choose them
    batch_sizes: Timeline[int] = Timeline(0)
    cut_length: int | None = None
    filled_size: int | None = None  # the rows that are delivered, if that is more than are read
    microbatches: int | None = None
    ending: Ending = Ending.DROP_REMAINDER
    shift: bool = False
    merge_segments: bool = False
    with_source_ids: bool = False
    for_sampling: bool = False
    with_text: bool = False
    images: ImagePolicy | None = None  # for a part of a mixture that has none itself
    first_step: int = 0
    placement: Placement = Placement()
    limits: ReadLimits = ReadLimits()

    @classmethod
    def of(cls, source: Source, **others: Any) -> "Settings":
        return cls({source.id: source}, Timeline({source.id: 1.0}), **others)

    @property
    def first_source(self) -> Source:
        return next(iter(self.sources.values()))

    @cached_property
    def layout(self) -> Layout:
        """That of the rows as they are delivered. Raises `UsageError` if the sources' lengths differ."""
        first = self.first_source
        if self.cut_length:
            return replace(first.layout, length=self.cut_length, images=self.image_policy)
        layouts = [source.layout for source in self.sources.values()]
        for other in self.sources.values():
            if other.layout.length != first.layout.length:
                lengths = (first.layout.length, other.layout.length)
                raise UsageError(
                    f"{first.name} and {other.name} have different lengths: {lengths[0]} and {lengths[1]}. "
                    f"Text can be read at a shorter length, with split_rows({min(lengths)})."
                )
        return replace(_widest(layouts) if first.layout.role_widths else first.layout, images=self.image_policy)

    @property
    def image_policy(self) -> ImagePolicy | None:
        """That of the source with the most images in a row. The others' differ in nothing else."""
        policies = [source.layout.images for source in self.sources.values() if source.layout.images]
        return max(policies, key=lambda policy: policy.most_in_a_row, default=self.images)

    @cached_property
    def is_packed(self) -> bool:
        """Whether a delivered row may hold examples that must not attend to each other."""
        return not self.merge_segments and any(source.is_packed for source in self.sources.values())

    @cached_property
    def loading_threads(self) -> int:
        """Two load side by side where reads wait or the arrays are large. Else they would only contend for the GIL."""
        return 2 if self._reads_wait or self._own_rows * self.layout.length >= _LARGE_BATCH else 1

    @cached_property
    def steps_at_once(self) -> int:
        """Small batches are loaded several at a time, as each load has a fixed cost of about 20 rows'."""
        if self._reads_wait or not self.limits.prefetch:
            return 1
        return max(1, min(_MOST_ROWS_AT_ONCE, _LARGE_BATCH // self.layout.length) // max(1, self._own_rows))

    @property
    def _reads_wait(self) -> bool:
        is_remote = any(source.is_remote for source in self.sources.values())
        return bool(self.limits.threads or self.layout.images or is_remote)

    @property
    def _own_rows(self) -> int:
        """The most that this host has of a batch."""
        lead = self.lead_shape(max(self.batch_sizes.values))
        return math.prod(lead[:-1]) * len(self.placement.own_rows(lead))

    def pixel_maker(self, policy: ImagePolicy) -> PixelMaker:
        """PyTorch's pixels are made as transformers makes them by default: on torchvision, if that is installed."""
        return pixel_maker(policy, not self.placement.has_fixed_shapes)

    def check_images(self) -> None:
        """Loads the image processor, so that a lack of it is found at once, and forked workers have it."""
        if policy := self.layout.images:
            if self.merge_segments:
                raise UsageError("merge_segments() would let a chat see the images of the one before. Leave it out.")
            if not policy.processor and not self.placement.has_fixed_shapes:
                raise UsageError(
                    "These images were prepared for MaxText. For to_torch(), prepare with --image-policy transformers."
                )
            self.pixel_maker(policy)

    def lead_shape(self, batch_size: int) -> tuple[int, ...]:
        """A global array's shape before a row's own: `(batch,)`, or `(microbatches, batch / microbatches)`."""
        if self.microbatches:
            return self.microbatches, batch_size // self.microbatches
        return (self.filled_size or batch_size,)

    @property
    def hosts(self) -> int:
        """How many hosts like this one would hold a batch, at the size of which it has the largest share."""
        shares = map(self._own_columns, self.batch_sizes.values)
        return min((columns // len(own) for own, columns in shares if len(own)), default=1)

    @cached_property
    def own_strands(self) -> dict[int, Array]:
        """With lanes, the strands that fill this host's rows, for each batch size."""
        shares = {size: self._own_columns(size) for size in self.batch_sizes.values if self.order.lanes}
        return {size: Strands(self.order.strands, columns).of_slots(own) for size, (own, columns) in shares.items()}

    def _own_columns(self, batch_size: int) -> tuple[Array, int]:
        """Returns this host's rows of a microbatch, without those that only fill it, and the number of all hosts'."""
        own, columns = self.placement.own_rows(self.lead_shape(batch_size)), batch_size // (self.microbatches or 1)
        return own[own < columns], columns

    def check_placement(self, *, with_lengths: bool = True) -> None:
        """Raises `UsageError` unless every batch divides among the hosts and devices."""
        shapes_of = sampling_shapes if self.for_sampling else batch_shapes
        shapes = shapes_of(self.layout) if with_lengths else {}
        for size in self.batch_sizes.values:
            self.placement.check(self.lead_shape(size), shapes)


def _widest(layouts: list[Layout]) -> Layout:
    """Returns the layout of pairs that has room for those of each of these, and a loss mask if one has."""
    widest = max(layouts, key=lambda layout: layout.has_loss_mask)
    return widest if len({layout.prompt_length for layout in layouts}) == 1 else replace(widest, prompt_length=None)
