"""The counts of a block, a run or a dataset. They are stored flat, as `name` or `group/name`."""

import math
from collections import Counter
from enum import StrEnum
from typing import NamedTuple, Self

from shard_format.reasons import Drop, LeftOut, Note, Rejection, is_users_own, stage_of

_FAR = 2  # times too large or too small
_SURPRISE = 8  # chance gives more than this once in 3,000 times at most


class Count(StrEnum):
    """The counts that stand alone."""

    RECORDS_READ = "records_read"
    RECORDS_ADDED = "records_added"  # those among the read that a formatter gave beyond a record's first
    RECORDS_FROM_A_HOLDOUT = "records_from_a_holdout"  # those among the read that an input dataset had held out
    RECORDS_KEPT = "records_kept"
    RECORDS_REMOVED = "records_removed"  # from their rows, after these were written. They are among the dropped too.
    SEGMENTS_REMOVED = "segments_removed"
    TOKENS_REMOVED = "tokens_removed"
    CONTENT_BYTES = "content_bytes"
    ROWS = "rows"
    SEGMENTS = "segments"
    TOKENS = "tokens"
    TOKENS_TRAINED = "tokens_trained"
    TOKENS_CUT = "tokens_cut"
    TOKENS_UNKNOWN = "tokens_unknown"
    TOKENS_OVER_LENGTH = "tokens_over_length"
    EXAMPLES_OVER_LENGTH = "examples_over_length"
    EXAMPLES_WITHOUT_EOS = "examples_without_eos"
    EXAMPLES_WITH_TWO_BOS = "examples_with_two_bos"
    TEXT_EDITED_OUT = "text_edited_out"  # in a corpus, the bytes that the stages took from documents that they kept
    TEXT_EDITED_IN = "text_edited_in"
    IMAGES = "images"  # in the rows
    IMAGE_BYTES = "image_bytes"  # in the files beside the shards
    FILES_REPEATED = "files_repeated"  # those with the bytes of another file of the same run
    DOCUMENTS_WITH_FIM = "documents_with_fim"
    DOCUMENTS_TO_REFERENCE = "documents_to_reference"  # those that a fast engine was not trusted with


class Group(StrEnum):
    """The counts that are broken down by a name."""

    DROPPED = "dropped"  # records, by `Drop`
    REJECTED = "rejected"  # records, by `Rejection`
    NOTED = "noted"  # by `Note` or `LeftOut`
    HITS = "hits"  # contaminated records, by the benchmark
    ENGINE = "engine"  # blocks, by the tokenizer library and its version
    LENGTHS = "lengths"  # examples, by the smallest power of two that holds their tokens
    TEXT_LOST = "text_lost"  # in a corpus, the bytes of the records that were dropped or rejected, by the stage
    PARTITION = "partition"  # a corpus's documents, by their folder
    PARTITION_FILES = "partition_files"  # likewise. No removal lowers these, so every folder stays named.

    # The rest say what was offered and what was used. Their names come from the data, so `bounded` limits them.
    SHAPE = "shape"  # records, by their layout and the columns that were read
    UNREAD_COLUMN = "unread_column"  # records
    UNREAD_MESSAGE_KEY = "unread_message_key"  # records
    UNREAD_CALL_KEY = "unread_call_key"  # records
    UNFILLED_FIELD = "unfilled_field"  # records, by the words in a prompt's template that name no column
    UNUSED_VARIABLE = "unused_variable"  # records, by what they gave that the chat template never reads
    AS_TEXT = "as_text"  # the times that a special token was spelled and stayed text
    RENAMED_COLUMN = "renamed_column"  # records, by a column of their own whose name a corpus has another use for
    OTHER_COLUMN = "other_column"  # records, by a column that did not fit the corpus's own
    NO_RECORD = "no_record"  # files
    OTHER_SPLIT = "other_split"  # files that were passed over
    SIDE_FILE = "side_file"  # files that were passed over
    BOOKKEEPING = "bookkeeping"  # files that were passed over
    COPY = "copy"  # files that were passed over, as another of the same run has their bytes
    SUPERSEDED = "superseded"  # an archive's members that were passed over for a later one of the same name
    UNCLEAR_SPLIT = "unclear_split"  # files whose names may give another split. They stop the job, and are not stored.
    SEVERAL_CONFIGS = "several_configs"  # of a dataset card that names no default, which were all read
    TEXT_AMONG_DATA = "text_among_data"  # files that were read as text beside files of records
    UNUSED_SETTING = "unused_setting"  # flags, and keys of --template-args
    NOT_A_TOKEN = "not_a_token"  # markers of the chat template that the vocabulary lacks
    ADDED_TOKEN = "added_token"
    BENCHMARK = "benchmark"  # items, by the benchmark and the columns that were read
    SHORT_ITEM = "short_item"  # items that are too short to look for, by the benchmark
    OTHER_DATASET = "other_dataset"  # records, by the dataset of --dedup-against
    MOSTLY_LOW_QUALITY = "mostly_low_quality"  # files
    RULES_LEFT_OUT = "rules_left_out"  # records, by their language and the quality rules that are off in it

    def key(self, name: object) -> str:
        return f"{self}/{name}"

    def holds(self, key: str) -> bool:
        return key.startswith(self.key(""))


