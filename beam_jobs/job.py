"""A job: a recipe with all that had to be looked up, ready to be sent to workers."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NotRequired, Self, TypedDict

from beam_jobs.recipe.choices import Packing
from beam_jobs.recipe.recipe import Recipe
from shard_format.io import storage, stored_json
from shard_format.io.stored_json import digest
from shard_format.manifest import HOLDOUT, TokenizerInfo
from shard_format.rows.layout import Layout
from shard_format.snapshot import Snapshot

# Raise it when the same inputs and recipe would give other rows. Each line of the inputs table records it.
# 2: risky characters go to the reference; Unigram ties; a re-chunked document names its first source;
# generation headers, loss flags, labels and the other corrections to chats and files.
# 3: a pair's prompt loses only whole turns; a chat with a kept verdict trains only its last answer; a piece that is
# rearranged for infilling fits a row; a chat has all that the model was shown, and each answer its reasoning.
ROWS_VERSION = 3
ROWS_OF_0_2 = 2  # the last that cut prompts on the left, ignored late labels, and trained every answer of a judged chat
ALGORITHMS_VERSION = 1  # every fingerprint holds this. It never changes, so a correction leaves datasets appendable.
HASHES_VERSION = 1  # of the hashes that sample, deduplicate and cut for FIM. A dataset that uses them holds it.
SAMPLE_BY_ESSENCE = 2  # the version of those from which a document's text decides, and not its bytes or its tokens
MAIN = ""  # the split that is not held out
OUR_PACKAGES = ("beam_jobs", "reader", "shard_format", "tokenmill")

# What the holdout hashes. A dataset keeps its rule.
FIRST_RULE = 1  # the example as the formatter and the record's layout left it; a source dataset's holdout is left out
SECOND_RULE = 2  # the record before the formatter, and a chat's words; a source dataset's holdout is kept
NEWEST_RULE = 3  # the example's essence; a formatter's edit of a --holdout-key counts

# How pairs are stored, which a dataset keeps too. By the first rule, which no identity names, a prompt has half the
# row unless the recipe says otherwise, and strings get the chat template only on request.
WHOLE_PAIRS = 2


@dataclass(frozen=True)
class Resolved:
    """The settings that a recipe may leave open, as launch decided them from the tokenizer and the first records."""

    add_bos: bool
    add_eos: bool
    reads_ids: bool  # whether the input is tokenized already


def began_with_0_2(snapshot: Snapshot) -> bool:
    return any(line.algorithms <= ROWS_OF_0_2 for line in islice(snapshot.main().read_inputs(), 1))


class Identity(TypedDict):
    """All that decides the rows and nothing else, as a manifest stores it.

    It is for hashing and comparing: stages use `Job.resolved`. A new key changes every fingerprint, and so
    stops every append to a released dataset.
    """

    algorithms: int
    settings: dict[str, Any]  # those of the recipe that change rows and are not at their defaults
    tokenizer: str
    add_bos: bool
    add_eos: bool
    reads_ids: bool
    token_columns: list[list[Any]]  # name, type and shape
    formatter_code: str | None  # when the dataset was created
    holdout_rule: NotRequired[int]  # absent if the first rule holds, or would give the same rows
    loss_mask: NotRequired[bool]  # present if token ids or pairs have one
    pair_rule: NotRequired[int]
    keeps_messages: NotRequired[bool]
    kept_columns: NotRequired[list[str]]  # each as NAME:number or NAME:json
    benchmarks: NotRequired[str]  # a hash of what --decontaminate looks for
    hashes: NotRequired[int]


@dataclass(frozen=True)
class Job:
    """What `launch` returns, and every transform takes."""

    recipe: Recipe
    tokenizer: TokenizerInfo
    layout: Layout
    identity: Identity
    run_id: str
    started: float
    formatter_dependencies: dict[str, str] = field(default_factory=dict)
    unit_salt: str = ""  # a hash of whatever decides this run's rows that the fingerprint does not cover
    remarks: dict[str, int] = field(default_factory=dict)  # on the files and flags, as a tally
    launched_on: int = 0  # the snapshot that was the newest then
    # The files whose old records must go, each by its path and version, with the path of its new version.
    replaced: dict[tuple[str, str], str] = field(default_factory=dict)
    is_correction: bool = False  # it replaces files, or reads the orphans of an earlier replacement again
    has_removals: bool = False  # whether it must leave out any record that was removed
    knows_old_versions: bool = False  # whether its workers must know what the replaced files held
    has_moved_lots: bool = False  # whether they must load those: see `snapshots/corrections/sides.py`
    # Those of --dedup-against by their folders, each with its id and its snapshot at launch.
    other_datasets: dict[str, tuple[str, int]] = field(default_factory=dict)
    began_with_0_2: bool = False  # whether the dataset's first rows are from 0.2 or before
    rows_version: int = ROWS_VERSION  # an earlier one, to make a stored shard again

    @property
    def fingerprint(self) -> str:
        return digest(self.identity)

    @property
    def resolved(self) -> Resolved:
        """Read back from the identity, so that a job that is rebuilt from a manifest decides as the first one did."""
        return stored_json.from_plain(self.identity, Resolved)

    @property
    def root(self) -> str:
        """The dataset's folder."""
        return storage.locate(self.recipe.output)

    def run_file(self, kind: str) -> str:
        """Returns the path of a file that the launch or the plan saves for the workers."""
        return f"{self.root}/runs/{self.run_id}.{kind}"

    @property
    def has_filters(self) -> bool:
        """Whether anything is dropped between gathering and tokenizing."""
        recipe = self.recipe
        return bool(recipe.sample_fraction < 1 or recipe.quality or recipe.decontaminate or recipe.dedup)

    @property
    def splits(self) -> tuple[str, ...]:
        has_holdout = self.recipe.holdout_fraction or "holdout_rule" in self.identity  # or a source dataset's
        return (MAIN, HOLDOUT) if has_holdout else (MAIN,)

    @property
    def packing(self) -> Packing:
        """`concat` cuts anywhere, and would part the markers of infilling."""
        is_unfit = self.recipe.packing is Packing.CONCAT and self.recipe.fim_rate and self.rows_version > ROWS_OF_0_2
        return Packing.BEST_FIT if is_unfit else self.recipe.packing

    @property
    def holdout_rule(self) -> int:
        return self.identity.get("holdout_rule", FIRST_RULE)

    @property
    def samples_by_essence(self) -> bool:
        return self.identity.get("hashes") == SAMPLE_BY_ESSENCE

    @property
    def may_move_lots(self) -> bool:
        """Whether a corrected record can be known for its old version, and yet have another lot of the holdout."""
        recipe = self.recipe
        may_differ = recipe.id_column or self.holdout_rule < NEWEST_RULE
        return bool(recipe.holdout_fraction and not recipe.holdout_key and may_differ)

    def folder(self, split: str) -> str:
        return self.root if split == MAIN else f"{self.root}/{split}"

    @property
    def folders(self) -> dict[str, str]:
        """Each split's folder."""
        return {split: self.folder(split) for split in self.splits}

    @property
    def bos_id(self) -> int | None:
        """What starts plain text, if anything does."""
        return self.tokenizer.bos_id if self.resolved.add_bos else None

    @property
    def eos_id(self) -> int | None:
        """What ends plain text, if anything does."""
        return self.tokenizer.eos_id if self.resolved.add_eos else None

    @property
    def reads_ids(self) -> bool:
        return self.resolved.reads_ids

    def with_settings(self, **changes: Any) -> Self:
        """Returns the job with other values in its recipe. The identity stays: a job that writes must keep its rows."""
        return replace(self, recipe=self.recipe.model_copy(update=changes))
