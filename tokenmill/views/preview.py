"""Previewed records in the terminal."""

from beam_jobs.dry_run.preview import PreviewedRecord
from shard_format.rows.layout import Layout
from shard_format.saved_tokenizer import TokenizerModel
from shard_format.tally import Group
from tokenmill.terminal import printable
from tokenmill.views.drops import hits, record_name, why
from tokenmill.views.segments import print_columns, print_text
from tokenmill.views.token_text import shown_runs

_CHUNKS_SHOWN = 3  # of one document


def print_record(record: PreviewedRecord, layout: Layout, model: TokenizerModel, *, with_edges: bool) -> None:
    """Prints a record's segments, and then why it was dropped or rejected and what was noted."""
    source = record_name(record.file, record.number, its_id=record.id)
    source += " (held out)" if record.is_held_out else ""
    shown = record.segments[:_CHUNKS_SHOWN] if layout.row_kind.holds_documents else record.segments
    for number, segment in enumerate(shown, 1):
        name = segment.role.name if segment.role else f"segment {number} of {len(record.segments)}"
        title = f"{source}, {name}: {len(segment.tokens)} tokens, {segment.trained.sum()} trained"
        print_text(title, shown_runs(model, segment.tokens, segment.trained, with_edges=with_edges))
        if len(segment.completion):
            print_text("its reference completion", [(model.decode(segment.completion.tolist()), False)])
        if segment.columns and (segment.role is None or segment.role is layout.row_kind.roles[-1]):
            print_columns(segment.columns)
    remarks = ["; ".join([f"{Group.DROPPED}: {why(drop)}", *hits(drop)]) for drop in record.drops]
    remarks += [f"{Group.NOTED}: {what}" for what in record.tally.group(Group.NOTED)]
    remarks += [f"{Group.REJECTED}: {reject.cause}. {reject.remedy}" for reject in record.rejects]
    for remark in remarks:
        print(printable(f"── {source}, {remark}."))
