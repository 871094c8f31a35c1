"""A job: a recipe with all that had to be looked up, ready to be sent to workers."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Packing
from beam_jobs.stage import Stage, users_code_of
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.manifest import HOLDOUT, TokenizerInfo
from shard_format.reasons import funnel_with
from shard_format.rows.layout import Layout
from shard_format.rules import Rules
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import OWN_RECORDS, Piece

# Raise it when the same inputs and recipe would give other rows. Each line of the inputs table records it.
# 2: risky characters go to the reference; Unigram ties; a re-chunked document names its first source;
# generation headers, loss flags, labels and the other corrections to chats and files.
# 3: a pair's prompt loses only whole turns; a chat with a kept verdict trains only its last answer; a piece that is
# rearranged for infilling fits a row; a chat has all that the model was shown, and each answer its reasoning.
ROWS_VERSION = 3
ROWS_OF_0_2 = 2  # the last that cut prompts on the left, ignored late labels, and trained every answer of a judged chat
ALGORITHMS_VERSION = 1  # every fingerprint holds this. It never changes, so a correction leaves datasets appendable.
MAIN = ""  # the split that is not held out
OUR_PACKAGES = ("beam_jobs", "reader", "shard_format", "tokenmill")


def began_with_0_2(snapshot: Snapshot) -> bool:
    return any(line.algorithms <= ROWS_OF_0_2 for line in islice(snapshot.main().read_inputs(), 1))


@dataclass(frozen=True)
class Job:
    """What `launch` returns, and every transform takes."""

    recipe: BaseRecipe
    tokenizer: TokenizerInfo
    layout: Layout
    # All that decides the rows and nothing else, as a manifest stores it. It is only hashed and compared: the steps ask
    # `rules`. A key that every job has would change every fingerprint, and so stop all appends to released datasets.
    identity: dict[str, Any]
    run_id: str
    started: float
    stages: tuple[Stage, ...] = ()
    formatter_dependencies: dict[str, str] = field(default_factory=dict)
    unit_salt: str = ""  # a hash of whatever decides this run's rows that the fingerprint does not cover
    remarks: dict[str, int] = field(default_factory=dict)  # on the files and flags, as a tally
    launched_on: int = 0  # the snapshot that was the newest then
    # The files whose old records must go, each by its path and version, with the path of its new version.
    replaced: dict[tuple[str, str], str] = field(default_factory=dict)
    is_correction: bool = False  # it replaces files, or reads the orphans of an earlier replacement again
    has_removals: bool = False  # whether it must leave out any record that was removed
    knows_old_versions: bool = False  # whether its workers must know what the replaced files held
    has_moved_lots: bool = False  # whether they must load those: see `snapshots/corrections/old_versions.py`
    # Those of --dedup-against by their folders, each with its id and its snapshot at launch.
    other_datasets: dict[str, tuple[str, int]] = field(default_factory=dict)
    may_read_pages: bool = False  # whether any of its files is of web pages, or is an archive
    has_inline_images: bool = False  # whether its files hold images, and not only their paths
    began_with_0_2: bool = False  # whether the dataset's first rows are from 0.2 or before
    rows_version: int = ROWS_VERSION  # an earlier one, to make a stored shard again

    @property
    def fingerprint(self) -> str:
        return digest(self.identity)

    @cached_property
    def rules(self) -> Rules:
        return Rules.of(self.identity)

    @property
    def remakes_0_2(self) -> bool:
        """Whether a shard of 0.2 or before is being made again, to check or repair it."""
        return self.rows_version <= ROWS_OF_0_2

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
        return bool(self.stages or self.recipe.dedup)

    @property
    def has_editing_stages(self) -> bool:
        return any(stage.edits for stage in self.stages)

    @property
    def edits_records(self) -> bool:
        """Whether a document may differ from what its file holds."""
        return bool(self.recipe.formatter) or self.has_editing_stages

    @property
    def users_code(self) -> list[str]:
        return users_code_of(self.recipe, self.stages)

    @property
    def funnel(self) -> tuple[str, ...]:
        return funnel_with([stage.name for stage in self.stages])

    @property
    def splits(self) -> tuple[str, ...]:
        has_holdout = self.recipe.holdout_fraction or self.rules.keeps_source_holdouts
        return (MAIN, HOLDOUT) if has_holdout else (MAIN,)

    @property
    def packing(self) -> Packing:
        """`concat` cuts anywhere, and would part the markers of infilling."""
        if self.layout.is_a_corpus:
            return Packing.NONE
        is_unfit = self.recipe.packing is Packing.CONCAT and self.recipe.fim_rate and not self.remakes_0_2
        return Packing.BEST_FIT if is_unfit else self.recipe.packing

    @property
    def may_move_lots(self) -> bool:
        """Whether a corrected record can be known for its old version, and yet have another lot of the holdout."""
        recipe = self.recipe
        may_differ = recipe.id_column or not self.rules.holds_out_by_essence
        return bool(recipe.holdout_fraction and not recipe.holdout_key and may_differ)

    def settings_of(self, piece: Piece) -> str:
        """Returns a piece's own settings, with the folders of its images."""
        if not self.layout.images:
            return piece.settings
        own_folder = self.recipe.image_root if piece.format == OWN_RECORDS else [piece.url.rpartition("/")[0] or "/"]
        return json.dumps(json.loads(piece.settings or "{}") | {"image_root": piece.image_root or own_folder})

    def folder(self, split: str) -> str:
        return self.root if split == MAIN else f"{self.root}/{split}"

    @property
    def folders(self) -> dict[str, str]:
        """Each split's folder."""
        return {split: self.folder(split) for split in self.splits}

    @property
    def bos_id(self) -> int | None:
        """What starts plain text, if anything does."""
        return self.tokenizer.bos_id if self.rules.add_bos else None

    @property
    def eos_id(self) -> int | None:
        """What ends plain text, if anything does."""
        return self.tokenizer.eos_id if self.rules.add_eos else None

    def with_settings(self, **changes: Any) -> Self:
        """Returns the job with other values in its recipe. The identity stays: a job that writes must keep its rows."""
        return replace(self, recipe=self.recipe.model_copy(update=changes))
