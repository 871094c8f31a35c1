"""The file beside a shard that holds its images: each once, as it came, end to end in the order of the rows.

It needs no index or checksum of its own. The rows have each image's place and hash, and the index has the shard's.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from shard_format.errors import REPAIR_REMEDY, DatasetError, MissingFile, StorageError
from shard_format.io import storage
from shard_format.rows.codec import decode_payloads, with_parts
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import IMAGES, Images, StoredImage, digest_of

SUFFIX = ".images"
_BYTES_AT_ONCE = 16 << 20
_AT_ONCE = 8  # as their source may be remote

ImageSource = Callable[[StoredImage], bytes]


def images_path(shard_path: str) -> str:
    return shard_path.rpartition(".")[0] + SUFFIX


def images_in(layout: Layout, rows: Sequence[bytes]) -> list[StoredImage]:
    """Returns the distinct images of some rows, in order."""
    by_segment = Images(layout).values_of(decode_payloads(layout, rows)[IMAGES])
    return list({image.digest: image for images in by_segment for image in images}.values())


def placed(layout: Layout, rows: Sequence[bytes]) -> list[bytes]:
    """Returns a shard's rows with the places that their images have in its file."""
    payload, offsets, end = Images(layout), {}, 0
    for image in images_in(layout, rows):
        offsets[image.digest] = end
        end += image.bytes

    def with_offsets(parts: list[bytes]) -> Iterable[bytes]:
        for images in payload.values_of(parts):
            yield payload.part_of([image._replace(offset=offsets[image.digest]) for image in images])

    return [with_parts(layout, row, IMAGES, with_offsets) for row in rows]


def write_images(shard_path: str, images: Sequence[StoredImage], source: ImageSource) -> None:
    if storage.is_local(shard_path):  # then the images most likely are too, and threads would only contend
        return storage.write_stream(images_path(shard_path), map(source, images))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        groups = (pool.map(source, images[start : start + _AT_ONCE]) for start in range(0, len(images), _AT_ONCE))
        storage.write_stream(images_path(shard_path), chain.from_iterable(groups))


def read_image(shard_path: str, image: StoredImage, timeout: float | None = None) -> bytes:
    """Fetches one image, in one request, and checks its hash."""
    path = images_path(shard_path)
    damaged = DatasetError(f"{path} is damaged: the image at byte {image.offset:,} has changed. {REPAIR_REMEDY}")
    try:
        content = storage.read_range(path, image.offset, image.offset + image.bytes, timeout)
    except FileNotFoundError:
        raise MissingFile.at(path) from None
    except StorageError:
        if storage.is_local(path):  # it is cut short
            raise damaged from None
        raise
    if digest_of(content) != image.digest:
        raise damaged
    return content


def read_in_order(path: str, images: Sequence[StoredImage]) -> Iterator[tuple[StoredImage, bytes]]:
    """Takes all that a file holds, and yields each with its bytes, unchecked. One request fetches many."""
    start, data = 0, b""
    for image in images:
        if image.offset + image.bytes > start + len(data):
            start, end = image.offset, images[-1].offset + images[-1].bytes
            data = storage.read_range(path, start, min(end, start + max(image.bytes, _BYTES_AT_ONCE)))
        yield image, data[image.offset - start : image.offset - start + image.bytes]
