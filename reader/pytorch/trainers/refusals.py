"""The arguments, tokenizers and models that do not fit the reader's batches."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch

from reader.batches.images import SHOWN
from reader.pytorch.dataset import model_inputs, process_group
from reader.pytorch.keys import ToTorch
from reader.settings import Settings
from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.images.families.table import family_of
from shard_format.snapshot import Snapshot

_TOKENS_COMPARED = 32
_REMEDY = "Prepare the dataset with the model's tokenizer, or call the model's resize_token_embeddings()."
_EXAMPLE = 8  # tokens
_TIMES_THE_NOISE = 10
_ROUNDING = 2e-6  # of the largest logit
LogitsOf = Callable[[dict[str, Any]], torch.Tensor]
_UNUSABLE = (
    "data_collator",
    "formatting_func",
    "auto_find_batch_size",
    "batch_eval_metrics",
    "include_for_metrics",
    "precompute_ref_log_probs",
)


def refuse_unusable(given: Mapping[str, Any]) -> None:
    """Takes the constructor's arguments."""
    for name in _UNUSABLE:
        if given.get(name) or getattr(given.get("args"), name, None):
            raise UsageError(f"The reader gives whole batches, ready to train, so leave {name} out.")


def warn_of_unused(args: Any, rows_on_a_device: int) -> None:
    harmless = {
        "per_device_train_batch_size": (8, rows_on_a_device),  # each first value is the default
        "data_seed": (None,),
        "train_sampling_strategy": ("random",),
    }
    for name, values in harmless.items():
        if getattr(args, name) not in values:
            message = f"{name}={getattr(args, name)} is not used: the builder's batch() and shuffle() decide."
            warnings.warn(message, stacklevel=3)


def refuse_another_parallelism(trainer: Any) -> None:
    _, processes = process_group() or (0, trainer.args.world_size)
    if processes != trainer.args.world_size:
        raise UsageError(
            f"There are {processes} processes, but the trainer's arguments know of {trainer.args.world_size}, so each "
            "would train a model of its own. On a CPU, set use_cpu=True."
        )
    if trainer.args.n_gpu > 1 or trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UsageError(
            "A batch cannot be split again. Use one process for each GPU, and no context or sequence parallelism."
        )


def refuse_another_tokenizer(source: Source, model: Any, processing_class: Any) -> None:
    """A tokenizer may end in markers that its model lacks, as Gemma 3 1B's does. Those matter only in a batch."""
    size, known = source.layout.vocab_size, _vocab_size(model)
    stored = _with_its_tokenizer(source)
    if known and known < size and not (stored and _are_optional(range(known, size), stored)):
        raise UsageError(f"{source.name} has a vocabulary of {size:,} tokens, and the model only {known:,}. {_REMEDY}")
    candidates = processing_class, getattr(processing_class, "tokenizer", None)  # a processor holds one
    tokenizer = next((each for each in candidates if hasattr(each, "get_vocab")), None)
    if stored and tokenizer is not None and not _agree(stored, tokenizer):
        raise UsageError(
            f"{source.name} is from another tokenizer than the trainer's. Give the job and the trainer the same one."
        )


def refuse_what_images_cannot_use(settings: Settings, model: Any, args: Any) -> None:
    """A model that is not the policy's would fail late, or pass over the pixels and train on their placeholders."""
    if (policy := settings.layout.images) is None:
        return
    family, config = family_of(policy), model.config
    if config.model_type not in family.model_types:
        raise UsageError(
            f"The data has images for {family.name}, and the model is of type {config.model_type}. "
            "Load it with AutoModelForImageTextToText, and prepare the data with its name as --tokenizer."
        )
    if not family.fits(config):
        raise UsageError(
            "The model's sliding window, or its attention to images, is not what the data was prepared for. "
            "Prepare the data with this model's name as --tokenizer."
        )
    if args.include_num_input_tokens_seen == "non_padding" and (family.two_way_layers or family.misreads_lengths):
        raise UsageError(f'{family.name}\'s masks do not count tokens. Give include_num_input_tokens_seen="all".')
    is_flash = "flash" in str(config.get_text_config()._attn_implementation)
    if is_flash and family.two_way_layers:
        raise UsageError(f'FlashAttention cannot mask {family.name}\'s images. Use attn_implementation="sdpa".')
    is_flat = cast(ToTorch, settings.placement).padding_free
    if is_flash and family.passes_lengths_on and settings.is_packed and not is_flat:
        raise UsageError(f"With FlashAttention, {family.name} packs only one row. Call to_torch(padding_free=True).")


