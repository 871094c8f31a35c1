"""Finds and reads the reader's state that a command is given."""

import json
import re
import sys
from typing import Any

from shard_format import UsageError
from shard_format.io import storage
from tokenmill.terminal import printable

_STATE_NAME = re.compile(r"(process_0(-of-\d+)?|tokenmill_reader)\.json")


def load_state(path: str) -> Any:
    try:
        return json.loads(storage.read(_state_file(storage.locate(path))))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the state {path}: {error}") from None


def _state_file(path: str) -> str:
    """Returns a file itself, or the reader's state in a checkpoint's folder. Of several steps', it takes the last."""
    if not storage.is_folder(path):
        return path
    names = [name for name in storage.listing(path) if _STATE_NAME.fullmatch(name.rpartition("/")[2])]
    if not names:
        raise ValueError("the folder holds no process_0.json or tokenmill_reader.json")
    name = max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name.rpartition("/")[0])])
    print(printable(f"The state is {path}/{name}."), file=sys.stderr)
    return f"{path}/{name}"
