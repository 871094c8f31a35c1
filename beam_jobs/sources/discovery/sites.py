"""HTML files in a folder. They are its data where it holds pages, and never beside other data without a word.

Styles, scripts and pictures beside pages are skipped, and so are up to three other programs if there are ten pages for
each. With more programs, or as many scripts as pages, the folder is source code.
"""

import re

from beam_jobs.settings.choices import PAGE_FORMATS, Format
from beam_jobs.sources.discovery.file_names import (
    format_of,
    is_about_the_data,
    is_code_or_picture,
    is_program,
)
from shard_format import UsageError

_SAVED_WITH = re.compile(r"(.+?)(?:_files|[-_]Dateien|_fichiers|_archivos|_arquivos|\.files)/")  # by a browser
_ASSET = re.compile(
    r".*\.(css|[cm]?js|map|wasm|webmanifest|woff2?|[ot]tf|eot|ico|webp|avif|bmp|pdf|mp[34]|webm|xml|rss|atom)"
    r"|(.*/)?(robots\.txt|objects\.inv|cname)|(.*/)?_sources/.*\.txt",  # the last are Sphinx's copies of its pages
    re.IGNORECASE | re.DOTALL,
)
_ABOUT_A_FOLDER = re.compile(r"(.*/)?(index|readme|licen[cs]e)\.x?html?", re.IGNORECASE | re.DOTALL)
_FEW_SCRIPTS, _PAGES_FOR_EACH_SCRIPT = 3, 10


def is_page(name: str) -> bool:
    return format_of(name) is Format.HTML


def is_a_site(names: list[str]) -> bool:
    """Returns whether the programs among these files only serve their pages, or have only fetched them."""
    saved = _saved_with_pages(names)
    names = [name for name in names if name not in saved]
    pages, programs = sum(map(is_page, names)), list(filter(is_program, names))
    are_assets = all(map(_ASSET.fullmatch, programs)) and not any(name.endswith("package.json") for name in names)
    are_few = len(programs) <= _FEW_SCRIPTS and pages >= _PAGES_FOR_EACH_SCRIPT * len(programs)
    return pages > len(programs) and (are_assets or are_few)


def side_files(names: list[str], given: Format | None) -> set[str]:
    """Returns the styles, scripts and pictures of pages, or else the page that only lists a folder of other data.

    With `--format html`, they are all whose names say that they are something else.
    """
    if given is None and not any(map(is_page, names)):
        return set()
    side = _saved_with_pages(names) | {name for name in names if _ASSET.fullmatch(name) or is_code_or_picture(name)}
    if given:
        return side | {name for name in names if format_of(name) not in (None, format_of(name, given))}
    has_other_data = any(_is_other_data(name) for name in names if name not in side)
    return side | {name for name in names if has_other_data and _ABOUT_A_FOLDER.fullmatch(name)}


def refuse_pages_among_data(folder: str, chosen: list[str], of_any_split: list[str]) -> None:
    page = next(filter(is_page, chosen), None)
    if page and (other := next(filter(_is_other_data, of_any_split), None)):
        raise UsageError(
            f"{folder} has web pages, such as {page}, and other data, such as {other}. For the pages, give --format "
            "html. For the data, give a glob that names it, after unpacking any archive. For both, give two globs."
        )


def _is_other_data(name: str) -> bool:
    is_a_note = is_about_the_data(name, among_text=False)
    return format_of(name) not in (None, *PAGE_FORMATS) and not is_a_note


def _saved_with_pages(names: list[str]) -> set[str]:
    """Returns the files of `a_files/` beside `a.html`. The pages among them are its frames and advertisements."""
    stems = {name.rpartition(".")[0] for name in names if is_page(name)}
    return {name for name in names if stems and (found := _SAVED_WITH.match(name)) and found[1] in stems}
