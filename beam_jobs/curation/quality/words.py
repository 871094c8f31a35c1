"""Cuts a text into words and marks, nearly as spaCy does: the quality rules' thresholds were set with that.

`"It's (well-known)..."` gives `It`, `'s`, `(`, `well`, `-`, `known`, `)` and `...`.

Outside English, a script with no spaces is cut into pieces as long as its words are on average. The two characters at
a place decide whether it is cut, so a repeated passage is cut alike. Counts and repeats then hold, with no dictionary.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import ONE, CharacterTable, category
from shard_format.arithmetic import Array

# A character's kind. Those from _STICKY on are marks.
SPACE, _SYLLABLE, _UNSPACED, _LETTER, _DIGIT, _STICKY, _DASH, _JOINER, _APOSTROPHE, _LOOSE, DOT, STOP = range(12)
_HAS_A_LETTER = _LETTER & ~_DIGIT  # a bit that only its kind has

_ENGLISH_STOPS = "!?。！？؟।‼⁇⁈⁉"
STOPS = _ENGLISH_STOPS + "．｡۔॥։።፧။។៕།༎᙮᠃᱾꯫߹܀܁܂꓿"  # with the dot, they end a sentence
SYLLABLES = (
    "\u3005-\u30ff\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"  # Han, kana, Hangul
)
UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
WORDS_A_SYLLABLE, WORDS_AN_UNSPACED = 0.6, 0.22
_LONGEST_PIECE = 12
_TIBETAN_SYLLABLE_END = "་"
_KINDS = {
    **dict.fromkeys("@\\|^+`", _STICKY),  # these stay in their word
    **dict.fromkeys("-/~", _DASH),  # these are cut out only from between words
    **dict.fromkeys(":<>=,–—", _JOINER),  # these are cut from between words, and from a word's ends
    **dict.fromkeys("'’", _APOSTROPHE),
    **dict.fromkeys(_ENGLISH_STOPS, STOP),
    ".": DOT,
}
_KINDS_OUTSIDE_ENGLISH = {**dict.fromkeys("\u200b፡", SPACE), **dict.fromkeys(STOPS, STOP), "-": _STICKY}
_NEWLINE, _BLANK, _HYPHEN, _COLON, _SLASH, _HASH, _CURLY, ELLIPSIS = map(ord, "\n -:/#{…")
SEED, FACTOR = np.uint64(0x243F6A8885A308D3), np.uint64(0x9E3779B97F4A7C15)


def _kind(code: int, *, is_english: bool) -> int:
    character = chr(code)
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "C": _STICKY}
    kind = SPACE if character.isspace() else _KINDS.get(character, by_category.get(category(code)[0], _LOOSE))
    if is_english:
        return kind
    if kind == _LETTER or character == _TIBETAN_SYLLABLE_END:
        return _SYLLABLE if _is_in(character, SYLLABLES) else _UNSPACED if _is_in(character, UNSPACED) else kind
    return _KINDS_OUTSIDE_ENGLISH.get(character, kind)


def _is_in(character: str, ranges: str) -> bool:
    return any(first <= character <= last for first, last in zip(ranges[::3], ranges[2::3], strict=True))


KINDS_IN_ENGLISH, KINDS = (CharacterTable(partial(_kind, is_english=each), np.uint8) for each in (True, False))


def hash_of(word: str) -> int:
    """Returns what `split` gives for it."""
    found = int(SEED)
    for character in word:
        found = (found ^ ord(character)) * int(FACTOR) % (1 << 64)
    return found


class Counts(NamedTuple):
    all_words: int  # with the marks
    words: int  # that have a letter or a digit
    characters: int  # in those
    with_letters: int
    hash_marks: int
    ellipses: int
    curly_brackets: int
    inner_stops: int  # ends of sentences before a line's last word
    newlines: int


@compiled
def split(codes: Array, kinds: Array, hashes: Array, ends: Array, newlines: Array) -> Counts:
    """Takes a text with a newline on each side, which are not counted.

    Writes each word's hash, the characters in all the words before each, and the place of each newline.
    """
    count = lines = total = np.uint64(0)
    words = characters = with_letters = hash_marks = ellipses = curly_brackets = inner_stops = dots = 0
    place, last, follows_a_stop = ONE, np.uint64(len(codes) - 1), False
    run_start = run_stop = address_stop = np.uint64(0)  # of the last run of marks, and of the last web address
    ends[0] = 0
    while place < last:
        if kinds[place] == SPACE:
            if codes[place] == _NEWLINE:
                newlines[lines], lines, follows_a_stop = place, lines + ONE, False
            place += ONE
            continue
        start, own, content = place, SEED, 0
        if kinds[place] < _LETTER:
            content = _HAS_A_LETTER
            while place == start or not _is_cut_before(codes, kinds, place, place - start):
                own, place = (own ^ np.uint64(codes[place])) * FACTOR, place + ONE
        while kinds[start] >= _LETTER:
            while np.uint8(kinds[place] - _LETTER) <= _DIGIT - _LETTER:
                own, content = (own ^ np.uint64(codes[place])) * FACTOR, content | kinds[place]
                place += ONE
            kind, code = kinds[place], codes[place]
            if kind < _LETTER:
                break
            if place >= run_stop:
                run_start = run_stop = place
                while kinds[run_stop] >= _STICKY:
                    run_stop += ONE
            if code == _COLON and codes[place + ONE] == _SLASH and place >= address_stop:
                address_stop = place
                while kinds[address_stop] >= _LETTER:
                    address_stop += ONE
            before, after, is_single = kinds[run_start - ONE], kinds[run_stop], run_stop - run_start == ONE
            can_go_on = (kind == DOT) | (code == _HYPHEN)  # as in ... and --
            goes_on, is_continued = can_go_on & (code == codes[place - ONE]), can_go_on & (code == codes[place + ONE])
            is_cut, starts_a_suffix = kind > _DASH, False
            if (before >= _LETTER) & (after >= _LETTER):
                is_in_a_range = code == _HYPHEN and before == _DIGIT
                parts_words = _DASH <= kind <= _JOINER and is_single and (after == _LETTER or is_in_a_range)
                is_cut = (parts_words or goes_on or is_continued) and place >= address_stop
                starts_a_suffix = is_single and kind == _APOSTROPHE
            if (is_cut | starts_a_suffix) & (not goes_on) & (place > start):
                break
            dots = (dots % 3 * goes_on + 1) * (kind == DOT)
            hash_marks, curly_brackets = hash_marks + (code == _HASH), curly_brackets + (code == _CURLY)
            ellipses += (dots == 3) | (code == ELLIPSIS)
            own, place = (own ^ np.uint64(code)) * FACTOR, place + ONE
            if is_cut & (not is_continued):
                break
        length, is_a_word = place - start, content != 0
        total += length
        hashes[count], ends[count + ONE], count = own, total, count + ONE
        words, characters = words + is_a_word, characters + is_a_word * int(np.int64(length))
        with_letters += content & _HAS_A_LETTER != 0
        inner_stops += follows_a_stop & is_a_word
        follows_a_stop = (follows_a_stop | (kinds[start] >= DOT) & (length == ONE)) & (not is_a_word)
        place += np.uint64(codes[place] == _BLANK)
    newlines[lines] = last
    all_words, all_newlines = int(np.int64(count)), int(np.int64(lines))
    return Counts(
        all_words, words, characters, with_letters, hash_marks, ellipses, curly_brackets, inner_stops, all_newlines
    )


@compiled
def _is_cut_before(codes: Array, kinds: Array, place: np.uint64, length: np.uint64) -> bool:
    if kinds[place] != kinds[place - ONE] or length == _LONGEST_PIECE:
        return True
    pair = ((np.uint64(codes[place - ONE]) << np.uint64(21) | np.uint64(codes[place])) ^ SEED) * FACTOR
    lot = stirred(pair) >> np.uint64(56)
    return bool(lot < 256 * (WORDS_A_SYLLABLE if kinds[place] == _SYLLABLE else WORDS_AN_UNSPACED))


@compiled
def stirred(number: np.uint64) -> np.uint64:
    return (number ^ number >> np.uint64(32)) * FACTOR
