"""The warnings that a dataset's counts call for."""

from collections.abc import Iterator, Sequence

from shard_format.manifest import Manifest
from shard_format.reasons import Drop, LeftOut, Note, StageName, from_stage_on, stage_of
from shard_format.rows.layout import Layout
from shard_format.tally import Count, Group, HoldoutShare, Tally
from tokenmill.views.usage import FOR_ENGLISH, usage_warnings

_LARGE_SHARE = 0.05
_WARNED_EVEN_ONCE = {
    *LeftOut,
    Drop.TOOL_CALL_LEFT_OUT,
    Drop.PROMPT_LEFT_OUT,
    Drop.REASONING_LEFT_OUT,
    Note.TURN_WITHOUT_REASONING,
    Note.EMPTY_ANSWER,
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


def warnings_for(manifest: Manifest) -> Iterator[str]:
    """Yields a sentence for each thing that often ruins a training run."""
    tally = manifest.counts
    tokens = max(1, manifest.tokens)
    yield from warnings_for_records(manifest.usage, manifest.layout, manifest.funnel)
    yield from _about_the_holdout(manifest)

    if repeated := tally[Count.FILES_REPEATED]:
        yield f"{repeated:,} input files are copies of others in the same run, so their records are there twice."
    cut_share = tally[Count.TOKENS_CUT] / (tally[Count.TOKENS_CUT] + tokens)
    if cut_share > _LARGE_SHARE:
        yield f"{cut_share:.0%} of the tokens were cut. A longer row would keep more."
    without_eos = tally[Count.EXAMPLES_WITHOUT_EOS]
    if without_eos > tally[Count.RECORDS_KEPT] / 2:
        yield f"{without_eos:,} examples end with no EOS, so the model may not learn to stop."
    if with_two_bos := tally[Count.EXAMPLES_WITH_TWO_BOS]:
        yield f"{with_two_bos:,} examples start with two BOS tokens."
    unknown_share = tally[Count.TOKENS_UNKNOWN] / tokens
    if unknown_share > 0.01:
        yield f"{unknown_share:.1%} of the tokens are the unknown token: the tokenizer may not fit this text."
    trained_share = tally[Count.TOKENS_TRAINED] / tokens
    if manifest.rows and not manifest.tokens:
        yield "Every record has been removed, so all the rows are empty."
    elif manifest.rows and manifest.layout.row_kind.has_loss and trained_share < 0.1:
        yield f"Few tokens are trained: only {trained_share:.1%}. Check the masks with `tokenmill inspect --row`."


def warnings_for_records(usage: Tally, layout: Layout, funnel: Sequence[str]) -> Iterator[str]:
    """Yields the warnings that need no rows, and so also hold for a sample."""
    yield from _about_records(usage, max(1, usage[Count.RECORDS_READ]))
    yield from _about_quality(usage, funnel)
    yield from usage_warnings(usage, holds_documents=layout.row_kind.holds_documents)


def _about_quality(usage: Tally, funnel: Sequence[str]) -> Iterator[str]:
    """Warns of the whole, where no single file is large enough to be named."""
    by_stage = usage.dropped_by_stage()
    earlier = sum(count for stage, count in by_stage.items() if stage not in from_stage_on(StageName.QUALITY, funnel))
    judged = usage[Count.RECORDS_READ] - earlier
    if by_stage[StageName.QUALITY] > judged / 2 and not usage.group(Group.MOSTLY_LOW_QUALITY):
        yield f"The quality rules dropped {by_stage[StageName.QUALITY]:,} of {judged:,} records. {FOR_ENGLISH}"


def _about_the_holdout(manifest: Manifest) -> Iterator[str]:
    """Without a key, only a dataset that keeps an earlier rule gets this far."""
    fraction = manifest.row_setting("holdout_fraction")
    if manifest.holdout and fraction and not manifest.counts[Count.RECORDS_FROM_A_HOLDOUT]:
        share = HoldoutShare.of(fraction, manifest.counts, manifest.holdout.counts)
        if share.is_far_off:
            yield f"{share}, as many records are alike in what decides their side. See --holdout-key."


def _about_records(tally: Tally, records: int) -> Iterator[str]:
    """Yields a warning for each drop, rejection or note that is common, or that matters even once."""
    for group, what_happened in _WHAT_HAPPENED.items():
        for reason, count in tally.group(group).items():
            is_common = count / records > _LARGE_SHARE and not _was_asked_for(group, reason)
            if reason in (Note.BLOCK_REDONE, Note.TURN_FITS_NO_WINDOW):  # these count no records
                yield f"{count:,} {reason}."
            elif is_common or reason in _WARNED_EVEN_ONCE:
                yield f"{count:,} of {records:,} {what_happened}: {reason}."


def _was_asked_for(group: Group, reason: str) -> bool:
    """A formatter that returns None may have forgotten to return. One that gives a reason has not."""
    if reason in (Note.EXPANDED, Note.IN_WINDOWS):
        return True
    if group is not Group.DROPPED or reason == Drop.BY_FORMATTER:
        return False
    return reason == Drop.HELD_OUT or stage_of(reason) != StageName.TASK
