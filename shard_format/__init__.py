"""What a tokenmill dataset is on disk. `docs/format.md` is the specification."""

from shard_format.errors import DataError, DatasetError, TokenmillError, UsageError

__all__ = ["DataError", "DatasetError", "TokenmillError", "UsageError"]
