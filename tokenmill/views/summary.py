"""The figures of a dataset or a sample, with what was read and what was not, as the commands print them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shard_format.manifest import HOLDOUT, Manifest
from shard_format.reasons import Drop, from_stage_on, stage_of
from shard_format.rows.layout import Layout
from shard_format.tally import OTHERS, USAGE_GROUPS, Count, Group, Tally
from tokenmill.terminal import counted, in_bytes, printable_lines
from tokenmill.views.warnings import some_files, warnings_for, warnings_for_records

NO_DUPLICATES_YET = "Duplicates are still included: only the whole job can find them."
_COUNTS = (
    Count.SEGMENTS,
    Count.TOKENS,
    Count.TOKENS_TRAINED,
    Count.TOKENS_CUT,
    Count.RECORDS_READ,
    Count.RECORDS_ADDED,
    Count.RECORDS_KEPT,
    Count.RECORDS_REMOVED,
    Count.IMAGES,
    Count.IMAGE_BYTES,
    Count.DOCUMENTS_WITH_FIM,
    Count.DOCUMENTS_TO_REFERENCE,
)
_NAMES_SHOWN = 8
# The label of each group's line, and the words before its names.
_RECORD_LINES = {
    Group.SHAPE: ("read as", ""),
    Group.UNREAD_COLUMN: ("not read", "columns "),
    Group.UNREAD_MESSAGE_KEY: ("not read", "message keys "),
    Group.UNREAD_CALL_KEY: ("not read", "tool call keys "),
    Group.UNUSED_VARIABLE: ("not read", "template variables "),
    Group.RENAMED_COLUMN: ("renamed", "the records' own columns "),
    Group.OTHER_COLUMN: ("as JSON", "in `other_columns`, for lack of such a column or type: "),
    Group.AS_TEXT: ("as text", "special tokens "),
    Group.OTHER_DATASET: ("against", "what new records must not repeat: "),
    Group.BENCHMARK: ("searched", "for the items of "),
    Group.SHORT_ITEM: ("too short", "to ever be found: items of "),
}
_FILE_LINES = {
    Group.OTHER_SPLIT: ("passed", "over {} of another split"),
    Group.SIDE_FILE: ("passed", "over {} beside the data"),
    Group.BOOKKEEPING: ("passed", "over {} hidden, or another tool's"),
    Group.SUPERSEDED: ("passed", "over {} of which the archive has a later version"),
    Group.NO_RECORD: ("empty", "{} with no record"),
    Group.TEXT_AMONG_DATA: ("read as", "{} of plain text, beside other formats"),
}


def figures(manifest: Manifest) -> dict[str, Any]:
    """Returns what `inspect --json` prints. Programs read these keys, so none may be removed."""
    tally, usage, layout = manifest.counts, manifest.usage, manifest.layout
    return {
        "id": manifest.id,
        "snapshot": manifest.snapshot,
        "format_version": manifest.format_version,
        "fingerprint": manifest.fingerprint,
        "task": layout.task,
        "max_target_length": layout.length,
        "image_family": layout.images.family if layout.images else None,
        "operation": manifest.operation,
        "rows": manifest.rows_to_read,
        "rows_skipped": manifest.skipped_rows,
        **{count.value: tally[count] for count in _COUNTS},
        "records_dropped": tally.sum_of(Group.DROPPED),
        "records_held_out": tally.held_out,  # they are among the dropped ones
        "records_rejected": tally.sum_of(Group.REJECTED),
        "fill": manifest.tokens / max(1, manifest.rows_to_read * layout.capacity),
        "shards": manifest.shards,
        "bytes": manifest.bytes,
        "seconds": manifest.seconds,
        "dropped": tally.group(Group.DROPPED),
        "rejected": tally.group(Group.REJECTED),
        "noted": tally.group(Group.NOTED),
        "benchmark_hits": tally.group(Group.HITS),
        "engines": tally.group(Group.ENGINE),
        "kept_columns": {column.name: "number" if column.is_number else "json" for column in layout.kept_columns},
        "usage": {group.value: dict(ranked) for group in USAGE_GROUPS if (ranked := usage.ranked(group))},
        "rejects_files": manifest.rejects,
        "warnings": list(warnings_for(manifest)),
        "recipe": manifest.recipe,
        **(_corpus_figures(manifest) if layout.is_a_corpus else {}),
    }


def summary_text(root: str, manifest: Manifest) -> str:
    """Returns the figures as a few labelled lines."""
    facts = figures(manifest)
    held_out = records_kept(manifest) - facts["records_kept"]
    records = [f"{facts['records_read']:,} read", f"{facts['records_kept']:,} kept"]
    records += [f"{held_out:,} held out"] if manifest.holdout else []
    records += [f"{facts['records_dropped'] - held_out:,} dropped", f"{facts['records_rejected']:,} rejected"]
    is_a_corpus = manifest.layout.is_a_corpus
    label, task = ("corpus", "") if is_a_corpus else ("dataset", f"{facts['task']}, ")
    lines = [(label, f"{root} ({task}snapshot {manifest.snapshot})"), ("records", ", ".join(records))]
    if added := facts[Count.RECORDS_ADDED]:
        text = f"it gave several records for some, so {added:,} more were read than the files have"
        lines.append(("formatter", text))
    lines += usage_lines(manifest.usage)
    if kept := facts["kept_columns"]:
        lines.append(("kept", "columns " + ", ".join(f"{name}:{kind}" for name, kind in kept.items())))
    lines += [(fate, f"{count:,}: {what}") for fate, what, count in fates(manifest.counts, manifest.funnel)]
    for name, count in facts["benchmark_hits"].items():
        lines.append(("hits", f"{counted(count, 'record')} with items of {name}"))
    if with_fim := facts[Count.DOCUMENTS_WITH_FIM]:
        lines.append(("fim", f"{with_fim:,} documents were rearranged"))
    lines += [("rejects", f"{root}/{name}") for name in manifest.rejects]
    lines += _corpus_lines(root, manifest, facts) if is_a_corpus else _dataset_lines(manifest, facts)
    if manifest.skipped_rows:
        lines.append(("emptied", f"{counted(manifest.skipped_rows, 'more row')}, which a new run does not read"))
    if manifest.restores:
        lines.append(("undone", f"this snapshot has the rows of snapshot {manifest.restores}"))
    if manifest.holdout:
        lost = facts["records_held_out"] - held_out
        remark = f", where {lost:,} more were dropped or removed" if lost else ""
        lines.append(("held out", f"{root}/{HOLDOUT}{remark}"))
    lines += [("warning", text) for text in facts["warnings"]]
    return _labelled(lines)


def _dataset_lines(manifest: Manifest, facts: dict[str, Any]) -> list[tuple[str, str]]:
    engines = ", ".join(facts["engines"]) or "none: the input was tokenized"
    if to_reference := facts[Count.DOCUMENTS_TO_REFERENCE]:
        engines += f"; {to_reference:,} documents went to the reference"
    seconds = max(manifest.seconds, 0.01)
    images = f"{facts[Count.IMAGES]:,} for {facts['image_family']}, stored in {in_bytes(facts[Count.IMAGE_BYTES])}"
    return [
        *([("images", images)] if manifest.layout.images else []),
        ("tokens", "{tokens:,}, of which {tokens_trained:,} are trained; {tokens_cut:,} cut".format(**facts)),
        ("rows", "{rows:,} of length {max_target_length:,}, fill {fill:.2%}".format(**facts)),
        ("shards", f"{manifest.shards:,}, {manifest.bytes / 1e6:,.1f} MB"),
        ("engine", engines),
        ("speed", f"{seconds:,.1f} s, {manifest.tokens / seconds:,.0f} tokens/s"),
    ]


def _corpus_lines(root: str, manifest: Manifest, facts: dict[str, Any]) -> list[tuple[str, str]]:
    seconds, measured = max(manifest.seconds, 0.01), manifest.rules.measured
    own = [name for name in facts["columns"] if name not in measured or name == "language"]
    return [
        ("text", f"{in_bytes(facts['text_bytes'])} kept, of {in_bytes(facts['text_bytes_read'])}"),
        ("columns", f"{', '.join(own)}, and {len(facts['columns']) - len(own)} measures"),
        ("files", f"{manifest.shards:,} in {root}/data, {in_bytes(manifest.bytes)}"),
        *([("folders", _commonest(list(facts["partitions"].items())))] if facts["partitions"] else []),
        ("speed", f"{seconds:,.1f} s, {facts['records_read'] / seconds:,.0f} records/s"),
    ]


def _corpus_figures(manifest: Manifest) -> dict[str, Any]:
    tally = manifest.counts
    gone = tally.sum_of(Group.TEXT_LOST) + tally[Count.TOKENS_REMOVED] + tally[Count.TEXT_EDITED_OUT]
    return {
        "text_bytes": manifest.tokens,
        "text_bytes_read": manifest.tokens + gone - tally[Count.TEXT_EDITED_IN],
        "columns": ["text", *(name for name, _ in manifest.rules.corpus_columns)],
        "partitions": dict(tally.ranked(Group.PARTITION)),
    }


def _commonest(ranked: list[tuple[str, int]]) -> str:
    named = [f"{'others' if name == OTHERS else name}: {count:,}" for name, count in ranked[:_NAMES_SHOWN]]
    return ", ".join(named + (["and more, in `inspect --json`"] if len(ranked) > _NAMES_SHOWN else []))


def usage_lines(usage: Tally) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each group that has anything."""
    for group, (label, kind) in _RECORD_LINES.items():
        if ranked := usage.ranked(group):
            yield label, kind + _commonest(ranked)
    for group, (label, kind) in _FILE_LINES.items():
        if files := usage.group(group):
            yield label, f"{kind.format(counted(sum(files.values()), 'file'))}: {some_files(files)}"
    if added := usage.group(Group.ADDED_TOKEN):
        yield "added", f"{', '.join(added)}. The model's embeddings need {counted(len(added), 'more row')}."
    yield from _rules_left_out(usage)


