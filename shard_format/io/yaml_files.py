"""Recipes and run files are YAML, in which no key may be given twice."""

import os
from typing import Any

import yaml

from shard_format.errors import UsageError

_DEEPEST = 64
_MOST_VALUES = 1_000_000  # with each alias spelled out


class BoundedLoader(yaml.SafeLoader):
    """Refuses what would overflow the stack, or fill the memory of whatever walks through it."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._values = 0
        self._values_in: dict[int, int] = {}  # by node

    def compose_node(self, parent: Any, index: Any) -> Any:
        before = self._values
        is_an_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _DEEPEST:
            raise yaml.YAMLError(f"it is nested over {_DEEPEST} levels deep, which is the limit.")
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._values_in.get(id(node), _MOST_VALUES) if is_an_alias else 1
        self._values_in[id(node)] = self._values - before
        if self._values > _MOST_VALUES:
            raise yaml.YAMLError(f"it has over {_MOST_VALUES:,} values with its aliases, which is the limit.")
        return node


class _StrictLoader(BoundedLoader):
    """Refuses a key that is given twice. PyYAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                problem = f"`{key.value}` is given twice. Give it once, with a list for several inputs."
                raise yaml.MarkedYAMLError(problem=f"line {key.start_mark.line + 1}: {problem}")
            seen.add(name)
        return super().construct_mapping(node, deep)


def parse_yaml(content: str | bytes) -> Any:
    return yaml.load(content, _StrictLoader)


def load_mapping(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """Reads a file of settings, local or remote. A key may have `-` for `_`."""
    from shard_format.io import storage  # not at the top: --help needs this module, and not fsspec

    try:
        settings = parse_yaml(storage.read(storage.locate(path))) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the {what} {path}:", *str(error).splitlines()) from None
    if not isinstance(settings, dict):
        raise UsageError(f"The {what} {path} must be a YAML mapping of settings to values.")
    return {str(key).replace("-", "_"): value for key, value in settings.items()}
