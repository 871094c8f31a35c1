"""The tokenizer is fetched once, at launch, and saved in the dataset. Workers load that copy."""

import difflib
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from beam_jobs.settings.base_recipe import NO_TEMPLATE
from beam_jobs.tokenizer import huggingface, sentencepiece_model, tiktoken_ranks
from beam_jobs.tokenizer.huggingface import Fetcher
from beam_jobs.tokenizer.reference import FetchedTokenizer, Reference
from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.manifest import TokenizerInfo
from shard_format.saved_tokenizer import (
    CHAT_TEMPLATE,
    MODELS,
    TOOL_TEMPLATE,
    HuggingFaceModel,
    SentencePieceModel,
    TiktokenModel,
    TokenizerModel,
    checksum,
    read_tokenizer,
)

_REFERENCES: dict[str, Callable[[dict[str, bytes], str | None], Reference]] = {
    HuggingFaceModel.KIND: huggingface.HuggingFace,
    SentencePieceModel.KIND: sentencepiece_model.SentencePiece,
    TiktokenModel.KIND: tiktoken_ranks.Tiktoken,
}
_TOKENIZER_FILE = re.compile(r"(tokenizer|vocab|merges|special_tokens|added_tokens|config|spiece).*|.*\.(model|jinja)")
_FACTS = ("vocab_size", "bos_id", "eos_id", "pad_id", "unk_id", "adds_bos", "named_tokens")
_RANK_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")


@dataclass(frozen=True)
class TokenizerChoice:
    """Which tokenizer and chat template a recipe asks for."""

    tokenizer: str | None
    tokenizer_revision: str | None
    tiktoken_encoding: str | None
    chat_template: str | None
    uses_templates: bool  # if not, the tokenizer's own are left out, so that they are no part of the identity
    add_tokens: tuple[str, ...] = ()
    eos_token: str | None = None
    processors_template: str | None = None  # for images, it takes the place of the tokenizer's


@dataclass(frozen=True)
class SavedTokenizer:
    info: TokenizerInfo
    files: dict[str, bytes]
    new_tokens: tuple[str, ...] = ()  # known only at launch

    @classmethod
    def fetch(cls, choice: TokenizerChoice, fetcher: Fetcher = Fetcher()) -> Self:
        """Reads the chosen tokenizer and template into memory. Writes nothing."""
        if choice.tokenizer is None:
            raise UsageError("--tokenizer is required, as a flag or as `tokenizer` in the recipe.")
        fetched = _fetch(choice.tokenizer, choice, fetcher)
        if fetched.pad_id is None:  # masks come from positions, so any valid id will do
            fetched = replace(fetched, pad_id=fetched.eos_id or 0)
        if choice.eos_token is not None:  # the pad id stays as without the flag, so that the datasets mix
            fetched = _with_eos(fetched, choice.eos_token)
        files = fetched.files
        if choice.chat_template or choice.processors_template or not choice.uses_templates:
            files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
        if choice.chat_template and choice.chat_template != NO_TEMPLATE:
            files[CHAT_TEMPLATE] = _read_template(choice.chat_template).encode()
        elif choice.processors_template and not choice.chat_template:
            files[CHAT_TEMPLATE] = choice.processors_template.encode()
        return cls(_describe(fetched, files), files, fetched.new_tokens)

    @classmethod
    def load(cls, root: str, info: TokenizerInfo) -> Self:
        return cls(info, read_tokenizer(root, info))

    def save(self, root: str) -> None:
        """Writes the files that a dataset lacks, or holds damaged."""
        folder = f"{root}/{self.info.folder}"
        present = storage.listing(folder)
        for name, content in self.files.items():
            path = f"{folder}/{name}"
            if name not in present or (name in self.info.checksums and storage.read(path) != content):
                storage.write(path, content)

    def template(self, name: str = CHAT_TEMPLATE) -> str:
        """Returns a chat template's source, or "" if there is none."""
        return self.files.get(name, b"").decode()

    def model(self) -> TokenizerModel:
        """Loads the tokenizer as it is, to decode with."""
        return MODELS[self.info.kind](self.files)

    def marker_ids(self) -> dict[str, int]:
        return _marker_ids(self.info.kind, self.files)

    def reference(self, *, for_chats: bool, markup: Iterable[str] = ()) -> Reference:
        """Loads the library that defines the right ids. For chats, the templates' markup and this is renamed too."""
        templates = self.template() + self.template(TOOL_TEMPLATE) + " ".join(markup) if for_chats else None
        return _REFERENCES[self.info.kind](self.files, templates)


