"""`@compiled` turns a function into machine code with numba, which is imported only when the first one is called.

So installing needs no compiler, a cluster's workers get the loops with the rest of the source, and a job with no
curation never loads numba. Machine code is cached in `NUMBA_CACHE_DIR` if that is set, or in `__pycache__`, or else in
`~/.cache/tokenmill/compiled`.

This is the one module that uses numba's private interfaces, to give it another cache. Its own does not notice a change
in another file, fails where no folder can be written, numbers its files so that two processes can mix them up, and
loads the whole compiler to read one, which takes three times as long as all the rest.
"""

import importlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, update_wrapper
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

Function = TypeVar("Function", bound=Callable[..., Any])

_CHECKSUM_BYTES = 16
_MEMBERS = ("_fields", "_field_defaults", "__members__")  # of a named tuple or an enum


def compiled(function: Function) -> Function:
    """Its globals are constants, and no index is checked. A call from another compiled function is inlined."""
    return cast(Function, _Kernel(function))


class _Kernel:
    def __init__(self, function: Any) -> None:
        self.py_func = function  # numba's name for it
        update_wrapper(self, function)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._for_python(*arguments, **named)

    @cached_property
    def _for_python(self) -> Any:
        dispatcher = self._dispatcher(nogil=True)
        dispatcher._cache = _Cache(self.py_func)
        dispatcher._compilation_chain_init_hook = lambda: None  # it would import every package that extends numba
        return dispatcher

    @cached_property
    def _for_kernels(self) -> Any:
        return self._dispatcher(forceinline=True, no_cpython_wrapper=True)

    @property
    def _numba_type_(self) -> Any:
        return self._for_kernels._numba_type_

    def _dispatcher(self, **options: Any) -> Any:
        import numba

        return cast(Any, numba).njit(no_cfunc_wrapper=True, **options)(self.py_func)


class _Cache:
    """A file for each function, its arguments' types and the machine. It starts with a checksum of source and code."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        from numba.core.compiler import CompileResult
        from numba.core.runtime import rtsys

        for path in self._paths(signature, context):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == self._checksum(signature, code):
                rtsys.initialize(context)  # these two define symbols that machine code may need
                importlib.import_module("numba.cpython.hashing")
                return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        from numba.core.serialize import dumps

        if result.library.has_dynamic_globals:  # addresses in this process, as of a large array
            return
        code = dumps(result._reduce())
        for path in self._paths(signature, result.target_context):
            if _try_to_write(path, self._checksum(signature, code) + code):
                return

    def _checksum(self, signature: Any, code: bytes) -> bytes:
        source = _all_that_decides((self._function, signature), (), set())
        return xxhash.xxh3_128_digest(b"".join([Path(__file__).read_bytes(), *source, code]))

    def _paths(self, signature: Any, context: Any) -> list[Path]:
        file = Path(self._function.__code__.co_filename)
        versions = [sys.version, *(sys.modules[name].__version__ for name in ("numba", "llvmlite", "numpy"))]
        switches = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
        key = repr([self._function.__module__, signature, context.codegen().magic_tuple(), versions, switches])
        name = f"{file.stem}.{self._function.__name__}.{xxhash.xxh3_64_hexdigest(key.encode())}.nbc"
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            return [Path(chosen, name)]
        users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tokenmill", "compiled")
        return [folder / name for folder in (file.parent / "__pycache__", users) if folder.is_absolute()]


def _all_that_decides(value: Any, attributes: tuple[str, ...], seen: set[object]) -> Iterator[bytes]:
    """Describes a function with every function and constant that it names, in whichever file."""
    if isinstance(value, _Kernel):
        value = value.py_func
    if isinstance(value, FunctionType | ModuleType):
        yield value.__name__.encode()
        if (value, attributes) in seen:
            return
        seen.add((value, attributes))
    parts: list[Any] = []
    if isinstance(value, FunctionType):
        attributes = _names_in(value.__code__)
        parts = [value.__code__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        parts += [value.__globals__.get(name) for name in attributes]
    elif isinstance(value, ModuleType):
        is_a_library = value.__name__.partition(".")[0] in ("numba", "numpy")  # known by its version
        parts = [] if is_a_library else [vars(value).get(name) for name in attributes]
    elif isinstance(value, CodeType):
        yield value.co_code + repr(value.co_names).encode()
        parts = list(value.co_consts)
    elif isinstance(value, type):
        yield repr([value, *(getattr(value, name, None) for name in _MEMBERS)]).encode()
    elif isinstance(value, np.ndarray):
        yield repr([value.dtype, value.shape]).encode() + value.tobytes()
    elif isinstance(value, tuple):
        parts = [type(value), len(value), *value]
    elif isinstance(value, sys.modules["numba"].types.Type):  # an argument's, which may be a named tuple
        parts = [value.key]
    else:
        yield repr([type(value), value]).encode()
    for part in parts:
        yield from _all_that_decides(part, attributes, seen)


def _names_in(code: CodeType) -> tuple[str, ...]:
    return sum((_names_in(each) for each in code.co_consts if isinstance(each, CodeType)), code.co_names)


def _try_to_write(path: Path, content: bytes) -> bool:
    """Any reader finds a whole file or none."""
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(content)
        unfinished.replace(path)
    except OSError:
        with suppress(OSError):
            unfinished.unlink()
        return False
    return True
