"""Dropped records, for the terminal, for programs and for the report. Their text comes from the input files."""

import difflib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from shard_format.reasons import Drop, stage_of
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import DroppedRecord, RecordId, excerpt_of, valid_text
from shard_format.tables.drop_lists import InputRecord, Listed
from tokenmill.terminal import printable_lines

_HITS_SHOWN = 3
_RECORDS_AT_ONCE = 4096
_WORDS_AROUND_A_CHANGE = 5
_MOST_WORDS_COMPARED = 20_000  # the time can grow with the square of this


class Shown(NamedTuple):
    listed: Listed
    text: str | None = None  # if it was asked for, and could be read
    difference: str | None = None  # from the kept record, for a duplicate
    problem: str | None = None  # why one of those could not be read


def record_name(file: str, record: int, part: int = 0, its_id: RecordId | None = None) -> str:
    """Gives `a.jsonl, record 7`, or `a.jsonl, record 7, part 1, id doc-7`."""
    name = f"{file}, record {record}" + (f", part {part}" if part else "")
    return name if its_id is None else f"{name}, id {its_id}"


def why(drop: DroppedRecord) -> str:
    """Returns a drop's reason, with what was measured."""
    if drop.match and drop.reason == Drop.NEAR_DUPLICATE:
        return f"{drop.reason} (similarity about {drop.match.similarity:.2f})"
    return f"{drop.reason} ({drop.detail})" if drop.detail else drop.reason


def hits(drop: DroppedRecord) -> Iterator[str]:
    """Yields a line for each of the first test items that a record holds."""
    for hit in drop.hits[:_HITS_SHOWN]:
        yield f"it holds {record_name(hit.file, hit.record)}"
    if len(drop.hits) > _HITS_SHOWN:
        yield f"and {len(drop.hits) - _HITS_SHOWN:,} more items"


def evidence(shown: Shown) -> Iterator[str]:
    """Yields a line for each thing that a record was dropped for: a kept record, or test items."""
    yield from hits(shown.listed.drop)
    if kept := shown.listed.kept:
        yield f"kept: {record_name(*kept.source)}"
    if other := shown.listed.drop.elsewhere:
        yield f"kept in {other.dataset}: {record_name(other.file, other.record, other.part, other.id)}"
    if shown.difference is not None:
        yield f"difference: {shown.difference or 'none in their words'}"
    if shown.problem:
        yield f"not read: {shown.problem}"


def with_texts(drops: Iterable[Listed], snapshot: Snapshot) -> Iterator[Shown]:
    """Reads many records at a time, so that a file is seldom read twice."""
    from beam_jobs.plan.append.stored_sources import StoredSources

    sources, waiting = StoredSources(snapshot), iter(drops)
    while batch := list(islice(waiting, _RECORDS_AT_ONCE)):
        wanted = dict.fromkeys(record for listed in batch for record in (listed.record, listed.kept) if record)
        found: dict[InputRecord | None, str | Exception] = dict(sources.texts(wanted))
        for listed in batch:
            own, kept = found[listed.record], found.get(listed.kept)
            problem = next((str(each) for each in (own, kept) if isinstance(each, Exception)), None)
            changes = difference(kept, own) if isinstance(own, str) and isinstance(kept, str) else None
            yield Shown(listed, own if isinstance(own, str) else None, changes, problem)


def difference(kept: str, dropped: str) -> str:
    """Gives `the mill [-turns-] {+stops+} at night` for the words that only the kept text has, and only the other."""
    old, new = kept.split(), dropped.split()
    start = _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    start, end = max(0, start - _WORDS_AROUND_A_CHANGE), max(0, end - _WORDS_AROUND_A_CHANGE)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    matcher = difflib.SequenceMatcher(None, old[:_MOST_WORDS_COMPARED], new[:_MOST_WORDS_COMPARED])
    stretches = []
    for group in matcher.get_grouped_opcodes(_WORDS_AROUND_A_CHANGE):
        words = []
        for tag, old_start, old_stop, new_start, new_stop in group:
            before, after = " ".join(old[old_start:old_stop]), " ".join(new[new_start:new_stop])
            words += [before] if tag == "equal" else [before and f"[-{before}-]", after and f"{{+{after}+}}"]
        stretches.append(" ".join(filter(None, words)))
    is_cut = max(len(old), len(new)) > _MOST_WORDS_COMPARED
    return " … ".join([*stretches, *(["(the rest was not compared)"] if is_cut else [])])


def _shared_start(first: list[str], second: list[str]) -> int:
    differing = (place for place, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def print_drop(shown: Shown) -> None:
    lines = [f"── {record_name(*shown.listed.record.source)}: {why(shown.listed.drop)}"]
    if shown.text is not None:
        lines += (f"│ {line}" for line in shown.text.split("\n"))
    print(printable_lines([*lines, *(f"   {line}" for line in evidence(shown))]))


def as_json(shown: Shown) -> dict[str, Any]:
    """Returns a line of `dropped --json`. Programs read these keys, so none may be removed."""
    record, drop, kept = shown.listed
    fields = record.source._asdict() | {"stage": stage_of(drop.reason), "reason": drop.reason}
    fields |= {"detail": drop.detail, "excerpt": excerpt_of(shown.text or "")}
    if kept and drop.match:
        fields["match"] = kept.source._asdict() | {"similarity": drop.match.similarity}
    if drop.elsewhere:
        fields["match"] = drop.elsewhere._asdict()
    if drop.hits:
        fields["items"] = [{"benchmark": hit.benchmark, "file": hit.file, "record": hit.record} for hit in drop.hits]
    read = {"text": shown.text, "difference": shown.difference, "not_read": shown.problem}
    return fields | {key: valid_text(value) for key, value in read.items() if value is not None}
