"""Pages in WARC and HTML files: each gives its main text, or is one counted drop."""

import gzip
import io
import json
import random
import re
import subprocess
import sys
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path

import brotli
import fsspec
import pytest
from backports import zstd
from warcio.archiveiterator import ArchiveIterator

from beam_jobs import Recipe, launch
from beam_jobs.plan.units import Sizing, plan_units
from beam_jobs.plan.work import plan_work
from beam_jobs.sources.discovery import file_names
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats import warc
from beam_jobs.sources.formats.table import read_piece, records_before
from beam_jobs.sources.io import gzip_members
from beam_jobs.sources.reading import DroppedBySource
from beam_jobs.steps import Steps
from benchmarks import extraction
from examples.sample_crawl import response, write_warc
from shard_format import DataError, UsageError
from shard_format.reasons import Drop
from shard_format.snapshot import Snapshot
from tests.fixtures import DATA, ROOT, everything, needs_data, previewed, said, same, texts
from tests.sources.test_containers import tar, wet, zipped
from tests.sources.test_formats import opened

TEXT = "The mill wheel turns the grain into flour, while the river runs under the old stone bridge."
HTML = "Content-Type: text/html"


def page(text=TEXT, head=""):
    menu = '<nav><a href="/">Home</a></nav><script>document.write("<p>No text</p>")</script>'
    return f"<html><head>{head}</head><body>{menu}<article><p>{text}</p></article><footer>Legal</footer></body></html>"


PAGE = page().encode()


def record(kind, block, *fields, url="http://example.org/a"):
    lines = ["WARC/1.0", f"WARC-Type: {kind}", f"WARC-Target-URI: {url}", *fields, f"Content-Length: {len(block)}"]
    return "\r\n".join([*lines, "", ""]).encode() + block + b"\r\n\r\n"


def http(body, *headers, status="200 OK", fields=(), **named):
    block = "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode() + body
    return record("response", block, *fields, **named)


def chunked(body):
    parts = [body[at : at + 50] for at in range(0, len(body), 50)]
    return b"".join(b"%x;a=b\r\n%s\r\n" % (len(part), part) for part in [*parts, b""]) + b"\r\n"


def records(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content)
    return [each for _, each in read_piece(*opened(path, **settings))]


def fates(path, content=None, **settings):
    found = records(path, content, **settings)
    return [each.why.reason if isinstance(each, DroppedBySource) else each["text"] for each in found]


def numbered(count):
    return [(f"http://example.org/{n}", page(f"Page {n}. {TEXT}")) for n in range(count)]


