"""A corpus's documents in the form of a dataset's rows, as they are in memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from shard_format.arithmetic import starts_of, text_lengths
from shard_format.manifest import TokenizerInfo
from shard_format.rows.codec import decode_payloads
from shard_format.rows.kinds import Task
from shard_format.rows.layout import Column, Layout
from shard_format.rows.payloads.corpus_columns import Cells, CorpusColumns
from shard_format.rows.places import Place, packed
from shard_format.rows.segments import NO_TOKEN, SEGMENT, TOKENS, Chunks
from shard_format.saved_tokenizer import Utf8Model

LAYOUT = Layout(Task.CORPUS.value, 0, None, 256, 0, (Column(TOKENS, "|u1"),), payloads=(CorpusColumns.name,))
TOKENIZER = TokenizerInfo(Utf8Model.KIND, "tokenizer-utf8", "utf-8", {}, 256, None, None, 0, None, False, {})
COLUMNS = CorpusColumns(LAYOUT)


def chunks_of(places: Sequence[Place], texts: Sequence[bytes]) -> Chunks:
    segments = np.zeros(len(texts), SEGMENT)
    segments["length"], segments["next"] = text_lengths(texts), NO_TOKEN
    segments["piece"], segments["record"] = packed(places).T
    return Chunks({TOKENS: np.frombuffer(b"".join(texts), np.uint8)}, starts_of(segments["length"]), segments)


def cells_of(rows: Sequence[bytes]) -> list[Cells]:
    return COLUMNS.values_of(decode_payloads(LAYOUT, rows)[COLUMNS.name])


def by_folder(rows: Sequence[bytes]) -> dict[str, list[bytes]]:
    """Divides a block's new rows among the partitions. With none, the folder is ""."""
    found = defaultdict(list)
    for row, cells in zip(rows, cells_of(rows), strict=True):
        found[cells.folder].append(row)
    return dict(sorted(found.items()))
