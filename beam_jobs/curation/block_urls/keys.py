"""The one spelling in which a list's entry and a document's address are compared.

A key is a host, or a host without `www.` and a path. It is in lower case, with no scheme, user or port. It has a
fragment only if that names a page, as in `a.org/#!/ann`. Percent-encoding is undone, and `bücher.de` and its punycode
are one name. A listed IP address blocks pages with that number as their host, and no name that resolves to it.
"""

import ipaddress
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

_PARTS = re.compile(
    r"(?:[a-z][a-z0-9+.-]*+:/++|//)?(?:[^/?#]*@)?(\[[^]/]*\]|[^/?#:]*)(:[^/?#]*)?([^?#]*)(?:\?([^#]*))?#?(.*)",
    re.DOTALL,
)
_LONGEST_ADDRESS = 4096  # characters that are compared
_DEEPEST = 64  # labels of a host, folders of a path or fields of a query


class Address(NamedTuple):
    host: str
    port: str  # with its colon
    folders: list[str]
    query: str
    route: list[str]  # the folders of a fragment that names a page

    @classmethod
    def of(cls, text: str) -> "Address":
        parts = _PARTS.match(text.strip()[:_LONGEST_ADDRESS].lower().replace("\\", "/"))
        assert parts  # each may be empty
        host, port, path, query, fragment = parts.groups("")
        folders = list(filter(None, _unescaped(path).split("/")))
        is_route = fragment and (fragment[0] in "!/" or not (folders or query))
        route = list(filter(None, _unescaped(fragment).lstrip("!").split("/"))) if is_route else []
        return cls(_host(_unescaped(host)), port, folders, _unescaped(query), route)

    @property
    def is_numeric(self) -> bool:
        return self.host.startswith("[") or self.host.rpartition(".")[2].isdigit()

    def key(self) -> str:
        if not self.folders and not self.query and not self.route:
            return self.host
        page = "/".join([self.host.removeprefix("www."), *self.folders]) + (f"?{self.query}" if self.query else "")
        return "#".join([page, *self.route])

    def domains(self) -> Iterator[str]:
        """Yields the keys of the domains that hold it. `www.a.org` holds `a.org`, but not `b.a.org`."""
        host = self.host
        yield from (host, f"www.{host}")
        if not self.is_numeric:
            labels = host.split(".")[1:][-_DEEPEST:]
            yield from (".".join(labels[first:]) for first in range(len(labels)))

    def pages(self) -> Iterator[str]:
        """Yields the keys of the addresses that hold it: its folders, itself, and itself with fewer fields."""
        key = self.host.removeprefix("www.")
        for folder in self.folders[:_DEEPEST]:
            yield (key := f"{key}/{folder}")
        for number, field in enumerate(self.query.split("&")[:_DEEPEST] if self.query else ()):
            yield (key := f"{key}{'&' if number else '?'}{field}")
        for folder in self.route[:_DEEPEST]:
            yield (key := f"{key}#{folder}")


def _unescaped(text: str) -> str:
    return unquote(text, errors="surrogateescape").lower() if "%" in text else text


def _host(host: str) -> str:
    if host.startswith("["):
        with suppress(ValueError):
            return f"[{int(ipaddress.IPv6Address(host[1:-1])):x}]"
    if not host.isascii():
        labels = unicodedata.normalize("NFKC", host).lower().replace("。", ".").split(".")
        host = ".".join(each if each.isascii() else "xn--" + each[:64].encode("punycode").decode() for each in labels)
    return host.strip(".")
