"""The two ends of a run: which work is handed out, and which units the commit must then account for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from beam_jobs.block import Block, Unit
from beam_jobs.job import MAIN, Job
from beam_jobs.output.plan_files import base_of, load_plan, load_unit, save_plan
from beam_jobs.output.receipts import FinishedBlocks
from beam_jobs.plan.append.corrected_sides import lots_to_move
from beam_jobs.plan.append.existing import new_files
from beam_jobs.plan.append.revival import Revivals
from beam_jobs.plan.append.stored_sources import StoredSources
from beam_jobs.plan.units import WORK_OF_A_PATH, Sizing, plan_units, total_data_bytes
from beam_jobs.records.block_ends import BlockEnds
from beam_jobs.snapshots.corrections.old_versions import OldVersions, corrected_files, save_moved_lots
from beam_jobs.snapshots.corrections.orphans import Orphans
from beam_jobs.snapshots.removal.removals import JobRemovals
from beam_jobs.sources.formats.table import is_costly_to_read
from beam_jobs.sources.reading import ReadingOf
from shard_format import UsageError
from shard_format.io.stored_json import digest
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import OWN_RECORDS, BlockLimits, Piece

_NO_LIMIT = BlockLimits(block_bytes=1 << 62)
_MOST_SHARERS = 8  # each inflates the whole file, so more would gain little


@dataclass(frozen=True, slots=True)
class Work:
    """A unit to read, by its place in its plan: the runner need not hold a million files' names."""

    plan: str
    place: tuple[int, int]
    finished_blocks: tuple[int, ...]  # these are read again only to find where the others start
    sharer: int = 0  # workers that share a unit each go through all of it, and take every so many of its blocks
    sharers: int = 1

    def takes(self, block: Block) -> bool:
        """It takes a last block that is finished too, so that each unit which is handed out gives one."""
        is_needed = block.is_last or block.number not in self.finished_blocks
        return is_needed and self._owns(block.number)

    def block_ends(self) -> BlockEnds | None:
        """Returns the notes that it leaves for those that share its unit, if any do."""
        start = f"{self.plan.removesuffix('.plan')}-{self.place[0]}"
        return BlockEnds(lambda block: f"{start}-{block}.end", self._owns) if self.sharers > 1 else None

    def _owns(self, block: int) -> bool:
        return block % self.sharers == self.sharer

    def unit(self) -> Unit:
        return load_unit(self.plan, self.place)


def plan_work(job: Job, reading_of: ReadingOf) -> tuple[list[Work], int]:
    """Plans the job's new files. Returns the work that is left, and how many finished blocks will be reused."""
    existing = Snapshot.newest(job.root)
    files = new_files(job, existing)
    if existing and job.replaced:
        job = _compared_with_old_versions(job, existing, files, reading_of)
    units = plan_units(files, Sizing.of(job), reading_of, job.fingerprint + job.unit_salt)
    if existing and job.is_correction:  # last, so that a record which the correction still has stays there
        units += Revivals.of(Orphans.of(existing, job.replaced), StoredSources(existing)).units(job)
    folders = {MAIN: job.root} if job.recipe.dedup else job.folders  # the first pass sees both splits together
    return hand_out(job, units, existing.manifest.snapshot if existing else 0, folders)


def _compared_with_old_versions(job: Job, base: Snapshot, files: list[Piece], reading_of: ReadingOf) -> Job:
    """Saves what the workers must know of the replaced files. The job that it returns reuses no block made without."""
    if job.knows_old_versions:
        OldVersions.of(base, job.replaced, JobRemovals.load(job).known).save(job)
    if not job.may_move_lots:
        return job
    corrected = plan_units(corrected_files(base, job.replaced, files), Sizing.of(job), reading_of, "")
    moved = lots_to_move(job, base, corrected)
    save_moved_lots(job, moved)
    return replace(job, unit_salt=digest([job.unit_salt, sorted(moved)]))


def hand_out(job: Job, units: list[Unit], base: int, folders: dict[str, str]) -> tuple[list[Work], int]:
    """Saves a plan that adds to snapshot `base`, and returns what `plan_work` does."""
    if not units:
        return [], 0
    plan, places = save_plan(job.root, job.run_id, base, units)
    weight = WORK_OF_A_PATH if job.layout.images and not job.has_inline_images else 1
    sizes = [total_data_bytes(list(unit.pieces)) * weight for unit in units]
    left, smallest, reused = [], list[Work](), 0
    least = min(sizes)
    for (unit, done), place, size in zip(FinishedBlocks(folders).of(units), places, sizes, strict=True):
        work = Work(plan, place, done.in_every_split)
        reused += len(work.finished_blocks) * len(folders)
        if not done.is_whole:
            left.append((work, unit, size))
        elif size == least and not smallest:
            smallest = [work]
    if not left:  # the commit learns of the plan from the blocks, so one must still pass
        return smallest, reused
    # A formatter would run once for each worker, and they would disagree if it broke the rule of keeping no state.
    workers = 1 if job.recipe.formatter else job.recipe.workers or 1
    return list(_shared(left, workers, units[0].limits.block_bytes)), reused


def _shared(sized_work: list[tuple[Work, Unit, int]], workers: int, block_bytes: int) -> Iterator[Work]:
    """Lets several workers share a unit that is much more than one's share, such as a large compressed file."""
    share = max(block_bytes, sum(size for *_, size in sized_work) // workers)
    for work, unit, size in sized_work:
        sharers = max(1, min(round(size / share), _MOST_SHARERS))
        if sharers > 1 and any(map(is_costly_to_read, unit.pieces)):  # each would do nearly all of the work
            sharers = 1
        yield from (replace(work, sharer=number, sharers=sharers) for number in range(sharers))


def own_records_unit(key: str) -> Unit:
    """Returns the unit that stands for one batch of records from a user's own pipeline."""
    return Unit(key, (Piece(f"<PCollection batch {key}>", OWN_RECORDS, 0, ""),), _NO_LIMIT)


class UnitsToCommit:
    """Every unit of some plans, done in this run or not, and then the user's own. It reads them anew for each pass."""

    def __init__(self, plans: Iterable[str], own_keys: Iterable[str]) -> None:
        self._plans = list(plans)
        self._own_keys = sorted(own_keys)
        if len(self._plans) > 1:  # of several `ReadInputs`
            self._plans.sort(key=lambda plan: next(load_plan(plan)).pieces[0].path)
            _refuse_shared_files(self._plans)

    @property
    def base(self) -> int | None:
        """The snapshot that is known to lack all these units, if there is one."""
        bases = set(map(base_of, self._plans))
        return bases.pop() if len(bases) == 1 and not self._own_keys else None

    def __iter__(self) -> Iterator[Unit]:
        for plan in self._plans:
            yield from load_plan(plan)
        yield from map(own_records_unit, self._own_keys)


def _refuse_shared_files(plans: list[str]) -> None:
    planned_files: set[str] = set()
    for plan in plans:
        files = {piece.path for unit in load_plan(plan) for piece in unit.pieces}
        if twice := files & planned_files:
            raise UsageError(f"{min(twice)} reaches CommitDataset from two ReadInputs. Read each file once.")
        planned_files |= files
