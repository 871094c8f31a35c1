"""The two ways in which one record is set aside."""

from shard_format import DataError
from shard_format.reasons import Rejection
from shard_format.tables.attachments import Hit


class BadRecord(Exception):
    """One record cannot be used. Sources yield it in the record's place; later steps raise it."""

    def __init__(self, reason: Rejection, detail: str = "", remedy: str = "Fix or remove the record") -> None:
        super().__init__(reason, detail, remedy)
        self.reason = reason
        self.cause = f"{reason} ({detail})" if detail else str(reason)
        self.remedy = remedy


class Dropped(Exception):
    """A valid record gives nothing to keep. A formatter may return or raise one.

    Args:
        reason: Why, in your own words. It is stored, so put none of the record's text in it.
        detail: More about this record, which only `preview` shows.

    Example:
        def formatter(record):
            return record if record["license"] == "mit" else Dropped("its licence is not allowed")
    """

    hits: tuple[Hit, ...] = ()  # the test items that it holds

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class QuotingError(DataError):
    """Stops a job with a message that may quote a record. The dataset's folder gets only `without_text`."""

    def __init__(self, message: str, without_text: str = "") -> None:
        super().__init__(message)
        self.without_text = DataError(without_text)


def too_large(limit: int, remedy: str = "Raise --max-record-bytes") -> BadRecord:
    return BadRecord(Rejection.TOO_LARGE, f"over {limit:,} bytes", remedy)


def bad_encoding(detail: str) -> BadRecord:
    return BadRecord(Rejection.BAD_UNICODE, detail, "Give the file's --encoding, or fix the record")
