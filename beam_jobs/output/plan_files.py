"""A run's plan is a file under `runs/`. The workers, the commit, the progress bar and `clean` all read it."""

import io
import re
from collections.abc import Iterator

from beam_jobs.block import Unit
from shard_format.errors import MissingFile
from shard_format.io import storage, stored_json
from shard_format.io.stored_json import digest


def save_plan(root: str, run_id: str, base: int, units: list[Unit]) -> tuple[str, list[tuple[int, int]]]:
    """Writes a plan that adds to snapshot `base`. Returns its path, and the bytes that each unit takes there.

    It is named by its content: if the runner plans twice and files arrived between, the two cannot be confused.
    """
    path = f"{root}/runs/{run_id}-{base}-{digest([unit.key for unit in units])}.plan"
    with storage.draft(path) as local:
        with local.open("wb") as file:
            array = stored_json.ArrayWriter(file)
            places = [array.add(unit) for unit in units]
            array.finish()
        storage.publish(local, path)
    return path, places


def base_of(path: str) -> int:
    """Returns the snapshot that a plan was made against, or 0 if there was none."""
    return int(path.rsplit("-", 2)[1])


def run_of(path: str) -> str:
    """Returns the id of the run that a file under `runs/` belongs to."""
    return re.split("[-.]", path.rpartition("/")[2])[0]


def load_plan(path: str) -> Iterator[Unit]:
    return stored_json.decode_items(io.BytesIO(storage.read_dataset_file(path)), Unit)


def load_unit(path: str, place: tuple[int, int]) -> Unit:
    try:
        return stored_json.decode(storage.read_range(path, *place), Unit)
    except FileNotFoundError:
        raise MissingFile.at(path) from None


def plans_of_run(root: str, run_id: str) -> list[str]:
    """Returns the paths of the plans that a run has saved so far."""
    names = storage.sizes(f"{root}/runs")
    return [f"{root}/runs/{name}" for name in names if name.startswith(run_id) and name.endswith(".plan")]
