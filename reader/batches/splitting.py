"""Delivers each stored row as several shorter ones, its *pieces*, which follow each other."""

from dataclasses import dataclass, replace

import numpy as np

from reader.ordering.order import Cursor
from shard_format.arithmetic import Array, ceil_div, places_in_runs, starts_of
from shard_format.rows.layout import NO_TOKEN, TOKENS, TRAINED, Rows


@dataclass(frozen=True)
class Split:
    """A row of 8 has the pieces from 0, 3 and 6 at length 3. If the length becomes 4 after the first, then 3 and 7."""

    stored_length: int
    length: int

    @property
    def pieces_of_a_row(self) -> int:
        return ceil_div(self.stored_length, self.length)

    def pieces_left(self, cursor: Cursor) -> int:
        """Counts those of the row that is being split."""
        return ceil_div(self.stored_length - cursor.resume_at, self.length) if cursor.resume_at else 0

    def advanced(self, cursor: Cursor, count: int) -> Cursor:
        """Returns the place that many pieces on."""
        past_this_row = count - self.pieces_left(cursor)
        if past_this_row < 0:
            return replace(cursor, resume_at=cursor.resume_at + count * self.length)
        after = cursor.advanced(ceil_div(past_this_row, self.pieces_of_a_row))
        return replace(after, resume_at=past_this_row % self.pieces_of_a_row * self.length)

    def next_pieces(self, cursor: Cursor, count: int) -> tuple[Cursor, Array, Array]:
        """Returns the place before the next pieces' rows, which of those rows each is in, and where it starts."""
        left = self.pieces_left(cursor)
        rows, numbers = np.divmod(np.arange(count) - left, self.pieces_of_a_row)
        starts = numbers * self.length
        if left:
            rows += 1
            rows[:left] = 0
            starts[:left] = cursor.resume_at + np.arange(min(left, count)) * self.length
        return before_unfinished_row(cursor), rows, starts


WHOLE_ROWS = Split(1, 1)


def before_unfinished_row(cursor: Cursor) -> Cursor:
    return replace(cursor, position=cursor.position - 1, resume_at=0) if cursor.resume_at else cursor


def cut_rows(rows: Rows, which: Array, starts: Array, length: int, pad_id: int) -> Rows:
    """Returns the pieces of these rows from these places.

    `a b E p q r` gives `a b E p` and `q r` at length 4. The segment `p` keeps `q` as its next token.
    """
    counts = rows.segment_counts[which]
    pieces = np.repeat(np.arange(len(which)), counts)  # from here on, for each segment of each piece's row
    numbers = np.repeat(starts_of(rows.segment_counts)[which], counts) + places_in_runs(counts)
    whole_starts = rows.segment_starts()[numbers]
    whole_stops = whole_starts + rows.segments["length"][numbers]
    firsts = np.maximum(whole_starts, starts[pieces])
    stops = np.minimum(whole_stops, starts[pieces] + length)
    is_inside = firsts < stops

    segments = rows.segments[numbers]
    segments["length"] = np.maximum(stops - firsts, 0)
    is_cut = is_inside & (stops < whole_stops)
    following = (which[pieces[is_cut]], stops[is_cut])
    is_target = rows.values[TRAINED][following] > 0 if TRAINED in rows.values else True
    segments["next"][is_cut] = np.where(is_target, rows.values[TOKENS][following].astype(np.uint32), NO_TOKEN)
    return Rows(
        values={
            name: _windows(each, which, starts, length, pad_id if name == TOKENS else 0)
            for name, each in rows.values.items()
        },
        lengths=np.clip(rows.lengths[which] - starts, 0, length),
        segment_counts=np.bincount(pieces[is_inside], minlength=len(which)),
        segments=segments[is_inside],
        completions=[],
    )


def _windows(values: Array, which: Array, starts: Array, length: int, fill: int) -> Array:
    lacking = int(starts.max(initial=0)) + length - values.shape[1]
    if lacking > 0:
        values = np.pad(values, [(0, 0), (0, lacking), *[(0, 0)] * (values.ndim - 2)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(values, length, axis=1)
    return np.moveaxis(windows[which, starts], -1, 1)
