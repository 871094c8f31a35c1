"""Files of bare token ids, as OLMo's are, in which EOS ends each document. A range owns those that start in it.

A file of the other width is refused, and so is a label mask, which cannot be applied. One that `numpy.save` or llm.c
wrote gives its own type. Zeros after the last EOS are a bad record, and so is a file with no EOS, without --add-eos.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.sources.io import misnamed
from beam_jobs.sources.io.compression import codec
from beam_jobs.sources.io.streams import open_stored
from beam_jobs.sources.reading import Range, Reading, Records, even_ranges
from shard_format import DataError, UsageError
from shard_format.arithmetic import Array, ceil_div
from shard_format.reasons import Rejection
from shard_format.tables.inputs import Piece

_TOKENS_AT_ONCE = 1 << 18
_HEAD_BYTES = 1 << 14
_LLM_C_HEADER = struct.Struct("<3i")  # a magic number, a version and the count of ids
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_NO_EOS = "If another token than the tokenizer's EOS ends its documents, give --eos-token. Or raise --max-record-bytes"


@dataclass(frozen=True)
class _StoredIds:
    """Where a file's ids are."""

    dtype: np.dtype[Any]
    header_bytes: int
    count: int
    eos_id: int

    def number_at(self, byte: int) -> int:
        """Returns the first id that starts at a byte or after it."""
        return max(0, ceil_div(byte - self.header_bytes, self.dtype.itemsize))

    def parts(self, file: Any, first: int) -> Iterator[Array]:
        file.seek(self.header_bytes + first * self.dtype.itemsize)
        while content := file.read(_TOKENS_AT_ONCE * self.dtype.itemsize):
            yield np.frombuffer(content, self.dtype)


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    return even_ranges(piece.size, piece.size, target)


def read(piece: Piece, reading: Reading) -> Records:
    ids = _ids_in(piece, reading)
    first = ids.number_at(piece.start)
    stop = ids.count if piece.stop is None else ids.number_at(piece.stop)
    with open_stored(piece, likely_stop=piece.stop) as file:
        for position, document in enumerate(_documents(file, ids, first, stop, reading.max_record_bytes)):
            problem = _why_no_document(document, ids, first == position == 0, reading)
            yield position, problem or {reading.text_column: document}


def _why_no_document(tokens: Any, ids: _StoredIds, is_the_first: bool, reading: Reading) -> BadRecord | None:
    """A file may end within a document. But it must have an EOS somewhere, and zeros after the last are unused room."""
    if isinstance(tokens, BadRecord):
        return tokens
    if tokens[-1] == ids.eos_id:
        return None
    if is_the_first and not reading.add_eos:
        remedy = "If another token ends its documents, give --eos-token. If it is one long text, give --add-eos"
        return BadRecord(Rejection.NOT_TOKEN_IDS, f"the file has no EOS, which is {ids.eos_id}", remedy)
    if not tokens.any():
        detail = f"the file ends in {len(tokens):,} zeros"
        return BadRecord(Rejection.NOT_TOKEN_IDS, detail, "Cut it after its last EOS")
    return None


def count_before(piece: Piece, reading: Reading) -> int:
    """Counts the documents that start before a byte range."""
    ids = _ids_in(piece, reading)
    unread = ids.number_at(piece.start) - 1  # an EOS in the last place starts a document of the range itself
    count = 1 if unread >= 0 else 0
    with open_stored(piece, likely_stop=piece.start) as file:
        for part in ids.parts(file, 0):
            if unread <= 0:
                break
            count += int(np.count_nonzero(part[:unread] == ids.eos_id))
            unread -= len(part)
    return count


def _documents(file: Any, ids: _StoredIds, first: int, stop: int, limit: int) -> Iterator[Array | BadRecord]:
    """Yields the documents whose first ids are among those from `first` to `stop`. None is held past the limit."""
    place = max(0, first - 1)  # the document that holds the id before the range belongs to the range before
    is_ours = first == 0
    held: list[Array] = []
    size = 0
    for part in ids.parts(file, place):
        for run in np.split(part, np.flatnonzero(part[:-1] == ids.eos_id) + 1):
            if place >= stop and not held:
                return
            place += len(run)
            is_ended = run[-1] == ids.eos_id or place == ids.count
            if is_ours:
                held.append(run)
                size += run.nbytes
                if size > limit or is_ended:
                    yield too_large(limit, _NO_EOS) if size > limit else np.concatenate(held)
                    held, size, is_ours = [], 0, False
            is_ours = is_ours or is_ended


