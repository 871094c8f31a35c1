"""What was decided when a dataset was created. A manifest stores it among the keys of its `identity`.

A dataset keeps the rules whose change would leak, or give rows unlike those that it has. Each default is what the first
release did, so an identity names only the later values.
"""

from typing import Any

import msgspec

# What the holdout hashes.
FIRST_RULE = 1  # the example as the formatter and the record's layout left it; a source dataset's holdout is left out
SECOND_RULE = 2  # the record before the formatter, and a chat's words; a source dataset's holdout is kept
NEWEST_RULE = 3  # the example's essence; a formatter's edit of a --holdout-key counts

WHOLE_PAIRS = 2  # before, a prompt had half the row by default, and strings got the chat template only on request
SAMPLE_BY_ESSENCE = 2  # before, a document's bytes or tokens decided
QUALITY_BY_LANGUAGE = 2  # before, every document was judged as English

KEPT_RULES = ("holdout_rule", "loss_mask", "pair_rule", "keeps_messages", "hashes", "quality_rule", "corpus_columns")


class Rules(msgspec.Struct, frozen=True):
    add_bos: bool
    add_eos: bool
    reads_ids: bool  # whether the input is tokenized already
    holdout_rule: int = FIRST_RULE
    loss_mask: bool = False  # whether token ids or pairs have one
    pair_rule: int = 1
    hashes: int = 1  # the version of those that sample, deduplicate and cut for infilling
    where_after: dict[str, str] = {}  # the columns that --where waits for, each with the stage that sets it
    measured: tuple[str, ...] = ()  # the stages' measures that become columns
    quality_rule: int = 1
    corpus_columns: tuple[tuple[str, Any], ...] = ()  # each one's name and type: see `beam_jobs/corpus/columns.py`

    @classmethod
    def of(cls, identity: dict[str, Any]) -> "Rules":
        return msgspec.convert(identity, cls)

    @property
    def keeps_source_holdouts(self) -> bool:
        return self.holdout_rule > FIRST_RULE

    @property
    def holds_out_by_essence(self) -> bool:
        return self.holdout_rule >= NEWEST_RULE