@pytest.mark.parametrize(
    ("stored", "fate"),
    [
        (http(PAGE, HTML), TEXT),
        (http(PAGE), TEXT),
        (http(PAGE, "Content-Type: image/png"), TEXT),
        (http(f"<p>{TEXT}".encode()), TEXT),
        (http(b'<?xml version="1.0"?>' + page(head='<title/><script src="a"/>').encode()), TEXT),
        (http(b"HTTP/1.1 200 OK\r\n\r\n" + PAGE, status="100 Continue"), TEXT),
        (record("response", b"HTTP/2 200\ncontent-type:text/html\n\n" + PAGE), TEXT),
        (record("resource", PAGE, HTML, url="file:///a.html"), TEXT),
        (http(PAGE, url="http://example.org/WARC/1.0"), TEXT),
        (http(chunked(PAGE), "Transfer-Encoding: Chunked"), TEXT),
        (http(chunked(gzip.compress(PAGE)), "Content-Encoding: gzip", "Transfer-Encoding: chunked"), TEXT),
        (http(brotli.compress(PAGE), "Content-Encoding: br"), TEXT),
        (http(zstd.compress(PAGE), "Content-Encoding: zstd"), TEXT),
        (http(zlib.compress(PAGE), "Content-Encoding: deflate"), TEXT),
        (http(zlib.compress(PAGE, wbits=-15), "Content-Encoding: deflate"), TEXT),
        (http(PAGE, "X-Crawler-Content-Encoding: gzip", "X-Crawler-Transfer-Encoding: chunked"), TEXT),
        (http(PAGE, "Content-Encoding: gzip", "Transfer-Encoding: chunked"), TEXT),
        (http(gzip.compress(PAGE), "Content-Encoding: gzip", "Transfer-Encoding: chunked"), TEXT),
        (http(PAGE, "Content-Encoding: br"), TEXT),
        (http(PAGE, "Content-Encoding: UTF-8"), TEXT),
        (http(gzip.compress(PAGE[:170]) + gzip.compress(PAGE[170:]) + b"\n", "Content-Encoding: gzip"), TEXT),
        (http(zstd.compress(PAGE[:170]) + zstd.compress(PAGE[170:]), "Content-Encoding: zstd"), TEXT),
        (http(PAGE, "Content-Length: 9999"), TEXT),
        (http(PAGE[:-14], f"Content-Length: {len(PAGE)}"), TEXT),
        (http(PAGE[:-14], "Content-Length: 99"), TEXT),
        (http(PAGE[:170], f"Content-Length: {len(PAGE)}"), Drop.PAGE_CUT_SHORT),
        (record("screenshot", b"a") + http(PAGE, fields=["Format: WARC/1.0"]).replace(b"response", b"Response"), TEXT),
        (http(page("Мельничное колесо " * 9, "<meta charset=utf-8>").encode("cp1251")), Drop.PAGE_DAMAGED),
        (http(gzip.compress(PAGE)[:-20], HTML, "Content-Encoding: gzip"), Drop.PAGE_DAMAGED),
        (http(brotli.compress(PAGE)[:-20], HTML, "Content-Encoding: br"), Drop.PAGE_DAMAGED),
        (http(chunked(PAGE)[:-30], HTML, "Transfer-Encoding: chunked"), Drop.PAGE_DAMAGED),
        (record("response", b""), Drop.PAGE_DAMAGED),
        (http(PAGE, HTML, status="404 Not Found"), Drop.PAGE_IS_AN_ERROR),
        (http(PAGE, HTML, status="301"), Drop.PAGE_IS_AN_ERROR),
        (http(PAGE, HTML, status="206"), Drop.PAGE_CUT_SHORT),
        (http(PAGE, HTML, fields=["WARC-Truncated: length"]), Drop.PAGE_CUT_SHORT),
        (http(b"%PDF-1.4 " + PAGE, HTML), Drop.PAGE_NOT_HTML),
        (http(json.dumps({"a": page()}).encode(), HTML), Drop.PAGE_NOT_HTML),
        (http(b'<?xml version="1.0"?><rss version="2.0">' + PAGE, HTML), Drop.PAGE_NOT_HTML),
        (http(random.Random(0).randbytes(3000), HTML), Drop.PAGE_NOT_HTML),
        (http(b"<p>A note in Markdown", "Content-Type: text/plain"), Drop.PAGE_NOT_HTML),
        (http(TEXT.encode()), Drop.PAGE_NOT_HTML),
        (http(b"", HTML), Drop.PAGE_WITHOUT_TEXT),
        (http(b"<html><script>load()</script><body> </body>", HTML), Drop.PAGE_WITHOUT_TEXT),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("extractor", ["resiliparse", pytest.param("trafilatura", marks=pytest.mark.slow)])
def test_a_response_gives_its_text_or_one_drop(tmp_path, stored, fate, extractor):
    assert fates(tmp_path / "a.warc", stored + http(PAGE), extractor=extractor) == [fate, TEXT]


@pytest.mark.parametrize(
    ("codec", "label", "text"),
    [
        ("gbk", "gb2312", "水车把谷物磨成面粉，河水从古老的石桥下流过。朱镕基参观了这座磨坊。"),
        ("cp932", "Shift_JIS", "水車が回って穀物を粉にし、川は古い石橋の下を流れています。①"),
        ("cp1251", "windows-1251", "Мельничное колесо мелет зерно, а река течёт под старым каменным мостом."),
        ("cp1252", "iso-8859-1", "Le moulin broie le blé, et la rivière coule sous le “vieux” pont près du château."),
        ("utf-8", "utf-8", "Größe"),
        ("utf-16", "utf-16", "Größe 水車"),
    ],
)
def test_a_charset_comes_from_a_mark_the_header_a_tag_or_the_bytes(tmp_path, codec, label, text):
    wrong = '<meta charset="koi8-r">'
    stored = [
        http(page(text, wrong).encode(codec), f"{HTML}; charset={label}"),
        http(page(text, f'<meta charset="{label}">').encode(codec), HTML),
        http(page(text, f'<meta http-equiv="content-type" content="text/html; charset={label}">').encode(codec)),
        http(page(text).encode(codec), f"{HTML}; charset=punycode"),
        http(page(text, wrong).encode("utf-8-sig"), f"{HTML}; charset={label}"),
        http(b"<!-- G\xe9n\xe9r\xe9 " * 99 + b"-->" + page(text).encode(), f"{HTML}; charset=utf-8"),
        http(page(text).encode(codec), f"{HTML}; charset=utf-8"),
    ]
    under_a_wrong_header = text if codec.startswith("utf") else Drop.PAGE_DAMAGED
    assert fates(tmp_path / "a.warc", b"".join(stored)) == [*[text] * 6, under_a_wrong_header]
    assert fates(tmp_path / "a.html", page(text).encode(codec)) == [text]


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("br", None), ("zstd", zstd.compress)])
def test_a_bomb_is_not_unpacked(tmp_path, coding, compress):
    content = PAGE + b" " * (64 << 20)
    body = compress(content, 1) if compress else brotli.compress(content, quality=2)
    (path := tmp_path / "a.warc").write_bytes(http(body, HTML, f"Content-Encoding: {coding}"))
    tracemalloc.start()
    try:
        assert fates(path) == [Drop.PAGE_TOO_LARGE]
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_only_pages_are_records_however_the_file_is_packed(tmp_path):
    others = [record(kind, b"a: b") for kind in ("warcinfo", "request", "metadata", "revisit")]
    others += [record("response", b"a", url="dns:example.org"), record("resource", b"log", url="<metadata://wget.log>")]
    stored = [*others, http(PAGE, url="<http://example.org/b>"), *others, response("http://example.org/c", page())]
    whole = b"".join(stored)
    packed = {"a.warc": whole, "a.warc.gz": gzip.compress(whole), "a.warc.zst": zstd.compress(whole), "a.wet": whole}
    packed |= {"b.warc.gz": b"".join(map(gzip.compress, stored)), "a.tar": tar([("a.warc", whole)])}
    for name, content in packed.items():
        first, second = records(tmp_path / name, content)
        assert first == {"url": "http://example.org/b", "text": TEXT}
        assert (list(second), second["date"]) == (["id", "url", "date", "text"], "2025-01-01T00:00:00Z")
    with pytest.raises(DataError, match="Add .warc to its name"):
        records(tmp_path / "a.txt", whole)


