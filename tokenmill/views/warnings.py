"""The warnings that a dataset's counts call for. Ordinary metadata that was not read gives none."""

import re
from collections.abc import Iterator, Sequence

from shard_format.images.policy import MARK
from shard_format.manifest import Manifest
from shard_format.reasons import Drop, LeftOut, Note, StageName, from_stage_on, stage_of
from shard_format.rows.layout import Layout
from shard_format.tally import OTHERS, Count, Group, HoldoutShare, Tally
from tokenmill.terminal import counted
from tokenmill.views.usage import some_files

_LARGE_SHARE = 0.05
_FOR_PROSE = "They are made for the prose of web pages. See `tokenmill dropped`, and --quality-thresholds."
_WARNED_EVEN_ONCE = {
    *LeftOut,
    Drop.TOOL_CALL_LEFT_OUT,
    Drop.PROMPT_LEFT_OUT,
    Drop.IMAGE_LEFT_OUT,
    Drop.REASONING_LEFT_OUT,
    Note.TURN_WITHOUT_REASONING,
    Note.EMPTY_ANSWER,
    Note.MARK_AS_TEXT,
    Note.GLUED,
    Note.NO_ID,
    Note.NO_KEPT_VALUE,
    Note.LABELS_IGNORED,
}
_WHAT_HAPPENED = {
    Group.DROPPED: "records were dropped",
    Group.REJECTED: "records were rejected",
    Group.NOTED: "records",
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


def warnings_for(manifest: Manifest) -> Iterator[str]:
    """Yields a sentence for each thing that often ruins a training run."""
    tally = manifest.counts
    tokens, layout = max(1, manifest.tokens), manifest.layout
    yield from warnings_for_records(manifest.usage, layout, manifest.funnel)
    fraction = manifest.row_setting("holdout_fraction")
    if manifest.holdout and fraction and not tally[Count.RECORDS_FROM_A_HOLDOUT]:
        share = HoldoutShare.of(fraction, tally, manifest.holdout.counts)
        if share.is_far_off:
            yield f"{share}, by chance or because many share the value that decides their split. See --holdout-key."
    if (repeated := tally[Count.FILES_REPEATED]) and not manifest.row_setting("dedup"):
        yield (
            f"The input had {counted(repeated, 'file')} with the same bytes as another, so those records are there "
            "twice. Prepare into a new --output without the copies, or with --dedup exact."
        )
    cut_share = tally[Count.TOKENS_CUT] / (tally[Count.TOKENS_CUT] + tokens)
    if cut_share > _LARGE_SHARE:
        yield f"{cut_share:.0%} of the tokens were truncated. A larger --max-target-length would keep more."
    without_eos = tally[Count.EXAMPLES_WITHOUT_EOS]
    if without_eos > tally[Count.RECORDS_KEPT] / 2:
        yield f"{without_eos:,} examples end with no EOS, so the model may not learn to stop."
    if with_two_bos := tally[Count.EXAMPLES_WITH_TWO_BOS]:
        yield f"{with_two_bos:,} examples start with two BOS tokens."
    unknown_share = tally[Count.TOKENS_UNKNOWN] / tokens
    if unknown_share > 0.01:
        yield f"{unknown_share:.1%} of the tokens are the unknown token: the tokenizer may not fit this text."
    trained_share = tally[Count.TOKENS_TRAINED] / tokens
    fewest_trained = 0 if layout.images else 0.1  # most tokens are the images' own
    if manifest.rows and not manifest.tokens:
        yield "Every record has been removed, so all the rows are empty."
    elif manifest.rows and layout.row_kind.has_loss and not layout.is_a_corpus and trained_share < fewest_trained:
        yield f"Few tokens are trained: only {trained_share:.1%}. Check the masks with `tokenmill inspect --row`."


def warnings_for_records(usage: Tally, layout: Layout, funnel: Sequence[str]) -> Iterator[str]:
    """Yields the warnings that need no rows, and so also hold for a sample."""
    records = max(1, usage[Count.RECORDS_READ])
    for group, what_happened in _WHAT_HAPPENED.items():
        for reason, count in usage.group(group).items():
            is_common = count / records > _LARGE_SHARE and not _was_asked_for(group, reason)
            if reason in (Note.BLOCK_REDONE, Note.TURN_FITS_NO_WINDOW):  # these count no records
                yield f"{count:,} {reason}."
            elif is_common or reason in _WARNED_EVEN_ONCE:
                yield f"{count:,} of {records:,} {what_happened}: {reason}."
    by_stage = usage.dropped_by_stage()
    earlier = sum(count for stage, count in by_stage.items() if stage not in from_stage_on(StageName.QUALITY, funnel))
    judged = usage[Count.RECORDS_READ] - earlier
    if by_stage[StageName.QUALITY] > judged / 2 and not usage.group(Group.MOSTLY_LOW_QUALITY):  # no file is named
        yield f"The quality rules dropped {by_stage[StageName.QUALITY]:,} of {judged:,} records. {_FOR_PROSE}"
    yield from _about_usage(usage, holds_documents=layout.row_kind.holds_documents)


def _was_asked_for(group: Group, reason: str) -> bool:
    """A formatter that returns None may have forgotten to return. One that gives a reason has not."""
    if reason in (Note.EXPANDED, Note.IN_WINDOWS, Note.EMAIL_MASKED, Note.IP_MASKED):
        return True
    if group is not Group.DROPPED or reason == Drop.BY_FORMATTER:
        return False
    return reason == Drop.HELD_OUT or stage_of(reason) != StageName.TASK


def _about_usage(usage: Tally, *, holds_documents: bool) -> Iterator[str]:
    """Yields a sentence for each thing that was read or left unread and probably changes training."""
    matters = _MATTERS_BESIDE_IDS if holds_documents else _MATTERS_IN_A_CHAT
    if columns := [name for name in usage.group(Group.UNREAD_COLUMN) if matters.fullmatch(name)]:
        flags = "--token-columns" if holds_documents else "--columns, --prompt-template, --keep-columns, --where"
        remedy = f"{flags} or --formatter"
        yield f"These columns were not read, and may belong in the examples: {', '.join(columns)}. See {remedy}."
    if keys := list(filter(_MATTERS_IN_A_MESSAGE.fullmatch, usage.group(Group.UNREAD_MESSAGE_KEY))):
        remedy = "A --formatter can act on them; `weight: 0` turns an answer's loss off"
        yield f"These message keys were not read: {', '.join(keys)}. {remedy}."
    if variables := usage.group(Group.UNUSED_VARIABLE):
        yield f"The chat template does not read what the records give as: {', '.join(variables)}."
    if fields := usage.group(Group.UNFILLED_FIELD):
        yield f"These template fields name no column, and stay as they stand: {', '.join(fields)}."
    if settings := usage.group(Group.UNUSED_SETTING):
        yield f"These settings had no effect: {', '.join(settings)}."
    if markers := usage.group(Group.NOT_A_TOKEN):
        yield (
            "The chat template's markers are not tokens, so they are spelled in pieces and a message can forge a turn. "
            f"Use the model's own tokenizer, or --add-tokens '{','.join(markers)}'."
        )
    often = _LARGE_SHARE * usage[Count.RECORDS_READ]
    if tokens := [
        name for name, count in usage.group(Group.AS_TEXT).items() if count > often and name not in (OTHERS, MARK)
    ]:
        remedy = f"If they are meant as tokens, give --trust-tokens '{','.join(tokens)}'"
        yield f"The data often spells special tokens, which stay text. {remedy}."
    if files := usage.group(Group.MOSTLY_LOW_QUALITY):
        yield f"The quality rules dropped most records of {some_files(files)}. {_FOR_PROSE}"
    if configs := usage.group(Group.SEVERAL_CONFIGS):
        yield f"All the dataset's configs were read: {', '.join(configs)}. --dataset-config chooses one."