def _marker_ids(kind: str, files: dict[str, bytes]) -> dict[str, int]:
    if kind == HuggingFaceModel.KIND:
        return huggingface.marker_ids(files)
    return {text: token_id for token_id, text in MODELS[kind](files).markers().items()}


def _with_eos(fetched: FetchedTokenizer, token: str) -> FetchedTokenizer:
    ids = _marker_ids(fetched.kind, fetched.files)
    if token not in ids:
        similar = "".join(f" Did you mean {text}?" for text in difflib.get_close_matches(token, ids, 1))
        raise UsageError(f"--eos-token: the tokenizer has no special token {token}.{similar} --add-tokens adds one.")
    return replace(fetched, eos_id=ids[token], named_tokens=fetched.named_tokens | {"eos_token": token})


def _describe(fetched: FetchedTokenizer, files: dict[str, bytes]) -> TokenizerInfo:
    """Returns the manifest's entry for a tokenizer, with its folder named after all that decides a token."""
    facts = {name: getattr(fetched, name) for name in _FACTS}
    # transformers writes local paths and its own version into the other files, and none of them changes a row.
    model_files = (MODELS[fetched.kind].FILE, TiktokenModel.SETTINGS_FILE)
    checksums = {name: checksum(files[name]) for name in (*model_files, CHAT_TEMPLATE, TOOL_TEMPLATE) if name in files}
    return TokenizerInfo(
        kind=fetched.kind,
        folder=f"tokenizer-{digest([checksums, facts])}",
        digest=digest([checksums.get(name) for name in model_files]),
        checksums=checksums,
        **facts,
    )


def _fetch(name: str, choice: TokenizerChoice, fetcher: Fetcher) -> FetchedTokenizer:
    """Fetches a model file, a local or remote folder, or a name on the hub."""
    path = storage.locate(name)
    add_tokens = tuple(dict.fromkeys(filter(None, choice.add_tokens)))
    if storage.is_folder(path):
        path = _lone_model_in(path) or path
    if storage.is_file(path):
        content = storage.read(path)
        if _RANK_LINE.match(content):
            return tiktoken_ranks.fetch(name, content, choice.tiktoken_encoding, add_tokens)
        if not path.endswith(".json"):
            return sentencepiece_model.fetch(name, content, add_tokens)
        name = path = path.rpartition("/")[0]  # the special tokens are named in the files beside it
    if not storage.is_local(path):
        return _fetch_remote_folder(name, path, add_tokens, fetcher)
    if storage.exists(path):
        name = path
    elif name.startswith(("/", ".", "~")):
        raise UsageError(f"There is no tokenizer at {name}: the path does not exist.")
    return fetcher.fetch(name, choice.tokenizer_revision, add_tokens)


def _lone_model_in(folder: str) -> str | None:
    """transformers loads a SentencePiece model only if a file beside it says whose it is."""
    names = [name for name in storage.listing(folder) if _TOKENIZER_FILE.fullmatch(name)]
    models = [name for name in names if name.endswith(".model")]
    is_described = any(name.endswith(".json") for name in names)
    return f"{folder}/{models[0]}" if len(models) == 1 and not is_described else None


def _fetch_remote_folder(name: str, path: str, add_tokens: tuple[str, ...], fetcher: Fetcher) -> FetchedTokenizer:
    """Copies a remote folder's tokenizer files, and not a model's weights beside them, and loads the copy."""
    wanted = [file for file in storage.listing(path) if _TOKENIZER_FILE.fullmatch(file)]
    if not wanted:
        raise UsageError(f"There is no tokenizer at {name}.")
    with tempfile.TemporaryDirectory() as folder:
        for file in wanted:
            storage.write(f"{folder}/{file}", storage.read(f"{path}/{file}"))
        return fetcher.fetch(folder, None, add_tokens)


def _read_template(path: str) -> str:
    try:
        return storage.read(storage.locate(path)).decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the chat template {path}: {error}") from None
