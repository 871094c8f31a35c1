"""Chooses the data among the files of a folder, a glob or an archive, and notes each that it skips.

A folder with programs is source code if it has no data but its tests' fixtures, unless it has ten Markdown files for
each program. With data, it is code if over three programs outnumber and outweigh data that is not named `train`. It is
data if under ten programs stand beside files of records or of a split, or if they neither outnumber nor outweigh it, or
if up to three do only one. Any other is refused.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.discovery import file_names, sites
from beam_jobs.sources.discovery.file_names import HELD_OUT, TRAIN, SplitName, format_of, is_program, split_of
from shard_format import UsageError
from shard_format.rows.kinds import Task
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally

ALL_SPLITS = "all"
_NUMBER = re.compile(r"[-_.]?\d+")
SPLIT_OF_0_2 = "as 0.2 chose"  # among an archive's members, to read its records again under the same numbers
# These are documents in a project, but do not make one: a folder of web pages is no source code.
_BESIDE_PROGRAMS = re.compile(
    r".*\.(md|rst|adoc|tex|html?|s?css|less|sql|proto|graphql|ya?ml|toml|cfg|ini|cmake|mk|bzl|gradle|jinja2?|j2)"
    r"|(.*/)?(makefile|dockerfile|cmakelists\.txt)",
    re.DOTALL,
)
_NOT_ITS_OWN = re.compile(r"(.*/)?(node_modules|site-packages)/.*|.*\.min\.(js|css)|(.*/)?pnpm-lock\.yaml", re.DOTALL)
_NO_CORPUS = re.compile(  # what a project has, and nobody would train on
    r"(.*/)?((tests|testdata|fixtures|__tests__)/.*|(package(-lock)?|composer|[tj]sconfig[\w.]*)\.json)"
    r"|.*\.(so[\d.]*|dll|exe|jar|wasm|[ot]tf|woff2?|ico|pdf|mp[34]|map)",
    re.DOTALL,
)
_SMALLEST_UNKNOWN_DATA = 4096
_FEW_SCRIPTS, _MANY_SCRIPTS = 3, 10
_MARKUP_FOR_EACH_PROGRAM = 10  # with more, it is a manual


def chosen_as_by_0_2(piece: Piece) -> Piece:
    """Returns an archive with the members that 0.2 read of it, and any other file as it is."""
    if piece.format not in ARCHIVES:
        return piece
    return replace(piece, settings=json.dumps({"split": SPLIT_OF_0_2} | json.loads(piece.settings or "{}")))


def is_chosen_as_by_0_2(piece: Piece) -> bool:
    return split_given_for(piece) == SPLIT_OF_0_2


def split_given_for(archive: Piece) -> str | None:
    return json.loads(archive.settings or "{}").get("split")


def refuse_unclear_splits(remarks: Tally, held: Iterable[str] = ()) -> None:
    """Raises if a file may be for evaluation, unless the dataset holds one of that name, but for its numbers."""
    unclear = sorted(remarks.group(Group.UNCLEAR_SPLIT))
    named_alike = {_NUMBER.sub("", path) for path in held}
    if refused := [path for path in unclear if _NUMBER.sub("", path) not in named_alike]:
        more = f" and {len(refused) - 3:,} more" if len(refused) > 3 else ""
        raise UsageError(
            f"These files are named like test or validation data: {', '.join(refused[:3])}{more}. "
            f"Give --split {TRAIN} to leave them out, or --split {ALL_SPLITS} to train on every file."
        )
    for path in unclear:
        del remarks[Group.UNCLEAR_SPLIT.key(path)]


@dataclass(frozen=True)
class FileChoice:
    folder: str  # the names are relative to it
    format: Format | None
    split: str | None  # None unless the user gave one
    remarks: Tally
    has_siblings: bool = False  # the input has other files than this folder's
    is_among_others: bool = False  # other inputs, or the dataset, may have data for training

    def with_code_if_a_project(
        self, names: list[str], size_of: Callable[[str], int], task: Task, output: str | None = None
    ) -> Self:
        """Returns the choice with the format `code`, if none was given and the files are those of a project.

        A folder of which the dataset at `output` holds a file stays what it was then, however it has grown.
        """
        if self.format or not task.row_kind.holds_documents or not any(map(is_program, names)):
            return self
        existing = Snapshot.newest(output) if output else None
        pieces = (line.piece for line in existing.read_inputs()) if existing else ()
        held = next((piece for piece in pieces if piece.path.startswith(f"{self.folder}/")), None)
        is_code = held.format == Format.CODE if held else _is_a_project(self.folder, names, size_of)
        return replace(self, format=Format.CODE) if is_code else self

    def choose(self, names: list[str]) -> list[str]:
        """Returns the data files of the wanted split."""
        data = self.only_data(names)
        names = self._of_the_split(data)
        if self.format is None:
            sites.refuse_pages_among_data(self.folder, names, data)
        texts = [name for name in names if format_of(name, self.format) is Format.TEXT]
        if len(texts) < len(names):
            self._note(texts, Group.TEXT_AMONG_DATA)
        return names

    def only_data(self, names: list[str]) -> list[str]:
        return self._without_side_files(self.without(names, file_names.is_bookkeeping, Group.BOOKKEEPING))

    def without(self, names: list[str], is_skipped: Callable[[str], bool], why: Group) -> list[str]:
        """Returns the other names, and notes these."""
        kept = []
        for name in names:
            if is_skipped(name):
                self._note([name], why)
            else:
                kept.append(name)
        return kept

    def _without_side_files(self, names: list[str]) -> list[str]:
        """A README is a document only in a corpus of text, and at its top only among other markup."""
        if self.format is Format.CODE:
            are_packed = sum(map(_is_archive, names)) > sum(map(is_program, names))
            is_wanted = _is_archive if are_packed else _is_document
            return self.without(names, lambda name: not is_wanted(name), Group.SIDE_FILE)
        if self.format in (None, Format.HTML):
            names = self.without(names, sites.side_files(names, self.format).__contains__, Group.SIDE_FILE)
        if self.format is None:
            names = self.without(names, file_names.is_code_or_picture, Group.SIDE_FILE)
            names = self.without(names, is_program, Group.SIDE_FILE)
        metadata = {name.removesuffix(".npy") + ".csv.gz" for name in names if name.endswith(".npy")}  # as OLMo has
        downloads = {name.removesuffix("_stats.json") for name in names if name.endswith("_stats.json")}
        downloads &= {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
        metadata |= {stem + ending for stem in downloads for ending in ("_stats.json", ".parquet")}  # img2dataset's
        names = self.without(names, metadata.__contains__, Group.SIDE_FILE)
        others = [name for name in names if not file_names.is_about_the_data(name)]
        is_all_text = all(format_of(name, self.format) is Format.TEXT for name in others)
        is_mostly_markup = sum(map(file_names.is_markup, others)) > len(others) / 2
        has_markup = not others or any(map(file_names.is_markup, others))

        def is_side_file(name: str) -> bool:
            if not is_all_text:
                is_a_note = file_names.is_markup(name) and not is_mostly_markup
                return is_a_note or file_names.is_about_the_data(name, among_text=False)
            if not file_names.is_about_the_data(name):
                return False
            is_among_its_like = "/" in name or (has_markup and file_names.is_markup(name))
            return not (is_among_its_like and format_of(name, self.format))

        return self.without(names, is_side_file, Group.SIDE_FILE)

    def _of_the_split(self, names: list[str]) -> list[str]:
        is_the_splits_folder = self.split and file_names.is_of_split(self.folder.rpartition("/")[2], self.split)
        if self.split == ALL_SPLITS or not names or (is_the_splits_folder and not any(map(split_of, names))):
            return names
        if self.split not in (None, TRAIN, SPLIT_OF_0_2):
            return self._some(self.without(names, self._is_of_another_split, Group.OTHER_SPLIT), names)
        named = {name: found for name in names if (found := file_names.split_name(self._telling_part(name)))}
        if self.split is None:
            return self._not_for_evaluation(names, named)
        if self.split == TRAIN:
            others = {name for name, found in named.items() if found.split != TRAIN}
            return self._some(self.without(names, others.__contains__, Group.OTHER_SPLIT), names)
        # 0.2 knew no holdout by its name, and skipped files only where most were named for splits.
        named = {name: found for name, found in named.items() if found.split != HELD_OUT}
        skipped = _surely_for_evaluation(named) if _are_named_by_split(names, named) else set()
        return self.without(names, skipped.__contains__, Group.OTHER_SPLIT)

    def _not_for_evaluation(self, names: list[str], named: dict[str, SplitName]) -> list[str]:
        """With no --split, skips the files that are surely for evaluation, and notes those that may be."""
        others = {name for name, found in named.items() if found.split != TRAIN}
        sure = _surely_for_evaluation(named)
        # In source code and its manual, `test/` and `testing.md` are ordinary.
        is_chosen_as_code = self.format is Format.CODE and not _is_archive(names[0])
        is_a_project = is_chosen_as_code or sum(map(_is_code, names)) > len(names) / 2
        ordinary = {name for name in others if is_a_project or _is_code(name) or file_names.is_markup(name)}
        ordinary -= {name for name in others if named[name].split == HELD_OUT and not _is_code(name)}
        if not _are_named_by_split(names, named):
            sure -= ordinary
        others -= ordinary - sure
        is_all_there_is = len(others) == len(names) and not self.has_siblings
        if is_all_there_is:  # with nothing else to read, one split is what was asked for
            if self.is_among_others or len({found.split for found in named.values()}) > 1:
                self._note(names, Group.UNCLEAR_SPLIT)
            return names
        self._note(sorted(others - sure), Group.UNCLEAR_SPLIT)  # `dev-ops` may be a subject
        return self.without(names, sure.__contains__, Group.OTHER_SPLIT)

    def _telling_part(self, name: str) -> str:
        """`train.py` and `eval.py` are no splits."""
        return name.rpartition("/")[0] if self.format is Format.CODE and not _is_archive(name) else name

    def _is_of_another_split(self, name: str) -> bool:
        """An archive that is named for no split may hold them all."""
        may_hold_all = format_of(name, self.format) in ARCHIVES and split_of(name) is None
        return not may_hold_all and not file_names.is_of_split(name, self.split or TRAIN)

    def _some(self, chosen: list[str], names: list[str]) -> list[str]:
        if not chosen and not self.has_siblings:
            found = ", ".join(sorted({split for split in map(split_of, names) if split}))
            if not found:
                raise UsageError(
                    f"No file's name in {self.folder} tells its split, so leave --split out. "
                    "To choose records by a column, give --where."
                )
            raise UsageError(
                f"No file of {self.folder} is named for the split `{self.split}`. The splits in their names are: "
                f"{found}. Give another --split, or --split {ALL_SPLITS}."
            )
        return chosen

    def _note(self, names: list[str], why: Group) -> None:
        for name in names:
            self.remarks.add(why, f"{self.folder}/{name}")


def _are_named_by_split(names: list[str], named: dict[str, SplitName]) -> bool:
    return len(named) >= len(names) / 2 and any(found.split == TRAIN for found in named.values())


def _surely_for_evaluation(named: dict[str, SplitName]) -> set[str]:
    """Returns the names that are only a split's word, or that differ from a training file's only in that word."""
    titles = {(), *(found.other_words for found in named.values() if found.split == TRAIN)}
    return {name for name, found in named.items() if found.split != TRAIN and found.other_words in titles}


def _is_code(name: str) -> bool:
    return is_program(name) or name.endswith((".ipynb", ".sql", ".html", ".css"))


def _is_archive(name: str) -> bool:
    return format_of(name) in ARCHIVES


def _is_document(name: str) -> bool:
    """Returns whether a file of a project is one. Its data, pictures and copies of others' packages are not."""
    return (is_program(name) or bool(_BESIDE_PROGRAMS.fullmatch(name.lower()))) and not _NOT_ITS_OWN.fullmatch(name)


