"""The modules and packages that a formatter or a stage imports, found from its source with nothing run."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from beam_jobs.job import OUR_PACKAGES
from shard_format.io.stored_json import digest

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

_distributions = cache(metadata.packages_distributions)


def imports_of(first: str) -> Iterator[tuple[str, str]]:
    """Follows the import statements from a module, through the user's own code and as far as installed packages."""
    own_package = first.partition(".")[0]
    waiting = list(_with_parents(first))
    seen = set()
    while waiting:
        name = waiting.pop()
        package = name.partition(".")[0]
        is_ignored = package != own_package and package in (*sys.stdlib_module_names, *OUR_PACKAGES)
        if name in seen or is_ignored:
            continue
        seen.add(name)
        spec = _spec_of(name)
        if spec is None or not spec.origin:  # a function that is imported from a module, or a namespace
            continue
        if package != own_package and LIBRARY_FOLDERS & set(Path(spec.origin).parts):
            yield from ((f"package {each}", metadata.version(each)) for each in _distributions().get(package, ()))
        elif spec.origin.endswith(".py"):
            with suppress(SyntaxError, OSError):  # then it is not being imported either
                tree = _without_docstrings(ast.parse(Path(spec.origin).read_bytes()))
                is_empty_parent = first.startswith(f"{name}.") and not tree.body
                if not is_empty_parent:
                    yield f"module {name}", digest(ast.unparse(tree))  # so comments and layout do not count
                waiting += [each for named in _imported_names(tree, spec.parent) for each in _with_parents(named)]


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _spec_of(name: str) -> ModuleSpec | None:
    """Finds a module, and imports nothing."""
    if name == "__main__":
        return ModuleSpec(name, None, origin=getattr(sys.modules[name], "__file__", None))
    parent_name = name.rpartition(".")[0]
    with suppress(ImportError, ValueError, KeyError):
        if not parent_name:
            return find_spec(name)
        parent = _spec_of(parent_name)
        if parent and parent.submodule_search_locations:
            return PathFinder.find_spec(name, list(parent.submodule_search_locations))
    return None


def _imported_names(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree
