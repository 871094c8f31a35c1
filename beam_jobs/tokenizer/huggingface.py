"""A Hugging Face tokenizer. transformers resolves it at launch; workers need only `tokenizers`."""

import os
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
import tokenizers

from beam_jobs.tokenizer.reference import Reference, alias, looks_like_markup
from shard_format import UsageError
from shard_format.tokenizer_files import MODEL_FILES

_MODEL = MODEL_FILES["huggingface"]


def resolve(name: str, revision: str | None, token: str | None) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the files to save, and the facts for `TokenizerInfo`."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import transformers

    try:
        loaded: Any = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, token=token, trust_remote_code=False
        )
    except Exception as error:  # transformers and the hub client raise many unrelated types
        raise UsageError(
            f"Cannot load the tokenizer {name}: {str(error).strip().splitlines()[0]}\n"
            "Give a Hugging Face name (a gated one needs HF_TOKEN), a folder, a SentencePiece model or a tiktoken file."
        ) from None
    if not loaded.is_fast:
        raise UsageError(f"The tokenizer {name} has no {_MODEL}. Give its SentencePiece model or tiktoken file.")
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        files = {str(f.relative_to(folder)): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}
    bos, eos = loaded.bos_token_id, loaded.eos_token_id
    if bos is None and eos is None:  # BERT's names for the same roles
        bos, eos = loaded.cls_token_id, loaded.sep_token_id
    facts = {
        "vocab_size": max(loaded.get_vocab().values()) + 1,
        "bos_id": bos,
        "eos_id": eos,
        "pad_id": loaded.pad_token_id,
        "unk_id": loaded.unk_token_id,
        "adds_bos": loaded.encode("a")[:1] == [bos],
        "named_tokens": {role: text for role, text in loaded.special_tokens_map.items() if isinstance(text, str)},
    }
    return files, facts


class HuggingFace(Reference):
    def __init__(self, files: dict[str, bytes], template: str | None) -> None:
        self.name = f"tokenizers {version('tokenizers')}"
        spec = orjson.loads(files[_MODEL])
        added = spec["added_tokens"]
        self.specials = {token["content"] for token in added if token["special"]}
        self.markers = {
            text: token["id"]
            for token in added
            if (text := token["content"]) in self.specials or (looks_like_markup(text) and text in (template or ""))
        }
        for token in added:
            if token["content"] in self.markers:
                token["content"] = alias(token["id"])
        _rename_in_model(spec["model"], self.markers)
        self._spec = orjson.dumps(spec | {"truncation": None, "padding": None, "post_processor": None})
        self._tokenizer = tokenizers.Tokenizer.from_buffer(self._spec)

    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def engine_model(self) -> bytes:
        return self._spec


def _rename_in_model(model: dict[str, Any], markers: dict[str, int]) -> None:
    """T5's Unigram model lists `</s>` as a piece, and would find it in text even with no added token."""
    vocab = model["vocab"]
    if isinstance(vocab, list):
        for number in markers.values():
            if number < len(vocab):
                vocab[number][0] = alias(number)
        return
    renamed = {text for text in markers if text in vocab}
    for text in renamed:
        vocab[alias(markers[text])] = vocab.pop(text)
    if model.get("unk_token") in renamed:
        model["unk_token"] = alias(markers[model["unk_token"]])
    if renamed and model.get("merges"):
        model["merges"] = [
            pair for pair in model["merges"] if "".join(pair) not in renamed and renamed.isdisjoint(pair)
        ]
    model["dropout"] = None
