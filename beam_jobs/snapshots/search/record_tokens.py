"""A record's tokens, gathered from its segments. They are the same before packing and after."""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import lru_cache

import numpy as np
import xxhash

from beam_jobs.output.shard_files import read_rows
from shard_format.arithmetic import Array
from shard_format.rows.codec import decode_chunks
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import IMAGES, digests_in
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import TOKENS, Chunks
from shard_format.saved_tokenizer import TokenizerModel
from shard_format.snapshot import Snapshot

Content = tuple[int, str]  # a record's number of tokens, and their hash


@lru_cache(maxsize=1)
def shard_contents(split: Snapshot, *shards: int) -> tuple[list[bytes], Chunks]:
    """Returns the shards' rows and their segments. A removal looks into a shard and then edits it, with one read."""
    rows = [row for shard in shards for row in read_rows(split, shard)]
    return rows, decode_chunks(split.manifest.layout, rows)


class RecordTokens(list[Array]):
    """Each of its segments'. Images of one size have the same tokens, so only their hashes tell such records apart."""

    images: tuple[str, ...] = ()

    def apart(self) -> "RecordTokens":
        """Returns a copy that does not keep its whole shard in memory."""
        own = RecordTokens(part.copy() for part in self)
        own.images = self.images
        return own


def tokens_by_record(chunks: Chunks, among: Container[Place] | None = None) -> Iterator[tuple[Place, RecordTokens]]:
    """Yields each record with its segments' tokens, in the order of those."""
    places = places_in(chunks.segments)
    found = defaultdict(list)
    for number in np.argsort(chunks.segments["offset"], kind="stable").tolist():
        if among is None or places[number] in among:
            found[places[number]].append(number)
    tokens, starts, lengths = chunks.values[TOKENS], chunks.starts, chunks.segments["length"]
    for place in sorted(found):
        own = RecordTokens(tokens[starts[number] : starts[number] + lengths[number]] for number in found[place])
        if images := chunks.parts.get(IMAGES):
            own.images = tuple(
                each for listed in sorted(digests_in(images[at]) for at in found[place]) for each in listed
            )
        yield place, own


def images_among(parts: list[Array]) -> tuple[str, ...]:
    return parts.images if isinstance(parts, RecordTokens) else ()


def content_of(parts: list[Array], layout: Layout) -> Content:
    """Packing may cut a document anew, or reorder a chat's examples."""
    in_order = sorted(np.concatenate(text).astype("<u4").tobytes() for text in layout.row_kind.texts_in(parts))
    return sum(map(len, parts)), xxhash.xxh3_128_hexdigest(b"".join([*in_order, *map(str.encode, images_among(parts))]))


def decoded(parts: list[Array], model: TokenizerModel, *, bos_every_chunk: bool) -> str:
    first, *others = parts
    return model.decode(np.concatenate([first, *(each[1:] if bos_every_chunk else each for each in others)]).tolist())


def text_key(parts: list[Array], model: TokenizerModel, layout: Layout, *, bos_every_chunk: bool) -> int:
    """Hashes a record's text, whatever its case and spacing. Tokens are all that a dataset has of an old version."""
    texts = (decoded(each, model, bos_every_chunk=bos_every_chunk) for each in layout.row_kind.texts_in(parts))
    return key_of("".join(sorted("".join(text.casefold().split()) for text in texts)) + "".join(images_among(parts)))


def text_key_in(snapshot: Snapshot, parts: list[Array]) -> int:
    manifest = snapshot.manifest
    return text_key(parts, snapshot.model, manifest.layout, bos_every_chunk=manifest.row_setting("bos_every_chunk"))


def key_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
