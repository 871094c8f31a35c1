"""Examples as the columns that TRL's trainers read.

SFTTrainer                input_ids, labels
DPOTrainer                prompt, chosen, rejected, as text, which it tokenizes again
KTOTrainer                the same; or prompt, completion, label
RewardTrainer             chosen_ids, rejected_ids, each with its prompt
GRPOTrainer, its rewards  prompt, as messages; solution

A labelled chat's `completion` is what follows its last question. A pair's `prompt_length` counts the prompt's tokens.
`solution` is the first accepted answer.

When DPOTrainer and KTOTrainer tokenize the text again, they add EOS to an answer that ends with another token, and the
tokenizer's BOS where the template has none. A tokenizer that puts a space before any text, as Llama 2's does, puts one
after BOS.
"""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.export.images import text_with_placeholders
from beam_jobs.job import ROWS_OF_0_2
from shard_format.arithmetic import Array, bounds_of
from shard_format.rows.examples import Unpacked
from shard_format.rows.kinds import Chats, Documents, Pairs, Prompts
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.completions import COMPLETIONS
from shard_format.rows.payloads.images import IMAGES, Images, StoredImage
from shard_format.rows.payloads.kept_values import ANSWER, KEPT, verdict_column
from shard_format.rows.payloads.table import decoded_payloads
from shard_format.rows.segments import NO_LOSS, TRAINED
from shard_format.snapshot import Snapshot

Columns = dict[str, Any]

# TRL tells a dataset's layout by these names, or passes them on as arguments. It is meant to find `margin`.
READ_BY_TRL = {
    *("messages", "completion", "completions", "chosen", "rejected"),
    *("tools", "chat_template_kwargs", "image", "images", "seq_lengths"),
}


def trl_columns(unpacked: Unpacked, split: Snapshot, shard: int, *, as_messages: bool) -> Columns:
    layout = split.manifest.layout
    match layout.row_kind:
        case Pairs():
            return _pairs(unpacked, split)
        case Prompts():
            return _prompts(unpacked, split, as_messages)
        case Documents():
            offsets = pa.array(unpacked.chunks.segments["offset"].astype(np.int64))
            return _with_labels(unpacked, layout) | {"offset": offsets}
    columns, verdict = _with_labels(unpacked, layout), judged_by(split)
    return columns | _judged(columns, verdict, unpacked, split, shard) if verdict else columns