def _rules_left_out(usage: Tally) -> Iterator[tuple[str, str]]:
    """Counts records by the rule. It names no language, as junk is taken for many."""
    records = Counter[str]()
    for name, count in usage.ranked(Group.RULES_LEFT_OUT):
        records.update(dict.fromkeys((name.partition(": ")[2] or OTHERS).split(", "), count))
    if records:
        yield "left out", f"rules that are off in a record's language: {_commonest(records.most_common())}"


def records_kept(manifest: Manifest) -> int:
    """Counts those of both splits."""
    return sum(split.counts[Count.RECORDS_KEPT] for split in (manifest, manifest.holdout) if split)


def fates(tally: Tally, funnel: Sequence[str]) -> list[tuple[str, str, int]]:
    """Returns each drop, rejection and note with its count. A held-out record is not lost, so it is not here."""
    by_stage = sorted(tally.ranked(Group.DROPPED), key=lambda each: -len(from_stage_on(stage_of(each[0]), funnel)))
    drops = [(Group.DROPPED.value, reason, count) for reason, count in by_stage if reason != Drop.HELD_OUT]
    groups = (Group.REJECTED, Group.NOTED)
    return drops + [(group.value, what, count) for group in groups for what, count in tally.group(group).items()]


def sample_text(usage: Tally, layout: Layout, funnel: Sequence[str]) -> str:
    """Returns what a look at a few records has shown of the input."""
    warnings = [("warning", text) for text in warnings_for_records(usage, layout, funnel)]
    drops = [(fate, f"{count:,}: {what}") for fate, what, count in fates(usage, funnel) if fate == Group.DROPPED]
    return _labelled([*usage_lines(usage), *drops, *warnings])


def _labelled(lines: list[tuple[str, str]]) -> str:
    return printable_lines(f"{label:<9} {text}" for label, text in lines)
