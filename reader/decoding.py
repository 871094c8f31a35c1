"""Token ids back to text, with the tokenizer that a dataset holds. Training never needs this."""

import base64
import json
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np

from shard_format.rows import Array
from shard_format.snapshot import Snapshot
from shard_format.tokenizer_files import MODEL_FILES, TIKTOKEN_SETTINGS, read_tokenizer

Decoder = Callable[[list[int]], str]


def decode_runs(decode: Decoder, tokens: Array, trained: Array) -> list[tuple[str, bool]]:
    edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(tokens)]
    runs = []
    for start, stop in pairwise(edges):
        # Alone, a run would lose its leading space to a SentencePiece decoder, so the token before goes with it.
        context = tokens[max(0, start - 1) : start].tolist()
        before, text = decode(context), decode(context + tokens[start:stop].tolist())
        runs.append((text.removeprefix(before), bool(trained[start])))
    return runs


@lru_cache(maxsize=64)
def decoder_for(snapshot: Snapshot) -> Decoder:
    info = snapshot.manifest.tokenizer
    return load_decoder(info.kind, read_tokenizer(snapshot.root, info))


def load_decoder(kind: str, files: dict[str, bytes]) -> Decoder:
    """Special tokens are spelled out."""
    model = files[MODEL_FILES[kind]]
    if kind == "huggingface":
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_buffer(model)
        return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=False))
    if kind == "sentencepiece":
        import sentencepiece

        pieces = sentencepiece.SentencePieceProcessor(model_proto=model)

        def decode(ids: list[int]) -> str:
            runs = ((is_control, list(run)) for is_control, run in groupby(ids, pieces.is_control))
            return "".join("".join(pieces.id_to_piece(run)) if control else pieces.decode(run) for control, run in runs)

        return decode
    spellings = {int(rank): base64.b64decode(token) for token, rank in map(bytes.split, model.strip().splitlines())}
    spellings |= {number: text.encode() for text, number in json.loads(files[TIKTOKEN_SETTINGS])["specials"].items()}
    return lambda ids: b"".join(spellings.get(number, b"\xff") for number in ids).decode(errors="replace")
