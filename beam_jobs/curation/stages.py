"""The stages, in the order in which they see a document.

The flags, the fingerprint, the job, `preview`, the funnel and `--repair` all follow this list.
"""

from collections.abc import Collection, Mapping

from beam_jobs.curation.block_urls.stage import BlockUrls
from beam_jobs.curation.decontamination.stage import Decontamination
from beam_jobs.curation.language.stage import Language
from beam_jobs.curation.mask_pii.stage import MaskPii
from beam_jobs.curation.quality.stage import Quality
from beam_jobs.curation.sample import Sample
from beam_jobs.curation.score import Score
from beam_jobs.curation.users_stage import UsersStage
from beam_jobs.curation.where.stage import Where, divided
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.stage import Stage

# The cheap ones spare the costly ones work. Decontamination comes last, so that it sees the text that is trained.
STAGES: list[type[Stage]] = [
    BlockUrls,
    Sample,
    Language,
    Quality,
    MaskPii,
    Score,
    UsersStage,
    Decontamination,
]


def stages_of(
    recipe: BaseRecipe, wanted: Collection[str] = (), where_after: Mapping[str, str] = {}
) -> tuple[Stage, ...]:
    """Returns those that the recipe turns on. After each comes the part of --where that has waited for its columns."""
    stages = [stage for kind in STAGES for stage in kind.of(recipe, wanted)]
    conditions = divided(recipe.where, where_after, [stage.name for stage in stages])
    in_order: list[Stage] = []
    for stage in stages:
        in_order += [stage, Where(part=conditions[stage.name])] if stage.name in conditions else [stage]
    return tuple(in_order)