def _is_a_project(folder: str, names: list[str], size_of: Callable[[str], int]) -> bool:
    """A project's programs outnumber and outweigh its data. Raises `UsageError` where that is not clear."""
    names = [name for name in names if not file_names.is_bookkeeping(name) and not _NOT_ITS_OWN.fullmatch(name)]
    programs = list(filter(is_program, names))
    if sites.is_a_site(names):
        return False
    if len(programs) * _MARKUP_FOR_EACH_PROGRAM <= sum(map(file_names.is_markup, names)):
        return False
    stems = {name.rpartition(".")[0] for name in programs}  # `corpus.cs` beside `corpus.en` is Czech
    data = [
        name
        for name in filter(_may_be_data, names)
        if format_of(name) or name.rpartition(".")[0] in stems or size_of(name) >= _SMALLEST_UNKNOWN_DATA
    ]
    if not data:
        return True
    if len(programs) < _MANY_SCRIPTS and any(map(_is_surely_data, data)):
        return False
    outnumber, outweigh = len(programs) > len(data), sum(map(size_of, programs)) > sum(map(size_of, data))
    are_few = len(programs) <= _FEW_SCRIPTS
    is_doubtful = are_few or any(format_of(name) and split_of(name) == TRAIN for name in data)
    if outnumber == outweigh and not (outnumber and is_doubtful):
        return outnumber
    if are_few and outnumber != outweigh:
        return False
    raise UsageError(
        f"{folder} has source code, such as {programs[0]}, and data, such as {max(data, key=size_of)}. For the code, "
        "give --format code. For the data, give a glob that names it, after unpacking any archive."
    )


def _may_be_data(name: str) -> bool:
    is_known = _is_document(name) or file_names.is_code_or_picture(name) or file_names.is_about_the_data(name)
    return not is_known and not sites.is_page(name) and not _NO_CORPUS.fullmatch(name.lower())


def _is_surely_data(name: str) -> bool:
    """A project may have JSON and text of its own."""
    return format_of(name) is not None and (not name.lower().endswith((".json", ".txt")) or split_of(name) is not None)
