"""The report's account of curation: where the records went, examples of each drop, and the benchmarks' hits."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from shard_format.reasons import StageName, stage_of
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Hit
from shard_format.tables.drop_lists import DropLists, Listed
from shard_format.tally import Count, Group

_INPUTS_SHOWN = 25
_EXAMPLES = 2  # of each reason
_DROPS_SEARCHED = 200_000  # for those, in each stage
EDITS = "edits"
_REJECTED, _HELD_OUT = "rejected", "held out"


class Loss(NamedTuple):
    name: str
    lost: int
    left: int


@dataclass
class InputTotals:
    name: str
    lost: Counter[str] = field(default_factory=Counter)  # by the stage's name
    kept: int = 0
    tokens: int = 0

    @property
    def read(self) -> int:
        return self.kept + self.lost.total()


def losses(snapshot: Snapshot) -> list[Loss]:
    """Returns each stage that took any records, and how many were left after it."""
    tally = snapshot.manifest.counts
    by_stage = tally.dropped_by_stage()
    lost = {_REJECTED: tally.sum_of(Group.REJECTED), **{stage: by_stage[stage] for stage in snapshot.manifest.funnel}}
    found = []
    left = tally[Count.RECORDS_READ]
    for name, count in (lost | {_HELD_OUT: tally.held_out}).items():
        if count:
            left -= count
            found.append(Loss(name, count, left))
    return found


def text_losses(snapshot: Snapshot, bytes_read: int) -> list[Loss]:
    """The same for a corpus's text. What the stages drop counts as it was read, so their edits come after."""
    tally, funnel = snapshot.manifest.counts, list(snapshot.manifest.funnel)
    lost = Counter(tally.group(Group.TEXT_LOST))
    lost[StageName.REMOVED] += tally[Count.TOKENS_REMOVED]
    lost[EDITS] = tally[Count.TEXT_EDITED_OUT] - tally[Count.TEXT_EDITED_IN]
    funnel.insert(funnel.index(StageName.SHORT), EDITS)
    found, left, records = [], bytes_read, {each.name for each in losses(snapshot)}
    for name in (_REJECTED, *funnel):
        if lost[name] or name in records:
            left -= lost[name]
            found.append(Loss(name, lost[name], left))
    return found


def totals_by_input(snapshot: Snapshot) -> list[InputTotals]:
    """Returns the totals of the inputs with the most records, and then of all the others together."""
    by_path: dict[str, InputTotals] = {}
    for line in snapshot.inputs:
        totals = by_path.setdefault(line.piece.path, InputTotals(line.piece.path))
        totals.lost.update({**dict(line.dropped), _REJECTED: line.rejected})
        totals.kept += line.records_kept
        totals.tokens += line.tokens
    if held_out := snapshot.held_out():
        for line in held_out.inputs:
            read = line.records_kept + line.rejected + sum(count for _, count in line.dropped)
            by_path[line.piece.path].lost[_HELD_OUT] += read
    largest_first = sorted(by_path.values(), key=lambda totals: (-totals.read, -totals.tokens))
    shown, others = largest_first[:_INPUTS_SHOWN], largest_first[_INPUTS_SHOWN:]
    if others:
        lost = sum((each.lost for each in others), Counter[str]())
        kept, tokens = sum(each.kept for each in others), sum(each.tokens for each in others)
        shown.append(InputTotals(f"{len(others):,} other inputs", lost, kept, tokens))
    return shown


def examples(snapshot: Snapshot) -> list[Listed]:
    """Returns the first drops for each reason."""
    lists = DropLists(snapshot)
    counts = snapshot.manifest.counts.group(Group.DROPPED)
    firsts: list[Listed] = []
    for stage in snapshot.manifest.counts.dropped_by_stage():
        wanted = Counter({reason: min(_EXAMPLES, n) for reason, n in counts.items() if stage_of(reason) == stage})
        del wanted[_HELD_OUT]
        for listed in islice(lists.all(stage.__eq__), _DROPS_SEARCHED):
            if wanted[listed.drop.reason]:
                wanted[listed.drop.reason] -= 1
                firsts.append(listed)
                if not wanted.total():
                    break
    return list(lists.with_matches(firsts))


def hits_by_benchmark(snapshot: Snapshot) -> dict[str, Counter[Hit]]:
    """Returns how many records held each test item."""
    found: dict[str, Counter[Hit]] = defaultdict(Counter)
    for listed in DropLists(snapshot).all(StageName.CONTAMINATED.__eq__):
        for hit in listed.drop.hits:
            found[hit.benchmark][hit] += 1
    return found
