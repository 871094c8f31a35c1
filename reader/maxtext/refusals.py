"""MaxText's data settings that the adapter cannot honour. None of them is ignored."""

import sys
from collections.abc import Iterator
from typing import Any

from reader.run_file import RunFile
from reader.sources import Source
from shard_format import UsageError
from shard_format.images.families.maxtext import MaxTextFamily
from shard_format.images.families.table import family_of
from shard_format.tally import Count

# Each setting with MaxText's default, and what to do in place of another value.
UNSUPPORTED: dict[str, tuple[object, str]] = {
    "grain_train_mixture_config_path": ("", "Give grain_train_files a run file, or path,weight;path,weight"),
    "enable_rampup_batch_size": (False, "MaxText's ramp-up loses rows. Use a run file with a `batch` schedule"),
    "num_data_replicas_per_process": (1, "Each process has one reader"),
    "use_audio": (False, "A dataset has only tokens and images"),
    "training_objective": ("causal_lm", "The batches are for predicting the next token"),
    "mmap_npy_split": ("", "Prepare the dataset with --holdout-fraction"),
    "chat_template": ("", "Prepare the dataset with --chat-template"),
    "chat_template_path": ("", "Prepare the dataset with --chat-template"),
    "formatting_func_path": ("", "Prepare the dataset with --formatter"),
    "dataset_processor_path": ("", "Prepare the dataset with --formatter"),
    "default_prompt": ("", "Prepare the dataset with --prompt-template"),
}


def refuse_unsupported(config: Any) -> None:
    for name, (default, remedy) in UNSUPPORTED.items():
        if (value := getattr(config, name, None)) and value != default:
            raise UsageError(f"The adapter cannot honour {name}={value}, so leave it out. {remedy}.")
    if getattr(config, "eod_mask_loss", False) and not config.reset_attention_mask:
        raise UsageError("eod_mask_loss cannot be used with reset_attention_mask=false. Leave one of them out.")
    if getattr(config, "elastic_enabled", False) and config.elastic_backup_kind == "snapshot":
        raise UsageError("An elastic snapshot holds only MaxText's own iterator. Set elastic_backup_kind=checkpoint.")
    logical_size = getattr(config, "logical_global_batch_size_to_load", None)
    if logical_size and logical_size != config.global_batch_size_to_load:
        raise UsageError("The adapter cannot pad an elastic batch. Leave elastic_global_batch_size_mode out.")


def refuse_conflicts(config: Any, sources: list[Source]) -> None:
    """Refuses a setting that contradicts how the rows were prepared."""
    if getattr(config, "use_multimodal", False) and not any(source.layout.images for source in sources):
        raise UsageError(f"{sources[0].name} has no images. Leave use_multimodal out.")
    for source in sources:
        if conflicts := [
            *_with_images(config, source),
            *_with_the_task(config, source),
            *_with_the_recipe(config, source),
        ]:
            raise UsageError(f"{source.name} {conflicts[0]}")


def refuse_another_order(config: Any, run: RunFile) -> None:
    """A run file takes the place of MaxText's defaults, but not of other values."""
    for name, default, in_the_file in (
        ("num_epoch", 1, run.epochs),
        ("enable_data_shuffling", True, run.seed is not None),
        ("data_shuffle_seed", 0, run.seed),
    ):
        if getattr(config, name) not in (default, in_the_file):
            raise UsageError(f"The run file has its own `seed` and `epochs`. Leave {name}={getattr(config, name)} out.")


def _with_images(config: Any, source: Source) -> Iterator[str]:
    if (policy := source.layout.images) is None:
        return
    family = family_of(policy)
    if not isinstance(family, MaxTextFamily) or config.model_name not in family.models:
        yield f"has images for {family.name}. Prepare it with --image-policy maxtext:{config.model_name}."
    elif not config.use_multimodal:
        yield "has images. Set use_multimodal=true."
    elif source.layout.row_kind.roles or "tunix.sft.peft_trainer" in sys.modules:
        yield "has images, which only the `sft_native` trainer gives to the model."
    elif config.image_size_for_vit != family.side:
        yield f"has images of {family.side} pixels a side. Leave image_size_for_vit out."
    elif config.max_num_images_per_example not in (-1, policy.most_in_a_row):
        yield f"has up to {policy.most_in_a_row} images in a row. Leave max_num_images_per_example out."


