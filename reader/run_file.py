"""A run file: one YAML description of what a run reads, for the builder, MaxText's adapter, `trace` and `plan`."""

import os
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from shard_format import UsageError
from shard_format.io.yaml_files import load_mapping

_Moment = Any  # a step, or a number of tokens such as 20B


class RunSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    weight: float = 1
    max_epochs: float | None = None
    max_tokens: float | str | None = None


class RunFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sources: dict[str, RunSource]  # by the names that `stages` uses
    seed: int | None  # None is no shuffle
    batch: int | dict[_Moment, int] | None = None
    stages: dict[_Moment, dict[str, float]] = {}
    weights_by: str = "tokens"
    window: int | None = None
    lanes: int | None = None
    epochs: int | None = None
    split_rows: int | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            run = msgspec.convert(load_mapping(path, "run file"), cls)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"The run file {path}: {error}. Its keys are {', '.join(cls.__struct_fields__)}, "
                f"and a source's are {', '.join(RunSource.__struct_fields__)}."
            ) from None
        if unknown := [name for weights in run.stages.values() for name in weights if name not in run.sources]:
            raise UsageError(
                f"The run file {path}: a stage names `{unknown[0]}`, but the sources are {', '.join(run.sources)}."
            )
        if len({source.path for source in run.sources.values()}) < len(run.sources):
            raise UsageError(f"The run file {path} lists one dataset twice. List it once, with the sum of its weights.")
        if (run.window or run.lanes) and run.seed is None:
            raise UsageError(f"The run file {path} has `window` or `lanes`, which needs a shuffle. Set `seed`.")
        return run

    @property
    def has_an_end(self) -> bool:
        return bool(self.epochs) or all(source.max_epochs or source.max_tokens for source in self.sources.values())

    def by_path(self, weights: Mapping[str, float]) -> dict[str, float]:
        return {self.sources[name].path: weight for name, weight in weights.items()}