def _ids_in(piece: Piece, reading: Reading) -> _StoredIds:
    """Reads the start of a file, and refuses one whose ids are not of the type that it would be read with."""
    tokenizer = reading.tokenizer
    if tokenizer is None:
        raise UsageError(f"{piece.path} holds token ids, where text is needed.")
    if tokenizer.eos_id is None:
        raise UsageError(f"The tokenizer has no EOS to end the documents of {piece.path}. Give --eos-token.")
    if codec(piece.path):
        raise UsageError(f"{piece.path} is a compressed token file. Decompress it first.")
    with open_stored(piece, likely_stop=0) as file:
        head = file.read(_HEAD_BYTES)
    misnamed.check_signature(piece.path, head)
    if set(head) == {0, 1} and tokenizer.eos_id > 1:
        raise DataError(
            f"{piece.path} holds only 0 and 1, as a label mask does. Masks beside token files are not read. To train "
            "every token, leave it out of --input. To keep the mask, give records with `input_ids` and `labels`."
        )
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _after_numpys_header(piece, head, tokenizer.eos_id)
    if has_llm_c_header(head):
        return _after_llm_c_header(piece, head, tokenizer.eos_id)

    dtype = np.dtype(reading.token_dtype.value).newbyteorder("<")
    count, odd_bytes = divmod(piece.size, dtype.itemsize)
    first_ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    is_too_narrow = dtype.itemsize == 2 and len(first_ids) >= 16 and _are_halves(first_ids, tokenizer.vocab_size)
    is_too_wide = len(first_ids) > 0 and np.mean(first_ids >= tokenizer.vocab_size) > 0.5
    if odd_bytes or is_too_narrow or is_too_wide:
        other = "uint32" if dtype.itemsize == 2 else "uint16"
        raise DataError(
            f"{piece.path} is cut short, or does not hold {reading.token_dtype} ids of this tokenizer. If they are "
            f"{other}, give --token-dtype {other}."
        )
    return _StoredIds(dtype, 0, count, tokenizer.eos_id)


def _are_halves(values: Array, vocab_size: int) -> bool:
    """Returns whether every second value could be the upper half of a 32-bit id."""
    return bool(values[0::2].any() and (values[1::2] <= vocab_size >> 16).all())


def has_llm_c_header(head: bytes) -> bool:
    return len(head) >= _LLM_C_HEADER.size and _LLM_C_HEADER.unpack_from(head)[:2] in _LLM_C_DTYPES


def _after_llm_c_header(piece: Piece, head: bytes, eos_id: int) -> _StoredIds:
    """llm.c and modded-nanogpt put EOS before each document, so the first one ends none."""
    magic, version, count = _LLM_C_HEADER.unpack_from(head)
    dtype = np.dtype(_LLM_C_DTYPES[magic, version])
    if _LLM_C_HEADER_BYTES + count * dtype.itemsize != piece.size:
        raise EOFError(f"its header gives {count:,} ids")
    skipped = int(int.from_bytes(head[_LLM_C_HEADER_BYTES:][: dtype.itemsize], "little") == eos_id and count > 0)
    return _StoredIds(dtype, _LLM_C_HEADER_BYTES + skipped * dtype.itemsize, count - skipped, eos_id)


def _after_numpys_header(piece: Piece, head: bytes, eos_id: int) -> _StoredIds:
    stream = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except ValueError as error:
        raise OSError(error) from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise DataError(f"{piece.path} holds {dtype} of shape {shape}, not a row of ids. Leave it out of --input.")
    if stream.tell() + shape[0] * dtype.itemsize != piece.size:
        raise EOFError(f"its header gives {shape[0]:,} ids")
    return _StoredIds(dtype, stream.tell(), shape[0], eos_id)
