"""Reads what a model's files say of images, and makes the policy that a dataset records."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.tokenizer.huggingface import Fetcher, be_quiet
from beam_jobs.tokenizer.saved import SavedTokenizer, TokenizerChoice
from shard_format import UsageError
from shard_format.images.families.family import Family, Model
from shard_format.images.families.maxtext import MaxTextFamily
from shard_format.images.families.table import FAMILIES
from shard_format.images.policy import ImagePolicy, Size
from shard_format.images.processors import load_processor, model_config
from shard_format.io import storage

_MAXTEXT = "maxtext:"
_TRIAL_SIZES = (Size(317, 203), Size(90, 701))
_OF_MAXTEXT = {model: kind for kind in FAMILIES if issubclass(kind, MaxTextFamily) for model in kind.models}


class NoImageProcessor(UsageError):
    pass


class ImageModel(NamedTuple):
    policy: ImagePolicy
    tokenizer: SavedTokenizer


class _Processor(NamedTuple):
    family: Family
    settings: str  # as a policy has them
    template: str | None  # which may differ from the tokenizer's


def image_model(recipe: BaseRecipe, fetcher: Fetcher) -> ImageModel:
    """Raises `UsageError` for a model that is not supported."""
    return fetcher.with_transformers(partial(_image_model, recipe, Fetcher(fetcher.token)))


def _image_model(recipe: BaseRecipe, fetcher: Fetcher) -> ImageModel:
    family, settings, template = _processor(recipe, fetcher)
    choice = recipe.select(TokenizerChoice, uses_templates=True, processors_template=template)
    tokenizer = SavedTokenizer.fetch(choice, fetcher)
    ids, known = tokenizer.marker_ids(), family.known_ids if isinstance(family, MaxTextFamily) else {}
    for token in (family.run_token, *family.other_tokens):
        if token not in ids or ids[token] != known.get(token, ids[token]):
            raise UsageError(
                f"The tokenizer {recipe.tokenizer} lacks {family.name}'s token {token}, or has it under another id. "
                "Give the model's own --tokenizer."
            )
    most = recipe.max_images_per_row or max(1, family.most_images(recipe.max_target_length))
    facts, token_id = json.dumps(asdict(family), sort_keys=True), family.feature_id or ids[family.run_token]
    return ImageModel(ImagePolicy(family.name, facts, settings, token_id, most), tokenizer)


def _processor(recipe: BaseRecipe, fetcher: Fetcher) -> _Processor:
    policy = recipe.image_policy or ""
    if not policy.startswith(_MAXTEXT):
        return _of_transformers(recipe, fetcher)
    kind = _OF_MAXTEXT.get(policy.removeprefix(_MAXTEXT))
    if kind is None:
        raise UsageError(f"--image-policy {policy} is not supported. The models are: {', '.join(_OF_MAXTEXT)}.")
    if recipe.image_args:
        raise UsageError("--image-args cannot be used with a MaxText policy, whose sizes are fixed. Leave it out.")
    return _Processor(kind(), "", kind.template)


def _of_transformers(recipe: BaseRecipe, fetcher: Fetcher) -> _Processor:
    be_quiet()
    name = recipe.tokenizer or ""
    read = partial(_model_file, recipe, fetcher)
    of_processor = _parsed(read, "processor_config.json")
    settings = of_processor.get("image_processor") or _parsed(read, "preprocessor_config.json")
    if not settings:
        raise NoImageProcessor(
            f"{name} has no image processor. Give --tokenizer the name or folder of a vision-language model, or give "
            "--image-policy maxtext:MODEL."
        )
    config = _parsed(read, "config.json")
    kind = _family(name, config.get("model_type"), of_processor.get("processor_class", settings.get("processor_class")))
    if kind.needs_config and not config:
        raise UsageError(f"{name} has no config.json, which says how {kind.name} attends to images. Copy it there.")
    stored = json.dumps(settings | recipe.image_args, sort_keys=True)
    try:
        processor = load_processor(stored, kind.image_processors, on_torchvision=False)
        if unknown := recipe.image_args.keys() - processor.valid_kwargs.__annotations__.keys():
            raise ValueError(f"it has no setting `{min(unknown)}`")
        family = kind.of(Model(processor, of_processor, model_config(config) if config else None))
        _try(family, processor)
    except UsageError:
        raise
    except Exception as error:  # transformers raises many unrelated types for a bad setting
        raise UsageError(f"The image processor of {name} cannot be used: {error}. See --image-args.") from None
    template = read("chat_template.jinja") or _parsed(read, "chat_template.json").get("chat_template")
    return _Processor(family, stored, template or of_processor.get("chat_template"))


def _family(name: str, model_type: str | None, processor: str | None) -> type[Family]:
    """One processor may serve several models, and one model several processors, so each that is named must fit."""
    kinds = [kind for kind in FAMILIES if kind.model_types]
    for kind in kinds:
        fits = model_type in (None, *kind.model_types) and processor in (None, *kind.processors)
        if fits and (model_type or processor):
            return kind
    raise UsageError(
        f"{name} ({model_type or processor or 'of no known type'}) is not a supported vision-language model. The "
        f"families are: {', '.join(kind.name for kind in kinds)}. For text alone, give --image-policy none."
    )


def _try(family: Family, processor: Any) -> None:
    """A setting or a version that changes the counts is found now, and not in training."""
    from shard_format.images.decoding import blank

    for size in _TRIAL_SIZES:
        found, expected = family.features_in(family.pixels(blank(size), processor)), sum(family.runs(size))
        if found != expected:
            raise ValueError(f"it gives {found} features for {size.width}x{size.height} pixels, and not {expected}")


def _parsed(read: Callable[[str], str | None], file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(read(file) or "{}"))
    except (ValueError, TypeError) as error:
        raise UsageError(f"The model's {file} is not a JSON object: {error}") from None


def _model_file(recipe: BaseRecipe, fetcher: Fetcher, file: str) -> str | None:
    """Reads a file from beside the tokenizer's own."""
    name = recipe.tokenizer or ""
    folder = storage.locate(name)
    if storage.is_file(folder):
        folder = folder.rpartition("/")[0]
    elif not storage.exists(folder):
        return fetcher.file(name, recipe.tokenizer_revision, file)
    return storage.read(f"{folder}/{file}").decode("utf-8-sig") if storage.is_file(f"{folder}/{file}") else None
