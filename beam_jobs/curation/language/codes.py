"""One code for each language: ISO 639-1 where there is one, and else ISO 639-3.

A code names no script, so `zh` is both simplified and traditional Chinese. `no` is Bokmål, and `nn` is Nynorsk.
"""

import re
from functools import cache
from importlib.resources import files

ENGLISH, UNDETERMINED = "en", "und"
_NO_LANGUAGE = ("und", "zxx", "un", "unknown")


def code_of(name: str) -> str:
    """`zh-Hant`, `cmn_Hani`, `__label__zh` and `Chinese` all give `zh`. What it does not know stays, in lower case."""
    code, *script = re.split("[-_]", name.strip().removeprefix("__label__").lower())
    if code == "als" and script:  # Albanian. Models that name no script follow Wikipedia, where `als` is Alemannic.
        return "sq"
    return UNDETERMINED if code in _NO_LANGUAGE else _codes().get(code, code)


def is_a_code(name: str) -> bool:
    """Any three letters may be one, as only the codes of two are listed here."""
    return bool(re.fullmatch("[a-z]{3}", name)) or name in _codes().values()


def table_rows(package: str, name: str) -> list[list[str]]:
    """Reads a table that comes with the code."""
    lines = files(package).joinpath(name).read_text("utf-8").splitlines()
    return [line.split("\t") for line in lines if not line.startswith("#")]


@cache
def _codes() -> dict[str, str]:
    return {name: code for code, *names in table_rows(__package__, "codes.tsv") for name in names}
