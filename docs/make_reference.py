"""Writes docs/reference/ from the code's own help texts and docstrings. `make docs` runs it."""

import argparse
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import griffe

from beam_jobs import Recipe
from shard_format.rows.kinds import Task
from tokenmill.cli import COMMANDS, new_parsers

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/reference"
NOTICE = "<!-- `make docs` writes this page from the code. Edit the code, not the page. -->"
PACKAGES = ("reader", "beam_jobs", "shard_format")
BUILT_BY_USERS = ("GrainPipelineBuilder", "Recipe", "Dropped")
OPAQUE = ("Job", "BatchDataset", "SFTTrainer", "DPOTrainer")  # users only pass them on, or know them as TRL's
ONLY_METHODS = {"Recipe": ("load",), "Trainer": ("train", "reader"), "Document": ("text", "turns", "drop")}
OTHER_NAMES = {
    "reader.pytorch.dataset": ["TorchDataset"],
    "reader.pytorch.trainers": ["Trainer", "SFTTrainer", "DPOTrainer"],
    "reader.tracing": ["trace_state"],
    "reader.maxtext_adapter": ["install", "create_data_iterator"],
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):$", re.MULTILINE)


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "The examples read the files that `python examples/sample_data.py` writes. The exit status is 0 for success, "
        "1 for bad data or a failed job, and 2 for bad usage."
    )
    yield " · ".join(f"[{name}](#{name})" for name in [*COMMANDS, "settings"])
    _, parsers = new_parsers(COMMANDS)
    for name, module in COMMANDS.items():
        yield f"## {name}"
        yield module.__doc__ or ""
        yield f"```sh\n{module.EXAMPLE}```"
        actions = [action for action in parsers[name]._actions if action.dest != "help"]
        if Recipe.model_fields.keys() <= {action.dest for action in actions}:
            yield _flag_table([action for action in actions if action.dest not in Recipe.model_fields])
            yield "It also takes a recipe file, and each of the [settings](#settings)."
        else:
            yield _flag_table(actions)
        if parsers[name].epilog:
            yield " ".join(parsers[name].epilog.split())
    yield from _settings(parsers["prepare"], parsers["curate"])


def _settings(*parsers: argparse.ArgumentParser) -> Iterator[str]:
    yield "## Settings"
    yield (
        "Each is a flag of `prepare`, `preview` and `curate`, and with underscores a key of a [recipe](../recipes.md) "
        "and an argument of `Recipe`. A switch is turned off as in `--no-add-eos`. `curate` has the task `corpus`."
    )
    sections: dict[str, list[argparse.Action]] = {}
    shown = {action.dest: action for each in parsers for action in each._actions if action.help != argparse.SUPPRESS}
    for action in shown.values():
        if action.dest in Recipe.model_fields:
            sections.setdefault(Recipe.field_info(action.dest)["section"], []).append(action)
    for title, actions in sections.items():
        yield f"### {title.capitalize()}"
        yield _flag_table(actions, _help_with_tasks)


def _help(action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{_spelling(action)} has no help.")
    return action.help


def _help_with_tasks(action: argparse.Action) -> str:
    tasks = Recipe.field_info(action.dest)["tasks"]
    if tasks == list(Task):
        return _help(action)
    if set(Task) - set(tasks) == {Task.CORPUS}:
        return f"{_help(action)} Not for a corpus."
    return f"{_help(action)} Only for {', '.join(tasks)}."


def _flag_table(actions: list[argparse.Action], meaning: Callable[[argparse.Action], str] = _help) -> str:
    rows = [(f"`{_spelling(action)}`", meaning(action)) for action in actions]
    return _table(("Flag", "Meaning"), rows)


def _spelling(action: argparse.Action) -> str:
    words = list(action.option_strings[:1])
    if action.choices:
        words.append("|".join(action.choices))
    elif action.nargs != 0:
        words.append(str(action.metavar or action.dest.upper()))
    return " ".join(words)


def python_page() -> Iterator[str]:
    """Reads the source without running it, so PyTorch need not be installed."""
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    for package in PACKAGES:
        loader.load(package)
    yield "# Python"
    for path in (*PACKAGES, *OTHER_NAMES):
        module = loader.modules_collection[path]
        members = [module[name] for name in OTHER_NAMES.get(path) or module.exports]
        yield f"## {path}"
        yield _doc(module).split("\n")[0]
        yield from _members(members, "###")


def _members(members: list[Any], heading: str) -> Iterator[str]:
    """Those that need only a line share a table. Each of the others gets a section."""
    brief = [each for each in members if not _methods(each) and not _SECTION.search(_doc(each))]
    if brief:
        yield _table(("Name", "Meaning"), [(_call(each), _on_one_line(_doc(each))) for each in brief])
    for member in members:
        if member not in brief:
            yield f"{heading} {member.name}"
            if not member.is_class or member.name in BUILT_BY_USERS or not _methods(member):
                yield _call(member)
            yield from _paragraphs(member)
            yield from _members(_methods(member), f"{heading}#")


def _paragraphs(member: Any) -> Iterator[str]:
    """Renders a Google-style docstring. griffe's parser would take the text before any colon for a type."""
    prose, *sections = _SECTION.split(_doc(member))
    yield prose.strip()
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(text).strip()
        if title.startswith("Example"):
            yield f"```python\n{body}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", body))
            verb = "Raises " if title == "Raises" else ""
            yield "\n".join(f"- {verb}`{name}`: {_on_one_line(meaning)}" for name, _, meaning in entries)
        else:
            yield f"{title}: {_on_one_line(body)}"


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _methods(member: Any) -> list[Any]:
    """Returns a class's public methods and properties that are documented."""
    if not member.is_class or member.name in OPAQUE:
        return []
    if member.name in ONLY_METHODS:
        return [member[name] for name in ONLY_METHODS[member.name]]
    return [each for name, each in member.all_members.items() if not name.startswith("_") and each.docstring]


def _call(member: Any) -> str:
    if member.name == "Recipe":
        return "`Recipe(**settings)`, with the [settings](commands.md#settings) of `prepare`"
    if member.is_attribute or member.name in OPAQUE or not member.parameters:
        return f"`{member.name}`"
    words = []
    for parameter in member.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        if parameter.name not in ("self", "cls"):
            words.append(_parameter(parameter, member.modules_collection))
    return f"`{member.name}({', '.join(words)})`"


def _parameter(parameter: griffe.Parameter, modules: griffe.ModulesCollection) -> str:
    if parameter.kind is griffe.ParameterKind.var_positional:
        return f"*{parameter.name}"
    if parameter.kind is griffe.ParameterKind.var_keyword:
        return f"**{parameter.name}"
    if parameter.default is None:
        return parameter.name
    if isinstance(parameter.default, griffe.ExprAttribute):  # such as `ReadLimits.prefetch`
        return f"{parameter.name}={modules[parameter.default.canonical_path].value}"
    return f"{parameter.name}={parameter.default}"


def _doc(member: Any) -> str:
    if not member.docstring:
        raise ValueError(f"{member.path} has no docstring.")
    return member.docstring.value


def _table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, ("---", "---"), *rows]]
    return "\n".join(f"| {line} |" for line in lines)


def pages() -> dict[Path, str]:
    paragraphs = {"commands.md": commands_page(), "python.md": python_page()}
    return {FOLDER / name: "\n\n".join([NOTICE, *each]) + "\n" for name, each in paragraphs.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