def _that_needs_packing_on(config: Any) -> str | None:
    """MaxText refuses packing=true with images. Only these look at that: all else goes by the rows' segmentation."""
    if config.attention not in ("dot_product", "autoselected", "flash") or (
        config.hardware.startswith("gpu") and config.attention != "dot_product"
    ):
        return f"attention={config.attention}"
    if config.ici_context_parallelism * config.dcn_context_parallelism != 1:
        return "context parallelism"
    return "multi-token prediction" if config.mtp_num_layers else None


def _with_the_task(config: Any, source: Source) -> Iterator[str]:
    layout = source.layout
    has_pairs = bool(layout.row_kind.roles)
    if not layout.row_kind.has_loss:
        yield "holds prompts, with nothing to train. They are for the `rl` trainer."
    if getattr(config, "use_dpo", has_pairs) != has_pairs:
        yield "holds pairs. Start the `dpo` trainer." if has_pairs else "holds no pairs. Prepare it with --task dpo."
    if layout.vocab_size > config.vocab_size:
        yield (
            f"has ids up to {layout.vocab_size - 1}, but vocab_size is {config.vocab_size}. Raise that, or prepare it "
            "with the model's tokenizer."
        )
    limit = getattr(getattr(config, "dpo", None), "max_prompt_length", None)
    if has_pairs and limit not in (None, layout.length // 2, layout.prompt_length):
        yield (
            f"was not prepared for dpo.max_prompt_length={limit}. Leave that out, and its pairs are trained as they "
            f"are stored. Or prepare it with --max-prompt-length {limit}."
        )


def _with_the_recipe(config: Any, source: Source) -> Iterator[str]:
    manifest, kind = source.manifest, source.layout.row_kind
    most_segments = 1 if not source.is_packed else manifest.row_setting("max_segments_per_seq") or source.layout.length
    if most_segments > 1 and not getattr(config, "packing", True):
        if not getattr(config, "use_multimodal", False):
            yield "has several examples in a row. Set packing=true, or prepare it with --packing none."
        elif setting := _that_needs_packing_on(config):
            yield f"has several examples in a row, which {setting} would mix. Prepare it with --packing none."
    limit = getattr(config, "max_segments_per_seq", None) or -1
    if 0 < limit < most_segments:
        yield (
            f"may have more examples in a row than max_segments_per_seq={limit}. Prepare it with "
            f"--max-segments-per-seq {limit}, or raise that to {most_segments}."
        )
    if kind.holds_documents:
        for name in ("add_bos", "add_eos"):
            if getattr(manifest.rules, name) and not getattr(config, name, True):
                flag = f"--no-{name.replace('_', '-')}"
                yield f"was prepared with {name}. Leave {name}=false out, or prepare it with {flag}."
        if manifest.counts[Count.TOKENS_CUT] and not getattr(config, "use_truncation", True):
            yield "has truncated documents. Leave use_truncation=false out, or prepare it without --use-truncation."
    if getattr(config, "grain_packing_type", "") == "concat_then_split" and manifest.row_setting("packing") != "concat":
        yield "is not packed by concat_then_split. Leave grain_packing_type out, or prepare it with --packing concat."
    trains_answers_only = source.trains_answers_only
    is_sft = kind.stores_loss_mask and getattr(config, "use_sft", False)
    if is_sft and config.sft_train_on_completion_only != trains_answers_only:
        yield (
            f"was prepared to train {'only the answers' if trains_answers_only else 'every token'}. Set "
            f"sft_train_on_completion_only={str(trains_answers_only).lower()}, or prepare it with another --train-on."
        )
