"""`--decontaminate`: drops the documents that hold a benchmark's test items."""

from typing import Annotated

import msgspec
from pydantic import Field

from beam_jobs.bad_records import Dropped
from beam_jobs.document import Document
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import Locations, setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format.rules import Rules
from shard_format.tally import Tally


class Decontamination(Stage):
    decontaminate: Annotated[
        Locations,
        setting(
            "curation", "Drop records that hold an item of this benchmark.", each="FILE[:COLUMN,...]", in_identity=False
        ),
    ] = ()
    decontaminate_threshold: Annotated[
        float,
        Field(gt=0, le=1),
        setting("curation", "The share of a long question that a record must hold. Raise it to drop less."),
    ] = 0.3

    changes_documents = False

    @property
    def name(self) -> str:
        return "contaminated"

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        from beam_jobs.curation.decontamination.benchmarks import read_benchmarks  # with every source format

        items, digest = read_benchmarks(self.decontaminate, recipe.output, remarks)
        return Assets(msgspec.msgpack.encode(items), {"benchmarks": digest})

    def load(self, assets: bytes, rules: Rules) -> Curate:
        from beam_jobs.curation.decontamination.detector import Detector
        from beam_jobs.curation.decontamination.evidence import Item

        detector = Detector(msgspec.msgpack.decode(assets, type=list[Item]), self.decontaminate_threshold)

        def curate(documents: list[Document]) -> None:
            wordings = (document.example.wording() for document in documents)
            for number, hits in detector.hits([each.setting + each.text for each in wordings]).items():
                documents[number].problem = dropped = Dropped("it holds a benchmark's item")
                dropped.hits = hits

        return curate
