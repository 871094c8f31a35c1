"""The fast engines, in order of preference. None is trusted: see `audited.py`."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from beam_jobs.tokenizer.reference import Encoder
from shard_format.arithmetic import Array, groups


def _gigatoken(model: bytes) -> Encoder:
    import gigatoken

    if model.startswith(b"{"):
        engine = gigatoken.Tokenizer.from_json(model)
    else:
        engine = gigatoken.Tokenizer.from_sentencepiece(model)
    encode = engine.backend.encode  # text by text: as fast as the batch call, which imports Awkward Array
    return lambda texts: list(map(encode, texts))


def _fastokens(model: bytes) -> Encoder:
    import fastokens

    engine = fastokens.Tokenizer.from_json_str(model.decode())

    def encode(texts: Sequence[str]) -> list[Array]:
        encoded = []
        for group in groups(texts, 1 << 22):
            id_bytes, bound_bytes = engine.encode_batch_flat(group)
            ids = np.frombuffer(id_bytes, "<u4")
            bounds = np.frombuffer(bound_bytes, "<u8").tolist()
            encoded += [ids[start:stop] for start, stop in pairwise(bounds)]
        return encoded

    return encode


ENGINES: dict[str, Callable[[bytes], Encoder]] = {"gigatoken": _gigatoken, "fastokens": _fastokens}
