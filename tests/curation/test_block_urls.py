"""`--block-urls`: what an entry matches, lists as people have them, and whole jobs."""

import gzip
import random
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs import Recipe
from beam_jobs.curation.block_urls import lists
from beam_jobs.curation.block_urls.stage import MASKED_HOST, NO_ADDRESS, BlockUrls
from beam_jobs.document import Text
from shard_format import UsageError
from shard_format.tally import Tally
from tests.corpus.helpers import curate
from tests.curation.helpers import as_documents, drops, kept_ids, prose
from tests.fixtures import chat, summary, write_jsonl


@pytest.fixture
def listed(tmp_path):
    def write(content, name="list"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


def blocked(path, addresses):
    stage, documents = BlockUrls(block_urls=path), as_documents(map(Text, addresses))
    for document in documents:
        document.address = document.text
    stage.load(stage.assets(Recipe(output="unused", max_target_length=8), Tally()).content, None)(documents)
    return [document.text for document in documents if document.problem]


SITE = (
    "http://bad.example https://a.b.BAD.example.:8080/x?y#z bad.example/x //bad.example https://me:pw@www.bad.example/",
    "http://notbad.example http://bad.example.org http://bad.example@ok.example http://ok.example/bad.example "
    "http://ok.example?u=a@bad.example http://example http://[ / ?",
)
FOLDER = (
    "http://a.example/Bad/Page https://www.a.example/bad/page/ http://a.example:81//bad/p%61ge/x?y a.example/bad/page#",
    "http://a.example http://a.example/bad http://a.example/bad/pages http://b.a.example/bad/page a.example/x/bad/page",
)
MATCHES = [
    *((entry, *SITE) for entry in ("bad.example", " BAD.Example.\t", "*.bad.example", ".bad.example", "bad.example/")),
    *((entry, *SITE) for entry in ("https://me@bad.example:443/", "||bad.example^", "bad.example # why")),
    *(
        (entry, *SITE)
        for entry in ("0.0.0.0 bad.example", "127.0.0.1\tlocalhost x.test bad.example #", ":: bad.example")
    ),
    *((entry, *SITE) for entry in ("http://*.bad.example/*", "bad.example:80")),
    *(
        (entry, *FOLDER)
        for entry in ("a.example/bad/page", "HTTPS://www.a.example/Bad/page/#top", "a.example/bad/page/*")
    ),
    ("a.example/w?v=1", "a.example/w?v=1 a.example/w/?v=1&t=2", "a.example/w a.example/w?v=12 a.example/w/x?v=1"),
    ("a.example/?p=1", "http://www.a.example?p=1", "http://a.example/ a.example/x?p=1"),
    ("https://a.example/#!/ann", "www.a.example/#!/ann a.example#!/ann/1", "a.example a.example/x a.example/#!/anna"),
    ("a.example/app#/ann/*", "a.example/app/#/ann", "a.example/app a.example/app#/bo"),
    ("a.example/0,12,00.html", "a.example/0,12,00.html#/x", "a.example/0"),
    ("a.example/x%2Cy", "a.example/x,y", "a.example/x"),
    ("0.0.0.0 bad.example#why", *SITE),
    ("www.gov.example", "www.gov.example gov.example/x a.www.gov.example", "tax.gov.example"),
    ("*.xxx", "http://a.xxx/", "http://xxx.example http://axxx"),
    ("Bücher.example", "http://xn--bcher-kva.example http://A.BÜCHER.example b%C3%BCcher.example", "bucher.example"),
    ("xn--fsqu00a.xn--0zwm56d", "http://例子。测试/ www.例子.测试", "http://例.测试"),
    ("a.example/水%20車", "a.example/%E6%B0%B4%20%E8%BB%8A", "a.example/水"),
    ("203.0.113.7", "http://203.0.113.7:8080/x", "http://203.0.113.77 http://13.0.113.7"),
    ("113.7", "113.7", "http://203.0.113.7"),
    ("2001:DB8::1", "http://[2001:db8:0::1]:80/x", "http://[2001:db8::2]/"),
]


@pytest.mark.parametrize(("entry", "matching", "others"), MATCHES, ids=[each[0] for each in MATCHES])
def test_what_an_entry_matches(listed, entry, matching, others):
    assert blocked(listed(entry), f"{matching} {others}".split()) == matching.split()


def test_random_lists_agree_with_comparing_each_entry(listed):
    rng = random.Random(0)

    def address(folders):
        host = ".".join(rng.choices(["a", "b", "ab", "b-a"], k=rng.randint(2, 4)))
        return "/".join([host, *rng.choices(["x", "y", "xy"], k=folders)])

    def holds(entry, url):
        (host, _, path), parts = entry.partition("/"), urlsplit(url)
        if path:
            return parts.hostname == host and f"{parts.path}/".startswith(f"/{path}/")
        return f".{parts.hostname}".endswith(f".{host}")

    entries = [address(rng.choice([0, 1, 1, 1, 2, 2])) for _ in range(60)]
    urls = [f"https://{address(rng.randrange(4))}" for _ in range(400)]
    expected = [url for url in urls if any(holds(entry, url) for entry in entries)]
    assert blocked(listed("\n".join(entries)), urls) == expected and 40 < len(expected) < 360


def test_the_quick_way_through_a_list_gives_the_same_keys():
    rng = random.Random(0)
    starts = ["", "", "http://", "https://", "0.0.0.0 ", "127.0.0.1\t"]
    parts = ["www.", "www.", "a.b", "a.b", "c", ".", "/", "/", "/x", "1", "-", "~", "1.2.3.4", "/8"]
    quick = 0
    for _ in range(20_000):
        line = rng.choice(starts) + "".join(rng.choices(parts, k=rng.randint(1, 5)))
        if found := lists._PLAIN_LINE.fullmatch(line + "\n"):
            assert [found[1]] == lists.keys_of_line(line), line
            quick += 1
    assert quick > 1000


LIST = "# A list\n! of two\n\nbad.example\na.example/page"


@pytest.mark.parametrize(
    "content",
    [
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.replace("\n", "\r").upper().encode(),
        LIST.encode("utf-16"),
        gzip.compress(b"bad.example\n") + gzip.compress(b"a.example/page\nbad.example\n"),
        b"# caf\xe9\n::1 localhost ip6-loopback\n0.0.0.0 bad.example\na.example/page\n",
    ],
    ids=range(5),
)
def test_a_list_is_the_same_however_it_is_saved(listed, content, monkeypatch):
    expected = lists.read_lists([listed(LIST)]).tolist()
    monkeypatch.setattr(lists, "_CHARACTERS_AT_ONCE", 32)
    assert lists.read_lists([listed(content)]).tolist() == expected and len(expected) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.example\n\nads*.example\n", r"line 3: `ads\*.example` has a wildcard"),
        ("a.example/page*", "has a wildcard"),
        ("198.51.100.0/24", "a range of IP addresses"),
        *((line, "neither a domain nor") for line in ("a.example,adult", "a.example b.example")),
        *(
            (line, "neither a domain nor")
            for line in ("a.example##.ad", "a.example#@#a[href='/']", "a.example/x$image")
        ),
        *((f"http://a.example/x{rest}", "a second column") for rest in ("\t7", "/ spam", ",spam", ";0.9", ',"a"')),
        *((f"a.example\n203.0.113.7{rest}", "line 2: .* neither a domain nor") for rest in (" spam", "\t12", " 0.9")),
        *(("b.example\n" * 99 + f"a.example/x{rest}", "a second column") for rest in ("\t7", " https://c.example")),
        *((line, "neither a domain nor") for line in ("<html>", '"a.example"', "/ads/", "||a.example^$image")),
        *((line, "neither a domain nor") for line in (b"b\xfccher.example", "@@||a.example^", "me@a.example")),
        ("version https://git-lfs.github.com/spec/v1", "neither a domain nor"),
        (b"adult/domains" + bytes(80), "unpack it"),
        (gzip.compress(b"a.example\n" * 99, mtime=0)[:-9], "is damaged"),
        ("# nothing\n", "there is no entry"),
        ("", "there is no entry"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_list_is_refused(listed, content, message):
    with pytest.raises(UsageError, match=message):
        lists.read_lists([listed(content)])


def test_the_odd_comma_of_a_long_list_is_part_of_its_address(listed):
    plain = "".join(f"a.example/{n}\n" for n in range(40))
    as_given, escaped = (lists.read_lists([listed(f"{plain}a.example/x?ids=1{comma}2")]) for comma in (",", "%2C"))
    assert as_given.tolist() == escaped.tolist() and len(as_given) == 41


URLS = ["https://ok.example/1", "https://x.bad.example/2", "https://a.example/page", None, "https://ok.example/5"]


def test_a_job_drops_the_listed_and_counts_the_unjudged_once(mill, listed):
    records = [{"id": n, "url": url, "text": f"Page {n % 4}."} for n, url in enumerate(URLS)]
    paths = [listed("bad.example", "domains"), listed("a.example/page", "urls"), listed("", "empty")]
    dataset = mill(records, block_urls=paths, id_column="id", dedup="exact")
    reasons = {1: "blocked: its domain is listed", 2: "blocked: its address is listed", 4: "exact duplicate"}
    assert {drop["id"]: drop["reason"] for drop in drops(dataset)} == reasons
    assert summary(dataset)["noted"] == {NO_ADDRESS: 1}


def test_the_address_may_be_nested_or_the_id_and_an_input_with_none_is_refused(mill, listed, tmp_path):
    path = listed(LIST)
    rows = [{"id": n, "metadata": {"url": url}, "text": "A page."} for n, url in enumerate(URLS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "nested.parquet")
    assert kept_ids(mill(tmp_path / "nested.parquet", block_urls=path, id_column="id")) == [0, 3, 4]

    source = write_jsonl(tmp_path / "chats/a.jsonl", [chat("Hi", "Hello") | {"link": url} for url in URLS[:3]])
    assert kept_ids(mill(source, task="sft", block_urls=path, id_column="link")) == URLS[:1]
    books = write_jsonl(tmp_path / "books/a.jsonl", [{"id": "a.txt/1", "text": "A book."}])
    with pytest.raises(UsageError, match=f"cannot filter {books}: its first records have no address"):
        mill((tmp_path / "nested.parquet", books), block_urls=path, id_column="id")


def test_an_append_needs_the_same_entries_in_any_file(mill, listed, tmp_path):
    def append(day, content):
        source = write_jsonl(tmp_path / f"{day}.jsonl", [{"id": day, "url": URLS[0], "text": f"Day {day}."}])
        return mill(source, output=tmp_path / "out", append=True, id_column="id", block_urls=listed(content, f"{day}"))

    append(1, LIST)
    assert kept_ids(append(2, "A.example/page\nbad.example")) == [1, 2]
    with pytest.raises(UsageError, match="--block-urls' entries was"):
        append(3, "bad.example")


@pytest.mark.parametrize("id_column", [None, "url"])
def test_a_masked_corpus_is_filtered_by_its_ids_or_its_masked_hosts_are_counted(mill, tmp_path, id_column):
    hosts = ["93.184.216.34", "[2606:4700::1111]", "mill.example"]
    pages = [{"url": f"http://{host}/a", "text": prose(n)} for n, host in enumerate(hosts)]
    corpus = curate(write_jsonl(tmp_path / "a.jsonl", pages), tmp_path / "corpus", mask_pii=True, id_column=id_column)
    (listed := tmp_path / "list.txt").write_text("\n".join(hosts[:2]))
    facts = summary(mill(corpus, block_urls=[str(listed)]))
    assert (facts["records_kept"], facts["noted"]) == ((1, {}) if id_column else (3, {MASKED_HOST: 2}))
