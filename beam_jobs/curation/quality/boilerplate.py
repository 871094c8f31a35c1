"""The lines that `c4` removes from a page.

A *menu* is a run of more than `max_menu_lines` items with no prose between them. An *item* has under five words, and
ends in no stop, comma or semicolon: `Home | News | Contact` is three. A line of up to nine words goes only from among
items, where those are at least half the lines. These stay:

- Headings, a title that stands out at a menu's end, and Markdown tables.
- Hard-wrapped prose. Articles keep over 99% when they are wrapped at 40 to 72 columns.
- Most verse, lines of code with a call or an assignment, and dialogue in the form `Ann: yes`.
- A list of up to 30 items after a sentence that ends in a colon, or of up to 12 beside an amount such as `2 eggs`.

A *notice* has under 50 words. It asks for JavaScript, or it names cookies or a policy and either is a link or speaks as
a site does. So an article's sentence that quotes such words goes too.

The rule `fineweb` instead removes the lines of under three words, and any that names JavaScript or a policy. `original`
also removes each line that ends no sentence. All three remove citation marks, and a line with a word of over 1,000
characters.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse, groupby

from beam_jobs.curation.quality.rules import LineRule
from beam_jobs.curation.quality.words import STOPS, SYLLABLES, UNSPACED, WORDS_A_SYLLABLE, WORDS_AN_UNSPACED
from beam_jobs.curation.signs import count_signs

MAX_MENU_LINES = 3  # a longer run of items is a menu
_CHARACTERS_OF_A_PART = 1 << 18  # a longer text is cut between lines, to bound the memory
_LONGEST_WORD = 1000
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")

_SIGNS_OF_NOTICES = ("vasc", "okie", "rms ", "vacy")

_C4_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)]")
_C4_ENDS, _C4_FEWEST_WORDS = tuple(".?!\"'"), 3

# A number is one only between a clause's end and a space, so not in `row[0]`, `f(a,[1])`, `{1:[2]}` or `x.[1] = 2`.
_CITATION = re.compile(
    r"""\[(?: citation\ needed] | edit](?=[ \t\r]*$)
    | (?<=[。，]\[) \d{1,3}] (?:\[\d{1,3}])*
    | (?: (?<=[^\W\d_]{2}[.,;:!?]\[) | (?<=[\d)"”%][.,]\[) | (?<=[.,!?]["”]\[) | (?<=”\[) )
      \d{1,3}] (?:\[\d{1,3}])* (?=$|\s(?![-=+*<)\]}])) )""",
    re.VERBOSE | re.MULTILINE,
)
_ASKS_FOR_JAVASCRIPT = re.compile(
    r"\b(?:requires?|not support) javascript(?! (?!(?:to|for|in|and|or)\b)\w)"  # and not `JavaScript modules`
    r"|(?:\b(?:enable|activate|turn on)|\b(?:a[ckt]tiv|h?abilit)(?:[aei]|e[rz]|ar|are|ieren)"
    r"|启用|啟用|включите)(?: sie| el| le| o)? ?javascript"
    r"|javascript(?: \w+){0,4} (?:(?:en|dis)abled|required|turned o(?:n|ff)"
    r"|(?:de|dés|des)?a[ckt]tiv(?:iert|ieren|é|ado)|отключ[её]н)\b|javascript ?[をが][有無]効"
)
_SPEAKS_AS_A_SITE = re.compile(
    r"\b(?:(?:we|this (?:web)?site)(?: \w+)? uses? cookies|our (?:\w+ ){0,4}(?:terms|privacy|cookie|use of)"
    r"|(?:you|i)(?: \w+){0,3} (?:agree|accept|consent)|by (?:continuing|using|clicking|signing|submitting)"
    r"|(?:read|learn) more|rights reserved)|©"
)
_ENDS, _COLONS, _CLOSING = tuple(".,;，；،" + STOPS), (":", "："), "\"'”’»“)）」』*_ "
_BETWEEN_ITEMS = re.compile(r"\s[|·•»›>/]\s|｜")
_SYLLABLE, _UNSPACED = re.compile(f"[{SYLLABLES}]"), re.compile(f"[{UNSPACED}]")
_WORDS_OF_A_PHRASE, WORDS_OF_PROSE, _WORDS_OF_A_NOTICE = 5, 10, 50
_LONGEST_BRIEF = 60  # characters
_MOST_ITEMS = 1000  # of a menu on one line
_LONGEST_LIST, _LONGEST_RECIPE = 30, 12  # items
_NARROWEST_WRAP, _FEWEST_WRAPPED = 25, 3  # characters and words in a line of prose that runs on into the next
_AMOUNT = re.compile(r"[\s*•-]*[\d¼½¾][\d¼½¾/.,-]* ?[a-zà-ÿа-я](?!.*(?: ago| read|omments?|iews|ikes|hares)$)")
# A call, an index, an assignment or a brace, but not `Item(s)` or `News(12)`. The class comes first for speed.
_CODE = re.compile(r"[(\[={}](?:(?<=\w[(\[])(?!s\)|\d+\)$)|(?<=[ \w+*-]=)[ =]|(?<=[{}])$)")
_NO_ITEM = re.compile(r"\d|\w+: \S|(?:import|from|return|#include) |[a-z].*:$")  # a figure, a speaker's turn, or code


def without_boilerplate(texts: Sequence[str], rule: LineRule, max_menu_lines: float | None) -> list[str]:
    found = []
    for text, counts in zip(texts, count_signs(texts, _SIGNS_OF_NOTICES)[0].tolist(), strict=True):
        if len(text) <= _CHARACTERS_OF_A_PART:
            found.append(_cleaned(text, any(counts), rule, max_menu_lines))
        else:
            found.append("\n".join(filter(None, (_cleaned(part, True, rule, max_menu_lines) for part in _parts(text)))))
    return found


def _parts(text: str) -> Iterator[str]:
    start = 0
    while (stop := text.find("\n", start + _CHARACTERS_OF_A_PART, len(text) - 1)) >= 0:
        yield text[start:stop]
        start = stop + 1
    yield text[start:]


def _cleaned(text: str, has_notices: bool, rule: LineRule, max_menu_lines: float | None) -> str:
    if rule is not LineRule.MENUS:
        return "\n".join(_as_by_c4(text, has_notices, needs_an_end=rule is LineRule.ORIGINAL)).strip()
    cited = _CITATION.sub("", text) if "[" in text else text
    lines = cited.split("\n")
    kept = list(filterfalse(_is_a_notice, lines)) if has_notices else lines
    kept = list(filterfalse(_has_a_long_word, kept)) if max(map(len, lines)) > _LONGEST_WORD else kept
    kept = kept if max_menu_lines is None else _without_menus(kept, max_menu_lines)
    return cited if len(kept) == len(lines) else re.sub(r"\n\s*\n", "\n\n", "\n".join(kept)).strip("\r\n")


def lorem_ipsums(texts: Sequence[str]) -> list[int]:
    counts = count_signs(texts, ["psum"])[0][:, 0].tolist()
    return [text.lower().count("lorem ipsum") if count else 0 for text, count in zip(texts, counts, strict=True)]


def _as_by_c4(text: str, has_notices: bool, *, needs_an_end: bool) -> Iterator[str]:
    for whole in map(str.strip, text.splitlines()):
        line = _C4_CITATION.sub("", whole) if "[" in whole else whole
        if _has_a_long_word(whole) or _words_in(whole, _C4_FEWEST_WORDS) < _C4_FEWEST_WORDS:
            continue
        if needs_an_end and (not line.endswith(_C4_ENDS + tuple(STOPS)) or line.endswith("...")):
            continue
        if not (has_notices and any(map(line.lower().__contains__, ("javascript", *_POLICIES)))):
            yield line


def _has_a_long_word(line: str) -> bool:
    if len(line) <= _LONGEST_WORD:
        return False
    starts = range(0, len(line) - _LONGEST_WORD // 2 + 1, _LONGEST_WORD // 2)  # a long word covers one such half
    if all(line.find(" ", start, start + _LONGEST_WORD // 2) >= 0 for start in starts):
        return False
    return any(len(word) > _LONGEST_WORD and _words_in(word, 2) < 2 for word in line.split())


def _is_a_notice(line: str) -> bool:
    """It names its subject, and also speaks as a site does to its reader, or is a link: short, and no sentence."""
    lowered = line.lower()
    is_like_one = "javascript" in lowered and bool(_ASKS_FOR_JAVASCRIPT.search(lowered))
    if not is_like_one and any(map(lowered.__contains__, _POLICIES)):
        is_a_link = line.lstrip()[0].isupper() and _items_in(line, "")
        is_like_one = bool(is_a_link or _SPEAKS_AS_A_SITE.search(lowered))
    return is_like_one and _words_in(line, _WORDS_OF_A_NOTICE) < _WORDS_OF_A_NOTICE


def _without_menus(lines: list[str], max_menu_lines: float) -> list[str]:
    """A menu is a run of items between lines of prose, unless it is a list."""
    counts = list(map(_items_in, lines, [*lines[1:], ""]))
    if sum(filter(None, counts)) <= max_menu_lines:
        return lines
    kept: list[str] = []
    done = 0
    for is_prose, group in groupby(counts, lambda count: count is None):
        items = [count or 0 for count in group]
        run, done = lines[done : done + len(items)], done + len(items)
        is_kept = is_prose or sum(items) <= max_menu_lines or _is_a_list(run, sum(items), kept[-1] if kept else "")
        kept += run if is_kept else _left_of(run, items, precedes_prose=done < len(lines))
    return kept


def _is_a_list(run: list[str], items: int, before: str) -> bool:
    """A sentence that ends in a colon leads into it, or it has an amount, as ingredients do."""
    if before.rstrip().endswith(_COLONS):
        return items <= _LONGEST_LIST
    return items <= _LONGEST_RECIPE and any(map(_AMOUNT.match, run))


def _left_of(run: list[str], items: list[int], *, precedes_prose: bool) -> list[str]:
    """Its last item may be the title of what follows."""
    places = [place for place, count in enumerate(items) if count]
    first, last = places[0], places[-1]
    if 2 * len(places) < sum(1 for line in run[first:last] if line.strip()):  # verse, a dialogue or a table
        return run
    stands_out = run[last].startswith("#") or len(run[last]) * len(places) > 2 * sum(len(run[each]) for each in places)
    return run[:first] + run[last if precedes_prose and stands_out and items[last] == 1 else last + 1 :]


def _items_in(line: str, following: str) -> int | None:
    """An item is a few words that end no clause, as a heading or a link. Returns None for prose, code or a table's row.

    Other lines have none, and go only from among items: a blank one, one that starts with a digit or a speaker, a
    phrase that is too long for an item, and a brief sentence such as "Forgot it?".
    """
    if not (line := line.strip()):
        return 0
    if (len(line) > _LONGEST_BRIEF and line[-1] == "." != line[-2]) or line[0] == "|":
        return None
    if line.rstrip(_CLOSING).endswith(_ENDS) and not line.endswith("..."):
        return None if _words_in(line, _WORDS_OF_A_PHRASE) >= _WORDS_OF_A_PHRASE else 0
    if len(parts := _BETWEEN_ITEMS.split(line, _MOST_ITEMS)) > 1:
        if _CODE.search(line) or any(_words_in(part, WORDS_OF_PROSE) >= WORDS_OF_PROSE for part in parts):
            return None
        return 0 if line[0].isdigit() else len(parts)
    if (words := _words_in(line, WORDS_OF_PROSE)) >= WORDS_OF_PROSE or _CODE.search(line):
        return None
    is_wrapped = len(line) >= _NARROWEST_WRAP and (line[0].islower() or following.lstrip(" \t>")[:1].islower())
    if is_wrapped and words >= _FEWEST_WRAPPED:
        return None
    if words >= _WORDS_OF_A_PHRASE:
        return None if line.endswith(_COLONS) or _UNSPACED.match(line[-1]) else 0  # Thai ends a sentence with no mark
    return 0 if _NO_ITEM.match(line) else 1


def _words_in(line: str, enough: int) -> float:
    """It may stop counting at `enough`."""
    spaced = len(line.split(None, enough))
    if spaced >= enough or line.isascii():
        return spaced
    line, syllables = _SYLLABLE.subn(" ", line[: 100 * enough])
    line, unspaced = _UNSPACED.subn(" ", line)
    return max(spaced, len(line.split()) + syllables * WORDS_A_SYLLABLE + unspaced * WORDS_AN_UNSPACED)
