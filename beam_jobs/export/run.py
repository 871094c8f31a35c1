"""Runs an export on Beam, into a hidden folder beside its output, and moves it into place once it is whole.

A local folder appears in one step. In a bucket, and for Megatron's pair, the files are moved one by one, and the one
that marks a whole export comes last: `_SUCCESS`, the `.idx` or `dataset_info.json`.
"""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from beam_jobs.export.megatron import Megatron
from beam_jobs.export.parquet import Parquet
from beam_jobs.export.target import TRAIN, Counts, Target
from beam_jobs.export.tfds import Tfds
from beam_jobs.runners.choice import open_runner
from shard_format import DataError, UsageError
from shard_format.io import storage, stored_json
from shard_format.snapshot import Snapshot

TARGETS: dict[str, type[Target]] = {"tfds": Tfds, "megatron": Megatron, "parquet": Parquet}
_BYTES_WORTH_A_PROCESS = 32 << 20
_COUNTS_FILE = "counts.json"
_MOVES_FILE = "moves.json"


def export(
    snapshot: Snapshot,
    to: str,
    output: str,
    beam_args: Sequence[str] = (),
    workers: int | None = None,
    *,
    trains_tool_results: bool = False,
) -> tuple[Target, Counts]:
    """Writes the export, whole or not at all. Returns its target, and the examples in each of its parts."""
    snapshot.refuse_if_a_corpus()
    kind = TARGETS[to]
    if not kind.is_a_folder:  # it is the prefix of a pair of files, and a folder gets one inside it
        is_a_folder = output.endswith("/") or storage.is_folder(storage.locate(output))
        output = f"{output.rstrip('/')}/{TRAIN}" if is_a_folder else output.removesuffix(".bin").removesuffix(".idx")
    output = storage.locate(output)
    if kind.is_a_folder and storage.is_local(output):
        output = os.path.realpath(output)
    if not snapshot.manifest.tokens:
        raise UsageError(f"{snapshot.root} has no tokens to export.")
    folder, _, name = output.rpartition("/")
    if folder.endswith(":/") or (storage.is_local(output) and os.path.ismount(output)):
        raise UsageError(f"An export is made beside its --output and then moved. Choose a folder inside {output}.")
    unfinished = f"{folder}/.{name}.unfinished"
    target = kind(snapshot, output, f"{unfinished}/{uuid.uuid4().hex[:12]}", trains_tool_results)
    useful_workers = min(snapshot.manifest.shards, 1 + snapshot.manifest.bytes // _BYTES_WORTH_A_PROCESS)
    with open_runner(beam_args, workers, useful_workers) as runner:
        from beam_jobs.export.transform import export_shards
        from beam_jobs.runners.waiting import run_to_its_end

        pipeline = runner.new_pipeline()
        _take_back(unfinished)  # an export that was killed. One that is under way will fail.
        target.check()
        try:
            export_shards(pipeline, target, f"{target.staging}/{_COUNTS_FILE}")
            run_to_its_end(pipeline)
            counts = _read_counts(target)
            _publish(target, target.finish(counts), unfinished)
        finally:
            with suppress(OSError):
                storage.remove_folder(target.staging)
                if storage.is_local(unfinished):
                    os.rmdir(unfinished)
    return target, counts


def _read_counts(target: Target) -> Counts:
    try:
        return stored_json.decode(storage.read(f"{target.staging}/{_COUNTS_FILE}"), dict[str, list[int]])
    except FileNotFoundError:
        raise DataError(
            f"The workers left nothing in {target.staging}. Give an --output that they share with this machine."
        ) from None


def _publish(target: Target, places: dict[str, str], unfinished: str) -> None:
    """A local folder appears in one step. Otherwise each file does, and the one that marks the export comes last."""
    staged = storage.listing(target.staging).keys()
    if lost := places.keys() - staged:
        raise DataError(f"{target.staging}/{min(lost)} is gone. Is another export to {target.output} under way?")
    if target.is_a_folder and storage.is_local(target.output):
        for name in staged - places.keys():
            storage.remove(f"{target.staging}/{name}")
        os.rename(target.staging, target.output)
        return
    parent = unfinished.rpartition("/")[0]
    moves = [place.removeprefix(f"{parent}/") for place in places.values()]
    storage.write(f"{unfinished}/{_MOVES_FILE}", stored_json.encode(moves))
    *others, last = [(f"{target.staging}/{name}", place) for name, place in places.items()]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda move: storage.move(*move), others))
    storage.move(*last)
    storage.remove(f"{unfinished}/{_MOVES_FILE}")


def _take_back(unfinished: str) -> None:
    """Deletes what an unfinished export left. Outside its hidden folder, that is only the files that it had listed."""
    parent = unfinished.rpartition("/")[0]
    with suppress(FileNotFoundError):
        moves = stored_json.decode(storage.read(f"{unfinished}/{_MOVES_FILE}"), list[str])
        places = [f"{parent}/{name}" for name in moves if ".." not in name.split("/")]
        if places and not storage.exists(places[-1]):
            for place in places:
                storage.remove(place)
    storage.remove_folder(unfinished)
