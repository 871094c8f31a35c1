"""Finds e-mail addresses from their signs, which few texts have. No search passes another sign, so time is linear."""

import re
from collections.abc import Iterator
from functools import partial

import regex

from beam_jobs.curation.mask_pii.replacing import Search, Span

_STAND_IN = "email{}example.com"  # with the sign as the address had it
_LONGEST_NAME = 64 * len("\\u00e9")  # the standard's limit, with each letter escaped
_SIGNS = {  # by a character of theirs, as one is found many times as quickly
    "@": ("@",),
    "＠": ("＠",),
    "%": ("%40",),
    "\\": ("\\@", "\\\\@", "\\u0040"),
    "&": ("&#64;", "&#064;", "&#x40;", "&commat;"),
}
# Words in these scripts may touch an address, so their letters are part of one only where it has no others.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ーｰ\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{Nd}}]--[{_UNSPACED}\ufe00-\ufe0f]]"
_ESCAPED_LETTER = r"\\u0(?:0[c-fC-F]|[1-9a-dA-D][0-9a-fA-F])[0-9a-fA-F]"  # in JSON
_NAME_BEFORE = regex.compile(
    rf"(?rV1)(?:(?<=[a-zA-Z])(?:['’]|\\u2019)(?={_LETTER}|\\)|{_ESCAPED_LETTER}|\\_|{_LETTER}|[_%+-]|(?<!\.\.)\.)++"
)
_UNSPACED_NAME_BEFORE = regex.compile(  # nothing tells where it starts
    rf"(?rV1)\p{{Han}}{{1,4}}|[[{_UNSPACED}]&&[\p{{L}}\p{{M}}]]{{1,12}}|(?:\\u(?i:[4-9a-c][0-9a-f]{{3}})){{1,4}}"
)
_NO_PART_OF_IT = re.compile(r"(?:(?<=\\)(?:[bfnrt]|u[0-9a-fA-F]{4}))?(?:[._%+-]|\\_)*")
_ALPHABETS = "a-zA-ZÀ-ÖØ-öø-ɏΆ-ԯḀ-ỿ"
_LABELS = rf"(?:[{_ALPHABETS}0-9][{_ALPHABETS}0-9-]{{0,62}}+\.){{1,8}}"
# A sentence may follow with no space, so a last label in one case comes first.
_LAST_LABEL = "xn--[a-z0-9-]++|[a-z]{2,}+|[A-Z]{2,}+"
_DOMAIN_AFTER = re.compile(rf"{_LABELS}(?:{_LAST_LABEL})|{_LABELS}[{_ALPHABETS}]{{2,}}+")
_IN_OTHER_SCRIPTS = "中国|中國|公司|网络|香港|台灣|台湾|한국|ไทย|भारत|مصر|السعودية|امارات|ایران"
_ANY_SCRIPTS_DOMAIN_AFTER = regex.compile(
    rf"(?:[\p{{L}}\p{{M}}0-9-]{{1,63}}+\.){{1,8}}(?:{_LAST_LABEL}|{_IN_OTHER_SCRIPTS})"
)
_USUAL_END = re.compile(  # a country's, or one of the commonest others
    r"\.(?:[a-z]{2}|[A-Z]{2}|(?i:com|org|net|edu|gov|mil|int|info|biz|pro|dev|app|xyz|top|site|online|shop|store|tech"
    rf"|club|email|cloud|studio|xn--.*|рф|{_IN_OTHER_SCRIPTS}))\Z"
)

_FILE_TYPES = "png|jpe?g|gif|svg|webp|avif|ico|bmp|pdf|css|js|json|html?|php|txt|ya?ml|service|socket|timer"
_NO_DOMAIN = re.compile(
    rf"(?:[0-9.]+x\b.*|[^.]*)\.(?:{_FILE_TYPES})"  # logo@2x.png
    r"|v?[0-9]+\.[0-9]+\b.*",  # react@18.2.0-rc.min
    re.IGNORECASE,
)
# These tell a product of matrices, or a measure, from an address whose end is not a usual one.
_OPERAND = re.compile(r"self\.|[0-9]+\.[A-Z][a-z]|[\w.]+\((?:\)|-?[0-9][,)])")  # x@self.w, pass@1.The, a@key.view(2)
_VARIABLE = re.compile(r"\w|.*\.m?T")
_SHORT_LABEL = re.compile(r"\w\w?\.")
_GOES_ON = re.compile(r"\(|_\w")
_REMOTE_PATH = re.compile(r":[/~]")
_REPOSITORY = re.compile(r"(?:github\.com|gitlab\.com|bitbucket\.org)\b|[^\s:/@]{1,255}+[:/]\w")
_LOGIN_BEFORE = regex.compile(r"(?r)(?<!mailto)://(?:[\w.-]{0,64}:)?")
_PORT_OR_PATH = re.compile(r":[0-9]|/\w")


def for_emails(text: str) -> Iterator[Search]:
    for character, signs in _SIGNS.items():
        if character in text:
            yield from (Search(partial(_with_sign, sign), _STAND_IN.format(sign)) for sign in signs if sign in text)


def _with_sign(sign: str, text: str) -> Iterator[Span]:
    stand_in, floor, at = _STAND_IN.format(sign), 0, text.find(sign)
    while at >= 0:
        after = at + len(sign)
        domain = _DOMAIN_AFTER.match(text, after) or _ANY_SCRIPTS_DOMAIN_AFTER.match(text, after)
        start = _start_of_name(text, floor, at, domain) if domain else at
        floor = after
        if domain and start < at:
            if text.startswith(stand_in, start):
                floor = start + len(stand_in)
            elif _is_for_mail(text, start, at, domain):
                floor = domain.end()
                yield start, floor
        at = text.find(sign, floor)


def _start_of_name(text: str, floor: int, at: int, domain: re.Match[str]) -> int:
    """Returns the sign's place if it has none."""
    if (start := _start_of_word(text, floor, at)) < at:
        return start
    is_decorator = not _USUAL_END.search(domain[0]) or text.startswith("_", domain.end())  # 用@torch.no_grad
    name = None if is_decorator else _UNSPACED_NAME_BEFORE.match(text, floor, at)
    return _start_of_word(text, floor, name.start()) if name else at


def _start_of_word(text: str, floor: int, end: int) -> int:
    name = _NAME_BEFORE.match(text, max(floor, end - _LONGEST_NAME), end)
    lead = _NO_PART_OF_IT.match(text, name.start(), end) if name else None
    return lead.end() if lead else end


def _is_for_mail(text: str, start: int, at: int, domain: re.Match[str]) -> bool:
    name = text[start:at]
    if _NO_DOMAIN.fullmatch(domain[0]) or _REMOTE_PATH.match(text, domain.end()) or _is_code(name, domain):
        return False
    if name == "git" and _REPOSITORY.match(text, domain.start()):
        return False
    if text.endswith(("http://", "https://"), 0, start):  # people type that before their address
        return not _PORT_OR_PATH.match(text, domain.end())
    return not _LOGIN_BEFORE.match(text, max(0, start - 80), start)


def _is_code(name: str, domain: re.Match[str]) -> bool:
    """Takes one clear sign of it, or two slight ones."""
    if _USUAL_END.search(domain[0]):
        return domain[0].startswith("self.") and len(name) == 1
    text = domain.string
    slight = (_VARIABLE.fullmatch(name), _SHORT_LABEL.match(domain[0]), _GOES_ON.match(text, domain.end()))
    return bool(_OPERAND.match(text, domain.start())) or sum(map(bool, slight)) >= 2
