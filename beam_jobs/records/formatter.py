"""The user's formatter: a function that maps each record to new ones."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.columns import Record, describe, has_plainly
from shard_format import UsageError
from shard_format.reasons import Drop, Rejection, StageName
from shard_format.rows.places import MOST_PARTS
from shard_format.tables.attachments import excerpt_of

Formatted = dict[str, Any] | Dropped
RecordFormatter = Callable[[Any], list[Formatted]]

_FIX_IT = "Fix the formatter"


def split_name(path: str) -> tuple[str, str]:
    """Returns the module and the function of `module:function` or `module.function`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    return module, name


def import_users_code(path: str, what: str = "formatter", form: str = "module:function") -> Any:
    """As with `python -m`, its module may be in the current folder."""
    module, name = split_name(path)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UsageError(f"Cannot import the {what} {path}: {error}. Give it as {form}.") from None
    except Exception as error:
        raise UsageError(f"The module of the {what} {path} fails when it is imported: {error!r}.") from None


def record_formatter(path: str | None, arguments: dict[str, Any]) -> RecordFormatter | None:
    """Returns a function that raises `BadRecord`, or gives at least one result."""
    if not path:
        return None
    formatter = partial(import_users_code(path), **arguments)
    return lambda record: list(map(_checked, _results_of(formatter, record)))


def refusing_to_add(format_record: RecordFormatter, tested: Sequence[str]) -> RecordFormatter:
    """For a user's own records, of which the launch sees none, and so cannot make --where wait for a column."""

    def checked(record: Record) -> list[Formatted]:
        lacking = [name for name in tested if not has_plainly(record, name)]
        results = format_record(record)
        added = [name for name in lacking for each in results if isinstance(each, dict) and has_plainly(each, name)]
        if added:
            raise UsageError(
                f"The formatter adds `{added[0]}`, but on records of your own `where` is tested before it. Drop such "
                "records in the formatter, or add the column in a stage."
            )
        return results

    return checked


def _results_of(formatter: Callable[..., Any], record: dict[str, Any]) -> list[Any]:
    try:
        result = formatter(record)
        if not isinstance(result, list | tuple | Iterator):
            return [result]
        # Each is copied, as a generator may yield one dict again and again.
        results = [dict(each) if isinstance(each, dict) else each for each in islice(result, MOST_PARTS + 1)]
    except Dropped as dropped:
        return [dropped.with_traceback(None)]
    except Exception as error:
        raise BadRecord(Rejection.FORMATTER_FAILED, repr(error), _FIX_IT + " or the record") from None
    if len(results) > MOST_PARTS:
        raise BadRecord(Rejection.FORMATTER_FAILED, f"it gave over {MOST_PARTS:,} records for one", _FIX_IT)
    return results or [None]


def _checked(result: Any) -> Formatted:
    if isinstance(result, dict):
        return result
    if result is None:
        return Dropped(Drop.BY_FORMATTER)
    if isinstance(result, Dropped):
        return Dropped(f"{StageName.FORMATTER}: {excerpt_of(str(result.reason))}", str(result.detail))
    remedy = "A formatter returns a dict, a list of them, None or beam_jobs.Dropped(reason)"
    raise BadRecord(Rejection.FORMATTER_GAVE_NO_DICT, f"it gave {describe(result)}", remedy)
