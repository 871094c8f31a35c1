"""Keeps on this machine what transformers has made of a tokenizer, as importing and running that takes seconds.

An entry is named by all that decides it: the hub's commit or the folder's files, and the versions of the libraries.
The hub is asked at every launch, so a tokenizer that has changed there, or that the user may not read, is not reused.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
import xxhash

from beam_jobs.tokenizer.reference import FetchedTokenizer
from shard_format.io import storage
from shard_format.io.machine_cache import cache_folder
from shard_format.io.stored_json import digest
from shard_format.saved_tokenizer import TOOL_TEMPLATE

_SECONDS_KEPT = 7 * 24 * 3600


def fetch_once(
    fetch: Callable[[], FetchedTokenizer], name: str, revision: str | None, token: str | None, settings: object
) -> FetchedTokenizer:
    """Returns what `fetch` does for this tokenizer and these other `settings`. Any trouble only costs the time."""
    source = _state_of(name, revision, token)
    if source is None:
        return fetch()
    code = xxhash.xxh3_128_hexdigest(Path(__file__).with_name("huggingface.py").read_bytes())
    key = f"tokenizers/{digest([name, source, settings, code, *map(version, ('transformers', 'tokenizers'))])}"
    with suppress(OSError, msgspec.DecodeError):
        content, checksum = msgspec.msgpack.decode((cache_folder() / key).read_bytes(), type=tuple[bytes, int])
        if xxhash.xxh3_64_intdigest(content) == checksum:
            return msgspec.msgpack.decode(content, type=FetchedTokenizer)
    fetched = fetch()
    if _state_of(name, revision, token) == source:
        with suppress(OSError):
            _keep(cache_folder() / key, msgspec.msgpack.encode(fetched))
    return fetched


def _state_of(name: str, revision: str | None, token: str | None) -> object:
    """Returns what changes whenever the tokenizer does, or None if that cannot be had."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with suppress(Exception):  # the hub's client raises many unrelated types, and the fetch will say what is wrong
        if not Path(name).exists():
            return get_hf_file_metadata(hf_hub_url(name, "tokenizer_config.json", revision=revision), token).commit_hash
        paths = sorted([*Path(name).iterdir(), *Path(name, TOOL_TEMPLATE).parent.glob("*")])
        return [(str(path), found.st_size, found.st_ctime_ns) for path in paths if (found := path.stat())]
    return None


def _keep(entry: Path, content: bytes) -> None:
    storage.write(str(entry), msgspec.msgpack.encode((content, xxhash.xxh3_64_intdigest(content))))
    for other in entry.parent.iterdir():
        if other.stat().st_mtime < time.time() - _SECONDS_KEPT:
            other.unlink()
