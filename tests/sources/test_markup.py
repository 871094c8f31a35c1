"""The limits on a page's markup, and the copy of it that the parser gets."""

import gzip
import random
import re

import pytest
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from beam_jobs.bad_records import Dropped
from beam_jobs.settings.choices import PageExtractor
from beam_jobs.sources.pages import markup
from beam_jobs.sources.pages.extractors import main_text
from beam_jobs.sources.pages.markup import bounded_copy
from tests.fixtures import DATA, needs_data

UNSEEN = ["script", "style", "title", "textarea", "iframe", "noembed", "noframes"]
TAGS = "a b font div span p li ul dd dl table tr td tbody h1 h2 form object button svg g br hr search x-y".split()  # noqa: SIM905


def characters(html):
    """All the text that an HTML5 parser finds, without the spaces."""
    tree = HTMLTree.parse(html)
    for element in list(tree.document.query_selector_all(",".join(UNSEEN))):
        element.text = ""
    return "".join(tree.body.text.split())


def children(element):
    child = element.first_element_child
    while child is not None:
        yield child
        child = child.next_element_sibling


def depth_and_size(html):
    level, depth, size = [HTMLTree.parse(html).body], 0, 0
    while level := [child for element in level for child in children(element)]:
        depth, size = depth + 1, size + len(level)
    return depth, size


def test_the_copy_has_the_text_that_a_parser_finds_in_the_page():
    parts = [
        "<!--",
        "-->",
        "<!x",
        "<?",
        "<",
        ">",
        "</",
        "<p a=",
        '"',
        "'",
        " ",
        "=",
        "é",
        "&lt;",
        "<b>",
        "</B>",
        "<li>",
    ]
    parts += ["<script>", "</script>", "</scripts>", "<STYLE>", "</style >", "<div>", "</div>", "<a href=a/>", "1", "2"]
    rng = random.Random(0)
    for _ in range(3000):
        html = "<body>" + "".join(rng.choices(parts, k=rng.randint(1, 14))) + " ."
        assert characters(bounded_copy(html)) == characters(html), html


def test_no_repeated_tags_make_a_tree_much_deeper_or_larger_than_the_limits():
    rng, dropped = random.Random(0), 0
    for _ in range(100):
        start = "".join(f"<{rng.choice(['b', 'font'])} a={n}>" for n in range(rng.choice([0, 100])))
        unit = "".join(f"<{rng.choice(['', '', '/'])}{tag}{rng.choice(['', '', '/'])}>x" for tag in rng.sample(TAGS, 4))
        html = rng.choice(["<p>", "<table>", "<h1>"]) + start + unit * 600
        try:
            depth, size = depth_and_size(bounded_copy(html))
        except Dropped:
            dropped += 1
        else:
            assert (depth <= 2 * markup.DEEPEST, size <= 2 * html.count("<")) == (True, True), unit
    assert 0 < dropped < 100


@pytest.mark.parametrize(
    "unit",
    ["<p>a", "<p><font size=1>a", "<li><b>a", "<dt>a<dd>b", "<tr><td><font>a<td><div>b", "<a name=a>b", "<option>a",
     "<br><img><hr>", "<div/>", "<b><p>a</b></p>", "<h1>a</h2>", "<div><span>a</div>", "<form>a</form>"],
)  # fmt: skip
def test_tags_that_old_pages_leave_open_are_no_nesting(unit):
    html = "<table>" * unit.startswith("<tr>") + unit * 1000
    assert characters(bounded_copy(html)) == characters(html)


@pytest.mark.parametrize(
    ("make", "limit", "detail"),
    [
        (lambda n: "<div>" * n, markup.DEEPEST, "256 levels"),
        (lambda n: "<b><!--</b>-->" * n, markup.DEEPEST, "256 levels"),
        (lambda n: "<br>" * n, markup.MOST_ELEMENTS, "50,000 elements"),
        (lambda n: "a</p>" * n, markup.MOST_ELEMENTS, "50,000 elements"),
        (lambda n: "</br>" * n, markup.MOST_ELEMENTS, "50,000 elements"),
        (lambda n: "<p" + " a='>'" * n + ">", markup.MOST_ATTRIBUTES_OF_A_TAG, "512 attributes in a tag"),
        (lambda n: "<body a>" * n, markup.MOST_ATTRIBUTES_OF_A_TAG, "512 attributes in a tag"),
        (lambda n: f"<p{' a' * 500}>" * n, 500, "250,000 attributes"),
    ],
)
@pytest.mark.parametrize("extractor", [PageExtractor.RESILIPARSE, pytest.param("trafilatura", marks=pytest.mark.slow)])
def test_a_page_is_dropped_just_past_a_limit(make, limit, detail, extractor):
    assert bounded_copy(make(limit))
    with pytest.raises(Dropped, match=detail):
        main_text(make(limit + 1), extractor)


def test_a_short_text_between_tags_is_kept_and_an_icon_is_not():
    parts = [
        *"不は、€≠—’कกé😀a.\x01\u200b",
        "&mdash;",
        "&#x2014;",
        "&#8364;",
        "&eacute;",
        "&lt;",
        "&#13;",
        " ",
        "<!---->",
    ]
    rng = random.Random(0)
    for _ in range(1000):
        html = f"<p>a<b>{''.join(rng.choices(parts, k=rng.randint(1, 3)))}</b>b"
        assert main_text(html, PageExtractor.RESILIPARSE) == extract_plain_text(html), html
    assert main_text("<p><i>&#xe900;</i> Où <i>\uf101</i> <b>où</b>", PageExtractor.RESILIPARSE) == "Où où"


@pytest.mark.parametrize("start", ["<article>", "<main>", "<div><article>", "<div><div><article>"])
def test_an_articles_list_is_kept_unless_it_is_of_links(start):
    html = f"{start}<p>Take<ul><li>two eggs<li>flour</ul><p>Mix<ul><li><a href=a>Home</a></ul>"
    assert main_text(html, PageExtractor.RESILIPARSE).split() == ["Take", "two", "eggs", "flour", "Mix"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows", ["<tr><td colspan=9999999999 rowspan=99>a" * 20, "<tr>" + "<td>a" * 100 + "<tr><td>a" * 1001]
)
def test_trafilatura_is_given_no_table_that_it_would_blow_up(rows):
    with pytest.raises(Dropped, match="100,000 table cells"):
        main_text(f"<table>{rows}", PageExtractor.TRAFILATURA)


@needs_data
def test_real_pages_give_the_text_that_they_do_with_only_their_scripts_and_comments_taken_out():
    unseen = re.compile(rf"<!--.*?-->|<({'|'.join(UNSEEN)})\b.*?</\1>", re.IGNORECASE | re.DOTALL)
    for path in (DATA / "crawl/articles").iterdir():
        html = gzip.decompress(path.read_bytes()).decode()
        ours, theirs = (
            extract_plain_text(each, main_content=True) for each in (bounded_copy(html), unseen.sub("", html))
        )
        assert ours == theirs, path
