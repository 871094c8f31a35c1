"""How many shards an order has in use at a time, which of them fit the cache, and which order would suit it better.

An order needs its present window and the next one, which is fetched meanwhile. A full shuffle needs every shard. A
source whose shards do not fit is read by row, at one or two requests and about 200 KB each.
"""

import warnings
from collections.abc import Iterable, Iterator

from reader.io.remote.cache import SMALLEST_CHARGE, size_text
from reader.io.remote.downloads import bytes_a_row
from reader.ordering.order import STRANDS_A_LANE, Window
from reader.settings import Settings
from reader.sources import Source
from shard_format.arithmetic import ceil_div

_SHARE_OF_THE_BUDGET = 0.9  # shards differ in size
_MOST_SHARDS_IN_A_FULL_SHUFFLE = 4096  # past this, hardly two rows of a batch share a download
_SLOW_START_BYTES = 4 << 30
_USUAL_WINDOW = 64
_USUAL_WINDOW_BYTES = 8 << 30


class SlowReadWarning(UserWarning):
    """The batches will be correct, but will come slowly. The message says why, and what to change."""


def _mean_shard_bytes(source: Source) -> int:
    """Estimates what one of a source's shards takes in the cache."""
    manifest = source.manifest
    return max(SMALLEST_CHARGE, bytes_a_row(source) * manifest.rows // manifest.shards)


def window_for(sources: Iterable[Source], window_bytes: int = _USUAL_WINDOW_BYTES) -> int:
    """Returns the largest window, up to 64, at which the sources' present windows together fit that many bytes."""
    return max(1, min(_USUAL_WINDOW, window_bytes // sum(map(_mean_shard_bytes, sources))))


def lanes_for(hosts: int, window: int) -> int | None:
    """Returns how many of the smallest lanes suit hosts that each have room for a window, or None if none fits.

    Together they mix at least that window's shards. With room, each host gets two, so that a run may double its hosts.
    With no room for one, a few hosts share a lane, and each reads its own strands of it.
    """
    if window < STRANDS_A_LANE:
        return hosts * window // STRANDS_A_LANE or None
    return hosts * min(window // STRANDS_A_LANE, max(2, ceil_div(window, hosts * STRANDS_A_LANE)))


def is_large(sources: list[Source]) -> bool:
    """Returns whether a full shuffle would need more of these sources at once than two of their usual windows."""
    return max(source.manifest.shards for source in sources) > 2 * window_for(sources)


def sources_to_cache(sources: list[Source], settings: Settings, budget: int) -> set[str]:
    """Returns the ids of those to read in whole shards, the smallest working sets first. Warns of what will be slow."""
    needs_all_at_once = settings.order.shards_in_a_window() is None
    needs = {source: _shards_in_use(source, settings) * _mean_shard_bytes(source) for source in sources}
    room = budget * _SHARE_OF_THE_BUDGET
    cached, by_row = [], []
    for source in sorted(sources, key=lambda source: needs[source]):
        is_too_scattered = needs_all_at_once and _shards_in_use(source, settings) > _MOST_SHARDS_IN_A_FULL_SHUFFLE
        if needs[source] <= room and not is_too_scattered:
            cached.append(source)
            room -= needs[source]
        else:
            by_row.append(source)

    cause = None
    download = sum(source.manifest.bytes for source in cached)
    if by_row:
        in_use = f"{sum(_shards_in_use(source, settings) for source in sources):,} shards"
        cause = (
            f"Reading {_names(by_row)} will be slow: each row costs a request or two. This order uses {in_use} "
            f"({size_text(sum(needs.values()))}) at a time, and the cache's budget is {size_text(budget)}."
        )
    elif needs_all_at_once and download > _SLOW_START_BYTES:
        cause = (
            f"The first batches of {_names(cached)} will be slow: a full shuffle needs all {size_text(download)} "
            "to be downloaded at the start."
        )
    if cause:
        warnings.warn(f"{cause} {_remedy(sources, settings, budget)}", SlowReadWarning, stacklevel=3)
    elif settings.order.lanes and settings.hosts >= 2 * settings.order.strands:
        warnings.warn(
            f"{settings.hosts:,} hosts are too many for lanes={settings.order.lanes}: between them they will download "
            f"the data at least {settings.hosts // settings.order.strands} times. In a new run, use shuffle(seed, "
            f"window={STRANDS_A_LANE}, lanes={settings.hosts}).",
            SlowReadWarning,
            stacklevel=3,
        )
    return {source.id for source in cached}


def as_many_as_fit(windows: list[Window], budget: int) -> Iterator[tuple[Source, int]]:
    """Yields the windows' shards in order, until they would fill the cache."""
    room = budget * _SHARE_OF_THE_BUDGET
    seen = set()  # the next epoch may start with the same shards
    for window in windows:
        shard_bytes = _mean_shard_bytes(window.source)
        for shard in window.shards():
            if (window.source, shard) not in seen:
                room -= shard_bytes
                if room < 0:
                    return
                seen.add((window.source, shard))
                yield window.source, shard


def _shards_in_use(source: Source, settings: Settings) -> int:
    """Counts this host's shards of the present window and of the next one, which is fetched meanwhile."""
    shards, order = source.manifest.shards, settings.order
    if not order.lanes:
        return min(shards, 2 * (order.shards_in_a_window() or shards))
    strands = max(map(len, settings.own_strands.values()))
    own_share = ceil_div(shards * strands, order.strands) + 1
    return min(shards, 2 * min(strands, own_share))


def _remedy(sources: list[Source], settings: Settings, budget: int) -> str:
    more_room = "a larger cache (TOKENMILL_CACHE_DIR and TOKENMILL_CACHE_BYTES)"
    window_bytes = budget // 4  # two windows, and as much again for the steps that span several
    if not settings.order.is_shuffled or window_bytes < sum(map(_mean_shard_bytes, sources)):
        return f"Give the reader {more_room}."
    window = window_for(sources, min(window_bytes, _USUAL_WINDOW_BYTES))
    if settings.hosts == 1:
        order = f"shuffle(seed, window={window})"
    else:
        lanes = lanes_for(settings.hosts, max(window, STRANDS_A_LANE))
        order = f"shuffle(seed, window={STRANDS_A_LANE}, lanes={lanes})"
        if window < STRANDS_A_LANE:  # no room for a lane
            needed = 4 * STRANDS_A_LANE * sum(map(_mean_shard_bytes, sources))
            order += f" with TOKENMILL_CACHE_BYTES={needed} ({size_text(needed)})"
    return f"In a new run, use {order}. To keep this order, use a local copy or {more_room}."


def _names(sources: list[Source]) -> str:
    return sources[0].name if len(sources) == 1 else f"{sources[0].name} and {len(sources) - 1} more"
