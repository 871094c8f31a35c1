"""The tokenizer is resolved once, at launch, and saved in the dataset. Workers load that copy."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from beam_jobs.job import digest
from beam_jobs.recipe import NO_TEMPLATE, Recipe, Task
from beam_jobs.tokenizer import huggingface, sentencepiece_model, tiktoken_ranks
from beam_jobs.tokenizer.reference import Reference
from shard_format import UsageError, storage
from shard_format.manifest import TokenizerInfo
from shard_format.tokenizer_files import (
    CHAT_TEMPLATE,
    MODEL_FILES,
    TIKTOKEN_SETTINGS,
    TOOL_TEMPLATE,
    checksum,
    read_tokenizer,
)

_REFERENCES: dict[str, Any] = {
    "huggingface": huggingface.HuggingFace,
    "sentencepiece": sentencepiece_model.SentencePiece,
    "tiktoken": tiktoken_ranks.Tiktoken,
}
_TOKENIZER_FILE = re.compile(r"(tokenizer|vocab|merges|special_tokens|added_tokens|config|spiece).*|.*\.(model|jinja)")


@dataclass(frozen=True)
class SavedTokenizer:
    info: TokenizerInfo
    files: dict[str, bytes]

    @classmethod
    def resolve(cls, recipe: Recipe, token: str | None) -> Self:
        if recipe.tokenizer is None:
            raise UsageError("--tokenizer is required, as a flag or as `tokenizer` in the recipe.")
        kind, files, facts = _fetch(recipe, recipe.tokenizer, token)
        if recipe.chat_template or recipe.task is Task.PRETRAIN:
            files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
        if recipe.chat_template not in (None, NO_TEMPLATE):
            files[CHAT_TEMPLATE] = _read_template(recipe.chat_template or "").encode()
        if facts["pad_id"] is None:  # masks come from positions, so any valid id will do
            facts["pad_id"] = facts["eos_id"] or 0
        # transformers writes local paths and its own version into the other files, and none of them changes a row.
        deciding = (MODEL_FILES[kind], TIKTOKEN_SETTINGS, CHAT_TEMPLATE, TOOL_TEMPLATE)
        checksums = {name: checksum(files[name]) for name in deciding if name in files}
        model, folder = digest([checksums.get(name) for name in deciding[:2]]), digest([checksums, facts])
        return cls(TokenizerInfo(kind, f"tokenizer-{folder}", model, checksums, **facts), files)

    @classmethod
    def load(cls, root: str, info: TokenizerInfo) -> Self:
        return cls(info, read_tokenizer(root, info))

    def save(self, root: str) -> None:
        """Writes what is absent or damaged."""
        folder = f"{root}/{self.info.folder}"
        present = storage.listing(folder)
        for name, content in self.files.items():
            if name not in present or (name in self.info.checksums and storage.read(f"{folder}/{name}") != content):
                storage.write(f"{folder}/{name}", content)

    def template(self, name: str = CHAT_TEMPLATE) -> str:
        return self.files.get(name, b"").decode()

    def reference(self, *, for_chats: bool) -> Reference:
        templates = self.template() + self.template(TOOL_TEMPLATE) if for_chats else None
        reference: Reference = _REFERENCES[self.info.kind](self.files, templates)
        return reference


def _fetch(recipe: Recipe, name: str, token: str | None) -> tuple[str, dict[str, bytes], dict[str, Any]]:
    path = storage.locate(name)
    fs = storage.filesystem(path)
    if fs.isfile(path):
        content = storage.read(path)
        if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", content):
            return "tiktoken", *tiktoken_ranks.resolve(name, content, recipe.tiktoken_encoding)
        if not path.endswith(".json"):
            return "sentencepiece", *sentencepiece_model.resolve(name, content)
        name = path = path.rpartition("/")[0]  # the special tokens are named in the files beside it
    if storage.is_local(path):
        if name.startswith(("/", ".", "~")) and not fs.exists(path):
            raise UsageError(f"There is no tokenizer at {name}: the path does not exist.")
        source = path if fs.exists(path) else name
        return "huggingface", *huggingface.resolve(source, recipe.tokenizer_revision, token)
    wanted = [file for file in storage.listing(path) if _TOKENIZER_FILE.fullmatch(file)]  # not a model's weights
    if not wanted:
        raise UsageError(f"There is no tokenizer at {name}.")
    with tempfile.TemporaryDirectory() as folder:
        for file in wanted:
            storage.write(str(Path(folder, file)), storage.read(f"{path}/{file}"))
        return "huggingface", *huggingface.resolve(folder, None, None)


def _read_template(path: str) -> str:
    try:
        return storage.read(storage.locate(path)).decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the chat template {path}: {error}") from None
