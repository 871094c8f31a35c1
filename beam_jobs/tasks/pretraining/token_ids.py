"""Records that are tokenized already, with any per-token columns that travel beside the ids."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.columns import as_list, describe, find, first_present, require
from beam_jobs.document import Example, Wording
from beam_jobs.records.usage import Usage
from beam_jobs.tasks.definition import Decode
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.arithmetic import Array, as_npy, from_npy
from shard_format.manifest import TokenizerInfo
from shard_format.reasons import Drop, Note, Rejection
from shard_format.rows.layout import LOSS_MASK, Column, Layout
from shard_format.rows.segments import NO_LOSS, TOKENS, TRAINED
from shard_format.saved_tokenizer import TokenizerModel

_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "float16", "float32")
_BATCH_KEYS = ("inputs", "targets")
_ATTENTION_MASK, _LABELS = "attention_mask", "labels"
_SEGMENTS, _LENGTHS = "inputs_segmentation", "seq_lengths"  # how MaxText and TRL mark the examples of a packed row
# Those that are 0 where there is no loss, each with how far ahead its token is.
_LOSS_MASKS = {"completion_mask": 0, "assistant_masks": 0, "loss_mask": 0, "targets_segmentation": 1}
_MASKS = (_ATTENTION_MASK, _LABELS, _SEGMENTS, _LENGTHS, *_LOSS_MASKS)
_PRINTED_IDS = re.compile(r"\[\s*-?\d[\d\s,-]*(\.\.\.[\d\s,-]*)?\]")  # numpy leaves out the middle of a long list
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s+(?=[-\d])")


def holds_ids(value: Any, name: str) -> bool:
    """Returns whether a column's value is token ids, perhaps printed in a cell of a CSV file, and not text."""
    if isinstance(value, str):
        return name.lower().endswith(("ids", "tokens", _LABELS)) and _PRINTED_IDS.fullmatch(value) is not None
    if isinstance(value, list):
        return bool(value) and type(value[0]) is int
    return isinstance(value, np.ndarray)


def mask_columns(ids_column: str) -> dict[str, tuple[str, ...]]:
    """Returns the columns that may hold each mask: beside the ids, as in `tokens.labels`, or at the record's top."""
    holder, dot, _ = ids_column.rpartition(".")
    return {mask: (f"{holder}.{mask}", mask) if dot else (mask,) for mask in _MASKS}


