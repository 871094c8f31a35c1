"""MaxText's config, as the reader's settings."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh, PartitionSpec

from reader.arguments import is_run_file
from reader.batches.assembly import has_targets
from reader.builder import GrainPipelineBuilder, mixture_of, shuffled_and_repeated
from reader.io.remote.working_sets import is_large, lanes_for, window_for
from reader.iterator import BatchDataset
from reader.maxtext.refusals import refuse_another_order, refuse_conflicts
from reader.ordering.order import STRANDS_A_LANE
from reader.run_file import RunFile
from reader.sources import Source
from shard_format import UsageError
from shard_format.rows.payloads.table import payload_keys

_WEIGHTED = re.compile(r".*,[\d.]+")
_DEVICES_A_HOST = 4
WindowOption = int | Literal["auto"] | None


class Shuffle(NamedTuple):
    """What a run chooses of its order beside the seed."""

    window: int | None = None
    lanes: int | None = None


class DataFiles:
    """What `grain_train_files` or `grain_eval_files` names: a path, a run file, or `path,weight;path,weight`."""

    def __init__(self, files: str, rebuilt: Sequence[str] = ()) -> None:
        self.run = RunFile.load(files) if is_run_file(files) else None
        weights = {} if self.run else _parse_mixture(files)
        self.is_weighted_list = bool(weights)  # which repeats for ever
        if self.run:
            builder = mixture_of(self.run)
        else:
            builder = GrainPipelineBuilder.mix(weights) if weights else GrainPipelineBuilder(files)
        self.builder = builder.allow_rebuilt(*rebuilt) if rebuilt else builder

    @property
    def own_shuffle(self) -> Shuffle:
        return Shuffle(self.run.window, self.run.lanes) if self.run else Shuffle()

    def in_order(self, seed: int | None, shuffle: Shuffle, epochs: int) -> GrainPipelineBuilder:
        """A run file's own seed and epochs take the place of these."""
        if self.run:
            return shuffled_and_repeated(self.builder, self.run.seed, *shuffle, self.run.epochs)
        return shuffled_and_repeated(self.builder, seed, *shuffle, None if self.is_weighted_list else epochs)

    def to_evaluate(self) -> GrainPipelineBuilder:
        return self.builder.held_out() if self.run else self.builder


