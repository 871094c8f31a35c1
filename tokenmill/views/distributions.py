"""Each measure's distribution in a corpus, with its thresholds: over all documents, by language and by domain."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from beam_jobs.corpus.survey import DOMAIN
from beam_jobs.curation.where.syntax import limits_in
from beam_jobs.document import LANGUAGE
from beam_jobs.plan.append.stored_sources import job_of
from beam_jobs.plan.measured import MEASURES
from beam_jobs.stage import Limits
from shard_format.arithmetic import Array, ceil_div
from shard_format.reasons import StageName, stage_of
from shard_format.rows.places import pieces_in, places_in
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, attachments_of_kind, load_array, load_drops
from shard_format.tables.inputs import InputEntry

BINS = 40
_MOST_DOCUMENTS = 1_000_000
_MOST_BLOCKS = 256
_GROUPS_SHOWN = 15
_TAIL = 0.005  # of the values at each end, which share the outermost bar
_BEYOND = 0.1  # of a threshold, that its axis shows past it
_LARGEST_WHOLE = 1 << 24  # in 32 bits
_FEWEST_BARS = 5
_WIDE = 20  # a range that is this many times its start gets a logarithmic axis


@dataclass(frozen=True)
class Survey:
    """An even sample of the documents, with a value of each measure for each, or NaN."""

    is_kept: Array
    text_bytes: Array
    names: dict[str, Array]  # of their languages, and of their domains
    numbers: dict[str, Array]
    share: float  # of all documents

    @classmethod
    def load(cls, corpus: Snapshot) -> "Survey":
        blocks = [
            (attachment, lines)
            for _, lines in corpus.units()
            for attachment in attachments_of_kind(lines[0].attachments, Kind.SURVEY)
            if not lines[0].is_second_reading and not all(line.is_replaced for line in lines)
        ]
        chosen = blocks[:: ceil_div(len(blocks), _MOST_BLOCKS) or 1]
        step = ceil_div(sum(each.entries for each, _ in chosen), _MOST_DOCUMENTS) or 1
        tables = []
        for attachment, lines in chosen:
            tables.append(_still_there(corpus, lines, attachment.block, load_array(corpus.root, attachment)[::step]))

        def joined(name: str, kind: str) -> Array:
            return np.concatenate([np.empty(0, kind), *(table[name] for table in tables)])

        numbers = np.concatenate([table["numbers"] for table in tables]) if tables else np.empty(0, [])
        names = [
            name for name in numbers.dtype.names or () if name not in ("id", corpus.manifest.row_setting("id_column"))
        ]
        share = sum(ceil_div(each.entries, step) for each, _ in chosen) / max(
            1, sum(each.entries for each, _ in blocks)
        )
        groups = {name: joined(name, "S1") for name in (LANGUAGE, DOMAIN)}
        return cls(
            joined("is_kept", "?"), joined("bytes", "u8"), groups, {name: numbers[name] for name in names}, share
        )


class Axis(NamedTuple):
    low: float
    high: float
    is_logarithmic: bool
    bins: int = BINS

    @classmethod
    def around(cls, values: Array, limits: list[float], *, may_be_whole: bool) -> "Axis":
        """It is widened for the limits, but not for one that is far beyond every value."""
        low, high = np.quantile(values, [_TAIL, 1 - _TAIL], method="nearest").tolist()
        is_logarithmic = low >= 0 and high > _WIDE * max(low, 1)
        reach = 3 * max(high - low, abs(high)) or 1
        near = [limit for limit in limits if low - reach <= limit <= high + reach]
        spared = [limit * factor for limit in near for factor in (1 - _BEYOND, 1 + _BEYOND)]
        low, high = min([low, *spared]), max([high, *spared])
        are_whole = may_be_whole and abs(high) < _LARGEST_WHOLE and not np.any(values % 1)
        if are_whole and high - low < BINS - 2:  # a bar for each whole number
            low, high = np.floor(low), max(np.ceil(high), np.floor(low) + _FEWEST_BARS - 1)
            return cls(low - 0.5, high + 0.5, False, int(high - low) + 1)
        return cls(low, high if high > low else low + max(1, abs(low)), is_logarithmic and low >= 0)

    def places(self, values: Array) -> Array:
        """Gives 0 for its start and 1 for its end."""
        scale = np.log1p if self.is_logarithmic else np.positive
        low, high = scale(self.low), scale(self.high)
        return np.asarray((scale(np.clip(values.astype(np.float64), self.low, self.high)) - low) / (high - low))

    def place_of(self, limit: float, is_lowest: bool) -> float | None:
        """Among whole numbers, it is between the last bar that stays and the first that does not."""
        if self.bins != BINS:
            limit = np.ceil(limit) - 0.5 if is_lowest else np.floor(limit) + 0.5
        return float(self.places(np.array(limit))) if self.low <= limit <= self.high else None

    @property
    def ends(self) -> tuple[float, float]:
        margin = 0.5 if self.bins != BINS else 0
        return self.low + margin, self.high - margin


class Threshold(NamedTuple):
    value: float
    is_lowest: bool
    place: float | None  # on the axis, if it is on it
    beyond: float  # the share of the documents


class Chart(NamedTuple):
    name: str
    axis: Axis
    heights: list[float]  # of each bar, up to 1
    kept_heights: list[float]
    percentiles: list[float]  # the 5th, 50th and 95th
    thresholds: list[Threshold]


class Charts(NamedTuple):
    """Those of some documents."""

    name: str
    documents: int
    kept: int
    text_bytes: int
    language: str  # whose thresholds they show, which is the commonest
    charts: list[Chart]


class Distributions:
    def __init__(self, corpus: Snapshot) -> None:
        self.survey = survey = Survey.load(corpus)
        self._limits = _limits_of(corpus)
        languages = [_text(each) for each in _commonest(survey.names[LANGUAGE])] or [""]
        self._axes = {}
        for name, values in survey.numbers.items():
            limits = [value for language in languages for value, _ in self._limits(language).get(name.casefold(), ())]
            if len(known := values[np.isfinite(values)]):
                self._axes[name] = Axis.around(known, limits, may_be_whole=MEASURES.get(name) is not float)

    def of_all(self) -> Charts:
        return self._charts("All documents", np.ones(len(self.survey.is_kept), bool))

    def by(self, column: str) -> list[Charts]:
        """Takes `language` or `domain`, and returns the charts of its commonest values."""
        names = self.survey.names[column]
        return [self._charts(_text(name), names == name) for name in _commonest(names)]

    def others(self, column: str) -> int:
        """How many of its values have no charts."""
        return max(0, len(set(self.survey.names[column].tolist()) - {b""}) - _GROUPS_SHOWN)

    def _charts(self, name: str, is_chosen: Array) -> Charts:
        survey = self.survey
        is_kept = survey.is_kept[is_chosen]
        language = _text(next(iter(_commonest(survey.names[LANGUAGE][is_chosen])), b""))
        charts = [
            chart
            for measure in self._axes
            for chart in self._chart(measure, survey.numbers[measure][is_chosen], is_kept, language)
        ]
        charts.sort(key=lambda chart: -sum(each.beyond for each in chart.thresholds))
        counts = (len(is_kept), is_kept.sum(), survey.text_bytes[is_chosen].sum())
        documents, kept, text_bytes = (round(int(count) / survey.share) for count in counts)
        return Charts(name, documents, kept, text_bytes, language, charts)

    def _chart(self, name: str, values: Array, is_kept: Array, language: str) -> Iterator[Chart]:
        axis, is_known = self._axes[name], np.isfinite(values)
        if not is_known.any():
            return
        values, is_kept = values[is_known], is_kept[is_known]
        bars = np.minimum(axis.places(values) * axis.bins, axis.bins - 1).astype(int)
        counts, kept = (np.bincount(each, minlength=axis.bins) for each in (bars, bars[is_kept]))
        heights = np.sqrt(counts / counts.max())  # so that a thin tail shows
        thresholds = []
        for value, is_lowest in self._limits(language).get(name.casefold(), ()):
            beyond = np.mean(values < np.float32(value) if is_lowest else values > np.float32(value))
            thresholds.append(Threshold(value, is_lowest, axis.place_of(value, is_lowest), float(beyond)))
        percentiles = np.quantile(values, [0.05, 0.5, 0.95], method="nearest").tolist()
        yield Chart(
            name, axis, heights.tolist(), (heights * kept / np.maximum(counts, 1)).tolist(), percentiles, thresholds
        )


def _limits_of(corpus: Snapshot) -> Callable[[str], Mapping[str, list[tuple[float, bool]]]]:
    """Returns a function from a language to the thresholds of each measure, with whether each is a lowest value."""
    job = job_of(corpus)
    tested = list(limits_in(job.recipe.where)) if job.recipe.where else []

    @cache
    def in_language(language: str) -> dict[str, list[tuple[float, bool]]]:
        of_stages: list[tuple[str, Limits]] = [each for stage in job.stages for each in stage.limits(language).items()]
        ends = [(name, value, end == 0) for name, limits in of_stages for end, value in enumerate(limits)]
        found: dict[str, list[tuple[float, bool]]] = {}
        for name, value, is_lowest in (*ends, *tested):
            if value is not None:
                found.setdefault(name.casefold(), []).append((value, is_lowest))
        return found

    return in_language


def _commonest(names: Array) -> list[bytes]:
    return [name for name, _ in Counter(names[names != b""].tolist()).most_common(_GROUPS_SHOWN)]


def _still_there(corpus: Snapshot, lines: list[InputEntry], block: int, table: Array) -> Array:
    """Leaves out the records of replaced files, and the removed ones."""
    table = table[~np.isin(pieces_in(table), [piece for piece, line in enumerate(lines) if line.is_replaced])]
    if not any(StageName.REMOVED in dict(line.dropped) for line in lines):
        return table
    drops = load_drops(corpus.root, attachments_of_kind(lines[0].attachments, Kind.DROPS, block))
    removed = {drop.place for drop in drops if stage_of(drop.reason) == StageName.REMOVED}
    return table[np.array([place not in removed for place in places_in(table)], bool)]


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
