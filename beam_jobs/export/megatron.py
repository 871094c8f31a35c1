"""Exports a pretraining dataset as Megatron's `.bin` and `.idx`, with one sequence for each whole document.

One worker joins the parts. S3 takes a file in at most 10,000 parts, so past 560 GiB those grow, by 111 MB for each TB
of the file, and that worker holds a few copies of one.
"""

from collections.abc import Iterator

import numpy as np

from beam_jobs.export.target import SPLIT_NAMES, TRAIN, Counts, Part, Target, parts_of
from shard_format import UsageError, megatron
from shard_format.arithmetic import Array, starts_of
from shard_format.io import storage
from shard_format.io.storage_limits import refuse_if_too_large
from shard_format.rows.examples import Unpacked
from shard_format.snapshot import Snapshot
from shard_format.tally import Count

_UINT16, _INT32 = 8, 4
_EDGES_AT_ONCE = 1 << 20
_INDEX_BYTES_A_DOCUMENT = 20


class Megatron(Target):
    """`output` is the prefix of the pair."""

    example_name = "documents"
    is_a_folder = False

    def check(self) -> None:
        self.refuse_unless_only_ids("Megatron's format")
        if cut := sum(split.manifest.counts[Count.TOKENS_CUT] for split in self.snapshot.splits()):
            raise UsageError(
                f"{self.snapshot.root} was truncated and lacks {cut:,} tokens, so its documents are not whole. "
                "Prepare it without --use-truncation."
            )
        for path in (self._prefix(split) + suffix for split in SPLIT_NAMES for suffix in (".idx", ".bin")):
            if storage.exists(path):
                raise UsageError(f"{path} exists. Choose another --output, or delete the old export.")
        for name, split in zip(SPLIT_NAMES, self.snapshot.splits(), strict=False):
            refuse_if_too_large(f"{self._prefix(name)}.bin", split.manifest.tokens * self._token_bytes)

    def write(self, part: Part, split: Snapshot, unpacked: Unpacked) -> int:
        documents = unpacked.documents(split.manifest).chunks
        tokens = documents.values[split.manifest.layout.columns[0].name]
        storage.write(
            self._part_path(part, "tokens"), tokens.astype(megatron.DTYPES[self._dtype_code], copy=False).tobytes()
        )
        storage.write(self._part_path(part, "lengths"), documents.segments["length"].astype("<i4").tobytes())
        return len(documents.segments)

    def join(self, counts: Counts) -> None:
        for split, own in counts.items():
            parts = parts_of({split: own})
            tokens = (storage.read(self._part_path(part, "tokens")) for part in parts)
            token_count, count = self.snapshot.splits()[SPLIT_NAMES.index(split)].manifest.tokens, sum(own)
            path = f"{self.staging}/{split}"
            storage.write_stream(f"{path}.bin", tokens, token_count * self._token_bytes)
            storage.write_stream(f"{path}.idx", self._index(parts, count), count * _INDEX_BYTES_A_DOCUMENT)

    def finish(self, counts: Counts) -> dict[str, str]:
        return {split + end: self._prefix(split) + end for end in (".bin", ".idx") for split in reversed(counts)}

    def advice(self) -> list[str]:
        manifest = self.snapshot.manifest
        lines = [f"For Megatron: --data-path {self.output}"]
        if manifest.holdout and manifest.holdout.tokens:
            lines.append(f"The held-out documents are in {self._prefix(SPLIT_NAMES[1])}.bin.")
        if without_eos := manifest.counts[Count.EXAMPLES_WITHOUT_EOS]:
            lines.append(f"{without_eos:,} documents have no EOS, which Megatron needs to tell them apart in a row.")
        return [*lines, *self.kept_columns_left_out()]

    @property
    def _dtype_code(self) -> int:
        return _UINT16 if self.snapshot.manifest.layout.columns[0].width == 2 else _INT32

    @property
    def _token_bytes(self) -> int:
        return np.dtype(megatron.DTYPES[self._dtype_code]).itemsize

    def _prefix(self, split: str) -> str:
        """The holdout of `train` is `validation`, and that of `web` is `web-validation`."""
        folder, _, name = self.output.rpartition("/")
        if name == TRAIN:
            return f"{folder}/{split}"
        return self.output if split == TRAIN else f"{self.output}-{split}"

    def _part_path(self, part: Part, kind: str) -> str:
        return f"{self.staging}/{part.split}-{part.numbered}.{kind}"

    def _index(self, parts: list[Part], count: int) -> Iterator[bytes]:
        """Yields the index a little at a time, as memory may not hold it."""

        def lengths() -> Iterator[Array]:
            return (np.frombuffer(storage.read(self._part_path(part, "lengths")), "<i4") for part in parts)

        yield megatron.Header(megatron.MAGIC, megatron.VERSION, self._dtype_code, count, count + 1).pack()
        yield from (each.tobytes() for each in lengths())
        tokens_before = 0
        for each in lengths():
            yield ((tokens_before + starts_of(each)) * self._token_bytes).astype("<i8").tobytes()
            tokens_before += int(each.sum(dtype=np.int64))
        for start in range(0, count + 1, _EDGES_AT_ONCE):
            yield np.arange(start, min(start + _EDGES_AT_ONCE, count + 1), dtype="<i8").tobytes()
