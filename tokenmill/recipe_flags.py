"""A flag for each field of the recipe."""

import argparse
import os
import typing
from enum import Enum
from typing import Any

from beam_jobs.recipe import Recipe, about, flag


def declare_recipe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE.yaml] --input PATTERN --output DIR --tokenizer NAME --max-target-length N [...]"
    parser.epilog = "Flags override the recipe file. Beam's own options, such as --runner, are passed on."
    parser.set_defaults(rest=[])
    parser.add_argument("--hf-token", metavar="TOKEN", help="For gated models and datasets. Default: HF_TOKEN.")
    sections: dict[str, Any] = {}
    for name, field in Recipe.model_fields.items():
        title = about(name)["section"]
        section = sections.get(title) or sections.setdefault(title, parser.add_argument_group(title))
        kind = next(iter(typing.get_args(field.annotation)), field.annotation)
        settings: dict[str, Any] = {"metavar": "N" if kind is int else name.rpartition("_")[2].upper()}
        if kind is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, type) and issubclass(kind, Enum):
            settings = {"metavar": "|".join(kind)}
        elif name == "input":
            settings = {"action": "append", "metavar": "PATTERN"}
        shown = not field.is_required() and field.default and kind is not bool
        text = f"{field.description}{f' Default: {field.default}.' if shown else ''}"
        section.add_argument(flag(name), dest=name, default=argparse.SUPPRESS, help=text, **settings)


def recipe_from(options: argparse.Namespace, **defaults: Any) -> tuple[Recipe, list[str]]:
    """The recipe, and the arguments that are left for Beam."""
    if options.hf_token:  # the hub's clients look here, and it stays out of the job's options
        os.environ["HF_TOKEN"] = options.hf_token
    overrides = defaults | {name: value for name, value in vars(options).items() if name in Recipe.model_fields}
    rest = list(options.rest)
    for number, argument in enumerate(rest):
        is_a_value = number > 0 and rest[number - 1].startswith("-") and "=" not in rest[number - 1]
        if not argument.startswith("-") and not is_a_value and argument.lower().endswith((".yaml", ".yml")):
            return Recipe.load(rest.pop(number), **overrides), rest
    return Recipe(**overrides), rest
