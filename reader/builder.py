"""The reader's public face."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

from reader.assembly import batch_shapes
from reader.loading import lead_shape
from reader.order import Shuffle
from reader.placement import HostSlice, Placement
from reader.schedule import Schedule
from reader.settings import Ending, ReadLimits, Settings, Stage
from reader.sources import Source
from reader.tracing import Segment, trace_step
from shard_format import UsageError
from shard_format.rows import Layout

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec

    from reader.iterator import BatchDataset

Path = str | os.PathLike[str]
Weights = Mapping[Any, float]  # by path
# These calls mean something else in another order. The rest may come anywhere.
_ORDER = {"shuffle": 0, "repeat": 1, "batch": 2, "for_host": 3, "to_mesh": 3}


class GrainPipelineBuilder:
    """Builds a `grain.IterDataset` of batches. Each call returns a new builder, and only `batch` is required.

    GrainPipelineBuilder("out/web").shuffle(seed=0).repeat(None).batch(256).shift().to_mesh(mesh).build()
    """

    def __init__(self, path: Path, snapshot: int | None = None) -> None:
        """Opens the given snapshot. The default is the newest, or the one in a restored state."""
        source = Source.open(path, None if snapshot is None else _whole("snapshot", snapshot, 1))
        self._settings = replace(_single(source), is_pinned=snapshot is not None)
        self._calls: tuple[str, ...] = ()

    @classmethod
    def mix(cls, weights: Weights, *, stages: Mapping[int, Weights] | None = None) -> Self:
        """Datasets in these shares of tokens, each repeating for ever. `stages` gives new weights from a step on."""
        by_step = {0: weights} | {_whole("a stage's step", step, 1): mix for step, mix in (stages or {}).items()}
        opened = {name: Source.open(name) for name in dict.fromkeys(path for mix in by_step.values() for path in mix)}
        schedule = tuple(Stage(step, _weights_by_id(mix, opened)) for step, mix in sorted(by_step.items()))
        first, *others = opened.values()
        for other in others:
            _check_mixable(first, other)
        sources = {source.id: source for source in opened.values()}
        return cls._of(Settings(sources, schedule, is_mixture=True, epochs=None))

    @classmethod
    def synthetic(cls, max_target_length: int, vocab_size: int = 32000, rows: int = 1 << 40) -> Self:
        """Random tokens with no I/O, to measure a trainer alone."""
        sizes = {"max_target_length": max_target_length, "vocab_size": vocab_size, "rows": rows}
        return cls._of(_single(Source.synthetic(*(_whole(name, size, 1) for name, size in sizes.items()))))

    @property
    def layout(self) -> Layout:
        """The rows' `task`, `length`, `vocab_size` and `pad_id`."""
        return self._only_source().layout

    def shuffle(self, seed: int = 0, *, window: int | None = None) -> Self:
        """All rows, in a new order each epoch. With `window`, only that many shards are in use at a time."""
        shuffle = Shuffle(_whole("seed", seed, 0), None if window is None else _whole("window", window, 1))
        return self._then("shuffle", shuffle=shuffle)

    def repeat(self, epochs: int | None = None) -> Self:
        """`None` is for ever. A batch may span the end of an epoch, so only the very last one can be short."""
        if self._settings.is_mixture and epochs is not None:
            raise UsageError(f"A mixture's sources repeat for ever, so it cannot repeat({epochs}). Stop at a step.")
        return self._then("repeat", epochs=None if epochs is None else _whole("epochs", epochs, 1))

    def batch(self, size: int, drop_remainder: bool = True, *, microbatches: int | None = None) -> Self:
        """`size` is the global batch. `drop_remainder=False` fills the last one with weightless rows.

        With `microbatches`, arrays are `[microbatches, size / microbatches, ...]`.
        """
        size = _whole("the batch size", size, 1)
        if microbatches is not None and size % (microbatches := _whole("microbatches", microbatches, 1)):
            raise UsageError(f"A batch of {size} rows does not divide into {microbatches} microbatches.")
        ending = Ending.DROP_REMAINDER if drop_remainder else Ending.FILL_LAST
        return self._then("batch", batch_size=size, microbatches=microbatches, ending=ending)

    def pad_forever(self) -> Self:
        """After the last row, goes on with weightless batches, as MaxText's `generate_padding_batch` does."""
        if self._settings.ending is Ending.DROP_REMAINDER or self._settings.epochs is None:
            raise UsageError("pad_forever() follows batch(size, drop_remainder=False), on data that ends.")
        return self._then("pad_forever", ending=Ending.PAD_FOREVER)

    def shift(self) -> Self:
        """Makes `targets` the next tokens. Nothing is predicted across a document boundary."""
        return self._not_for_pairs("shift")._then("shift", shift=True)

    def merge_segments(self) -> Self:
        """Makes each row one segment, which attends and predicts across documents, as in MLPerf and Megatron."""
        return self._not_for_pairs("merge_segments")._then("merge_segments", merge_segments=True)

    def start_at(self, step: int) -> Self:
        """Starts where a run with these settings would be after that many batches."""
        return self._then("start_at", first_step=_whole("step", step, 0))

    def reading(
        self,
        *,
        threads: int | None = None,
        prefetch: int = ReadLimits.prefetch,
        max_open_shards: int | None = None,
        timeout: float = ReadLimits.timeout,
        attempts: int = ReadLimits.attempts,
    ) -> Self:
        """Tunes I/O; no batch depends on it. By default `gs://` gets 64 threads, and a local disk none."""
        if not timeout > 0:
            raise UsageError(f"timeout must be above 0 seconds, not {timeout!r}.")
        limits = ReadLimits(
            None if threads is None else _whole("threads", threads, 1),
            _whole("prefetch", prefetch, 0),
            None if max_open_shards is None else _whole("max_open_shards", max_open_shards, 1),
            timeout,
            _whole("attempts", attempts, 1),
        )
        return self._then("reading", limits=limits)

    def for_host(self, index: int, count: int) -> Self:
        """The `index`-th of `count` contiguous slices of each global batch, as numpy."""
        if _whole("the host index", index, 0) >= _whole("the host count", count, 1):
            raise UsageError(f"The host index must be below the host count {count}, not {index}.")
        return self._placed("for_host", HostSlice(int(index), int(count)))

    def to_mesh(self, mesh: "Mesh", spec: "PartitionSpec | None" = None) -> Self:
        """Batches of `jax.Array`. `spec` splits `[rows, sequence]`; by default, rows over all the mesh's axes."""
        from jax.sharding import Mesh, PartitionSpec

        from reader.mesh import OnMesh

        if not isinstance(mesh, Mesh) or not isinstance(spec, PartitionSpec | None):
            raise UsageError(f"to_mesh() takes a jax.sharding.Mesh and a PartitionSpec, not {mesh!r} and {spec!r}.")
        return self._placed("to_mesh", OnMesh(mesh, PartitionSpec(mesh.axis_names) if spec is None else spec))

    def build(self) -> "BatchDataset":
        from reader.iterator import BatchDataset

        settings = self._batched("build")
        if Schedule.begin(settings).end(settings.ending) == 0:
            raise UsageError(
                f"{self._only_source().name} has {self._only_source().rows} rows, too few for one batch of "
                f"{settings.batch_size}. Use a smaller batch, repeat(), or drop_remainder=False."
            )
        return BatchDataset(settings)

    def steps_per_epoch(self) -> int:
        settings = self._batched("steps_per_epoch")
        if settings.is_mixture:
            raise UsageError("A mixture has no epoch. epochs_in(steps) gives each source's.")
        full, rest = divmod(self._only_source().rows, settings.batch_size)
        return full + (rest > 0 and settings.ending is not Ending.DROP_REMAINDER)

    def epochs_in(self, steps: int) -> dict[str, float]:
        """How many epochs of each source a run of that many steps takes."""
        settings = self._batched("epochs_in")
        cursors = Schedule.begin(settings).phase_at(_whole("steps", steps, 0)).cursors_at(steps)
        return {s.name: cursors[key].epoch + cursors[key].position / s.rows for key, s in settings.sources.items()}

    def trace(self, step: int) -> list[Segment]:
        """Every segment of that step's global batch, for a run that has had these settings from the start."""
        settings = self._batched("trace")
        return trace_step(Schedule.begin(settings), settings.sources, step, settings.ending)

    @classmethod
    def _of(cls, settings: Settings, calls: tuple[str, ...] = ()) -> Self:
        builder = cls.__new__(cls)
        builder._settings, builder._calls = settings, calls
        return builder

    def _then(self, call: str, **changes: Any) -> Self:
        if call in self._calls:
            raise UsageError(f"{call}() was already called on this builder.")
        for earlier in self._calls:
            if call in _ORDER and _ORDER.get(earlier, -1) >= _ORDER[call]:
                order = "shuffle, repeat, batch, then one of for_host and to_mesh"
                raise UsageError(f"{call}() cannot follow {earlier}(). The order is {order}.")
        return self._of(replace(self._settings, **changes), (*self._calls, call))

    def _placed(self, call: str, placement: Placement) -> Self:
        builder = self._then(call, placement=placement)
        placement.check(lead_shape(self._batched(call)), batch_shapes(self.layout))
        return builder

    def _batched(self, call: str) -> Settings:
        if not self._settings.batch_size:
            raise UsageError(f"Call batch(size) before {call}().")
        return self._settings

    def _only_source(self) -> Source:
        """In a mixture, the first: their batches have one shape."""
        return next(iter(self._settings.sources.values()))

    def _not_for_pairs(self, call: str) -> Self:
        if self.layout.task == "dpo":
            raise UsageError(f"{call}() does not apply to DPO batches, which have no `targets`.")
        return self


def _single(source: Source) -> Settings:
    return Settings({source.id: source}, (Stage(0, {source.id: 1.0}),))


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def _weights_by_id(weights: Weights, opened: dict[Any, Source]) -> dict[str, float]:
    by_id: dict[str, float] = {}
    for path, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise UsageError(f"The weight of {path} must be a finite number from 0 up, not {weight!r}.")
        if opened[path].id in by_id:
            raise UsageError(f"{path} is the same dataset as another source of the mixture. List it once.")
        by_id[opened[path].id] = float(weight)
    if not any(by_id.values()):
        raise UsageError("A mixture needs a source with a weight above 0.")
    return by_id


def _check_mixable(first: Source, other: Source) -> None:
    def traits(source: Source) -> dict[str, object]:
        return {
            "tokenizers": source.stored and source.stored.manifest.tokenizer.digest,
            "lengths": source.layout.length,
            "batch arrays": batch_shapes(source.layout),
        }

    for (name, ours), theirs in zip(traits(first).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise UsageError(f"{first.name} and {other.name} have different {name}: {ours} and {theirs}.")
