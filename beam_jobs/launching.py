"""Launch: looks up all that a recipe leaves open, and refuses what cannot work, before any work starts."""

import inspect
import time
import uuid
from typing import Any

from beam_jobs.chat.shapes import Pair
from beam_jobs.commit import publish
from beam_jobs.job import ALGORITHMS_VERSION, Job, digest
from beam_jobs.peeking import Peek, peek
from beam_jobs.planning import pending_files
from beam_jobs.recipe import Engine, Recipe, Task
from beam_jobs.sources import prepared
from beam_jobs.sources.listing import list_inputs
from beam_jobs.tasks import load_formatter
from beam_jobs.tasks.tools import Tools
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError, storage
from shard_format.inputs import Piece
from shard_format.manifest import load_manifest
from shard_format.rows import TOKENS, TRAINED, Column, Layout, token_column


def launch(recipe: Recipe, *, hf_token: str | None = None) -> Job:
    """Checks a recipe, saves its tokenizer in the output folder, and returns the job that the transforms take.

    The token is used here and goes no further. Leave `recipe.input` empty to feed records from your own pipeline.
    """
    files = list_inputs(recipe) if recipe.input else []
    job, tokenizer = resolve(recipe, files, hf_token)
    publish(job.root)  # for a run that died just after its commit
    pending_files(job, files)
    save_tokenizer(job, tokenizer)
    return job


def save_tokenizer(job: Job, tokenizer: SavedTokenizer) -> None:
    for split in job.splits:
        tokenizer.save(job.folder(split))


def resolve(recipe: Recipe, files: list[Piece], hf_token: str | None = None) -> tuple[Job, SavedTokenizer]:
    """Writes nothing."""
    started = time.time()
    datasets = sorted({prepared.root_of(file) for file in files if file.format == prepared.FORMAT})
    if datasets:
        tokenizer, extras = _from_datasets(recipe, datasets, files, hf_token)
        found = Peek(True, extras)
    else:
        found, tokenizer = peek(recipe, files), SavedTokenizer.resolve(recipe, hf_token)
    info, reads_ids, extras = tokenizer.info, found.reads_ids, found.token_columns
    add_bos = recipe.bos_every_chunk or (info.adds_bos and not reads_ids if recipe.add_bos is None else recipe.add_bos)
    add_eos = not reads_ids if recipe.add_eos is None else recipe.add_eos
    for name, wanted, token in (("bos", add_bos, info.bos_id), ("eos", add_eos, info.eos_id)):
        if wanted and token is None:
            raise UsageError(f"The tokenizer {recipe.tokenizer} has no {name.upper()} token. Give --no-add-{name}.")
    masked = recipe.task in (Task.SFT, Task.PROMPTS) or recipe.bos_every_chunk
    columns = (token_column(info.vocab_size), *extras, *[Column(TRAINED, "|u1")] * masked)
    length = recipe.max_target_length
    layout = Layout(recipe.task.value, length, recipe.prompt_length, info.vocab_size, info.pad_id, columns)
    settings = recipe.row_settings()
    if settings.get("columns") == ["text"]:
        del settings["columns"]
    identity = {
        "algorithms": ALGORITHMS_VERSION,
        "settings": settings,
        "tokenizer": info.folder,
        "add_bos": add_bos,
        "add_eos": add_eos,
        "reads_ids": reads_ids,
        "token_columns": [[c.name, c.dtype, list(c.shape)] for c in extras],
        "formatter_code": recipe.formatter and _code_digest(recipe.formatter),
    }
    job = Job(_portable(recipe), info, layout, identity, uuid.uuid4().hex[:12], started)
    if recipe.task is not Task.PRETRAIN:
        _check_template(job, tokenizer, found.example)
    return job, tokenizer


def _check_template(job: Job, tokenizer: SavedTokenizer, example: Any) -> None:
    formatter = Tools(job, tokenizer, Engine.REFERENCE).formatter
    chat = example.chosen if isinstance(example, Pair) else example
    if chat and not chat.is_strings and not formatter.has_template:
        raise UsageError(
            f"The records are chats, and there is no chat template for {job.recipe.tokenizer}. "
            "Give --chat-template FILE, or the tokenizer of an instruct model."
        )


def _portable(recipe: Recipe) -> Recipe:
    """Workers may run in another folder."""
    inputs = tuple(p if p.startswith(("tfds:", "hf:")) else storage.locate(p) for p in recipe.input)
    data_dir = recipe.data_dir and storage.locate(recipe.data_dir)
    return recipe.model_copy(update={"input": inputs, "output": storage.locate(recipe.output), "data_dir": data_dir})


def _code_digest(formatter: str) -> str | None:
    try:
        return digest(inspect.getsource(inspect.getmodule(load_formatter(formatter))))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return None


def _from_datasets(
    recipe: Recipe, roots: list[str], files: list[Piece], hf_token: str | None
) -> tuple[SavedTokenizer, list[Column]]:
    if recipe.task is not Task.PRETRAIN or any(file.format != prepared.FORMAT for file in files):
        raise UsageError(f"The dataset {roots[0]} can be an input only for --task pretrain, and not beside raw files.")
    first, *others = (load_manifest(root) for root in roots)
    given = SavedTokenizer.resolve(recipe, hf_token).info if recipe.tokenizer else first.tokenizer
    extras = [[c for c in m.layout.columns if c.name not in (TOKENS, TRAINED)] for m in (first, *others)]
    if any(m.tokenizer != given for m in (first, *others)) or any(found != extras[0] for found in extras):
        raise UsageError(
            f"The tokenizers or token columns of {', '.join(roots)} differ from each other or from --tokenizer. "
            "A dataset brings its own tokenizer: leave the flag out."
        )
    return SavedTokenizer.load(roots[0], first.tokenizer), extras[0]