def test_a_file_that_is_cut_inside_any_record_stops_the_job(tmp_path):
    for last in (http(PAGE), http(PAGE, status="404"), record("request", b"GET / HTTP/1.1"), record("warcinfo", b"a")):
        for at in range(1, len(last) - 4, 5):
            for after in (b"", http(PAGE)):
                if after and (at > len(last) - 12 or at < last.index(b"WARC-Type") + 11):
                    continue  # it lost only the blank lines' worth, or nothing that says that it is a record
                with pytest.raises(DataError, match="cut short"):
                    records(tmp_path / "a.warc", http(PAGE) + last[:at] + after)


def test_any_cut_into_ranges_gives_each_page_once_with_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(gzip_members, "_BYTES_AT_ONCE", 5000)
    rng, pages = random.Random(0), numbered(30)
    decoys = b"".join(gzip.compress(http(PAGE + rng.randbytes(2000))) for _ in range(100))  # a crawled crawl
    members = [gzip.compress(response(url, html + f"<!--{rng.randbytes(4000).hex()}")) for url, html in pages]
    members[10:10] = [gzip.compress(http(decoys), compresslevel=0), bytes(9)]
    assert decoys[:5000] in members[10]
    (path := tmp_path / "a.warc.gz").write_bytes(b"".join(members))
    file, reading = opened(path)
    expected = list(read_piece(file, reading))
    assert len(expected) == 31
    for block_bytes in (3000, 20_000):
        units = plan_units([file], Sizing(8, block_bytes, 1 << 20, 64), lambda _: reading, "")
        pieces = [piece for unit in units for piece in unit.pieces]
        found = [(records_before(each, reading) + n, page) for each in pieces for n, page in read_piece(each, reading)]
        assert (len(pieces) > 2, found) == (True, expected)
    fsspec.filesystem("memory").pipe("/pages/a.warc.gz", path.read_bytes())
    remote = opened("memory://pages/a.warc.gz")[0]
    ranges = (replace(remote, start=each.start, stop=each.stop, share=each.share) for each in pieces)
    assert [page for each in ranges for _, page in read_piece(each, reading)] == [page for _, page in expected]
    for at in rng.sample(range(file.size), 3):
        damaged = bytearray(b"".join(members))
        damaged[at] ^= 0xFF
        path.write_bytes(damaged)
        with pytest.raises(DataError):
            [list(read_piece(replace(each, version=opened(path)[0].version), reading)) for each in pieces]
    path.write_bytes(gzip.compress(gzip.decompress(b"".join(members[:10]))))
    assert warc.ranges(*opened(path), 100) == []


