"""A Hugging Face tokenizer. transformers fetches it at launch; workers need only `tokenizers`."""

import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import orjson

from beam_jobs.tokenizer.aside import call_aside
from beam_jobs.tokenizer.kept import fetch_once
from beam_jobs.tokenizer.reference import FetchedTokenizer, Reference, alias
from shard_format import UsageError
from shard_format.saved_tokenizer import HuggingFaceModel, looks_like_markup

_LONGEST_CAUSE = 230

T = TypeVar("T")


@dataclass(frozen=True)
class Fetcher:
    """Importing transformers and asking the hub take seconds. Given other work, it leaves them to another process."""

    token: str | None = field(default=None, repr=False)
    meanwhile: Callable[[], object] | None = None

    def fetch(self, name: str, revision: str | None, add_tokens: tuple[str, ...]) -> FetchedTokenizer:
        """Loads a tokenizer from the hub or a folder, and returns its files as transformers saves them."""
        fetch = partial(_fetch, name, revision, self.token, add_tokens)
        be_quiet()
        return self.with_transformers(partial(fetch_once, fetch, name, revision, self.token, add_tokens))

    def with_transformers(self, function: Callable[[], T]) -> T:
        if self.meanwhile is None or "transformers" in sys.modules:
            return function()
        return call_aside(function, self.meanwhile)

    def file(self, name: str, revision: str | None, file: str) -> str | None:
        """Returns a small file of a model on the hub, or None if it has no such file."""
        be_quiet()
        from transformers.utils import cached_file

        try:
            options = {"revision": revision, "token": self.token, "_raise_exceptions_for_missing_entries": False}
            path = cached_file(name, file, **options)
        except Exception as error:
            raise _cannot_load(name, error) from None
        return Path(path).read_text("utf-8-sig") if path else None


def _fetch(name: str, revision: str | None, token: str | None, add_tokens: tuple[str, ...]) -> FetchedTokenizer:
    loaded = _load(name, revision, token)
    vocabulary = loaded.get_vocab() if add_tokens else {}
    if add_tokens:
        loaded.add_tokens(list(add_tokens), special_tokens=True)
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    bos_id, eos_id = loaded.bos_token_id, loaded.eos_token_id
    if bos_id is None and eos_id is None:  # BERT's names for the same roles
        bos_id, eos_id = loaded.cls_token_id, loaded.sep_token_id
    return FetchedTokenizer(
        kind=HuggingFaceModel.KIND,
        files=files,
        vocab_size=max(loaded.get_vocab().values()) + 1,
        bos_id=bos_id,
        eos_id=eos_id,
        pad_id=loaded.pad_token_id,
        unk_id=loaded.unk_token_id,
        adds_bos=loaded.encode("a")[:1] == [bos_id],
        named_tokens={role: text for role, text in loaded.special_tokens_map.items() if isinstance(text, str)},
        new_tokens=tuple(text for text in add_tokens if text not in vocabulary),
    )


def be_quiet() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _cannot_load(name: str, error: Exception) -> UsageError:
    return UsageError(
        f"Cannot load the tokenizer {name}: {textwrap.shorten(str(error), _LONGEST_CAUSE)}",
        "Give a Hugging Face name (a gated one needs HF_TOKEN), a folder, or a SentencePiece or tiktoken file.",
    )


def _load(name: str, revision: str | None, token: str | None) -> Any:
    be_quiet()
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, token=token, trust_remote_code=False)
    except Exception as error:  # transformers and the hub client raise many unrelated types
        raise _cannot_load(name, error) from None
    if not loaded.is_fast:
        raise UsageError(
            f"The tokenizer {name} has no {HuggingFaceModel.FILE}. Give its SentencePiece model or tiktoken file."
        )
    return loaded


def marker_ids(files: dict[str, bytes]) -> dict[str, int]:
    """Returns what the model's `markers` would, in a fraction of the time that it takes to load."""
    added = orjson.loads(files[HuggingFaceModel.FILE])["added_tokens"]
    return {each["content"]: each["id"] for each in added if each["special"] or looks_like_markup(each["content"])}


class HuggingFace(Reference):
    model: HuggingFaceModel

    def __init__(self, files: dict[str, bytes], template: str | None) -> None:
        self.name = f"tokenizers {version('tokenizers')}"
        spec = orjson.loads(files[HuggingFaceModel.FILE])
        self.specials = {token["content"] for token in spec["added_tokens"] if token["special"]}
        self.is_normalised = spec.get("normalizer") is not None
        self.markers = {}
        for token in spec["added_tokens"]:
            text = token["content"]
            is_template_markup = looks_like_markup(text) and text in (template or "")
            if text in self.specials or is_template_markup:
                self.markers[text] = token["id"]
                token["content"] = alias(token["id"])
        aliases = set(map(alias, self.markers.values()))
        self.added_words = [token["content"] for token in spec["added_tokens"] if token["content"] not in aliases]
        _rename_in_model(spec["model"], self.markers)
        self._renamed = orjson.dumps(spec | {"truncation": None, "padding": None, "post_processor": None})
        self.model = HuggingFaceModel({HuggingFaceModel.FILE: self._renamed})
        if spec["model"].get("type") == "Unigram":
            self.model.tokenizer.model = _unigram_with_exact_scores(spec["model"])

    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        return [encoding.ids for encoding in self.model.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _unigram_with_exact_scores(model: dict[str, Any]) -> Any:
    """Builds the model as transformers does. The library's parser rounds scores, and so breaks ties differently."""
    from tokenizers.models import Unigram

    vocab = [(piece, score) for piece, score in model["vocab"]]
    return Unigram(vocab, model.get("unk_id"), model.get("byte_fallback", False))


def _rename_in_model(model: dict[str, Any], markers: dict[str, int]) -> None:
    """Renames the markers in the vocabulary too: T5's model lists `</s>` as a piece, and would find it in text."""
    vocab = model["vocab"]
    if isinstance(vocab, list):  # Unigram: a piece and its score for each id
        for token_id in markers.values():
            if token_id < len(vocab):
                vocab[token_id][0] = alias(token_id)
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
