"""`--sample-fraction`: keeps the documents whose hashes are lowest, so a smaller sample is part of a larger.

The hash is of the text, so raw files give the sample that their dataset does. After an edit, as by `c4` in a corpus, it
gives another.
"""

from typing import Annotated

from pydantic import Field

from beam_jobs.document import Document
from beam_jobs.hashes import SAMPLE_SEED, share_by_hash
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format.rules import SAMPLE_BY_ESSENCE, Rules
from shard_format.tally import Tally


class Sample(Stage):
    sample_fraction: Annotated[
        float, Field(gt=0, le=1), setting("curation", "The share of the records to keep, chosen by hash.")
    ] = 1.0

    changes_documents = False

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        return Assets(identity={"hashes": SAMPLE_BY_ESSENCE if recipe.task.row_kind.holds_documents else 1})

    def load(self, assets: bytes, rules: Rules) -> Curate:
        def curate(documents: list[Document]) -> None:
            by_essence = rules.hashes == SAMPLE_BY_ESSENCE
            for document in documents:
                hashed = document.essence().to_bytes(8, "little") if by_essence else document.example.content()
                if share_by_hash(hashed, SAMPLE_SEED) >= self.sample_fraction:
                    document.drop("outside --sample-fraction")

        return curate