def test_drops_are_counted_named_and_repaired_and_each_page_is_extracted_once(mill, cli, tmp_path, monkeypatch):
    pages, path = numbered(300), tmp_path / "a.warc.gz"
    errors = [http(b"Secret", status="404", url=f"http://example.org/gone/{n}") for n in range(250)]
    path.write_bytes(b"".join(map(gzip.compress, [*errors, *(response(*each) for each in pages)])))
    extracted, main_text = [], warc.main_text
    monkeypatch.setattr(warc, "main_text", lambda html, by: extracted.append(html) or main_text(html, by))
    settings = {"id_column": "url", "where": "url NOT LIKE '%/7'", "keep_columns": "date", "block_bytes": 10_000}
    dataset = mill(path, **settings)
    assert extracted.count(pages[-1][1]) == 1
    assert texts(dataset) == [f"Page {n}. {TEXT}" for n in range(300) if n != 7]
    snapshot = Snapshot.open(dataset)
    assert (snapshot.manifest.funnel[0], len(snapshot.inputs) > 2) == ("page", True)
    assert snapshot.manifest.counts.dropped_by_stage() == {"page": 250, "where": 1}
    extracted.clear()
    *gone, unwanted = map(json.loads, cli("dropped", dataset, "--json", "--text")[1].splitlines())
    assert [(each["record"], each["id"]) for each in gone] == [
        (n + 1, f"http://example.org/gone/{n}") for n in range(250)
    ]
    assert (unwanted["record"], unwanted["text"], len(extracted)) == (258, f"Page 7. {TEXT}", 1)
    assert "warning" not in cli("inspect", dataset)[1]
    before = everything(dataset)
    max(Path(dataset).rglob("*.array_record")).unlink()
    assert cli("verify", dataset, "--repair")[0] == 0
    assert same(before, everything(dataset))


def test_a_file_of_pages_that_cannot_be_cut_is_not_shared(tokenizer, tmp_path):
    write_warc(tmp_path / "a.warc", numbered(100))
    (tmp_path / "a.tar").write_bytes(tar([("a.warc", (tmp_path / "a.warc").read_bytes())]))
    (tmp_path / "a.zip").write_bytes(zipped([(f"{n}.html", PAGE) for n in range(9)]))
    (tmp_path / "b.zip").write_bytes(zipped([("a.jsonl", b'{"text": "a"}'), ("index.html", PAGE)]))
    for name, sharers in {"a.warc": 1, "a.tar": 1, "a.zip": 1, "b.zip": 4}.items():
        settings = {"tokenizer": tokenizer, "max_target_length": 8, "workers": 4, "block_bytes": 100}
        job = launch(Recipe(input=tmp_path / name, output=tmp_path / f"{name}.out", **settings))
        assert len(plan_work(job, Steps(job).reading_of)[0]) == sharers


def with_its_address(record):
    return {"text": f"{record['url']}: {record['text']}"}


def test_a_formatter_gets_pages_and_no_drops_and_a_wrong_column_is_named(tokenizer, tmp_path):
    (path := tmp_path / "a.warc").write_bytes(http(b"", status="500") * 60 + http(PAGE))
    shown, preview = previewed(path, tokenizer=tokenizer, formatter=f"{__name__}:with_its_address")
    assert (shown[0], f"http://example.org/a: {TEXT}" in shown[-1]) == (Drop.PAGE_IS_AN_ERROR, True)
    assert "warning" not in said(preview)
    with pytest.raises(UsageError, match="body"):
        previewed(path, tokenizer=tokenizer, columns="body")


def test_a_dataset_that_knows_a_warc_file_as_wet_is_appended_to_and_repaired(mill, cli, tmp_path, monkeypatch):
    (raw := tmp_path / "raw").mkdir()
    (raw / "a.warc").write_bytes(wet(["One page."]))
    with monkeypatch.context() as earlier:
        earlier.setitem(file_names._EXTENSIONS, "warc", file_names.Format.WET)
        dataset = mill(raw)
    (shard,) = Path(dataset).rglob("*.array_record")
    write_warc(raw / "b.warc", numbered(1))
    mill(raw, output=dataset, append=True)
    shard.unlink()
    assert cli("verify", dataset, "--repair")[0] == 0
    assert texts(dataset) == ["One page.", f"Page 0. {TEXT}"]