USAGE_GROUPS = tuple(Group)[tuple(Group).index(Group.SHAPE) :]
OTHERS = "…"  # the name under which a usage group counts what it has no room for
_MOST_NAMES = 40
_LONGEST_NAME = 300


def is_usage(key: str) -> bool:
    return key.partition("/")[0] in USAGE_GROUPS


class Tally(Counter[str]):
    """Index it with a `Count`. The groups have methods of their own."""

    def drop(self, reason: str, count: int = 1) -> None:
        self[Group.DROPPED.key(reason)] += count

    def reject(self, reason: Rejection) -> None:
        self[Group.REJECTED.key(reason)] += 1

    def note(self, what: Note | LeftOut, count: int = 1) -> None:
        self[Group.NOTED.key(what)] += count

    def add(self, group: Group, name: object, count: int = 1) -> None:
        """Counts under a name that comes from the data."""
        self[group.key(str(name)[:_LONGEST_NAME])] += count

    def bounded(self) -> "Tally":
        """Returns the counts with only the commonest names from the data in each group, and the others as one."""
        bounded = Tally({key: count for key, count in self.items() if not is_usage(key)})
        reasons_of_stage = Counter[str]()
        for reason, _ in self.ranked(Group.DROPPED):
            stage = stage_of(reason)
            if is_users_own(stage) and reason not in (others := f"{stage}: {OTHERS}", Drop.BY_FORMATTER):
                reasons_of_stage[stage] += 1
                if reasons_of_stage[stage] > _MOST_NAMES:
                    bounded.drop(others, bounded.pop(Group.DROPPED.key(reason)))
        for group in USAGE_GROUPS:
            for rank, (name, count) in enumerate(self.ranked(group)):
                bounded.add(group, name if rank < _MOST_NAMES else OTHERS, count)
        return bounded

    def ranked(self, group: Group) -> list[tuple[str, int]]:
        """Returns a group's names and counts, the commonest first."""
        return sorted(self.group(group).items(), key=lambda item: (item[0] == OTHERS, -item[1], item[0]))

    def mark(self, group: Group, name: str) -> None:
        """Counts this block once under a name, however often it is called."""
        self[group.key(name)] = 1

    def group(self, group: Group) -> dict[str, int]:
        """Returns a group's counts above zero, by name. A later release may have stored names that we lack."""
        prefix = group.key("")
        return {key.removeprefix(prefix): count for key, count in self.items() if group.holds(key) and count}

    def sum_of(self, group: Group) -> int:
        return sum(self.group(group).values())

    def dropped_by_stage(self) -> Counter[str]:
        """Returns the dropped records, without the held-out ones."""
        found: Counter[str] = Counter()
        for reason, count in self.group(Group.DROPPED).items():
            if reason != Drop.HELD_OUT:
                found[stage_of(reason)] += count
        return found

    @property
    def held_out(self) -> int:
        """The records that went to the holdout. They are stored among the dropped ones."""
        return self[Group.DROPPED.key(Drop.HELD_OUT)]

    @property
    def records_accounted_for(self) -> int:
        """The records kept, dropped and rejected. It must equal the records read."""
        return self[Count.RECORDS_KEPT] + self.sum_of(Group.DROPPED) + self.sum_of(Group.REJECTED)

    def stored(self) -> dict[str, int]:
        """Returns the counts above zero, with plain strings for keys."""
        return {str(key): count for key, count in self.items() if count > 0}


class HoldoutShare(NamedTuple):
    fraction: float
    trained: int
    held_out: int

    @classmethod
    def of(cls, fraction: float, main: Tally, holdout: Tally) -> Self:
        """A removal does not change it."""
        return cls(fraction, *(each[Count.RECORDS_KEPT] + each[Count.RECORDS_REMOVED] for each in (main, holdout)))

    @property
    def is_far_off(self) -> bool:
        """Whether many records must have had one hash, and gone to one side together."""
        total = self.trained + self.held_out
        sides = [(self.held_out, self.fraction * total), (self.trained, (1 - self.fraction) * total)]
        surprise = sum(count * math.log(count / expected) for count, expected in sides if count)
        return surprise > _SURPRISE and any(not 1 / _FAR <= count / expected <= _FAR for count, expected in sides)

    def __str__(self) -> str:
        total = self.trained + self.held_out
        asked = self.fraction * total
        return f"{self.held_out:,} of {total:,} records are held out, where about {asked:,.0f} were asked for"
