"""What a formatter or a stage depends on, as far as that can be known: modules, packages and data files.

It follows the import statements through the user's modules, whose comments, docstrings and layout do not count, and
takes the version of each installed package that those import. It notes the files that Python opens while the code is
imported or created, or runs on the first records.

It cannot see a module that is imported by a computed name, a package's own dependencies, or a file that is opened
later, by C code, or by the program's own import before `prepare()`. It leaves out hidden files and the system's.
"""

import ast
import glob
import hashlib
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from beam_jobs.job import OUR_PACKAGES
from beam_jobs.records.formatter import RecordFormatter, import_users_code, record_formatter, split_name
from beam_jobs.settings.base_recipe import BaseRecipe
from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.stored_json import digest

_SYSTEM_FOLDERS = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib/", "/usr/share/", "/var/run/")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

_Watched = tuple[str, bool]  # a job's first formatter or stage, and whether they are being loaded
_watched: ContextVar[_Watched | None] = ContextVar("the code that is running", default=None)
# These are kept for the process, as a module is imported only once.
_opened: dict[_Watched, set[str]] = defaultdict(set)
_imported_here: set[str] = set()

_distributions = cache(metadata.packages_distributions)


def source_digest(formatter: str) -> str | None:
    """Returns a hash of the text of the formatter's module, or None if it has none."""
    module = inspect.getmodule(import_users_code(formatter))
    try:
        return digest(inspect.getsource(module)) if module else None
    except (OSError, TypeError):
        return None


def own_module(formatter: str) -> str:
    """Returns the key of the formatter's own module among the dependencies."""
    return f"module {split_name(formatter)[0]}"


def dependencies(users_code: Sequence[str], named_files: tuple[str, ...]) -> dict[str, str]:
    """Returns a hash or a version for each thing that the code depends on, by a name that a message can show."""
    first, modules = users_code[0], [split_name(each)[0] for each in users_code]
    found = {name: value for module in modules for name, value in _imports_of(module)}
    folder = os.path.dirname(getattr(sys.modules.get(modules[0]), "__file__", None) or "")
    for path in filter(os.path.isfile, _opened[first, True] | _opened[first, False]):
        found[f"file {os.path.relpath(path, folder or None)}"] = _file_digest(path)
    # Which files a call opens depends on the records, but an import opens the same ones in every run.
    on_import = sorted(map(os.path.basename, filter(os.path.isfile, _opened[first, True])))
    if on_import or first in _imported_here:
        found["which files it reads on import"] = digest(on_import) if on_import else ""
    for pattern in named_files:
        found[f"file {pattern}"] = _pattern_digest(pattern)
    return dict(sorted(found.items()))


@contextmanager
def watching_files(users_code: Sequence[str], *, is_importing: bool) -> Iterator[None]:
    """Notes the files that this thread reads meanwhile as that code's. Those that C code opens go unseen."""
    first = next(iter(users_code), None)
    if first:
        _install_hook()
        if is_importing and split_name(first)[0] not in sys.modules:
            _imported_here.add(first)
            _opened[first, True].clear()
    token = _watched.set((first, is_importing) if first else None)
    try:
        yield
    finally:
        _watched.reset(token)


def watched_formatter(recipe: BaseRecipe) -> RecordFormatter | None:
    """Imports the formatter, and notes the files that it reads then and on each call."""
    names = [recipe.formatter] if recipe.formatter else []
    with watching_files(names, is_importing=True):
        format_record = record_formatter(recipe.formatter, recipe.formatter_args)
    return format_record and watching_files(names, is_importing=False)(format_record)


@cache
def _install_hook() -> None:
    def note(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and (watched := _watched.get()):
            path, _, flags = arguments
            is_read = isinstance(flags, int) and flags & os.O_ACCMODE == os.O_RDONLY
            if is_read and isinstance(path, str | os.PathLike) and _is_data(absolute := os.path.abspath(path)):
                _opened[watched].add(absolute)

    sys.addaudithook(note)


def _is_data(path: str) -> bool:
    """Leaves out code, libraries' and the system's files, and hidden ones, which are caches and credentials."""
    parts = path.removeprefix(os.getcwd() + "/").split("/")
    is_installed = path.startswith((f"{sys.base_prefix}/lib/", *_SYSTEM_FOLDERS)) or _LIBRARY_FOLDERS & set(parts)
    return not (is_installed or path.endswith((".py", ".pyc")) or any(part.startswith(".") for part in parts))


def _file_digest(path: str) -> str:
    if not storage.is_local(path):
        return hashlib.sha256(storage.read(path)).hexdigest()[:16]
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _pattern_digest(pattern: str) -> str:
    """Hashes a file, the files of a folder, or those that a local glob matches."""
    path = storage.locate(pattern)
    if storage.is_file(path):
        return _file_digest(path)
    if storage.is_folder(path):
        files = [f"{path}/{name}" for name in storage.listing(path)]
    else:
        files = list(filter(os.path.isfile, glob.glob(path, recursive=True)))
    if not files:
        raise UsageError(f"--formatter-files: no file matches {pattern}.")
    return digest([[os.path.basename(file), _file_digest(file)] for file in sorted(files)])


def _imports_of(first: str) -> Iterator[tuple[str, str]]:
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
        if package != own_package and _LIBRARY_FOLDERS & set(Path(spec.origin).parts):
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