@pytest.mark.parametrize(
    ("head", "url", "date"),
    [
        ("", None, None),
        ('<link rel="Canonical" href="/a"><meta name="date" content="Monday">', None, None),
        ('<link rel="canonical" href="http://a.org/?b&amp;c"><meta name="DC.date" content="2020-01-02">',
         "http://a.org/?b&c", "2020-01-02"),
        ('<meta property="og:url" content="http://a.org"><meta property="article:published_time" '
         'content="2020-01-02T03:04Z">', "http://a.org", "2020-01-02T03:04Z"),
        ('<!-- saved from url=(0012)http://a.org --><script>{"datePublished": "2020-01-02"}</script>',
         "http://a.org", "2020-01-02"),
    ],
)  # fmt: skip
def test_an_html_file_has_the_url_and_date_that_it_gives(tmp_path, head, url, date):
    content = page(head=head).encode()
    expected = {"path": "a.html", "url": url, "date": date, "text": TEXT}
    packed = {"a.html": content, "a.tar": tar([("top/a.html", content)]), "a.zip": zipped([("a.html", content)])}
    for name, stored in packed.items():
        assert records(tmp_path / name, stored, keep_columns="path,url") == [expected]
    assert fates(tmp_path / "a.XHTML.gz", gzip.compress(content)) == [TEXT]


TEN = [f"{n}.html" for n in range(10)]


@pytest.mark.parametrize(
    ("names", "settings", "chosen"),
    [
        (["a.html", "b/index.htm", "a.css", "a.js", "a.png", "robots.txt", "README.md"], {}, ["a.html", "b/index.htm"]),
        (["a.html", "a_files/ad.html", "a_files/a.js", "a_files/b.js", "a_files/f.txt"], {}, ["a.html"]),
        (["a.html", "b.warc.gz"], {}, ["a.html", "b.warc.gz"]),
        ([*TEN, "fetch.py"], {}, TEN),
        (["a.jsonl", "index.html"], {}, ["a.jsonl"]),
        (["test.jsonl", "index.html"], {}, ["test.jsonl"]),
        (["train.jsonl", "test/a.html"], {}, ["train.jsonl"]),
        (["a.jsonl", "docs/a.html", "docs/b.html"], {}, "For the pages, give --format html"),
        (["corpus.en", "index.html"], {}, "does not tell its format"),
        (["a.jsonl", "a.html", "about", "b.php", "a.css"], {"format": "html"}, ["a.html", "about", "b.php"]),
        (["a.html"], {"format": "text"}, ["text a.html"]),
        (["app.py", "a.html", "b.html"], {}, ["code a.html", "code app.py", "code b.html"]),
        (["app.js", "index.html"], {}, ["code app.js", "code index.html"]),
    ],
)
def test_a_folders_pages_are_its_data_only_where_it_has_no_other(tmp_path, names, settings, chosen):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    recipe = Recipe(input=tmp_path, output="unused", max_target_length=8, **settings)
    if isinstance(chosen, str):
        with pytest.raises(UsageError, match=chosen):
            input_files(recipe)
        return
    files = [(file.format, file.path.removeprefix(f"{tmp_path}/")) for file in input_files(recipe)]
    assert [f"{kind} {name}" if kind in ("text", "code") else name for kind, name in files] == chosen


@pytest.mark.slow
def test_a_job_with_no_pages_imports_none_of_their_libraries(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    settings = {"input": f"{tmp_path}/a.txt", "output": f"{tmp_path}/out", "tokenizer": str(tokenizer)}
    code = f"import sys, beam_jobs as b; b.prepare(b.Recipe(max_target_length=8, **{settings})); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "beam_jobs.sources.formats.warc" in modules
    assert not {"resiliparse", "fastwarc", "trafilatura", "w3lib", "warcio", "numba"} & set(modules)


@needs_data
@pytest.mark.parametrize("extractor", ["resiliparse", pytest.param("trafilatura", marks=pytest.mark.slow)])
def test_the_labelled_articles_are_found(extractor):
    found = extraction.extracted(DATA / "crawl", extractor)
    precision, recall = extraction.precision_and_recall(DATA / "crawl", found)
    assert (precision >= 0.8, recall >= 0.95) == (True, True)


@needs_data
@pytest.mark.parametrize("name", ["sample-0001.warc.gz", "whirlwind.warc.gz"])
def test_a_real_crawl_has_the_pages_that_warcio_finds(name):
    path, expected = DATA / "crawl" / name, []
    for each in ArchiveIterator(io.BytesIO(path.read_bytes())):
        if each.rec_type == "response":
            body = each.content_stream().read().decode()
            expected.append((each.rec_headers["WARC-Target-URI"], each.rec_headers["WARC-Date"], body))
    for found, (url, date, body) in zip(records(path), expected, strict=True):
        words = re.findall(r"\w+", found["text"])
        assert (found["url"], found["date"], len(words) > 50) == (url, date, True)
        assert sum(word in body for word in words) > 0.95 * len(words)