def refuse_unknown_ids(batch: Mapping[str, Any], model: Any) -> None:
    """On a GPU, such an id would end in an assertion that names no cause."""
    highest = max(int(batch[key].max()) for key in ("input_ids", "shift_labels") if key in batch)
    if (known := _vocab_size(model)) and highest >= known:
        raise UsageError(f"A batch has the id {highest:,}, and the model only {known:,} tokens. {_REMEDY}")


def _vocab_size(model: Any) -> int | None:
    config = getattr(model, "config", None)
    return getattr(config.get_text_config(), "vocab_size", None) if config else None


def _with_its_tokenizer(source: Source) -> Snapshot | None:
    """Returns the stored dataset, if its tokenizer can be loaded."""
    try:
        return source.stored if source.stored and source.stored.model else None
    except ImportError:  # of SentencePiece, which training itself does not need
        return None


def _are_optional(ids: range, stored: Snapshot) -> bool:
    info = stored.manifest.tokenizer
    return (stored.model.markers().keys() - {info.pad_id, info.bos_id, info.eos_id}).issuperset(ids)


def _agree(stored: Snapshot, tokenizer: Any) -> bool:
    """Compares BOS, EOS and a sample of the rest. Either side may have added tokens, or renamed reserved ones."""
    info, markers, theirs = stored.manifest.tokenizer, stored.model.markers(), tokenizer.get_vocab()
    if any(theirs.get(text, each) != each for each, text in markers.items() if each in (info.bos_id, info.eos_id)):
        return False
    sample = set(np.linspace(info.vocab_size // 2, info.vocab_size - 1, _TOKENS_COMPARED, dtype=int).tolist())
    shared = sample.intersection(theirs.values())
    agreeing = sum(stored.model.decode([each]).strip() == tokenizer.decode([each]).strip() for each in shared)
    return bool(agreeing >= 0.75 * len(sample))


def refuse_if_it_leaks(logits_of: LogitsOf, settings: Settings) -> None:
    """Finds out, by trying, whether a model keeps the examples of one row apart.

    It compares logits and not gradients, as a sharded model cannot run a backward pass outside its trainer.
    """
    padding_free = cast(ToTorch, settings.placement).padding_free
    if not (settings.is_packed or padding_free):
        return
    if symptom := _symptom(logits_of, settings):
        remedies = ["prepare the dataset with --packing none"] if settings.is_packed else []
        if padding_free:
            remedies.append("leave padding_free off")
        raise UsageError(
            f"Packed examples would leak into each other on this model: in a trial, {symptom} To give each its own "
            f"row, {' and '.join(remedies)}. With convolutions or linear attention, a model may also pack once "
            "its GPU kernels are installed: causal-conv1d and flash-linear-attention."
        )


def _symptom(logits_of: LogitsOf, settings: Settings) -> str | None:
    """Packs three examples, changes the first, and looks at the second's logits.

    The third cannot reach those, so changing it shows how far rounding alone moves them, as it does among experts.
    """
    vocabulary = settings.layout.vocab_size  # its ends hold the special tokens
    first, second, third, other = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2 + 1, (4, _EXAMPLE))
    no_images = {SHOWN: np.fromiter([[]], object)} if settings.layout.images else {}

    def seconds_logits(*examples: Array) -> torch.Tensor:
        return logits_of(model_inputs(_row(examples) | no_images, settings))[0, _EXAMPLE : 2 * _EXAMPLE].float()

    try:
        logits = seconds_logits(first, second, third)
    except (ValueError, TypeError) as error:
        return f'it refused them: "{error}"'
    leak = (seconds_logits(other, second, third) - logits).abs().max()
    noise = (seconds_logits(first, second, other) - logits).abs().max()
    if leak > _TIMES_THE_NOISE * noise + _ROUNDING * logits.abs().max():
        return f"changing one moved the next one's logits by {leak:.2g}."
    return None


def _row(examples: tuple[Array, ...]) -> dict[str, Array]:
    ids = np.concatenate(examples)[None]
    numbers, positions = np.divmod(np.arange(ids.size, dtype=np.int32)[None], _EXAMPLE)
    return {
        "inputs": ids,
        "inputs_position": positions,
        "inputs_segmentation": numbers + 1,
        "targets": ids,
        "targets_segmentation": numbers + 1,
    }
