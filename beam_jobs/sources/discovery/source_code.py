"""Tells a folder of source code from a folder of data that has some scripts, and which of its files are documents."""

import re
from collections.abc import Callable

from beam_jobs.settings.choices import Format
from beam_jobs.sources.discovery.file_names import (
    TRAIN,
    format_of,
    is_about_the_data,
    is_bookkeeping,
    is_code_or_picture,
    is_markup,
    split_of,
)
from shard_format import UsageError

_PROGRAMS = re.compile(
    r"py[ix]?|[cm]?[jt]s|[jt]sx|java|kts?|scala|groovy|clj[sc]?|[ch](pp|xx|\+\+)?|cc|hh|cuh?|cs|fsx?|vb|go|rs|zig|nim|d"
    r"|rb|php|p[lm]|swift|mm?|dart|(ba|z)?sh|ps1|bat|lua|jl|r|hs|mli?|erl|exs?|elm|lisp|el|scm|rkt|lean|f(90|95)?|asm"
    r"|s?v|vhdl?|sol|tf|vue|svelte"
)
# These are documents in a project, but do not make one: a folder of web pages is no source code.
_BESIDE_PROGRAMS = re.compile(
    r".*\.(md|rst|adoc|tex|html?|s?css|less|sql|proto|graphql|ya?ml|toml|cfg|ini|cmake|mk|bzl|gradle|jinja2?|j2)"
    r"|(.*/)?(makefile|dockerfile|cmakelists\.txt)",
    re.DOTALL,
)
_NOT_ITS_OWN = re.compile(r"(.*/)?(node_modules|site-packages)/.*|.*\.min\.(js|css)|(.*/)?pnpm-lock\.yaml", re.DOTALL)
_NO_CORPUS = re.compile(  # what a project has, and nobody would train on
    r"(.*/)?((tests|testdata|fixtures|__tests__)/.*|(package(-lock)?|composer|[tj]sconfig[\w.]*)\.json)"
    r"|.*\.(so[\d.]*|dll|exe|jar|wasm|[ot]tf|woff2?|ico|pdf|mp[34]|map)",
    re.DOTALL,
)
_SMALLEST_UNKNOWN_DATA = 4096
_FEW_SCRIPTS, _MANY_SCRIPTS = 3, 10
_MARKUP_FOR_EACH_PROGRAM = 10  # with more, it is a manual


def is_program(name: str) -> bool:
    stem, _, extension = name.rpartition("/")[2].lower().rpartition(".")
    return bool(stem) and _PROGRAMS.fullmatch(extension) is not None


def is_document(name: str) -> bool:
    """Returns whether a file of a project is one. Its data, pictures and copies of others' packages are not."""
    return (is_program(name) or bool(_BESIDE_PROGRAMS.fullmatch(name.lower()))) and not _NOT_ITS_OWN.fullmatch(name)


def is_a_project(folder: str, names: list[str], size_of: Callable[[str], int]) -> bool:
    """A project's programs outnumber and outweigh its data. Raises `UsageError` where that is not clear."""
    names = [name for name in names if not is_bookkeeping(name) and not _NOT_ITS_OWN.fullmatch(name)]
    programs = list(filter(is_program, names))
    if len(programs) * _MARKUP_FOR_EACH_PROGRAM <= sum(map(is_markup, names)):
        return False
    stems = {name.rpartition(".")[0] for name in programs}  # `corpus.cs` beside `corpus.en` is Czech
    data = [
        name
        for name in filter(_may_be_data, names)
        if format_of(name) or name.rpartition(".")[0] in stems or size_of(name) >= _SMALLEST_UNKNOWN_DATA
    ]
    if not data:
        return True
    if len(programs) < _MANY_SCRIPTS and any(map(_is_surely_data, data)):
        return False
    outnumber, outweigh = len(programs) > len(data), sum(map(size_of, programs)) > sum(map(size_of, data))
    are_few = len(programs) <= _FEW_SCRIPTS
    is_doubtful = are_few or any(format_of(name) and split_of(name) == TRAIN for name in data)
    if outnumber == outweigh and not (outnumber and is_doubtful):
        return outnumber
    if are_few and outnumber != outweigh:
        return False
    raise UsageError(
        f"{folder} has source code, such as {programs[0]}, and data, such as {max(data, key=size_of)}. For the code, "
        "give --format code. For the data, give a glob that names it, after unpacking any archive."
    )


def _may_be_data(name: str) -> bool:
    is_known = is_document(name) or is_code_or_picture(name) or is_about_the_data(name)
    return not is_known and not _NO_CORPUS.fullmatch(name.lower())


def _is_surely_data(name: str) -> bool:
    """A project may have JSON and text of its own."""
    return format_of(name) is not None and (not name.lower().endswith((".json", ".txt")) or split_of(name) is not None)


def format_of_file(name: str, given: Format | None) -> Format | None:
    """Returns the format of a file that was asked for by name, which may be a program."""
    return format_of(name, given) or (Format.CODE if is_program(name) else None)
