"""An image that the user names on the command line. A dataset knows it by the hash of its bytes."""

from shard_format import UsageError
from shard_format.io import storage
from shard_format.rows.payloads.images import digest_of


def hash_of_file(path: str) -> str:
    try:
        return digest_of(storage.read(storage.locate(path))).hex()
    except OSError as error:
        raise UsageError(f"Cannot read the image {path}: {error}") from None
