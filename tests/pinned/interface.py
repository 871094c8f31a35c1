"""Describes the public names and the command line as flat sets of facts. A later release may only add to them."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import io
import json
from contextlib import redirect_stdout
from unittest import mock

from beam_jobs import Recipe
from tests.fixtures import ROOT
from tokenmill.cli import COMMANDS, main

PACKAGES = ("beam_jobs", "reader", "shard_format")
OURS = (*PACKAGES, "tokenmill")
JSON_COMMANDS = {
    "inspect": [],
    "inspect --row": ["--row=0"],
    "trace": ["--step=0", "--batch-size=2"],
    "dropped": ["--reason=near"],
    "find": ["--id=p0"],
}


def facts_about_name(name):
    module, _, attribute = name.partition(":")
    return facts_about(getattr(importlib.import_module(module), attribute))


def facts_about(value):
    if isinstance(value, enum.EnumType):
        return [f"member {member.name} = {member.value}" for member in value]
    if inspect.isfunction(value):
        return _parameters("call", value)
    if not inspect.isclass(value):
        return [f"is {value!r}"] if isinstance(value, str | int) else []
    facts = [f"is a {base.__name__}" for base in value.__mro__ if not base.__name__.startswith("_")]
    if dataclasses.is_dataclass(value):
        facts += [f"has {field.name}" for field in dataclasses.fields(value) if not field.name.startswith("_")]
    for owner in (base for base in value.__mro__ if base.__module__.startswith(OURS)):
        for name in vars(owner):
            if not name.startswith("_"):
                facts.append(f"has {name}")
            if name == "__init__" or (
                not name.startswith("_") and callable(getattr(value, name)) and inspect.isroutine(getattr(value, name))
            ):
                facts += _parameters(name, getattr(value, name))
    return sorted(set(facts))


def _parameters(name, function):
    """A new parameter with a default adds a fact. Any other change removes one."""
    parameters = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")]
    required = [p.name for p in parameters if p.default is p.empty]
    facts = [f"{name} requires {required}"]
    for place, parameter in enumerate(parameters):
        where = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        facts.append(f"{name} takes {parameter.name}{default} {where}")
    return facts


def recipe_keys():
    return [f"{name} = {field.default!r}" for name, field in Recipe.model_fields.items()]


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main(list(COMMANDS))  # only a command that is named declares its flags
        except SystemExit:
            parser = parse.call_args.args[0]
    (commands,) = (action.choices for action in parser._actions if action.dest == "command")
    facts = [f"tokenmill {flag}" for action in parser._actions for flag in action.option_strings]
    for name, command in commands.items():
        facts.append(f"{name} requires {[a.option_strings or a.dest for a in command._actions if a.required]}")
        for action in command._actions:
            for flag in action.option_strings or [action.dest]:
                facts.append(f"{name} {flag} takes {action.nargs} values, and defaults to {action.default}")
                facts += [f"{name} {flag} accepts {choice}" for choice in action.choices or ()]
    return facts


def printed_keys(name):
    """Returns the keys and types of what a command prints with `--json`, on a stored dataset."""
    dataset = ROOT / "tests/golden/writer-2/datasets/curated"
    with redirect_stdout(io.StringIO()) as output:
        main([name.split()[0], str(dataset), "--json", *JSON_COMMANDS[name]])
    shown = json.loads(output.getvalue())
    return [f"{key}: {type(value).__name__}" for key, value in (shown[0] if isinstance(shown, list) else shown).items()]
