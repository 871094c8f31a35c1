"""Examples as the columns that TRL's trainers read.

SFTTrainer                input_ids, labels
DPOTrainer                prompt, chosen, rejected, as text, which it tokenizes again
KTOTrainer                the same; or prompt, completion, label
RewardTrainer             chosen_ids, rejected_ids, each with its prompt
GRPOTrainer, its rewards  prompt, as messages; solution
"""

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from shard_format import kept_values
from shard_format.arithmetic import Array, bounds_of
from shard_format.examples import Unpacked
from shard_format.kept_values import ANSWER, VERDICTS
from shard_format.rows import NO_LOSS, TRAINED, Layout
from shard_format.snapshot import Snapshot

Columns = dict[str, Any]


def trl_columns(unpacked: Unpacked, split: Snapshot) -> Columns:
    layout = split.manifest.layout
    if layout.row_kind.roles:
        return _pairs(unpacked, split)
    if not layout.row_kind.has_loss:
        return _prompts(unpacked, split)
    columns = _with_labels(unpacked, layout)
    if layout.row_kind.holds_documents:
        return columns | {"offset": pa.array(unpacked.chunks.segments["offset"].astype(np.int64))}
    verdict = next((name for name in layout.kept_numbers if name.casefold() in VERDICTS), None)
    return columns | _judged(columns, verdict, unpacked, split) if verdict else columns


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


def _judged(chats: Columns, verdict: str, unpacked: Unpacked, split: Snapshot) -> Columns:
    """The completion is the last run of trained tokens, which is what the verdict is on."""
    texts = []
    for ids, labels in zip(chats["input_ids"].to_pylist(), chats["labels"].to_pylist(), strict=True):
        start, stop = np.flatnonzero(np.diff(np.array(labels) != NO_LOSS, append=False))[-2:] + 1
        texts.append(_prompt_and_answers(ids[:start], [ids[start:stop]], split))
    columns = _text_columns(("prompt", "completion"), texts)
    if verdict != "label":
        kept = kept_values.by_name(split.manifest.layout, unpacked.kept)
        columns["label"] = pa.array([float(values[verdict]) for values in kept], pa.float64())
    return columns


def _prompts(unpacked: Unpacked, split: Snapshot) -> Columns:
    layout, segments = split.manifest.layout, unpacked.chunks.segments
    ids = as_lists(unpacked.column().astype(np.int32), segments["length"])
    completions = np.concatenate([np.empty(0, np.int32), *unpacked.completions], dtype=np.int32, casting="unsafe")
    texts = pa.array([_text(each, split) for each in ids.to_pylist()], pa.string())
    columns = {
        "prompt": texts,
        "prompt_text": texts,
        "prompt_ids": ids,
        "completion_ids": as_lists(completions, segments["completion"]),
    }
    if layout.keeps_messages:
        chats = [line[-1] for line in kept_values.decode_lines(unpacked.kept)]
        columns["prompt"] = as_json(messages for messages, _ in chats)
        columns["tools"] = as_json(tools for _, tools in chats)
    names = [column.name for column in layout.kept_columns]
    if ANSWER in names and "solution" not in names:
        answers = (values[ANSWER] for values in kept_values.by_name(layout, unpacked.kept))
        firsts = (next(iter(answer), None) if isinstance(answer, list) else answer for answer in answers)
        columns["solution"] = pa.array(["" if first is None else str(first) for first in firsts], pa.string())
    return columns


def _pairs(unpacked: Unpacked, split: Snapshot) -> Columns:
    roles = split.manifest.layout.row_kind.roles
    segments = as_lists(unpacked.column().astype(np.int32), unpacked.chunks.segments["length"]).to_pylist()
    pairs = [segments[at : at + len(roles)] for at in range(0, len(segments), len(roles))]
    texts = [_prompt_and_answers(prompt, answers, split) for prompt, *answers in pairs]
    columns = _text_columns([role.name for role in roles], texts)
    for number, role in enumerate(roles[1:], 1):
        columns[f"{role.name}_ids"] = pa.array([pair[0] + pair[number] for pair in pairs], pa.list_(pa.int32()))
    return columns | {"prompt_length": pa.array([len(pair[0]) for pair in pairs], pa.int32())}


def _text_columns(names: Iterable[str], rows: list[list[str]]) -> Columns:
    return {name: pa.array([row[number] for row in rows], pa.string()) for number, name in enumerate(names)}


def _prompt_and_answers(prompt: list[int], answers: list[list[int]], split: Snapshot) -> list[str]:
    """Returns each as text. Decoded alone, `▁blue` would lose the space that parts it from its prompt."""
    wholes = [_text(prompt + answer, split) for answer in answers]
    shared = os.path.commonprefix([_text(prompt, split), *wholes])  # noqa: RUF071 - these are not paths
    return [shared, *(whole[len(shared) :] for whole in wholes)]


def _text(ids: list[int], split: Snapshot) -> str:
    """Decodes the ids, without a BOS that the tokenizer would add again."""
    info = split.manifest.tokenizer
    has_an_added_bos = info.adds_bos and ids[:1] == [info.bos_id]
    return split.model.decode(ids[1:] if has_an_added_bos else ids)
