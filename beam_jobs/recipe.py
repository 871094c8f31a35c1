"""The recipe as users give it: the job's own settings, and those that each stage declares."""

import os
from collections.abc import Iterator
from typing import Any, Self

from pydantic import create_model

from beam_jobs.curation.stages import STAGES
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import flag
from shard_format.io.yaml_files import load_mapping

_FIELDS: dict[str, Any] = {name: (each.annotation, each) for kind in STAGES for name, each in kind.model_fields.items()}
_WithStages: Any = create_model("_WithStages", __base__=BaseRecipe, **_FIELDS)


class Recipe(_WithStages):
    """The settings of one job. An unknown key, a bad value or an impossible combination raises `UsageError`.

    Args:
        **settings: The flags of `tokenmill prepare`, with underscores.

    Example:
        recipe = Recipe(input="data/web", output="out/web", tokenizer="openai-community/gpt2", max_target_length=512)
    """

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a YAML recipe.

        Args:
            path: The file, local or remote.
            **overrides: Settings that take the place of the file's.

        Example:
            recipe = Recipe.load("recipe.yaml", max_target_length=4096)
        """
        return cls(**load_mapping(path, "recipe") | overrides)

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        given = self.model_dump(exclude_defaults=True)
        for kind in STAGES:
            names = list(kind.model_fields)
            if given.keys().isdisjoint(names[: kind.switches]):
                yield from (f"{flag(name)} needs {flag(names[0])}." for name in names if name in given)
        if not self.formatter and not self.stage:
            tracking = ("formatter_files", "accept_formatter")
            yield from (f"{flag(name)} needs --formatter or --stage." for name in tracking if name in given)
