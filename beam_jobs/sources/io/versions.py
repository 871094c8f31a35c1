"""A file's version: its size, and a stamp that changes when the file does.

A local file's stamp includes its ctime, which no edit can put back. The version is checked when the file is opened and
before each block leaves the reading step. A file with another stamp is compared by its hash.
"""

import os
from typing import NamedTuple

from shard_format import DataError, UsageError
from shard_format.io import storage
from shard_format.tables.inputs import Piece

# What a store may say that changes with a file. Checksums come first: the same bytes again are no change. A generation
# comes before an etag, which Cloud Storage also changes with a file's metadata.
_STAMP_KEYS = ("crc32c", "md5Hash", "blob_id", "ETag", "generation", "etag", "mtime", "LastModified", "created")


class Stat(NamedTuple):
    size: int
    version: str
    changed_at: int | None = None


def stat(path: str) -> Stat:
    """Returns a file's size and version. For a remote file, it may answer from a listing that was just made."""
    if storage.is_local(path):
        return local_stat(os.stat(path))
    return remote_stat(path, storage.info(path, fresh=False))


def local_stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, f"{status.st_size}:{status.st_mtime_ns}", status.st_ctime_ns)


def has_stamps_from_bytes(url: str) -> bool:
    """Returns whether the file is in a store where two files with one stamp have the same bytes."""
    return url.startswith(("gs://", "gcs://", "s3://", "s3a://", "hf://"))


def is_a_checksum(url: str, version: str) -> bool:
    """Returns whether every copy of the file in its store has this version too.

    S3's ETag also depends on how a file was uploaded and encrypted. With customer-managed keys, Cloud Storage lists no
    CRC-32C, which has 8 characters, or MD5, which has 24.
    """
    is_from_cloud_storage = url.startswith(("gs://", "gcs://")) and len(version.partition(":")[2]) in (8, 24)
    return is_from_cloud_storage or url.startswith("hf://")


def changed_meanwhile(piece: Piece) -> DataError:
    return DataError(f"{piece.path} has changed since it was listed. Run again when it is complete.")


def remote_stat(path: str, info: storage.Info) -> Stat:
    """Returns the size and version in what a store says of a file. Refuses a file that it would not serve as it is."""
    encoding = info.get("contentEncoding") or "identity"
    if encoding != "identity":
        raise UsageError(
            f"{path} is stored with Content-Encoding: {encoding}, so the store decompresses it and cannot serve a part "
            "of it. Run `gcloud storage objects update --clear-content-encoding` on it, and give it a name that ends "
            "in .gz. Or upload it again without -Z."
        )
    if info["size"] is None:
        raise UsageError(
            f"The server of {path} does not give its size, as happens when it compresses a file for transfer "
            "(Content-Encoding). Without one, a part of the file could pass for all of it. Download it first."
        )
    return Stat(info["size"], _versions(info)[0])


def is_at_version(path: str, version: str) -> bool:
    """Returns whether a file is now the one that had this version.

    A store does not give the same stamps in every answer: with customer-managed keys, Cloud Storage leaves the
    checksums out of listings. So any one of them may match.
    """
    if storage.is_local(path):
        return stat(path).version == version
    return version in _versions(storage.info(path))


def _versions(info: storage.Info) -> list[str]:
    stamps = [info[key] for key in _STAMP_KEYS if info.get(key)] or [""]
    return [f"{info['size']}:{stamp}" for stamp in stamps]
