"""Files on the Hugging Face hub, which allows few API requests, and some more requests for files.

An input is listed once, at one commit. Workers then ask only for the files' bytes, and never list.
"""

import logging
import re
from urllib.parse import unquote

from shard_format.io import storage
from shard_format.io.storage_errors import translated

_REVISION = re.compile(r"(hf://[^@]*)@[^/]*")
_AT_A_COMMIT = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[0-9a-f]{40})/(?P<name>.+)")


def _pass_on_waits(record: logging.LogRecord) -> bool:
    """The hub's client waits by itself when it is told to, and its log is hidden."""
    if record.getMessage().startswith("HTTP Error 429"):
        logging.getLogger("tokenmill").warning("The Hugging Face hub limits our requests. Waiting, as it asks.")
    return record.levelno >= logging.getLogger("huggingface_hub").getEffectiveLevel()


_CLIENTS_LOG = logging.getLogger("huggingface_hub.utils._http")
_CLIENTS_LOG.setLevel(logging.WARNING)
_CLIENTS_LOG.addFilter(_pass_on_waits)


def without_revision(url: str) -> str:
    """Returns the path by which a file is known. It is the same file at a later commit, if its content is."""
    return _REVISION.sub(r"\1", url)


def pin(pattern: str) -> tuple[str, str]:
    """Returns the start of a hub pattern that names its repository and revision, and that start at today's commit.

    For any other pattern, both are empty.
    """
    if not pattern.startswith("hf://datasets/"):
        return "", ""
    from huggingface_hub import HfApi

    def look_up() -> tuple[str, str]:
        found = storage.filesystem(pattern).resolve_path(pattern)
        commit = HfApi().repo_info(found.repo_id, repo_type="dataset", revision=found.revision).sha
        spelled = pattern.removesuffix(found.path_in_repo).rstrip("/")
        return spelled, f"hf://datasets/{found.repo_id}@{commit}"

    return translated(pattern, "list", look_up)


def is_at_a_commit(url: str) -> bool:
    return _AT_A_COMMIT.fullmatch(url) is not None


def read_range(url: str, start: int, stop: int) -> bytes:
    """Reads a range of a file at a commit, in one request. fsspec would first list the file's folder."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    def request() -> bytes:
        repository, commit, name = _AT_A_COMMIT.findall(url)[0]
        address = hf_hub_url(unquote(repository), name, repo_type="dataset", revision=commit)
        response = http_backoff(
            "GET", address, headers={**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}"}, timeout=120
        )
        hf_raise_for_status(response)
        return bytes(response.content)

    return storage.checked_range(url, translated(url, "read", request), start, stop)
