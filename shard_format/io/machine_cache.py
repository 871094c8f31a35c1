"""The folder in which a machine keeps what it has fetched."""

import errno
import os
import tempfile
from pathlib import Path


def cache_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """By default it is this user's own, among the temporary files: a home folder is often on a network."""
    if given := given or os.environ.get("TOKENMILL_CACHE_DIR"):
        return Path(given).expanduser().absolute()
    folder = Path(tempfile.gettempdir(), f"tokenmill-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "It belongs to another user", str(folder))
    return folder
