"""The fast engines, in order of preference. None is trusted: see `audited.py`."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from beam_jobs.tokenizer.reference import Encoder, groups
from shard_format.rows import Array


def _gigatoken(model: bytes) -> Encoder:
    import gigatoken

    is_json = model.startswith(b"{")
    engine = gigatoken.Tokenizer.from_json(model) if is_json else gigatoken.Tokenizer.from_sentencepiece(model)
    encode = engine.backend.encode  # text by text: as fast as the batch call, which imports Awkward Array
    return lambda texts: list(map(encode, texts))


def _fastokens(model: bytes) -> Encoder:
    import fastokens

    engine = fastokens.Tokenizer.from_json_str(model.decode())

    def encode(texts: Sequence[str]) -> list[Array]:
        encoded = []
        for flat, bounds in map(engine.encode_batch_flat, groups(texts, 1 << 22)):
            ids = np.frombuffer(flat, "<u4")
            encoded += [ids[start:stop] for start, stop in pairwise(np.frombuffer(bounds, "<u8").tolist())]
        return encoded

    return encode


ENGINES: dict[str, Callable[[bytes], Encoder]] = {"gigatoken": _gigatoken, "fastokens": _fastokens}
