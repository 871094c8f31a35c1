"""`GrainPipelineBuilder`, whose calls check their arguments and collect them as `Settings`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from reader.arguments import optional_whole, token_count, whole
from reader.batches.assembly import check_can_be_sampled, has_targets
from reader.batches.cutting import check_can_be_cut
from reader.batches.placement import HostSlice, Placement
from reader.mixtures import Weights, held_out_settings, mixture_settings, with_caps
from reader.ordering.order import Order
from reader.ordering.schedule import Schedule
from reader.planning import Plan, plan_run
from reader.pytorch.keys import ToTorch, check_names
from reader.run_file import RunFile
from reader.settings import Ending, ReadLimits, Settings, Timeline
from reader.sources import Source
from reader.tracing import Segment, trace_step
from shard_format import UsageError
from shard_format.io import storage
from shard_format.rows.layout import Layout

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec

Path = str | os.PathLike[str]
# These calls mean something else in another order. The rest may come anywhere.
_CALL_SEQUENCE = {"shuffle": 0, "repeat": 1, "batch": 2, "fill_to": 3, "for_host": 4, "to_mesh": 4, "to_torch": 4}
_MOST_STRANDS = 1 << 20  # each step works with arrays of that length


class GrainPipelineBuilder:
    """Builds a `grain.IterDataset` of batches. Each call returns a new builder, and only `batch` is required.

    The order is `shuffle`, `repeat`, `batch`, then `for_host`, `to_mesh` or `to_torch`. The rest may come anywhere.

    Args:
        path: The dataset's folder, local or remote.
        snapshot: By default the newest, or the one in a restored state.

    Example:
        builder = GrainPipelineBuilder("out/web").shuffle(seed=0).repeat(None).batch(256).shift()
        batch = next(iter(builder.for_host(0, 4).build()))
        assert len(batch["inputs"]) == 64
    """

    def __init__(self, path: Path, snapshot: int | None = None) -> None:
        source = Source.open(path, optional_whole("snapshot", snapshot, 1))
        self._settings = Settings.of(source, is_pinned=snapshot is not None)
        self._calls: tuple[str, ...] = ()

    @classmethod
    def mix(
        cls,
        weights: Weights,
        *,
        stages: Mapping[Any, Weights] | None = None,
        by: str = "tokens",
        max_epochs: Mapping[Any, float] | None = None,
        max_tokens: Mapping[Any, float | str] | None = None,
    ) -> Self:
        """Mixes datasets by a fixed interleave. Each repeats for ever, or up to its cap.

        A source ends at a whole stored row, and the others then share its weight. The run ends when a stage has no
        source left, even if a later stage has one. The sources must have the same tokenizer and types of token
        columns, and the same length unless `split_rows` is called. Sources of text must have the same EOS and BOS.

        Args:
            weights: Each path's share.
            stages: Other weights from a step on, such as `1000`, or from a number of tokens on, such as `"20B"`.
                A source that a stage leaves out is not read in it.
            by: What the weights are shares of: `"tokens"`, without padding, or `"examples"`, which are documents,
                chats or pairs.
            max_epochs: For some paths, the most epochs to read.
            max_tokens: For some paths, the most tokens to read.

        Example:
            GrainPipelineBuilder.mix({"out/web": 3, "out/code": 1}, stages={"20B": {"out/code": 1}})
        """
        return cls._of(with_caps(mixture_settings(weights, stages or {}, by), max_epochs or {}, max_tokens or {}))

    @classmethod
    def from_file(cls, path: Path) -> "GrainPipelineBuilder":
        """Returns the mixture that a run file describes: shuffled, repeated and batched as it says.

        Args:
            path: The YAML file, local or remote.
        """
        return builder_of(RunFile.load(path))

    @classmethod
    def synthetic(cls, max_target_length: int, vocab_size: int = 32000, rows: int = 1 << 40) -> Self:
        """Reads random tokens with no I/O, to measure a trainer alone.

        Args:
            max_target_length: The tokens in a row.
            vocab_size: Every id is below it.
            rows: The rows in an epoch.
        """
        source = Source.synthetic(
            whole("max_target_length", max_target_length, 1), whole("vocab_size", vocab_size, 1), whole("rows", rows, 1)
        )
        return cls._of(Settings.of(source))

    @property
    def layout(self) -> Layout:
        """The rows' `task`, `length`, `vocab_size` and `pad_id`."""
        return self._settings.layout

    @property
    def source_names(self) -> list[str]:
        """The sources as they were given, in the order of their `source_ids`."""
        return [source.name for source in self._settings.sources.values()]

    def shuffle(self, seed: int = 0, *, window: int | None = None, lanes: int | None = None) -> Self:
        """Puts all rows in a new order each epoch. A run cannot change these arguments when it resumes.

        Args:
            seed: The same seed gives the same order, on any hosts.
            window: Keeps only that many shards in use at a time, as suits a bucket. By default all are. With
                lanes, it counts the shards of one lane, and is at least 4: by default, enough for 64 in all.
            lanes: Fills each part of the batch from shards of its own, so that any number of hosts up to this many
                each download only their share of a bucket. If the mesh gives a host several separate runs of rows,
                count each run as a host.

        Example:
            GrainPipelineBuilder("out/web").shuffle(seed=0, window=4, lanes=8).batch(64).for_host(0, 8)
        """
        window, lanes = optional_whole("window", window, 1), optional_whole("lanes", lanes, 1)
        order = Order.of(whole("seed", seed, 0), window, lanes)
        if order.strands > _MOST_STRANDS:
            raise UsageError(
                f"{lanes:,} lanes with this window would read {order.strands:,} shards at once, and the limit is "
                f"{_MOST_STRANDS:,}. Set lanes to the most hosts that the run may have, and window to 4."
            )
        return self._then("shuffle", order=order)

    def repeat(self, epochs: int | None = None) -> Self:
        """Reads several epochs. Batches run on across the end of one.

        Args:
            epochs: `None` is for ever. In a mixture, a source that has had them leaves its share to the others.
        """
        return self._then("repeat", epochs=optional_whole("epochs", epochs, 1), is_repeated=True)

    def batch(
        self, size: int | Mapping[Any, int], drop_remainder: bool = True, *, microbatches: int | None = None
    ) -> Self:
        """Sets the size of the global batch.

        Args:
            size: The rows, or the rows from each step on. A key such as `"2B"` or `"5000 tokens"` is in tokens,
                padding included. No row is skipped or repeated at a change, but JAX compiles again for the new shape.
            drop_remainder: If false, the last batch is filled with rows that have no loss.
            microbatches: Makes the arrays `[microbatches, size / microbatches, ...]`. With lanes, the batch's row r
                is at `[r % microbatches, r // microbatches]`.

        Example:
            GrainPipelineBuilder("out/web").batch({0: 64, 1000: 128, "2B": 256}, microbatches=4)
        """
        given = size if isinstance(size, Mapping) else {0: size}
        checked = {moment: whole("the batch size", each, 1) for moment, each in given.items()}
        sizes = Timeline.of(checked, "The batch schedule")
        microbatches = optional_whole("microbatches", microbatches, 1)
        for each in sizes.values:
            if microbatches and each % microbatches:
                raise UsageError(f"A batch of {each} rows does not divide into {microbatches} microbatches.")
        ending = Ending.DROP_REMAINDER if drop_remainder else Ending.FILL_LAST
        return self._then("batch", batch_sizes=sizes, microbatches=microbatches, ending=ending)

    def fill_to(self, size: int) -> Self:
        """Adds rows with no loss after each batch's own, for a trainer that uses only the first rows.

        Args:
            size: The rows that each batch then has.
        """
        settings = self._batched("fill_to")
        if settings.microbatches:
            raise UsageError("fill_to() does not apply to microbatches.")
        return self._then("fill_to", filled_size=whole("the filled size", size, max(settings.batch_sizes.values)))

    def pad_forever(self) -> Self:
        """After the last row, gives batches with no loss, as MaxText's `generate_padding_batch` does."""
        if self._settings.ending is Ending.DROP_REMAINDER or not (self._settings.epochs or self._settings.caps):
            raise UsageError("Call pad_forever() after batch(size, drop_remainder=False), on data that ends.")
        return self._then("pad_forever", ending=Ending.PAD_FOREVER)

    def shift(self) -> Self:
        """Makes `targets` the next tokens. Nothing is predicted across a document boundary."""
        return self._with_targets("shift")._then("shift", shift=True)

    def merge_segments(self) -> Self:
        """Makes each row one segment, which attends and predicts across documents, as in MLPerf and Megatron."""
        return self._with_targets("merge_segments")._then("merge_segments", merge_segments=True)

    def split_rows(self, length: int) -> Self:
        """Delivers each stored row of text as several shorter ones, with the same trained pairs.

        The pieces follow each other, or with lanes come in successive steps. Positions start again in each, and
        `batch` counts them. Chats and pairs are never split, but can be in the mixture if they have this length.

        Args:
            length: The tokens in a delivered row. Unless it divides the stored length, each row's last piece is
                padded. A piece that holds only padding is delivered empty.
        """
        length = whole("the length of split rows", length, 1)
        for source in self._settings.sources.values():
            check_can_be_cut(source, length)
        return self._then("split_rows", cut_length=length)

    def with_source_ids(self) -> Self:
        """Adds `source_ids` to each batch: for each token its source's place in `mix()`, and -1 on padding.

        The array is int32, of `[batch, length]`, or `[batch, 1]` for pairs.
        """
        return self._then("with_source_ids", with_source_ids=True)

    def for_sampling(self, *, with_text: bool = False) -> Self:
        """Gives prompts padded on the left.

        Args:
            with_text: Adds them as strings, and the other kept values.
        """
        check_can_be_sampled(list(self._settings.sources.values()), with_text=with_text)
        return self._then("for_sampling", for_sampling=True, with_text=with_text)

    def held_out(self) -> Self:
        """Returns a new builder, for one pass over every source's holdout. It keeps `split_rows` and the source ids.

        A source that has no holdout is named in a warning.
        """
        calls = ("split_rows",) if self._settings.cut_length else ()
        return self._of(held_out_settings(self._settings), calls)

    def start_at(self, step: int) -> Self:
        """Starts where a run with these settings would be at a step.

        Args:
            step: The number of batches to leave out.
        """
        return self._then("start_at", first_step=whole("step", step, 0))

    def allow_rebuilt(self, *paths: Path) -> Self:
        """Lets a state be restored although some sources of the mixture were deleted and prepared again.

        Args:
            *paths: Those sources. Each starts from its first row.
        """
        if not self._settings.is_mixture:
            raise UsageError("allow_rebuilt() is for a mixture. To read a rebuilt dataset alone, restore no state.")
        folders = tuple(map(storage.locate, paths))
        known = {source.snapshot_on_disk().root for source in self._settings.sources.values()}
        if unknown := set(folders) - known:
            raise UsageError(f"allow_rebuilt(): {min(unknown)} is not a source of the mixture.")
        return self._then("allow_rebuilt", rebuilt=folders)

    def reading(
        self,
        *,
        threads: int | None = None,
        prefetch: int = ReadLimits.prefetch,
        max_open_shards: int | None = None,
        timeout: float = ReadLimits.timeout,
        attempts: int = ReadLimits.attempts,
        cache_dir: Path | None = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """Tunes I/O. No batch depends on it.

        Args:
            threads: The rows to read at once. By default 64 from a bucket, and one from a disk. Set it for a network
                mount too.
            prefetch: The batches to load ahead. Small ones from a local disk are loaded together, and count as one.
            max_open_shards: The local shards to keep open. By default 512, or an eighth of the limit on open files if
                that is less. With more shards than that, a full shuffle is slow: give `shuffle` a window.
            timeout: The seconds to wait for a bucket's answer, or with `threads` for a disk's.
            attempts: How often such a read is tried, before a `DatasetError` names the shard.
            cache_dir: Where a bucket's shards are kept. The file system must have hard links and `flock`.
            cache_bytes: The most that they may take there.
        """
        if not timeout > 0:
            raise UsageError(f"timeout must be above 0 seconds, not {timeout!r}.")
        limits = ReadLimits(
            threads=optional_whole("threads", threads, 1),
            prefetch=whole("prefetch", prefetch, 0),
            max_open_shards=optional_whole("max_open_shards", max_open_shards, 1),
            timeout=timeout,
            attempts=whole("attempts", attempts, 1),
            cache_dir=None if cache_dir is None else os.fspath(cache_dir),
            cache_bytes=optional_whole("cache_bytes", cache_bytes, 0),
        )
        return self._then("reading", limits=limits)

    def for_host(self, index: int, count: int) -> Self:
        """Delivers one of several equal, contiguous slices of each global batch, as numpy.

        Args:
            index: This host's, from 0.
            count: The number of hosts.
        """
        index, count = whole("the host index", index, 0), whole("the host count", count, 1)
        if index >= count:
            raise UsageError(f"The host index must be below the host count {count}, not {index}.")
        return self._placed("for_host", HostSlice(index, count))

    def to_mesh(self, mesh: "Mesh", spec: "PartitionSpec | None" = None, *, colocated: bool = False) -> Self:
        """Delivers `jax.Array`s. Each host reads only the rows that its devices hold.

        A model axis may span hosts, and a host may hold no rows. The builder can be pickled, with its mesh.

        Args:
            mesh: The trainer's.
            spec: How `[rows, sequence]` are sharded. By default, rows over all the mesh's axes.
            colocated: Under a single controller (Pathways), reads on the devices' hosts, with JAX's colocated Python.

        Example:
            GrainPipelineBuilder("out/web").batch(256).to_mesh(jax.make_mesh((jax.device_count(),), ("data",)))
        """
        from jax.sharding import Mesh, PartitionSpec

        from reader.batches.mesh import OnMesh

        if not isinstance(mesh, Mesh) or not isinstance(spec, PartitionSpec | None):
            raise UsageError(f"to_mesh() takes a jax.sharding.Mesh and a PartitionSpec, not {mesh!r} and {spec!r}.")
        if not isinstance(colocated, bool):
            raise UsageError(f"colocated must be True or False, not {colocated!r}.")
        spec = PartitionSpec(mesh.axis_names) if spec is None else spec
        return self._placed("to_mesh", OnMesh(mesh, spec, colocated))

    def to_torch(self, rank: int | None = None, world_size: int | None = None, *, padding_free: bool = False) -> Self:
        """Delivers this rank's slice of each global batch as tensors, under the keys of transformers' models.

        Args:
            rank: By default the process group's, or before there is one, torchrun's `RANK`. Where processes share a
                model's layers, give the rank and the world size of data parallelism.
            world_size: By default the process group's, or torchrun's `WORLD_SIZE`.
            padding_free: Lays a slice's tokens end to end, as `[1, tokens]`.
        """
        rank, world_size = optional_whole("rank", rank, 0), optional_whole("world_size", world_size, 1)
        if rank and world_size and rank >= world_size:
            raise UsageError(f"rank must be below the world_size {world_size}, not {rank}.")
        for source in self._settings.sources.values():
            check_names(source.layout)
        return self._placed("to_torch", ToTorch(0, world_size or 1, padding_free, rank, world_size))

    def build(self) -> Any:
        """Returns a `BatchDataset`, or after `to_torch` a `TorchDataset`. Each `iter()` starts from the beginning."""
        settings = self._batched("build")
        settings.check_placement()
        settings.check_images()
        schedule = Schedule.begin(settings)
        if schedule.end(settings.ending) == 0:
            name = "The mixture" if settings.is_mixture else settings.first_source.name
            raise UsageError(
                f"{name} has {schedule.phases[0].rows} rows, too few for one batch of {settings.batch_sizes.first}. "
                "Use a smaller batch, repeat(), or drop_remainder=False."
            )
        if settings.for_sampling and (settings.shift or getattr(settings.placement, "padding_free", False)):
            raise UsageError("for_sampling() gives padded prompts with no targets: leave out shift() and padding_free.")
        # Only the framework that is asked for is imported: Grain imports JAX wherever that is installed.
        if isinstance(settings.placement, ToTorch):
            if not (settings.layout.row_kind.has_loss or settings.layout.row_kind.roles or settings.for_sampling):
                raise UsageError("Prompts have no labels to train on. Call for_sampling() before to_torch().")
            from reader.pytorch.dataset import TorchDataset

            # Only `shift_labels` can hold the target after a chunk's last token, so text always gets them.
            has_text = any(source.layout.row_kind.holds_documents for source in settings.sources.values())
            return TorchDataset(replace(settings, shift=settings.shift or has_text))
        from reader.iterator import BatchDataset

        return BatchDataset(settings)

    def steps_per_epoch(self) -> int:
        """Returns the number of batches in one pass over the rows."""
        settings = self._batched("steps_per_epoch")
        if settings.is_mixture and settings.epochs is None:
            raise UsageError("A mixture that repeats for ever has no epoch. Use epochs_in(steps) instead.")
        ending = Ending.DROP_REMAINDER if settings.ending is Ending.DROP_REMAINDER else Ending.FILL_LAST
        return Schedule.begin(replace(settings, epochs=1, ending=ending)).end(ending) or 0

    def epochs_in(self, steps: int) -> dict[str, float]:
        """Returns how many epochs of each source a run takes, by the source's name.

        Args:
            steps: The run's length.
        """
        settings = self._batched("epochs_in")
        cursors = Schedule.begin(settings).phase_at(whole("steps", steps, 0)).cursors_at(steps)
        return {
            source.name: cursors[key].epoch + cursors[key].position / source.rows
            for key, source in settings.sources.items()
        }

    def plan(self, tokens: int | str | None = None) -> Plan:
        """Returns what a run reads in each of its stages.

        Args:
            tokens: The run's length. By default it goes on until its data ends.

        Example:
            plan = GrainPipelineBuilder("out/web").repeat(None).batch(256).plan("20B")
            print(plan.steps, plan.totals["out/web"].epochs)
        """
        return plan_run(self._batched("plan"), None if tokens is None else token_count("tokens", tokens))

    def trace(self, step: int) -> list[Segment]:
        """Returns every segment of a global batch, for a run that has always had these settings.

        Args:
            step: The batch's number, from 0.
        """
        settings = self._batched("trace")
        return trace_step(Schedule.begin(settings), settings.sources, step, settings.ending)

    @classmethod
    def _of(cls, settings: Settings, calls: tuple[str, ...] = ()) -> Self:
        builder = cls.__new__(cls)
        builder._settings = settings
        builder._calls = calls
        return builder

    def _then(self, call: str, **changes: Any) -> Self:
        """Returns a new builder with these changes, if the call may come at this point."""
        if call in self._calls:
            raise UsageError(f"{call}() was already called on this builder.")
        for earlier in self._calls:
            if call in _CALL_SEQUENCE and _CALL_SEQUENCE.get(earlier, -1) >= _CALL_SEQUENCE[call]:
                order = "shuffle, repeat, batch, fill_to, then one of for_host, to_mesh and to_torch"
                raise UsageError(f"{call}() cannot follow {earlier}(). The order is {order}.")
        return self._of(replace(self._settings, **changes), (*self._calls, call))

    def _placed(self, call: str, placement: Placement) -> Self:
        self._batched(call)
        builder = self._then(call, placement=placement)
        lengths = {source.layout.length for source in self._settings.sources.values()}
        knows_its_length = len(lengths) == 1 or bool(self._settings.cut_length)  # else split_rows may yet come
        builder._settings.check_placement(with_lengths=knows_its_length)
        return builder

    def _batched(self, call: str) -> Settings:
        """Returns the settings, for a call that needs the batch size."""
        if not self._settings.batch_sizes.first:
            raise UsageError(f"Call batch(size) before {call}().")
        return self._settings

    def _with_targets(self, call: str) -> Self:
        layout = self._settings.first_source.layout
        if not has_targets(layout):
            raise UsageError(f"{call}() does not apply to {layout.task.upper()} batches, which have no `targets`.")
        return self


def builder_of(run: RunFile) -> GrainPipelineBuilder:
    builder = shuffled_and_repeated(mixture_of(run), run.seed, run.window, run.lanes, run.epochs)
    return builder if run.batch is None else builder.batch(run.batch)


def mixture_of(run: RunFile) -> GrainPipelineBuilder:
    """Returns a run file's sources under its names for them, with no order and no batch size yet."""
    sources = run.sources.values()
    builder = GrainPipelineBuilder.mix(
        {source.path: source.weight for source in sources},
        stages={moment: run.by_path(weights) for moment, weights in run.stages.items()},
        by=run.weights_by,
        max_epochs={source.path: source.max_epochs for source in sources if source.max_epochs is not None},
        max_tokens={source.path: source.max_tokens for source in sources if source.max_tokens is not None},
    )
    named = zip(run.sources, builder._settings.sources.values(), strict=True)
    builder = builder._then("labels", sources={source.id: replace(source, label=name) for name, source in named})
    return builder if run.split_rows is None else builder.split_rows(run.split_rows)


def shuffled_and_repeated(
    builder: GrainPipelineBuilder, seed: int | None, window: int | None, lanes: int | None, epochs: int | None
) -> GrainPipelineBuilder:
    return (builder if seed is None else builder.shuffle(seed, window=window, lanes=lanes)).repeat(epochs)
