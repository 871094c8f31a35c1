"""MaxText's config, as the reader's settings."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from jax.sharding import Mesh, PartitionSpec

from reader.arguments import is_run_file
from reader.batches.assembly import has_targets
from reader.builder import GrainPipelineBuilder
from reader.io.remote.working_sets import is_large, window_for
from reader.iterator import BatchDataset
from reader.maxtext.refusals import refuse_another_order, refuse_conflicts
from reader.sources import Source
from shard_format import UsageError

if TYPE_CHECKING:
    from reader.run_file import RunFile

_WEIGHTED = re.compile(r".*,[\d.]+")


@dataclass(frozen=True)
class _BatchSize:
    """MaxText loads `loaded` rows a step, and trains on only the first `used` of them."""

    used: int
    loaded: int


class Datasets:
    """One path, a run file, or MaxText's `path,weight;path,weight`, checked against the config."""

    def __init__(self, files: str, config: Any, mesh: Mesh, rebuilt: Sequence[str] = ()) -> None:
        self._config = config
        self._mesh = mesh
        self._builder, self._run, self._is_mixture = open_files(files)
        if rebuilt:
            self._builder = self._builder.allow_rebuilt(*rebuilt)
        self._sources = [Source.open(path) for path in self._builder.source_names]
        self._layout = self._builder.layout
        self._check(files)

    def default_window(self) -> int | None:
        """Returns the window for a new run: none, unless the data is remote and too large to shuffle in full."""
        if self._run:
            return self._run.window
        remote = [source for source in self._sources if source.is_remote]
        return window_for(remote) if remote and is_large(remote) else None

    def for_training(self, window: int | None) -> BatchDataset:
        config = self._config
        builder = self._builder
        if self._run:
            refuse_another_order(config, self._run)
            builder = self._run.ordered(builder, window)
        else:
            if config.enable_data_shuffling:
                builder = builder.shuffle(config.data_shuffle_seed, window=window)
            builder = builder.repeat(None if self._is_mixture else config.num_epoch)
        # Where Tunix accumulates the gradients, it loads each microbatch on its own.
        parts = config.gradient_accumulation_steps if getattr(config, "use_tunix_gradient_accumulation", False) else 1
        size = self._batch_size(
            config.global_batch_size_to_train_on // parts, config.global_batch_size_to_load // parts
        )
        is_on_tunix = parts > 1 or getattr(config, "use_dpo", False) or getattr(config, "teacher_config", None)
        batches_a_step = getattr(config, "gradient_accumulation_steps", 1) if is_on_tunix else 1
        rows = (
            self._checked_schedule(self._run.batch, size, batches_a_step)
            if self._run and self._run.batch
            else size.used
        )
        has_an_end = self._run.has_an_end if self._run else not self._is_mixture
        if config.generate_padding_batch_train and has_an_end:
            return self._placed(builder.batch(rows, drop_remainder=False).pad_forever(), size)
        if self._is_mixture and not self._run:
            self._check_epochs(builder.batch(rows), getattr(config, "steps", 0) * batches_a_step)
        return self._placed(builder.batch(rows), size)

    def for_evaluation(self) -> BatchDataset:
        config = self._config
        is_endless = self._is_mixture and not self._run
        if (is_endless or config.generate_padding_batch_eval) and config.eval_steps <= 0:
            raise UsageError("This evaluation would never end. Set eval_steps.")
        size = self._batch_size(config.global_batch_size_to_eval_on, config.global_batch_size_to_load_eval)
        builder = (self._builder.held_out() if self._run else self._builder).batch(size.used, drop_remainder=False)
        if config.generate_padding_batch_eval and not is_endless:
            builder = builder.pad_forever()
        return self._placed(builder, size)

    def _checked_schedule(self, batch: int | dict[Any, int], size: _BatchSize, parts: int) -> int | dict[Any, int]:
        """MaxText's arrays have one shape, so a smaller batch is filled with rows that have no loss."""
        sizes = set(batch.values()) if isinstance(batch, dict) else {batch}
        if max(sizes) != size.used:
            raise UsageError(
                f"The run file's largest batch is {max(sizes)} rows, but MaxText takes {size.used} at a time. Change "
                "per_device_batch_size, or leave `batch` out of the file."
            )
        if len(sizes) > 1 and parts > 1:
            raise UsageError("A batch schedule does not work with Tunix's gradient accumulation.")
        return batch

    def _check_epochs(self, mixture: GrainPipelineBuilder, steps: int) -> None:
        """MaxText's own mixture would end where a source has been read `num_epoch` times."""
        name, epochs = max(mixture.epochs_in(max(0, steps)).items(), key=lambda item: item[1])
        if epochs > self._config.num_epoch:
            raise UsageError(
                f"These steps would read {name} {epochs:.1f} times, and num_epoch is {self._config.num_epoch}. Set "
                f"num_epoch={math.ceil(epochs)}, or give that source `max_epochs` in a run file."
            )

    def _batch_size(self, used: int, loaded: int) -> _BatchSize:
        """Returns the rows of a step. The trainer of pairs uses all that it loads, whatever the config says."""
        return _BatchSize(int(used if has_targets(self._layout) else loaded), int(loaded))

    def _placed(self, builder: GrainPipelineBuilder, size: _BatchSize) -> BatchDataset:
        """Splits rows over the axes of `data_sharding`, as MaxText's own loader does. It reshards them as it needs."""
        axes = self._config.data_sharding[0]
        names = tuple(name for name in ([axes] if isinstance(axes, str) else axes) if name in self._mesh.axis_names)
        if has_targets(self._layout):
            builder = builder.shift()
        if has_targets(self._layout) and not getattr(self._config, "reset_attention_mask", True):
            builder = builder.merge_segments()
        dataset: BatchDataset = builder.fill_to(size.loaded).to_mesh(self._mesh, PartitionSpec(names)).build()
        return dataset

    def _check(self, files: str) -> None:
        config = self._config
        layout = self._layout
        if layout.length != config.max_target_length:
            raise UsageError(
                f"{files} has rows of {layout.length}, but max_target_length is {config.max_target_length}."
            )
        refuse_conflicts(config, self._sources)
        context_ways = self._mesh.shape.get(getattr(config, "context_sharding", "context"), 1)
        is_reordered = context_ways > 1 and getattr(config, "context_parallel_load_balance", False)
        by_token = [column.name for column in layout.extra_columns]
        by_token += layout.kept_numbers if has_targets(layout) else ()
        if is_reordered and by_token:
            column = by_token[0]
            raise UsageError(
                f"MaxText reorders the tokens for context parallelism, but not the column `{column}` of {files}, "
                "which would then be out of line with them. Set context_parallel_load_balance=false."
            )


class Files(NamedTuple):
    builder: GrainPipelineBuilder
    run: "RunFile | None"
    is_mixture: bool


def open_files(files: str) -> Files:
    """Opens what `grain_train_files` or `grain_eval_files` names."""
    if run := _load_run(files):
        return Files(run.mixture(), run, is_mixture=True)
    weights = _parse_mixture(files)
    return Files(GrainPipelineBuilder.mix(weights) if weights else GrainPipelineBuilder(files), None, bool(weights))


def _load_run(files: str) -> "RunFile | None":
    if not is_run_file(files):
        return None
    from reader.run_file import RunFile  # which needs PyYAML

    return RunFile.load(files)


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