class Datasets:
    """The files' batches as the config asks for them. MaxText may load more rows than it uses, and those are empty."""

    def __init__(self, files: str, config: Any, mesh: Mesh, rebuilt: Sequence[str] = ()) -> None:
        self._config = config
        self._mesh = mesh
        self._is_colocated = getattr(config, "colocated_python_data_input", False)
        self._files = DataFiles(files, rebuilt)
        self._sources = [Source.open(path) for path in self._files.builder.source_names]
        self._layout = self._files.builder.layout
        self._check(files)

    def shuffle_for(self, window: WindowOption, lanes: int | None) -> Shuffle:
        """Returns that of a new run. By default it is in full, unless the data is remote and too large for that."""
        own = self._files.own_shuffle
        remote = [source for source in self._sources if source.is_remote]
        if window != "auto" or lanes is not None or self._files.run or not (remote and is_large(remote)):
            return Shuffle(own.window if window == "auto" else window, own.lanes if lanes is None else lanes)
        window = window_for(remote)
        lanes = lanes_for(self._slices(), window)
        return Shuffle(STRANDS_A_LANE, lanes) if lanes else Shuffle(window)

    def _slices(self) -> int:
        """Counts the runs of used rows that the same hosts hold. On a usual mesh, that is the number of hosts."""
        config, names = self._config, self._row_axes
        by_rows = np.moveaxis(self._mesh.devices, list(map(self._mesh.axis_names.index, names)), range(len(names)))
        holders = by_rows.reshape(math.prod(by_rows.shape[: len(names)]), -1)
        used = math.ceil(len(holders) * config.global_batch_size_to_train_on / config.global_batch_size_to_load)
        return len(list(groupby(set(map(self._host_of, devices)) for devices in holders[:used])))

    def _host_of(self, device: Any) -> int:
        """A single controller sees every device as its own, so it takes the hosts to be the usual, smallest ones."""
        return int(device.id // _DEVICES_A_HOST if self._is_colocated else device.process_index)

    def for_training(self, shuffle: Shuffle) -> BatchDataset:
        config, files, run = self._config, self._files, self._files.run
        if run:
            refuse_another_order(config, run)
        seed = config.data_shuffle_seed if config.enable_data_shuffling else None
        builder = files.in_order(seed, shuffle, config.num_epoch)
        # Where Tunix accumulates the gradients, it loads each microbatch on its own.
        loads = config.gradient_accumulation_steps if getattr(config, "use_tunix_gradient_accumulation", False) else 1
        loaded = int(config.global_batch_size_to_load // loads)
        used = self._rows_used(config.global_batch_size_to_train_on // loads, loaded)
        is_on_tunix = loads > 1 or getattr(config, "use_dpo", False) or getattr(config, "teacher_config", None)
        batches_a_step = getattr(config, "gradient_accumulation_steps", 1) if is_on_tunix else 1
        rows = _checked_schedule(run.batch, used, batches_a_step) if run and run.batch else used
        has_an_end = run.has_an_end if run else not files.is_weighted_list
        if config.generate_padding_batch_train and has_an_end:
            return self._placed(builder.batch(rows, drop_remainder=False).pad_forever(), loaded)
        if files.is_weighted_list:
            self._check_epochs(builder.batch(rows), getattr(config, "steps", 0) * batches_a_step)
        return self._placed(builder.batch(rows), loaded)

    def for_evaluation(self) -> BatchDataset:
        config, is_endless = self._config, self._files.is_weighted_list
        if (is_endless or config.generate_padding_batch_eval) and config.eval_steps <= 0:
            raise UsageError("This evaluation would never end. Set eval_steps.")
        loaded = int(config.global_batch_size_to_load_eval)
        used = self._rows_used(config.global_batch_size_to_eval_on, loaded)
        builder = self._files.to_evaluate().batch(used, drop_remainder=False)
        if config.generate_padding_batch_eval and not is_endless:
            builder = builder.pad_forever()
        return self._placed(builder, loaded)

    def _check_epochs(self, mixture: GrainPipelineBuilder, steps: int) -> None:
        """MaxText's own mixture would end where a source has been read `num_epoch` times."""
        name, epochs = max(mixture.epochs_in(max(0, steps)).items(), key=lambda item: item[1])
        if epochs > self._config.num_epoch:
            raise UsageError(
                f"These steps would read {name} {epochs:.1f} times, and num_epoch is {self._config.num_epoch}. Set "
                f"num_epoch={math.ceil(epochs)}, or give that source `max_epochs` in a run file."
            )

    def _rows_used(self, used: int, loaded: int) -> int:
        """The trainer of pairs uses all that it loads, whatever the config says."""
        return int(used if has_targets(self._layout) else loaded)

    def _placed(self, builder: GrainPipelineBuilder, loaded: int) -> BatchDataset:
        """Divides rows over the axes of `data_sharding`, as MaxText's own loader does. It reshards them as it needs."""
        if has_targets(self._layout):
            builder = builder.shift()
        if has_targets(self._layout) and not getattr(self._config, "reset_attention_mask", True):
            builder = builder.merge_segments()
        spec = PartitionSpec(self._row_axes)
        return builder.fill_to(loaded).to_mesh(self._mesh, spec, colocated=self._is_colocated).build()

    @property
    def _row_axes(self) -> tuple[str, ...]:
        axes = self._config.data_sharding[0]
        return tuple(name for name in ([axes] if isinstance(axes, str) else axes) if name in self._mesh.axis_names)

    def _check(self, files: str) -> None:
        config, layout = self._config, self._layout
        if layout.length != config.max_target_length:
            raise UsageError(
                f"{files} has rows of {layout.length}, but max_target_length is {config.max_target_length}. Set "
                f"max_target_length={layout.length}, or prepare it with --max-target-length {config.max_target_length}."
            )
        refuse_conflicts(config, self._sources)
        context_ways = self._mesh.shape.get(getattr(config, "context_sharding", "context"), 1)
        is_reordered = context_ways > 1 and getattr(config, "context_parallel_load_balance", False)
        by_token = [column.name for column in layout.extra_columns]
        by_token += payload_keys(layout) if has_targets(layout) else []
        if is_reordered and by_token:
            raise UsageError(
                f"MaxText reorders the tokens for context parallelism, but not the column `{by_token[0]}` of {files}, "
                "which would no longer align with them. Set context_parallel_load_balance=false."
            )


def _checked_schedule(batch: int | dict[Any, int], used: int, batches_a_step: int) -> int | dict[Any, int]:
    """MaxText's arrays have one shape, so a smaller batch is filled with rows that have no loss."""
    sizes = set(batch.values()) if isinstance(batch, dict) else {batch}
    if max(sizes) != used:
        raise UsageError(
            f"The run file's largest batch is {max(sizes)} rows, but MaxText takes {used} at a time. Change "
            "per_device_batch_size, or leave `batch` out of the file."
        )
    if len(sizes) > 1 and batches_a_step > 1:
        raise UsageError("Tunix cannot accumulate gradients over a batch schedule. Give the run file one `batch`.")
    return batch


def _parse_mixture(files: str) -> dict[str, float]:
    """Returns the weight of each path in `path,weight;path,weight`, or nothing for a plain path."""
    if ";" not in files and not _WEIGHTED.fullmatch(files):
        return {}
    weights: dict[str, float] = {}
    for part in files.split(";"):
        try:
            path, weight = part.rsplit(",", 1)
            weights[path] = weights.get(path, 0) + float(weight)  # MaxText would read such a path twice
        except ValueError:
            raise UsageError(f"A mixture is written path,weight;path,weight, not {files}.") from None
    return weights
