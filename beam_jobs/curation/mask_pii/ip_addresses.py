"""Finds public IP addresses. Each pattern has a bounded length, and runs only on a text that a quicker one has let by.

The ranges are written out, as `ipaddress` has other ones in each release of Python.
"""

import re
from collections.abc import Iterator

from beam_jobs.curation.mask_pii.replacing import Search, Span

IPV4_STAND_IN, IPV6_STAND_IN = "192.0.2.1", "2001:db8::1"  # both are reserved for documentation

_STARTS_A_WORD = r"(?:(?<![0-9a-z])|(?<=\\[nrt])|(?<=\\u[0-9a-f]{4})|(?<=%[0-9a-f]{2})|(?<=ip))"  # or after an escape
_MAY_HAVE_IPV4 = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]")
_BYTE = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = re.compile(
    rf"(?=[0-9]){_STARTS_A_WORD}(?<![0-9]\.){_BYTE}(?:\.{_BYTE}){{3}}"
    r"(?=(?P<port>\.[0-9]{1,5})?(?![0-9a-z]|\.[0-9]))",  # as tcpdump and netstat write it
    re.IGNORECASE | re.ASCII,
)
_NOT_PUBLIC = re.compile(
    r"(?:0|10|127|22[4-9]|2[3-5][0-9]|100\.(?:6[4-9]|[7-9][0-9]|1[01][0-9]|12[0-7])|169\.254|172\.(?:1[6-9]|2[0-9]|3[01])"
    r"|192\.(?:168|0\.[02]|88\.99)|198\.(?:1[89]|51\.100)|203\.0\.113)\..*"
    r"|.*\.0\.0"  # a network, or a version such as a browser's 120.0.0.0
)
_NUMBERED = (
    "versions?|versi[oó]n|versione|vers[aã]o|ver|v|release|build|revision|rev|firmware|driver|patch|kernel"
    "|(?:sub)?sections?|sec|chapter|(?:sub)?clause|paragraph|para|article|annex|appendix|table|figure|fig|ec"
    "|abschnitt|kapitel|версия|версии|пункт|раздел"
)
_NAMES_A_NUMBER = re.compile(
    rf"""(?:(?:(?<![^\W_])(?i:{_NUMBERED})|[a-z]Version)\.?|§|版本号?|バージョン)[ \xa0:：="'(>]{{0,4}}\Z"""
    r"|(?<![a-zA-Z])[A-Z]\.\Z|第\Z"  # an annex's A.1.2.3.4
    r"|[a-z0-9](?<!addr|host|.src|.dst|..ip)[=~<>]=\Z"  # a requirement
)
_ENDS_A_NUMBER = re.compile(r"\.(?:tar|tgz|zip|jar|exe|msi|dmg|apk|deb|rpm|whl|dll)\b|-(?:alpha|beta|rc|SNAPSHOT)")
_STARTS_A_LINE = re.compile(r"(?:\A|\n)[ \t#*]*\Z")
_TITLE = re.compile(r"\.?[ \t\xa0\u3000]+(?:[A-Z][a-z]|[^\W\0-\x7f])")
_HIGHEST_IN_A_HEADING, _HIGHEST_IN_A_VERSION = 20, 31  # but for one of a version's numbers
_THOUSANDS = re.compile(r"[0-9]+(?:\.[0-9]{3})+")
_CURRENCY = r"[€£¥₫₺]|\b(?:Rp|EUR|USD|IDR|VND|BRL|COP|CLP|ARS)\b"
_BEFORE_AN_AMOUNT = re.compile(rf"(?:{_CURRENCY}|\bRp|[A-Z]\$)\.?[ \xa0]?\Z|\$\Z")  # but not a shell's prompt
_AFTER_AN_AMOUNT = re.compile(
    rf"[ \xa0]\$(?!\w)|(?:,[0-9][0-9]?|,-)?[ \xa0]?(?:{_CURRENCY}|(?:de )?(?i:euros?|dollars?|dólares|pesos|reais"
    r"|rupiah|đồng|lira|einwohnern?|menschen|habitantes|abitanti|inwoners|personas|pessoas|persone|jiwa|orang|km)\b)"
)
_ARROW_BEFORE = re.compile(r"[0-9] > \Z")
_LOOKED_BACK = 24

_MAY_HAVE_IPV6 = re.compile(r":(?::[0-9a-fA-F]|(?:[0-9a-fA-F]{1,4}:){6})")
_GROUP = "[0-9a-f]{1,4}+"
# Every public one starts with a 2. Two groups before a gap tell it from a slice, such as `x[2048::2]`.
_IPV6 = re.compile(
    rf"(?=2){_STARTS_A_WORD}(?!2001:0?db8:)2[0-9a-f]{{3}}"
    rf"(?:(?::{_GROUP}){{7}}|(?::{_GROUP}){{1,5}}:(?::{_GROUP}){{1,5}})(?:(?:\.[0-9]{{1,3}}){{3}})?(?![0-9a-z])",
    re.IGNORECASE | re.ASCII,
)
_INSIDE_ANOTHER = re.compile(r"\b(?:f[c-f][0-9a-f]{2}|2001:0?db8):[0-9a-f:]*\Z", re.IGNORECASE | re.ASCII)


def _public_ipv6(text: str) -> Iterator[Span]:
    if not _MAY_HAVE_IPV6.search(text):
        return
    for found in _IPV6.finditer(text):
        if not _is_after(_INSIDE_ANOTHER, found):
            yield found.span()


def _public_ipv4(text: str) -> Iterator[Span]:
    if not _MAY_HAVE_IPV4.search(text):
        return
    for found in _IPV4.finditer(text):
        if not _NOT_PUBLIC.fullmatch(found[0]) and not _is_another_number(found):
            yield found.span()


FOR_IP_ADDRESSES = (Search(_public_ipv6, IPV6_STAND_IN), Search(_public_ipv4, IPV4_STAND_IN))


def _is_another_number(found: re.Match[str]) -> bool:
    text, end = found.string, found.end() + len(found["port"] or "")
    *_, second_highest, highest = sorted(map(int, found[0].split(".")))
    if _ENDS_A_NUMBER.match(text, end):
        return True
    if _THOUSANDS.fullmatch(text, found.start(), end):
        return bool(_AFTER_AN_AMOUNT.match(text, end)) or _is_after(_BEFORE_AN_AMOUNT, found)
    if second_highest > _HIGHEST_IN_A_VERSION:
        return False
    if found["port"]:
        return not text.startswith(" > ", end) and not _is_after(_ARROW_BEFORE, found)
    is_heading = highest <= _HIGHEST_IN_A_HEADING and _TITLE.match(text, end) and _is_after(_STARTS_A_LINE, found)
    return bool(is_heading) or _is_after(_NAMES_A_NUMBER, found)


def _is_after(pattern: re.Pattern[str], found: re.Match[str]) -> bool:
    return bool(pattern.search(found.string, max(0, found.start() - _LOOKED_BACK), found.start()))
