"""Checks inputs that are tokenmill datasets, which bring their own tokenizer and columns."""

from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import flag
from beam_jobs.sources.formats import prepared
from beam_jobs.tasks.definition import InputSample
from beam_jobs.tokenizer.huggingface import Fetcher
from beam_jobs.tokenizer.saved import SavedTokenizer, TokenizerChoice
from shard_format import UsageError
from shard_format.manifest import load_manifest
from shard_format.tables.inputs import Piece


def from_datasets(
    recipe: BaseRecipe, files: list[Piece], choice: TokenizerChoice, fetcher: Fetcher, *, is_new: bool
) -> tuple[InputSample, SavedTokenizer]:
    """Takes the tokenizer and the columns from inputs that are tokenmill datasets, if they all agree."""
    shards = [file for file in files if file.format == prepared.FORMAT]
    roots = sorted({prepared.root_of(shard) for shard in shards})
    if not recipe.task.row_kind.holds_documents or len(shards) < len(files):
        raise UsageError(f"The dataset {roots[0]} can be an input only for --task pretrain, and not beside raw files.")
    if recipe.holdout_key:
        raise UsageError(f"The dataset {roots[0]} has no columns for --holdout-key. Its own holdout is kept as it is.")
    if name := recipe.first_given("where", "id_column", "keep_columns"):
        raise UsageError(f"The dataset {roots[0]} has no columns for {flag(name)}. Its own ids and values are kept.")
    if not choice.tokenizer and (name := recipe.first_given("add_tokens", "eos_token")):
        raise UsageError(f"The dataset {roots[0]} is tokenized already, so {flag(name)} cannot apply.")
    manifests = [load_manifest(root) for root in roots]
    for root, manifest in zip(roots, manifests, strict=True):
        if is_new and manifest.row_setting("fim_rate"):
            raise UsageError(
                f"{root} was rearranged with --fim-rate, and new rows or a new holdout would part its markers. "
                "Prepare it again from its own inputs."
            )
    info = SavedTokenizer.fetch(choice, fetcher).info if choice.tokenizer else manifests[0].tokenizer
    extra_columns = manifests[0].layout.extra_columns
    if any(each.tokenizer != info or each.layout.extra_columns != extra_columns for each in manifests):
        raise UsageError(
            f"The tokenizers or token columns of {', '.join(roots)} differ from each other or from --tokenizer. "
            "A dataset brings its own tokenizer: leave the flag out."
        )
    kept, payloads = manifests[0].layout.kept_columns, manifests[0].layout.payloads
    if any((each.layout.kept_columns, each.layout.payloads) != (kept, payloads) for each in manifests):
        raise UsageError(f"The kept columns of {', '.join(roots)} differ. Prepare each by itself.")
    has_loss_mask = any(each.rules.loss_mask for each in manifests)
    sample = InputSample(
        reads_ids=True, extra_columns=extra_columns, has_loss_mask=has_loss_mask, kept_columns=kept, payloads=payloads
    )
    return sample, SavedTokenizer.load(roots[0], info)