def extra_columns(token_columns: tuple[str, ...], record: dict[str, Any], ids_column: str) -> tuple[Column, ...]:
    """Returns each named column, with its shape from a first record, and its type too unless the entry gives one."""
    columns = []
    for entry in token_columns:
        name, _, dtype = entry.partition(":")
        if name in (TOKENS, TRAINED) or name.partition("_")[0] in _BATCH_KEYS:
            raise UsageError(f"The token column `{name}` would clash with a key of the batch. Rename it.")
        values = _numbers(require(record, name), name)
        dtype = dtype or ("float32" if values.dtype.kind == "f" else "int32")
        if dtype not in _DTYPES:
            raise UsageError(f"--token-columns {entry}: the type must be one of {', '.join(_DTYPES)}.")
        length = len(_numbers(require(record, ids_column), ids_column))
        is_flattened = values.ndim == 1 and len(values) > length  # tf.Example has no nested lists
        shape = (len(values) // length,) if is_flattened else values.shape[1:]
        columns.append(Column(name, np.dtype(dtype).str, shape))
    return tuple(columns)


@dataclass(slots=True, eq=False)
class TokenIds(Example):
    values: dict[str, Array]  # by column
    decode: Decode

    def content(self) -> bytes:
        return b"".join(values.tobytes() for _, values in sorted(self.values.items()))

    def wording(self) -> Wording:
        return Wording(self.decode(self.values[TOKENS]))

    def saved(self) -> bytes:
        return msgspec.msgpack.encode({name: as_npy(values) for name, values in self.values.items()})

    @classmethod
    def restored(cls, saved: bytes, decode: Decode) -> "TokenIds":
        return cls({name: from_npy(values) for name, values in msgspec.msgpack.decode(saved).items()}, decode)


class IdsDecoder:
    """Gives the words of token ids. It loads the tokenizer on first use, and travels in a block without it."""

    def __init__(self, load_saved: Callable[[], SavedTokenizer]) -> None:
        self._load_saved = load_saved

    def __reduce__(self) -> tuple[Any, ...]:
        return IdsDecoder, (self._load_saved,)

    def __call__(self, ids: Array) -> str:
        info, model = self._loaded
        return model.decode(info.without_edges(ids.tolist()))

    @cached_property
    def _loaded(self) -> tuple[TokenizerInfo, TokenizerModel]:
        saved = self._load_saved()
        return saved.info, saved.model()


@dataclass
class IdsExtractor:
    """Leaves out what a record's masks mark as padding, and gives no loss to what any of them would not train."""

    name: str
    layout: Layout
    has_loss_mask: bool
    may_ignore_labels: bool
    knows_only_labels: bool  # and `attention_mask`, as in a dataset of 0.2, whose removals go by that reading
    usage: Usage
    decode: Decode

    @cached_property
    def _extras(self) -> tuple[Column, ...]:
        return self.layout.extra_columns

    @cached_property
    def _mask_columns(self) -> dict[str, tuple[str, ...]]:
        """One that the user has asked to have carried along, in --token-columns, is not applied."""
        carried = {column.name for column in self._extras}
        of_0_2 = {mask: (mask,) for mask in (_ATTENTION_MASK, _LABELS)}
        known = of_0_2 if self.knows_only_labels else mask_columns(self.name)
        return {mask: tuple(name for name in names if name not in carried) for mask, names in known.items()}

    def __call__(self, record: dict[str, Any]) -> tuple[TokenIds, bytes, int]:
        name = TOKENS if isinstance(find(record, TOKENS), np.ndarray) else self.name  # a dataset's own
        ids = _token_ids(require(record, name), self.name, self.layout.vocab_size)
        ids = ids.astype(self.layout.columns[0].dtype)
        beside = {column.name: _per_token_values(record, column, len(ids)) for column in self._extras}
        used = [name, *beside]
        is_real = self._real(record, len(ids), used)
        if self.has_loss_mask:
            beside[TRAINED] = self._loss_mask(record, ids, is_real, used)
        elif self._masks_tokens(record, ids, is_real):
            if not self.may_ignore_labels:
                remedy = "Prepare a new dataset, which has one unless it has --bos-every-chunk, or give --no-loss-mask"
                raise BadRecord(Rejection.LABELS_NEED_LOSS_MASK, remedy=remedy)
            self.usage.tally.note(Note.LABELS_IGNORED)
        self.usage.note_record("token ids", tuple(used), tuple(record))
        example = {TOKENS: ids, **beside}
        if not is_real.all():
            example = {column: values[is_real] for column, values in example.items()}
        if self.has_loss_mask and not example[TRAINED].any():
            raise Dropped(Drop.NO_ANSWER)
        return TokenIds(example, self.decode), ids.tobytes(), sum(values.nbytes for values in beside.values())

    def _real(self, record: dict[str, Any], length: int, used: list[str]) -> Array:
        """Returns which tokens are no padding. A row of several examples is refused, as they would become one."""
        is_real, examples = np.ones(length, bool), 1
        if name := self._column_of(record, _ATTENTION_MASK):
            is_real = _flags(record, name, length)
            used.append(name)
        if name := self._column_of(record, _SEGMENTS):
            is_real &= _flags(record, name, length)
            examples = len(np.unique(_numbers(find(record, name), name)[is_real]))
            used.append(name)
        elif name := self._column_of(record, _LENGTHS):
            examples = len(as_list(_parsed(find(record, name))))
            used.append(name)
        if examples > 1:
            remedy = "Tokenize the data without packing, or give a --formatter that returns a record for each example"
            raise BadRecord(Rejection.PACKED_ALREADY, f"`{used[-1]}` has {examples}", remedy)
        return is_real

    def _masks_tokens(self, record: dict[str, Any], ids: Array, is_real: Array) -> bool:
        if isinstance(stored := find(record, TRAINED), np.ndarray):  # from a dataset
            return not stored[1:].all()
        labels = self._labels(record)
        has_masked_labels = labels is not None and labels.shape == ids.shape and NO_LOSS in labels[is_real]
        with suppress(BadRecord):  # as with the labels, one that does not fit is only a column that is not read
            return has_masked_labels or not self._by_masks(record, len(ids), [])[is_real][1:].all()
        return has_masked_labels

    def _loss_mask(self, record: dict[str, Any], ids: Array, is_real: Array, used: list[str]) -> Array:
        if isinstance(stored := find(record, TRAINED), np.ndarray):  # from a dataset
            used.append(TRAINED)
            return stored
        is_trained = self._by_masks(record, len(ids), used)
        if (labels := self._labels(record)) is not None:
            used.append(str(self._column_of(record, _LABELS)))
            if labels.shape != ids.shape or ((labels != ids) & (labels != NO_LOSS) & is_real).any():
                remedy = "Store the labels unshifted, or give --no-loss-mask to train every token"
                raise BadRecord(Rejection.BAD_LABELS, f"each label must be its own token's id, or {NO_LOSS}", remedy)
            is_trained &= labels != NO_LOSS
        return is_trained.astype(LOSS_MASK.dtype)

    def _by_masks(self, record: dict[str, Any], length: int, used: list[str]) -> Array:
        is_trained = np.ones(length, bool)
        for mask, ahead in _LOSS_MASKS.items():
            if name := self._column_of(record, mask):
                is_trained &= np.pad(_flags(record, name, length), (ahead, 0))[:length]
                used.append(name)
        return is_trained

    def _labels(self, record: dict[str, Any]) -> Array | None:
        labels = find(record, name) if (name := self._column_of(record, _LABELS)) else None
        return _numbers(labels, _LABELS) if holds_ids(labels, _LABELS) else None

    def _column_of(self, record: dict[str, Any], mask: str) -> str | None:
        return first_present(record, self._mask_columns.get(mask, ()))


def _flags(record: dict[str, Any], name: str, length: int) -> Array:
    """A segmentation may have any number for a 1."""
    mask, has_numbers = _numbers(find(record, name), name), name.endswith("segmentation")
    if mask.shape != (length,) or not (has_numbers or np.isin(mask, (0, 1)).all()):
        raise BadRecord(
            Rejection.BAD_LABELS, f"`{name}` must have a {'number' if has_numbers else '0 or a 1'} for each token"
        )
    return mask.astype(bool)


def _token_ids(value: Any, name: str, vocab_size: int) -> Array:
    """Returns a column's value as an array, if it is a flat list of ids in the vocabulary."""
    ids = _numbers(value, name)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise BadRecord(Rejection.NOT_TOKEN_IDS, f"`{name}`")
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        outside = ids.min() if ids.min() < 0 else ids.max()
        detail = f"{outside}, where there are {vocab_size} tokens"
        raise BadRecord(Rejection.ID_OUTSIDE_VOCABULARY, detail, "Give the --tokenizer that made the ids")
    return ids


def _parsed(value: Any) -> Any:
    """Returns the list that a cell of a CSV file prints, and any other value as it is."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):  # numpy prints no commas
            return json.loads(_BETWEEN_NUMBERS.sub(",", value))
    return value


def _numbers(value: Any, name: str) -> Array:
    try:
        values = np.asarray(_parsed(value))
    except ValueError:
        raise BadRecord(Rejection.RAGGED_LISTS, f"`{name}`") from None
    if values.ndim == 0 or values.dtype.kind not in "iufb":
        raise BadRecord(Rejection.NOT_NUMBERS, f"`{name}` is {describe(value)}")
    return values


def _per_token_values(record: dict[str, Any], column: Column, length: int) -> Array:
    """Returns a record's values in the column's shape and type. A float may be rounded, but not overflow."""
    values = _numbers(require(record, column.name), column.name)
    shape = (length, *column.shape)
    if values.shape not in (shape, (np.prod(shape),)):
        raise BadRecord(Rejection.TOKEN_COLUMN_SHAPE, f"`{column.name}` is {values.shape}, not {shape}")
    values = values.reshape(shape)
    with np.errstate(all="ignore"):
        stored = values.astype(column.dtype)
    is_float = stored.dtype.kind == "f"
    fits = np.isfinite(stored) == np.isfinite(values) if is_float else stored == values
    if not fits.all():
        remedy = f"Give a wider type, such as --token-columns {column.name}:float32"
        raise BadRecord(Rejection.TOKEN_COLUMN_TYPE, f"`{column.name}` as {stored.dtype}", remedy)
    return stored
