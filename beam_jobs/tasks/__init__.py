"""Tasks: what is taken from a record, and how a block of such examples becomes segments."""

from dataclasses import replace
from functools import cache

from beam_jobs.columns import ADDRESS_COLUMNS
from beam_jobs.curation.where.stage import columns_of
from beam_jobs.records.kept_columns import name_and_type
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.sources.reading import Reading
from beam_jobs.tasks.chats import dpo, prompts, sft
from beam_jobs.tasks.curating import Curating
from beam_jobs.tasks.definition import TaskDefinition
from beam_jobs.tasks.pretraining import pretrain
from shard_format.manifest import TokenizerInfo
from shard_format.rows.kinds import Task
from shard_format.rows.payloads.table import PAYLOADS
from shard_format.tables.inputs import Piece

TASKS: dict[Task, type[TaskDefinition]] = {
    Task.PRETRAIN: pretrain.Pretrain,
    Task.SFT: sft.Sft,
    Task.DPO: dpo.Dpo,
    Task.PROMPTS: prompts.PromptsTask,
    Task.CORPUS: Curating,
}


def task_for(recipe: BaseRecipe, tokenizer: TokenizerInfo | None = None, *, reads_all: bool = False) -> TaskDefinition:
    """Returns the recipe's task. `reads_all` is for a stage, which may need all of a file's columns."""
    task = TASKS[recipe.task](recipe)
    task.reading = replace(
        task.reading,
        optional_columns=(*task.reading.optional_columns, *side_columns(recipe)),
        reads_only_wanted=task.reading.reads_only_wanted and not reads_all,
        tokenizer=tokenizer,
        trusts_quotes="csv_quotes" in recipe.model_fields_set,
    )
    return task


def side_columns(recipe: BaseRecipe) -> tuple[str, ...]:
    """Returns the columns that are read beside an example's own."""
    named = filter(
        None, (recipe.holdout_key, recipe.id_column, recipe.partition_by, *(kind.column for kind in PAYLOADS))
    )
    addresses = ADDRESS_COLUMNS if getattr(recipe, "block_urls", None) else ()
    return (*named, *addresses, *columns_of(recipe.where), *(name_and_type(entry)[0] for entry in recipe.keep_columns))


class Tasks:
    """The recipe's task, as it reads each input. An input's own settings change nothing after that."""

    def __init__(self, recipe: BaseRecipe, tokenizer: TokenizerInfo | None, *, reads_all: bool) -> None:
        self.with_settings = cache(
            lambda settings: task_for(recipe.for_input(settings), tokenizer, reads_all=reads_all)
        )
        self.common: TaskDefinition = self.with_settings("")

    def reading_of(self, piece: Piece) -> Reading:
        return self.with_settings(piece.settings).reading
