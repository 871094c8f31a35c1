"""The Jinja environment that chat templates run in: sandboxed, with the filters and globals that transformers gives."""

import datetime
import json
from typing import Any

import jinja2
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = {
    LoopContext: {"first", "last", "index", "index0", "length"},
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith"},
    dict: {"get", "items"},
}


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, today: datetime.date) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters.update(tojson=_to_json)
        self.globals.update(raise_exception=_raise, strftime_now=today.strftime, documents=None)
        self.globals.update(dict=_DictMaker(), namespace=_Namespace)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answers the common, harmless lookups at once. The sandbox's checks cost more than the rest of a render."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _DictMaker:
    """Stands for `dict`. With the class itself, a template could change its input by `dict.update(message, ...)`."""

    def __call__(self, /, *arguments: Any, **items: Any) -> dict[Any, Any]:
        return dict(*arguments, **items)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    """Refuses a private name. Jinja and Python call some of those, such as `__html__`, outside the sandbox."""

    def __init__(self, /, *arguments: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
