"""Loads a model's own image processor. transformers is imported on first use."""

import json
from importlib.util import find_spec
from typing import Any

from shard_format.errors import UsageError

_CLASS = "image_processor_type"


def class_name(configuration: dict[str, Any]) -> str:
    """Returns the name with no word for a back end."""
    return str(configuration.get(_CLASS)).removesuffix("Fast").removesuffix("Pil")


def load_processor(configuration: str, allowed: tuple[str, ...], *, on_torchvision: bool) -> Any:
    """Takes Pillow's back end unless torchvision's is asked for and installed. A dataset can name no other class."""
    settings = json.loads(configuration)
    name = class_name(settings)
    if name not in allowed:
        raise UsageError(
            f"The image processor {name} is not supported for this model. Use one of: {', '.join(allowed)}."
        )
    try:
        import transformers
    except ImportError:
        raise UsageError("Images need transformers. Install tokenmill with its `images` extra.") from None
    kind = getattr(transformers, name if on_torchvision and find_spec("torchvision") else f"{name}Pil")
    return kind.from_dict({key: value for key, value in settings.items() if key not in (_CLASS, "processor_class")})


def model_config(configuration: dict[str, Any]) -> Any:
    """Returns a `config.json` with its defaults filled in."""
    import transformers

    return transformers.CONFIG_MAPPING[configuration["model_type"]].from_dict(dict(configuration))
