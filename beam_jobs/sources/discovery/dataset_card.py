"""The splits of a downloaded hub repository, as its README's `configs` give them."""

import re
from typing import Any, NamedTuple

import yaml
from fsspec.utils import glob_translate

from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.yaml_files import BoundedLoader
from shard_format.tally import Group, Tally

CARD = "README.md"
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?---\r?\n(.*?)\n---", re.DOTALL)


class CardFiles(NamedTuple):
    pattern: re.Pattern[str]  # of their names
    is_one_split: bool  # if not, the card gave only a config's files, and their names must tell


def files_of(folder: str, config: str | None, split: str | None, remarks: Tally) -> CardFiles | None:
    """Returns a split's files, or None if the card does not say. No split means all."""
    configs = _configs(folder)
    if config:
        names = [str(each.get("config_name")) for each in configs]
        if config not in names:
            raise UsageError(f"{folder} has no config `{config}`. Its card names: {', '.join(names) or 'none'}.")
        configs = [configs[names.index(config)]]
    defaults = [each for each in configs if each.get("default") or each.get("config_name") == "default"]
    globs = [pair for each in defaults or configs for pair in _globs(each)]
    if not globs:
        return None
    if len(defaults or configs) > 1:
        for each in configs:
            remarks.mark(Group.SEVERAL_CONFIGS, str(each.get("config_name")))
    chosen = [glob for name, glob in globs if name is None or split in (None, name)]
    if not chosen:
        splits = ", ".join(dict.fromkeys(str(name) for name, _ in globs))
        raise UsageError(f"{folder} has no split `{split}`. Give --split: {splits}.")
    pattern = re.compile("|".join(f"(?:{glob_translate(glob)})" for glob in chosen))
    return CardFiles(pattern, is_one_split=all(name for name, _ in globs))


def _configs(folder: str) -> list[dict[str, Any]]:
    """Returns the card's configs. A README that is no card has none."""
    found = _FRONT_MATTER.match(storage.read(f"{folder}/{CARD}"))
    try:
        card = yaml.load(found[1], BoundedLoader) if found else None
    except yaml.YAMLError:
        return []
    configs = card.get("configs") if isinstance(card, dict) else None
    return [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []


def _globs(config: dict[str, Any]) -> list[tuple[str | None, str]]:
    """Returns each pattern of a config, with its split if it has one."""
    start = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    globs = []
    for entry in _as_list(config.get("data_files") or (["**"] if start else [])):
        split, paths = (str(entry.get("split")), entry.get("path", [])) if isinstance(entry, dict) else (None, entry)
        for path in map(str, _as_list(paths)):
            globs.append((split, re.sub(r"\*\*(?=[^/])", "**/*", start + path.removeprefix("./"))))
    return globs


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
