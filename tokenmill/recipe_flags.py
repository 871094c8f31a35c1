"""A flag for each field of the recipe."""

import argparse
import os
import typing
from enum import Enum
from functools import cache
from typing import Any

from beam_jobs.recipe import Recipe
from beam_jobs.settings.fields import flag
from shard_format.rows.kinds import Task


def declare_recipe(parser: argparse.ArgumentParser, *, for_a_corpus: bool = False) -> None:
    """Adds the recipe's flags to a command, in their sections. Those of the other command are refused by the recipe."""
    for_rows = "" if for_a_corpus else " --tokenizer NAME --max-target-length N"
    parser.usage = f"%(prog)s [RECIPE.yaml] --input PATTERN --output DIR{for_rows} [...]"
    parser.epilog = "Flags override the recipe file. Beam's own options, such as --runner, are passed on."
    parser.set_defaults(rest=[])
    parser.add_argument("--hf-token", metavar="TOKEN", help="For gated models and datasets. Default: HF_TOKEN.")
    section = cache(parser.add_argument_group)
    for name in Recipe.model_fields:
        info, settings = Recipe.field_info(name), _flag_settings(name)
        is_own = Task.CORPUS in info["tasks"] and name != "task" if for_a_corpus else info["tasks"] != [Task.CORPUS]
        group = section(info["section"]) if is_own else parser
        settings["help"] = settings["help"] if is_own else argparse.SUPPRESS
        group.add_argument(flag(name), dest=name, default=argparse.SUPPRESS, **settings)


def _flag_settings(name: str) -> dict[str, Any]:
    """Returns how argparse should take and show one field. Values stay text: the recipe converts them."""
    field = Recipe.model_fields[name]
    kind = next(iter(typing.get_args(field.annotation)), field.annotation)  # `int` for `int | None`
    if kind is bool:
        return {"help": field.description, "action": argparse.BooleanOptionalAction}
    text = field.description
    if not field.is_required() and field.default:
        text = f"{text} Default: {field.default}."
    info = Recipe.field_info(name)
    if info["is_repeated"]:
        return {"help": f"{text} May be repeated.", "action": "append", "metavar": info["value"]}
    if info["value"]:
        return {"help": text, "metavar": info["value"]}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return {"help": text, "metavar": "|".join(kind)}
    last_word = name.rpartition("_")[2]
    return {"help": text, "metavar": "N" if kind is int else last_word.upper()}


def recipe_from(options: argparse.Namespace, **defaults: Any) -> tuple[Recipe, list[str]]:
    """Returns the recipe that the file and the flags give, and the arguments that are left for Beam."""
    if options.hf_token:  # the hub's clients look here, and it stays out of the job's options
        os.environ["HF_TOKEN"] = options.hf_token
    overrides = defaults | {name: value for name, value in vars(options).items() if name in Recipe.model_fields}
    rest = list(options.rest)
    expects_value = False  # a YAML file may be the value of one of Beam's options
    for place, argument in enumerate(rest):
        is_option = argument.startswith("-")
        if not is_option and not expects_value and argument.lower().endswith((".yaml", ".yml")):
            return Recipe.load(rest.pop(place), **overrides), rest
        expects_value = is_option and "=" not in argument
    return Recipe(**overrides), rest
