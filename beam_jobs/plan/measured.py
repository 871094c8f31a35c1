"""Decides which of the stages' measures become columns."""

from itertools import islice

from beam_jobs.columns import has_plainly
from beam_jobs.curation.stages import STAGES, stages_of
from beam_jobs.job import began_with_0_2
from beam_jobs.plan.preflight import early_records
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.stage import users_code_of
from beam_jobs.tasks import Tasks, side_columns
from shard_format import UsageError
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

MEASURES = {name: kind for stage in STAGES for name, kind in stage.measures.items()}
_RECORDS_OF_A_FILE = 20


def wanted_measures(recipe: BaseRecipe, tasks: Tasks, files: list[Piece], existing: Snapshot | None) -> tuple[str, ...]:
    """A corpus has them all, and a dataset those that a setting names and an input lacks.

    The user's own code may be what adds such a column. Beside that, only a stage that is on anyway gives one.
    """
    if not recipe.task.row_kind.is_tokenized:
        return existing.manifest.rules.measured if existing else tuple(MEASURES)
    named, stages = {name.casefold() for name in side_columns(recipe)}, stages_of(recipe)
    offered = [name for stage in stages for name in stage.measures] if users_code_of(recipe, stages) else MEASURES
    lacking = _lacking([name for name in offered if name in named], tasks, files)
    if not existing:
        return tuple(name for name in offered if name in lacking)
    rules = existing.manifest.rules
    unmeasured = sorted(lacking.keys() - {*rules.measured, *rules.where_after})
    if unmeasured and existing.manifest.row_setting("where") == recipe.where and not began_with_0_2(existing):
        raise UsageError(
            f"{lacking[unmeasured[0]]} has no column `{unmeasured[0]}`, which {existing.root} takes from its inputs. "
            "Give it one, as `tokenmill curate` does, or prepare all the inputs into another --output."
        )
    return rules.measured


def _lacking(names: list[str], tasks: Tasks, files: list[Piece]) -> dict[str, str]:
    """Returns each that the first records of some file lack, with that file."""
    if not names:
        return {}
    found: dict[str, str] = {}
    for file, records in early_records(tasks, files):
        first = [record for _, record in islice(records, _RECORDS_OF_A_FILE) if isinstance(record, dict)]
        found |= {name: file.path for name in names if first and not any(has_plainly(each, name) for each in first)}
        if len(found) == len(names):
            break
    return found
