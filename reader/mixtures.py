"""Opens the sources of a mixture, and checks them and their weights."""

import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from reader.arguments import token_count
from reader.batches.assembly import batch_shapes
from reader.settings import Cap, Settings, Timeline, WeightsBy
from reader.sources import Source
from shard_format import UsageError
from shard_format.io import storage
from shard_format.manifest import HOLDOUT
from shard_format.saved_tokenizer import CHAT_TEMPLATE
from shard_format.tally import Count

Weights = Mapping[Any, float]  # by path


def mixture_settings(weights: Weights, later_stages: Mapping[Any, Weights], by: str) -> Settings:
    """Returns the settings of a mixture that starts with these weights, and takes others from later moments on."""
    if by not in tuple(WeightsBy):
        raise UsageError(f"A mixture can be weighted by {' or '.join(WeightsBy)}, not {by!r}.")
    if 0 in later_stages:
        raise UsageError("A stage must start at step 1 or later. The mixture's own weights apply from step 0.")
    stages = {0: weights, **later_stages}
    opened = {path: Source.open(path) for path in dict.fromkeys(path for stage in stages.values() for path in stage)}
    timeline = Timeline.of({key: _weights_by_id(stage, opened) for key, stage in stages.items()}, "stages")
    _check_mixable(opened.values())
    _warn_of_two_templates(list(opened.values()))
    distinct = list({source.id: source for source in opened.values()}.values())
    sources = {
        source.id: replace(source, number=number, label=label)
        for number, (source, label) in enumerate(zip(distinct, _labels(distinct), strict=True))
    }
    return Settings(sources, timeline, WeightsBy(by), is_mixture=True, epochs=None)


def with_caps(settings: Settings, max_epochs: Mapping[Any, float], max_tokens: Mapping[Any, float | str]) -> Settings:
    """Returns a mixture's settings with these limits on its sources, which are given by their paths."""
    ids = {source.snapshot_on_disk().root: key for key, source in settings.sources.items()}

    def id_of(path: Any) -> str:
        if storage.locate(path) not in ids:
            raise UsageError(f"{path} has a cap, but is not a source of the mixture.")
        return ids[storage.locate(path)]

    epochs: dict[str, float] = {}
    for path, value in max_epochs.items():
        key = id_of(path)
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise UsageError(f"max_epochs of {path} must be a finite number above 0, not {value!r}.")
        epochs[key] = float(value)
    tokens = {id_of(path): token_count(f"max_tokens of {path}", value) for path, value in max_tokens.items()}
    return replace(settings, caps={key: Cap(epochs.get(key), tokens.get(key)) for key in epochs | tokens})


def held_out_settings(settings: Settings) -> Settings:
    """Returns one pass over the holdout of each source that has one. Each keeps its source's number and label."""
    sources, without = {}, []
    for source in settings.sources.values():
        stored = source.snapshot_on_disk().held_out()
        if stored and stored.manifest.tokens:
            held_out = Source.open(stored.root, source.snapshot)
            sources[held_out.id] = replace(held_out, number=source.number, label=source.label)
        else:
            without.append(source.name)
    if not sources:
        raise UsageError(f"No source has held-out rows. Prepare {' or '.join(without)} with --holdout-fraction.")
    if without:
        warnings.warn(f"The evaluation leaves out {' and '.join(without)}, with no held-out rows.", stacklevel=3)
    in_proportion = Timeline({key: float(source.tokens) for key, source in sources.items()})
    return Settings(
        sources, in_proportion, is_mixture=True, cut_length=settings.cut_length, images=settings.image_policy
    )


def _labels(sources: list[Source]) -> list[str]:
    """Names each source by as few of its path's last parts as tell them all apart."""
    paths = [source.snapshot_on_disk().root.removesuffix(f"/{HOLDOUT}") for source in sources]
    for count in range(1, max(path.count("/") for path in paths) + 1):
        labels = ["/".join(path.split("/")[-count:]) for path in paths]
        if len(set(labels)) == len(labels):
            return labels
    return [source.name for source in sources]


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


def _check_mixable(sources: Iterable[Source]) -> None:
    first_seen: dict[str, tuple[Source, object]] = {}
    for source in sources:
        for name, value, flags in _traits(source):
            first, first_value = first_seen.setdefault(name, (source, value))
            if value != first_value:
                raise UsageError(
                    f"{first.name} and {source.name} have different {name}: {first_value} and {value}. "
                    f"To mix them, prepare both with the same {flags}."
                )


def _traits(source: Source) -> Iterator[tuple[str, object, str]]:
    """Yields what the sources must share, and the flags that decide it. split_rows may yet even out their lengths."""
    layout, manifest = source.layout, source.manifest
    arrays = {name: shape[1:] for name, shape in batch_shapes(layout).items() if not name.endswith("_loss_mask")}
    types = {column.name: np.dtype(column.dtype).name for column in layout.extra_columns}
    yield "tokenizers", manifest.tokenizer.digest, "--tokenizer and --add-tokens"
    yield "batch arrays", arrays, "--task, --token-columns and --keep-columns"
    yield "types of token columns", types, "--token-columns"
    if policy := layout.images:
        processor = json.loads(policy.processor or "{}")
        yield "image policies", policy.identity | processor, "--image-policy and --image-args"
    ends_with_eos = manifest.counts[Count.EXAMPLES_WITHOUT_EOS] <= manifest.counts[Count.RECORDS_KEPT] / 2
    if layout.row_kind.holds_documents and (manifest.rules.add_eos or ends_with_eos):  # token ids bring theirs
        yield "EOS ids", manifest.tokenizer.eos_id, "--eos-token"
    if layout.row_kind.holds_documents and manifest.rules.add_bos:
        yield "BOS ids", manifest.tokenizer.bos_id, "--tokenizer"


def _warn_of_two_templates(sources: list[Source]) -> None:
    by_template = {source.manifest.tokenizer.checksums.get(CHAT_TEMPLATE): source for source in sources}
    by_template.pop(None, None)
    if len(by_template) > 1:
        names = " and ".join(source.name for source in by_template.values())
        message = f"{names} have different chat templates, so the model will see two formats."
        warnings.warn(f"{message} If you want one, prepare them with the same --chat-template.", stacklevel=4)
