"""A process's one client for each object store, and what becomes of it in a forked child."""

import os
import sys
from typing import Any

import fsspec

from shard_format.errors import UsageError

_EXTRAS = {"gs": "gcp", "gcs": "gcp", "s3": "s3", "s3a": "s3"}
_clients_before_a_fork: list[Any] = []
_inherited_clients: list[Any] = []


def client_for(path: str) -> Any:
    """Returns the fsspec file system of a remote path."""
    try:
        if _inherited_clients and path.startswith(("gs://", "gcs://")):
            return sys.modules["gcsfs.core"].GCSFileSystem()
        return fsspec.core.url_to_fs(path)[0]
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(path.partition("://")[0])
        remedy = f" Install tokenmill with its `{extra}` extra." if extra else ""
        raise UsageError(f"Cannot reach {path}: {str(error).rstrip('.')}.{remedy}") from error


def _after_a_fork() -> None:
    """gcsfs's default class talks gRPC, which hangs in the child of a process that has used it.

    So such a child, as a DataLoader's worker is, takes the class that has only HTTP. It holds its parent's clients, as
    freeing them would call gRPC too.
    """
    _inherited_clients.extend(_clients_before_a_fork)


def _before_a_fork() -> None:
    default_class = getattr(sys.modules.get("gcsfs"), "GCSFileSystem", None)
    _clients_before_a_fork[:] = default_class._cache.values() if default_class else ()


os.register_at_fork(before=_before_a_fork, after_in_parent=_clients_before_a_fork.clear, after_in_child=_after_a_fork)
