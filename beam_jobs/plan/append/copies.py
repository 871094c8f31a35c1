"""Finds the copies among a run's new files, so that one run skips what an append would.

Only files of one size that are read alike are compared: by their stores' checksums, or else by their first bytes and
then by all of them.

A file that is one document, such as a program or a page, is never a copy. Equal documents are kept, as equal lines are,
unless --dedup drops them. Nor is a file whose path is a column that a setting or the user's code may read.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from os.path import basename

from beam_jobs.job import Job
from beam_jobs.plan.append.held_files import HEAD_BYTES, content_hash, head_hash, index_hash
from beam_jobs.plan.append.same_images import images_hash
from beam_jobs.settings.choices import Format, TextUnit
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.text import PATH_COLUMN
from beam_jobs.sources.io.versions import has_stamps_from_bytes, is_a_checksum
from beam_jobs.tasks import Tasks
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.tables.inputs import Piece

_MOST_FETCHED = 10_000  # with more to compare in S3, their ETags decide, which differ for some copies
_FILES_AT_ONCE = 4096

_Groups = list[list[Piece]]


def documents_test(job: Job) -> Callable[[Piece], bool]:
    """Returns the test for the files that are never copies."""
    tasks = cache(partial(Tasks, job.recipe, job.tokenizer, reads_all=bool(job.users_code)))

    def is_a_document(file: Piece) -> bool:
        if not file.name:
            return False
        reading = tasks().reading_of(file)
        return file.format == Format.HTML or reading.text_unit is TextUnit.FILE or reading.may_use(PATH_COLUMN)

    return is_a_document


def way_of_reading(file: Piece) -> Hashable:
    """With another, the same bytes give other records."""
    return file.format, file.settings, file.selection, file.split


def copies_among(job: Job, tokenizer: SavedTokenizer, files: list[Piece]) -> set[str]:
    """Returns the paths of those that have the bytes of an earlier one."""
    sizes, is_a_document = Counter(file.size for file in files), documents_test(job)
    alike = defaultdict(list)
    for file in files:
        if file.size and sizes[file.size] > 1 and not is_a_document(file):
            alike[file.size, way_of_reading(file), file.corpus and basename(file.path)].append(file)
    groups = [group for group in alike.values() if len(group) > 1]
    are_many = sum(has_stamps_from_bytes(file.url) for group in groups for file in group) > _MOST_FETCHED
    by_stamps, by_reading = list[list[Piece]](), list[list[Piece]]()
    for group in groups:
        (by_stamps if _stamps_can_tell(group, are_many) else by_reading).append(group)
    groups = _divided(by_reading, head_hash)
    groups = _divided(groups, lambda file: (file.size > HEAD_BYTES and content_hash(file), index_hash(file)))
    groups += _divided(by_stamps, lambda file: (file.version, file.index_version), threads=1)
    if job.layout.images and not job.has_inline_images:
        for is_whole in (False, True):
            groups = _divided(groups, partial(images_hash, job, tokenizer, is_whole=is_whole), threads=1)
    return {file.path for group in groups for file in group[1:]}


def _stamps_can_tell(files: list[Piece], are_many: bool) -> bool:
    if files[0].format == prepared.FORMAT or (are_many and all(has_stamps_from_bytes(file.url) for file in files)):
        return True
    kinds = {(file.url.partition("://")[0], len(file.version)) for file in files}
    return len(kinds) == 1 and all(is_a_checksum(file.url, file.version) for file in files)


def _divided(groups: _Groups, key: Callable[[Piece], Hashable], threads: int = 16) -> _Groups:
    """Divides each group by a key, and returns the parts that still have several files."""
    numbered = [(number, file) for number, group in enumerate(groups) for file in group]
    parts = defaultdict(list)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(numbered), _FILES_AT_ONCE):
            some = numbered[start : start + _FILES_AT_ONCE]
            keys = (pool.map if threads > 1 else map)(key, (file for _, file in some))
            for (number, file), its_key in zip(some, keys, strict=True):
                parts[number, its_key].append(file)
    return [part for part in parts.values() if len(part) > 1]
