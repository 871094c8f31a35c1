"""The lines that say which columns and files a job read, and which it did not."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from shard_format.tally import OTHERS, Group, Tally
from tokenmill.terminal import counted

Line = tuple[str, str]  # a label of up to nine characters, and a text

_NAMES_SHOWN = 8
_FILES_SHOWN = 3
_AND_MORE = "and more, which `inspect --json` lists"
# For each group of names: its label, its text, and what its counts are of.
_NAME_LINES = {
    Group.UNREAD_COLUMN: ("not read", "columns {}", "in {records}"),
    Group.UNREAD_MESSAGE_KEY: ("not read", "message keys {}", "in {records}"),
    Group.UNREAD_CALL_KEY: ("not read", "tool call keys {}", "in {records}"),
    Group.UNUSED_VARIABLE: ("not read", "template variables {}", "in {records}"),
    Group.RENAMED_COLUMN: ("renamed", "columns {}", "in {records}"),
    Group.OTHER_COLUMN: ("as JSON", "columns {}, kept in `other_columns` as they do not fit", "in {records}"),
    Group.AS_TEXT: ("as text", "special tokens that the data spells: {}", "{times}"),
    Group.OTHER_DATASET: ("compared", "with {}", "which has {records}"),
}
_FILE_LINES = {
    Group.OTHER_SPLIT: ("skipped", "{} of another split"),
    Group.SIDE_FILE: ("skipped", "{} beside the data"),
    Group.BOOKKEEPING: ("skipped", "{}, hidden or another tool's metadata"),
    Group.COPY: ("skipped", "{} with the same bytes as another"),
    Group.SUPERSEDED: ("skipped", "{} with a later version in the same archive"),
    Group.NO_RECORD: ("empty", "{} with no record"),
    Group.TEXT_AMONG_DATA: ("mixed", "{} read as plain text, among other formats"),
}


def usage_lines(usage: Tally) -> Iterator[Line]:
    """Yields a line for each kind of thing that there is anything to say of."""
    shapes = usage.ranked(Group.SHAPE)
    for shape, count in shapes[:_NAMES_SHOWN]:
        yield "columns", f"{_columns_of(shape)}, in {counted(count, 'record')}"
    if len(shapes) > _NAMES_SHOWN:
        yield "columns", _AND_MORE
    for group, (label, text, amount) in _NAME_LINES.items():
        if ranked := usage.ranked(group):
            yield label, text.format(_by_count(ranked, amount))
    for group, (label, text) in _FILE_LINES.items():
        if files := usage.group(group):
            yield label, f"{text.format(counted(sum(files.values()), 'file'))}: {some_files(files)}"
    if added := usage.group(Group.ADDED_TOKEN):
        yield "added", f"tokens {', '.join(added)}. The model's embeddings need {counted(len(added), 'more row')}."
    yield from _rules_left_out(usage)
    for name, count in usage.ranked(Group.BENCHMARK):
        yield "benchmark", f"{name}: searched for {counted(count, 'item')}"
    for name, count in usage.ranked(Group.SHORT_ITEM):
        yield "benchmark", f"{name}: {counted(count, 'item')} too short to search for"


def _columns_of(shape: str) -> str:
    """Takes `layout (column, column)`, as it is stored. The layout is named only if the columns do not tell it."""
    if shape == OTHERS:
        return "others"
    layout, _, listed = shape.partition(" (")
    columns = listed.removesuffix(")").split(", ")
    is_obvious = layout in ("text", "named columns") or set(layout.split(" and ")) <= set(columns)
    return _joined(columns) + ("" if is_obvious else f" (read as {layout})")


def _by_count(ranked: list[tuple[str, int]], amount: str) -> str:
    """Gives `id and url, in 9 records; date, in 1 record`."""
    names = defaultdict(list)
    for name, count in ranked[:_NAMES_SHOWN]:
        names[count].append("others" if name == OTHERS else name)
    parts = [
        f"{_joined(own)}, {amount.format(records=counted(count, 'record'), times=counted(count, 'time'))}"
        for count, own in names.items()
    ]
    return "; ".join(parts + ([_AND_MORE] if len(ranked) > _NAMES_SHOWN else []))


def _joined(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _rules_left_out(usage: Tally) -> Iterator[Line]:
    """Counts records by the rule. It names no language, as junk is taken for many."""
    records = Counter[str]()
    for name, count in usage.ranked(Group.RULES_LEFT_OUT):
        records.update(dict.fromkeys((name.partition(": ")[2] or OTHERS).split(", "), count))
    if records:
        yield "skipped", f"rules that do not suit the language: {_by_count(records.most_common(), 'in {records}')}"


def some_files(files: dict[str, int]) -> str:
    """Names a few files: the first in full, and the others as briefly as it allows."""
    first, *others = sorted(name for name in files if name != OTHERS)
    folder = os.path.dirname(first) + "/"
    shown = [first, *(name.removeprefix(folder) for name in others[: _FILES_SHOWN - 1])]
    return ", ".join(shown) + (", …" if sum(files.values()) > len(shown) else "")
