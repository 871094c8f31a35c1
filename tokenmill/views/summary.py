"""The figures of a dataset or a sample, as the commands print them."""

from collections.abc import Iterator, Sequence
from typing import Any

from shard_format.manifest import HOLDOUT, Manifest
from shard_format.reasons import Drop, from_stage_on, stage_of
from shard_format.rows.layout import Layout
from shard_format.tally import USAGE_GROUPS, Count, Group, Tally
from tokenmill.terminal import counted, in_bytes, printable_lines
from tokenmill.views.usage import Line, usage_lines
from tokenmill.views.warnings import warnings_for, warnings_for_records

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
_FOLDERS_SHOWN = 8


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
    first, *last = (_corpus_lines if manifest.layout.is_a_corpus else _dataset_lines)(root, manifest, facts)
    held_out = records_kept(manifest) - facts["records_kept"]
    records = [f"{facts['records_read']:,} read", f"{facts['records_kept']:,} kept"]
    records += [f"{held_out:,} held out"] if manifest.holdout else []
    records += [f"{facts['records_dropped'] - held_out:,} dropped", f"{facts['records_rejected']:,} rejected"]
    lines = [first, ("records", ", ".join(records))]
    if added := facts[Count.RECORDS_ADDED]:
        lines.append(("formatter", f"made {counted(added, 'more record')} than the files have; they count as read"))
    lines += usage_lines(manifest.usage)
    for name, count in facts["benchmark_hits"].items():
        lines.append(("benchmark", f"{name}: found in {counted(count, 'record')}"))
    if kept := facts["kept_columns"]:
        lines.append(("kept", "columns " + ", ".join(f"{name}:{kind}" for name, kind in kept.items())))
    lines += [(fate, f"{count:,}: {what}") for fate, what, count in fates(manifest.counts, manifest.funnel)]
    if with_fim := facts[Count.DOCUMENTS_WITH_FIM]:
        lines.append(("fim", f"{counted(with_fim, 'document')} rearranged for fill-in-the-middle"))
    lines += [("rejects", f"{root}/{name}") for name in manifest.rejects]
    lines += last
    if manifest.skipped_rows:
        lines.append(("emptied", f"{counted(manifest.skipped_rows, 'more row')}, which a new run skips"))
    if manifest.restores:
        lines.append(("undone", f"this snapshot has the rows of snapshot {manifest.restores}"))
    if manifest.holdout:
        lost = facts["records_held_out"] - held_out
        remark = f", where {lost:,} more were dropped or removed" if lost else ""
        lines.append(("held out", f"{root}/{HOLDOUT}{remark}"))
    lines += [("warning", text) for text in facts["warnings"]]
    return _labelled(lines)


def _dataset_lines(root: str, manifest: Manifest, facts: dict[str, Any]) -> Iterator[Line]:
    """Yields the summary's first line, and then its figures of the output."""
    yield "dataset", f"{root} ({facts['task']}, snapshot {manifest.snapshot})"
    if manifest.layout.images:
        size = in_bytes(facts[Count.IMAGE_BYTES])
        yield "images", f"{facts[Count.IMAGES]:,} for {facts['image_family']}, stored in {size}"
    truncated = f"; {facts[Count.TOKENS_CUT]:,} more were truncated" if facts[Count.TOKENS_CUT] else ""
    yield "tokens", f"{manifest.tokens:,}, of which {facts[Count.TOKENS_TRAINED]:,} are trained{truncated}"
    yield "rows", "{rows:,} of length {max_target_length:,}, fill {fill:.2%}".format(**facts)
    yield "shards", f"{counted(manifest.shards, 'file')}, {in_bytes(manifest.bytes)}"
    engines = ", ".join(facts["engines"]) or "none: the input was token ids"
    if to_reference := facts[Count.DOCUMENTS_TO_REFERENCE]:
        engines += f"; the reference tokenizer took {counted(to_reference, 'document')}"
    yield "engine", engines
    yield _speed(manifest, manifest.tokens, "tokens")


def _corpus_lines(root: str, manifest: Manifest, facts: dict[str, Any]) -> Iterator[Line]:
    """Likewise for a corpus."""
    yield "corpus", f"{root} (snapshot {manifest.snapshot})"
    yield "text", f"{in_bytes(facts['text_bytes'])} kept, of {in_bytes(facts['text_bytes_read'])}"
    own = [name for name in facts["columns"] if name not in manifest.rules.measured or name == "language"]
    yield "schema", f"{', '.join(own)}, and {len(facts['columns']) - len(own)} measures"
    yield "files", f"{manifest.shards:,} in {root}/data, {in_bytes(manifest.bytes)}"
    if folders := [f"{name}: {count:,}" for name, count in facts["partitions"].items()]:
        more = ", and more, which `inspect --json` lists" if len(folders) > _FOLDERS_SHOWN else ""
        yield "folders", ", ".join(folders[:_FOLDERS_SHOWN]) + more
    yield _speed(manifest, facts["records_read"], "records")


def _speed(manifest: Manifest, count: int, things: str) -> Line:
    seconds = max(manifest.seconds, 0.01)
    return "speed", f"{seconds:,.1f} s, {count / seconds:,.0f} {things}/s"


def _corpus_figures(manifest: Manifest) -> dict[str, Any]:
    tally = manifest.counts
    gone = tally.sum_of(Group.TEXT_LOST) + tally[Count.TOKENS_REMOVED] + tally[Count.TEXT_EDITED_OUT]
    return {
        "text_bytes": manifest.tokens,
        "text_bytes_read": manifest.tokens + gone - tally[Count.TEXT_EDITED_IN],
        "columns": ["text", *(name for name, _ in manifest.rules.corpus_columns)],
        "partitions": dict(tally.ranked(Group.PARTITION)),
    }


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


def _labelled(lines: list[Line]) -> str:
    return printable_lines(f"{label:<9} {text}" for label, text in lines)
