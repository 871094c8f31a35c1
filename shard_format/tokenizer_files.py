"""The files in a dataset's tokenizer folder."""

import hashlib

from shard_format.errors import DatasetError
from shard_format.io import storage
from shard_format.manifest import TokenizerInfo

CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # some models have a second template, for chats with tools


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read_tokenizer(root: str, info: TokenizerInfo) -> dict[str, bytes]:
    """Reads the files that decide tokens, and checks each against the manifest."""
    files = {}
    for name, expected in info.checksums.items():
        path = f"{root}/{info.folder}/{name}"
        files[name] = storage.read_dataset_file(path)
        if checksum(files[name]) != expected:
            raise DatasetError(f"{path} is damaged: its checksum is not the manifest's.")
    return files