def images_of_examples(unpacked: Unpacked, layout: Layout) -> list[list[StoredImage]]:
    """A pair's are in its prompt, which is its first segment."""
    step = len(layout.row_kind.roles) or 1
    if not layout.images:
        return [[]] * (len(unpacked.chunks.segments) // step)
    return Images(layout).values_of(unpacked.payloads[IMAGES][::step])


def has_tool_results(unpacked: Unpacked, split: Snapshot, shard: int) -> bool:
    """Returns whether an answer that goes to TRL as text has untrained tokens inside it."""
    layout = split.manifest.layout
    if layout.row_kind.roles:
        answers = unpacked.chunks.segments["length"].reshape(-1, len(layout.row_kind.roles))[:, 1:]
        return layout.has_loss_mask and bool(unpacked.column(TRAINED).sum() < answers.sum())
    if not (verdict := judged_by(split)):
        return False
    judged = zip(_verdicts(unpacked, layout, verdict), _answers(unpacked, split, shard), strict=True)
    return any(each in (0, 1) and not mask[slice(*at)].all() for each, (mask, at) in judged)


def judged_by(split: Snapshot) -> str | None:
    """Returns the kept column with the verdicts, if the chats are also exported for `KTOTrainer`."""
    layout = split.manifest.layout
    if not isinstance(layout.row_kind, Chats):
        return None
    if split.manifest.row_setting("train_on") == "everything":  # then no mask tells where the answer starts
        return None
    return verdict_column(layout)


def _verdicts(chats: Unpacked, layout: Layout, name: str) -> list[float]:
    return [float(values[name]) for values in chats.columns(layout)]


def _answers(chats: Unpacked, split: Snapshot, shard: int) -> Iterator[tuple[Array, tuple[int, int]]]:
    """Yields each chat's mask, and the span of the answer that has the verdict. 0.2 trained the earlier ones too."""
    first_edge = 0 if split.lines_of_unit(shard)[0].algorithms > ROWS_OF_0_2 else -2
    masks = chats.column(TRAINED)
    for start, stop in pairwise(bounds_of(chats.chunks.segments["length"]).tolist()):
        edges = np.flatnonzero(np.diff(masks[start:stop] > 0, prepend=False, append=False))
        yield masks[start:stop], (int(edges[first_edge]), int(edges[-1]))


def as_lists(values: Array, lengths: Array) -> Any:
    """Returns a list for each run of the values, which may themselves have more axes."""
    items = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.ListArray.from_arrays(pa.array(bounds_of(lengths), pa.int32()), items)


def as_json(values: Iterable[Any]) -> Any:
    """Returns a column of Arrow's JSON type, which `datasets` parses."""
    return pa.array([None if value is None else json.dumps(value, ensure_ascii=False) for value in values], pa.json_())


def _with_labels(unpacked: Unpacked, layout: Layout) -> Columns:
    """The labels are not shifted. A first token is never a target, even if a collator joins the examples."""
    lengths = unpacked.chunks.segments["length"]
    ids = unpacked.column().astype(np.int32)
    labels = np.where(unpacked.column(TRAINED) > 0, ids, NO_LOSS) if layout.has_loss_mask else ids.copy()
    labels[bounds_of(lengths)[:-1]] = NO_LOSS
    return {"input_ids": as_lists(ids, lengths), "labels": as_lists(labels, lengths)}


def _judged(chats: Columns, verdict: str, unpacked: Unpacked, split: Snapshot, shard: int) -> Columns:
    spans = (span for _, span in _answers(unpacked, split, shard))
    examples = zip(
        chats["input_ids"].to_pylist(), spans, images_of_examples(unpacked, split.manifest.layout), strict=True
    )
    texts: list[Any] = [_prompt_and_answers(ids[:a], [ids[a:b]], images, split) for ids, (a, b), images in examples]
    verdicts = _verdicts(unpacked, split.manifest.layout, verdict)
    # KTOTrainer would take -1 for true. With no text, it fails.
    texts = [own if each in (0, 1) else [None, None] for own, each in zip(texts, verdicts, strict=True)]
    columns = _text_columns(("prompt", "completion"), texts)
    return columns if verdict == "label" else columns | {"label": pa.array(verdicts, pa.float64())}


def _prompts(unpacked: Unpacked, split: Snapshot, as_messages: bool) -> Columns:
    layout, segments = split.manifest.layout, unpacked.chunks.segments
    ids = as_lists(unpacked.column().astype(np.int32), segments["length"])
    payloads = decoded_payloads(layout, unpacked.payloads)
    completions = np.concatenate([np.empty(0, np.int32), *payloads[COMPLETIONS]])
    prompts = zip(ids.to_pylist(), images_of_examples(unpacked, layout), strict=True)
    texts = pa.array([_text(own, images, split) for own, images in prompts], pa.string())
    columns = {
        "prompt": texts,
        "prompt_text": texts,
        "prompt_ids": ids,
        "completion_ids": as_lists(completions, segments["completion"]),
    }
    if layout.keeps_messages:
        chats = [line[-1] for line in payloads[KEPT]]
        columns["prompt" if as_messages else "prompt_messages"] = as_json(messages for messages, _ in chats)
        columns["tools"] = as_json(tools for _, tools in chats)
    names = [column.name for column in layout.kept_columns]
    if ANSWER in names and "solution" not in names:
        answers = (values[ANSWER] for values in unpacked.columns(layout))
        firsts = (next(iter(answer), None) if isinstance(answer, list) else answer for answer in answers)
        columns["solution"] = pa.array(["" if first is None else str(first) for first in firsts], pa.string())
    return columns


def _pairs(unpacked: Unpacked, split: Snapshot) -> Columns:
    roles = split.manifest.layout.row_kind.roles
    segments = as_lists(unpacked.column().astype(np.int32), unpacked.chunks.segments["length"]).to_pylist()
    pairs = [segments[at : at + len(roles)] for at in range(0, len(segments), len(roles))]
    with_images = zip(pairs, images_of_examples(unpacked, split.manifest.layout), strict=True)
    texts = [_prompt_and_answers(prompt, answers, images, split) for (prompt, *answers), images in with_images]
    columns = _text_columns([role.name for role in roles], texts)
    for number, role in enumerate(roles[1:], 1):
        columns[f"{role.name}_ids"] = pa.array([pair[0] + pair[number] for pair in pairs], pa.list_(pa.int32()))
    return columns | {"prompt_length": pa.array([len(pair[0]) for pair in pairs], pa.int32())}


def _text_columns(names: Iterable[str], rows: list[list[str]]) -> Columns:
    return {name: pa.array([row[number] for row in rows], pa.string()) for number, name in enumerate(names)}


def _prompt_and_answers(
    prompt: list[int], answers: list[list[int]], images: list[StoredImage], split: Snapshot
) -> list[str]:
    """Returns each as text. Decoded alone, `▁blue` would lose the space that parts it from its prompt."""
    wholes = [_text(prompt + answer, images, split) for answer in answers]
    shared = os.path.commonprefix([_text(prompt, images, split), *wholes])  # noqa: RUF071 - these are not paths
    return [shared, *(whole[len(shared) :] for whole in wholes)]


def _text(ids: list[int], images: list[StoredImage], split: Snapshot) -> str:
    """Decodes the ids, without a BOS that the tokenizer would add again. TRL's collators for images add none."""
    if split.manifest.layout.images:
        return text_with_placeholders(ids, images, split)
    info = split.manifest.tokenizer
    has_an_added_bos = info.adds_bos and ids[:1] == [info.bos_id]
    return split.model.decode(ids[1:] if has_an_added_bos else ids)
