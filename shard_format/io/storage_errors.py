"""The one place where an object store's errors become ours.

Each client raises its own types, and many are not `OSError`s. All of them become a `StorageError` that gives the cause
and the remedy. That a file is absent is an answer and not a failure, and keeps Python's types.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from shard_format.errors import StorageError, TokenmillError

T = TypeVar("T")
_log = logging.getLogger("tokenmill")

_ANSWERS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LONGEST_WAIT = 600  # seconds in all. The Hugging Face hub counts requests over five minutes.
_CREDENTIALS = {
    "gs": "Run `gcloud auth application-default login`, or attach a service account",
    "s3": "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "hf": "Set HF_TOKEN",
}
# What gcsfs, botocore and google-auth say when they give no status.
_STATUS_BY_WORDS = {r"^Forbidden": 403, r"NoCredentials|DefaultCredentials|RefreshError": 401, r"ProxyError$": 502}


def translated(path: str, action: str, request: Callable[[], T]) -> T:
    """Makes a request, and waits and repeats it if the store says how long to wait. `action` is as in "Cannot read"."""
    waited = 0.0
    while True:
        try:
            return request()
        except (TokenmillError, MemoryError):
            raise
        except Exception as error:
            status = status_of(error)
            if isinstance(error, _ANSWERS) and status in (None, 404):
                raise
            wait = _seconds_to_wait(error) if status == 429 else None
            if wait is None or waited + wait > _LONGEST_WAIT:
                raise StorageError(f"Cannot {action} {path}: {_explanation(path, error, status)}") from error
        _log.warning("The store of %s limits our requests. Waiting %g seconds, as it asks.", path, wait)
        time.sleep(wait)
        waited += wait


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error, from wherever its client keeps it."""
    for cause in _chain(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(cause, "status", None)
            status = status or getattr(cause, "code", None)
        if str(status).isdigit() and int(str(status)) >= 400:
            return int(str(status))
        for words, meant in _STATUS_BY_WORDS.items():
            if re.search(words, type(cause).__name__) or re.match(words, str(cause)):
                return meant
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _seconds_to_wait(error: BaseException) -> float | None:
    """Reads `Retry-After: 30`, or the hub's `RateLimit: "api";r=0;t=30`."""
    for cause in _chain(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        retry_after, rate_limit = headers.get("Retry-After", ""), headers.get("RateLimit", "")
        if found := re.fullmatch(r"(\d+)", retry_after) or re.search(r"t=(\d+)", rate_limit):
            return int(found[1]) + 1
    return None


def _explanation(path: str, error: Exception, status: int | None) -> str:
    """Returns the cause, in our words and then the client's, and the remedy."""
    scheme = path.partition("://")[0]
    said = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    if "requester pays" in said.lower():
        setting = f"""FSSPEC_{scheme.upper()}='{{"requester_pays": true, "project": "YOUR_PROJECT"}}'"""
        return f"the bucket bills whoever reads it (requester pays). To pay, set {setting}."
    if status == 401:
        remedy = _CREDENTIALS.get(scheme, "Check the credentials in fsspec's configuration")
        return f"the store has no valid credentials from us (401: {said}). {remedy}."
    if status == 403:
        return f"access is denied (403: {said}). Grant this account access to it, or use another account."
    if status == 429:
        return f"the store limits our rate of requests (429: {said}). Try again later, or with fewer workers."
    if status is not None and status >= 500:
        return f"the store is failing ({status}: {said}). Try again later."
    return f"{said}. Check the address and the network, and try again."
