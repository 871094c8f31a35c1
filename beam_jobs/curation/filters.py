"""The filters that need nothing but a block: the sample, the quality rules and the benchmarks, in that order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from beam_jobs.block import ExampleBlock
from beam_jobs.curation.chance import SAMPLE_SEED, share_by_hash
from beam_jobs.curation.decontamination.detector import Detector
from beam_jobs.curation.quality.rules import QualityRules
from beam_jobs.curation.wording import Wording
from shard_format.reasons import Drop
from shard_format.tables.attachments import DroppedRecord


@dataclass(frozen=True)
class Filters:
    sample_fraction: float
    rules: QualityRules | None
    detector: Detector | None
    to_sample: Callable[[ExampleBlock], Iterable[bytes]]  # what the sample hashes of each example
    wording_of: Callable[[Any], Wording]

    def verdicts(self, block: ExampleBlock) -> list[DroppedRecord]:
        """Returns a drop for each example that must go, under the first filter that refuses it."""
        wording = cache(lambda number: self.wording_of(block.examples[number]))
        numbers = range(len(block.examples))
        drops = {}
        if self.sample_fraction < 1:
            for number, content in enumerate(self.to_sample(block)):
                if share_by_hash(content, SAMPLE_SEED) >= self.sample_fraction:
                    drops[number] = DroppedRecord(*block.place_of(number), Drop.NOT_SAMPLED.value)
        if self.rules:
            left = [number for number in numbers if number not in drops]
            for place, failure in self.rules.failures([wording(number).text for number in left]).items():
                drops[left[place]] = DroppedRecord(*block.place_of(left[place]), failure.reason, detail=failure.detail)
        if self.detector:
            left = [number for number in numbers if number not in drops]
            for place, hits in self.detector.hits([wording(n).setting + wording(n).text for n in left]).items():
                drops[left[place]] = DroppedRecord(*block.place_of(left[place]), Drop.CONTAMINATED.value, hits=hits)
        return list(drops.values())
