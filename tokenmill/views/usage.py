"""What was read and what was not, in a few lines. `prepare`, `preview`, `--dry-run` and the report all show these."""

import os
import re
from collections.abc import Iterator

from shard_format.tally import OTHERS, USAGE_GROUPS, Count, Group, Tally
from tokenmill.terminal import counted

_NAMES_SHOWN = 8
_FILES_SHOWN = 3
FOR_ENGLISH = "They are made for English web pages. See `tokenmill dropped`, and --quality-thresholds."
_COMMON = 0.05  # of the records

# The label of each group's line, and the words before its names.
_RECORD_LINES = {
    Group.SHAPE: ("read as", ""),
    Group.UNREAD_COLUMN: ("not read", "columns "),
    Group.UNREAD_MESSAGE_KEY: ("not read", "message keys "),
    Group.UNREAD_CALL_KEY: ("not read", "tool call keys "),
    Group.UNUSED_VARIABLE: ("not read", "template variables "),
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
# Names that are seldom metadata.
_MATTERS_IN_A_CHAT = re.compile(
    r"context|inputs?|passages?|documents?|system(_prompt|_message)?|instruction|prompt|history|tools|functions"
    r"|completion|response|output|answers?|solution|ground_truth|reasoning|thinking|rationale|label|kto_tag|target"
    r"|.*contexts?|choices|options|schema|article|story|table|query|problem|question|(.*_)?cot"
    r"|(.*_)?(loss|mask)(_.*)?|weights?",
    re.IGNORECASE,
)
_MATTERS_IN_A_MESSAGE = re.compile(
    r"(?!.*signature).*(loss|mask|train|weight|think|thought|reason(?<!finish_reason)|calls|refusal|ignore|skip|label|learn|order).*",
    re.IGNORECASE,
)
_MATTERS_BESIDE_IDS = re.compile(r"(loss|completion|assistant)_masks?|position_ids|seq_lengths", re.IGNORECASE)


def usage_figures(usage: Tally) -> dict[str, dict[str, int]]:
    return {group.value: dict(ranked) for group in USAGE_GROUPS if (ranked := usage.ranked(group))}


def usage_lines(usage: Tally) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each group that has anything."""
    for group, (label, kind) in _RECORD_LINES.items():
        if ranked := usage.ranked(group):
            named = [f"{'others' if name == OTHERS else name}: {count:,}" for name, count in ranked[:_NAMES_SHOWN]]
            more = ["and more, in `inspect --json`"] if len(ranked) > _NAMES_SHOWN else []
            yield label, kind + ", ".join(named + more)
    for group, (label, kind) in _FILE_LINES.items():
        if files := usage.group(group):
            yield label, f"{kind.format(counted(sum(files.values()), 'file'))}: {_some_files(files)}"
    if added := usage.group(Group.ADDED_TOKEN):
        yield "added", f"{', '.join(added)}. The model's embeddings need {counted(len(added), 'more row')}."


def usage_warnings(usage: Tally, *, holds_documents: bool) -> Iterator[str]:
    """Yields a sentence for each of those things that probably changes training."""
    matters = _MATTERS_BESIDE_IDS if holds_documents else _MATTERS_IN_A_CHAT
    if columns := [name for name in usage.group(Group.UNREAD_COLUMN) if matters.fullmatch(name)]:
        remedy = (
            "a --formatter"
            if holds_documents
            else "--columns, --prompt-template, --keep-columns, --where or a --formatter"
        )
        yield f"These columns were not read, and may belong in the examples: {', '.join(columns)}. See {remedy}."
    if keys := list(filter(_MATTERS_IN_A_MESSAGE.fullmatch, usage.group(Group.UNREAD_MESSAGE_KEY))):
        remedy = "A --formatter can act on them; `weight: 0` turns an answer's loss off"
        yield f"These message keys were not read: {', '.join(keys)}. {remedy}."
    if variables := usage.group(Group.UNUSED_VARIABLE):
        yield f"The chat template does not read what the records give as: {', '.join(variables)}."
    if fields := usage.group(Group.UNFILLED_FIELD):
        yield f"These name no column, and are in the text as they stand: {', '.join(fields)}."
    if settings := usage.group(Group.UNUSED_SETTING):
        yield f"These settings had no effect: {', '.join(settings)}."
    if markers := usage.group(Group.NOT_A_TOKEN):
        yield (
            "The chat template's markers are not tokens, so they are spelled in pieces and a message can forge a turn. "
            f"Use the model's own tokenizer, or --add-tokens '{','.join(markers)}'."
        )
    often = _COMMON * usage[Count.RECORDS_READ]
    if tokens := [name for name, count in usage.group(Group.AS_TEXT).items() if count > often and name != OTHERS]:
        remedy = f"If they are meant as tokens, give --trust-tokens '{','.join(tokens)}'"
        yield f"The data often spells special tokens, which stay text. {remedy}."
    if files := usage.group(Group.MOSTLY_LOW_QUALITY):
        yield f"The quality rules dropped most records of {_some_files(files)}. {FOR_ENGLISH}"
    if configs := usage.group(Group.SEVERAL_CONFIGS):
        yield f"All the dataset's configs were read: {', '.join(configs)}. --dataset-config chooses one."
    if files := usage.group(Group.MIXED_SPLIT):
        yield (
            f"Files that are named for evaluation were read too: {_some_files(files)}. "
            "Leave them out of --input. If they belong, give --split all."
        )


def _some_files(files: dict[str, int]) -> str:
    """Names a few files: the first in full, and the others as briefly as it allows."""
    first, *others = sorted(name for name in files if name != OTHERS)
    folder = os.path.dirname(first) + "/"
    shown = [first, *(name.removeprefix(folder) for name in others[: _FILES_SHOWN - 1])]
    return ", ".join(shown) + (", …" if sum(files.values()) > len(shown) else "")
