"""`--quality c4`."""

import random
import textwrap

import pytest

from beam_jobs.curation.quality.boilerplate import without_boilerplate
from beam_jobs.curation.quality.rules import LineRule
from beam_jobs.curation.quality.stage import Quality
from shard_format import UsageError
from tests.curation.helpers import kept_ids, verdicts
from tests.curation.languages import MENUS, TEXTS
from tests.fixtures import ROOT, chat, segments

PAGE = TEXTS["en"]
LINE = PAGE.partition("\n")[0]


def cleaned(text, rule=LineRule.MENUS):
    return without_boilerplate([text], rule, 3)[0]


def test_articles_under_one_long_menu_are_no_duplicates(mill):
    file = ROOT / "tests/cases/curation/boilerplate/in.jsonl"
    assert len(kept_ids(mill(file, dedup="near", id_column="id"))) < 10
    dataset = mill(file, dedup="near", id_column="id", quality="c4")
    assert kept_ids(dataset) == list(range(10))
    assert not any("Menu" in segment.text for segment in segments(dataset))


@pytest.mark.parametrize("name", MENUS)
def test_menus_go_and_a_heading_stays(name):
    first, rest = TEXTS[name].split("\n", 1)
    article = f"{first}\n\n{MENUS[name].split()[0]}\n\n{rest}"
    page = f"{MENUS[name]}\n\n{article}\n{MENUS[name]}\n"
    assert cleaned(page) == cleaned(article) == article
    assert verdicts(Quality(quality="fineweb"), [page * 2]) != [None]
    assert verdicts(Quality(quality="c4,repetition,fineweb"), [page]) == [None]  # they judge what is left


@pytest.mark.parametrize(
    "content",
    [
        "The miller always keeps these in stock:\nwheat\nrye\nbarley\noats\nspelt",
        "Ingredients\n500 g flour\n2 eggs\n1 spoon of salt\n300 ml water\nMethod",
        "| grain | price |\n|---|---|\n| rye | 3 |\n| oats | 2 |\n| wheat | 4 |",
        "“Rye?”\n“No.”\nA pause\n“Oats?”\n“Yes.”",
        "    Then row[0] holds the first sack of the day.",
        "JavaScript is the language in which the mill's scales were programmed.",
        "JavaScript is a programming language that runs in every browser.",
        "This course requires JavaScript experience.",
        "Node does not support JavaScript modules before version 12.",
        "JavaScript enables a page to change after it has loaded.",
        "The court ruled that the company had broken its own privacy policy by selling the data.",
        "To make the crust, use cookies that are a day old.",
        "Then f(a,[1]) and g(ab,[1], c) give {1:[2]} or {key:[2]}, and row.[1] = 2 in [edit] mode.",
        "The wheel goes round\nAnd the stones go too,\nFrom dawn to dusk;\nThe whole year through,\nAnd so do we.",
        "The water runs by the mill\nAnd turns the wheel all day\nThe man is on the hill\nHis cat has run away",
        "import os\nfor name in os.listdir(path):\n    if name:\n        print(name)\n        os.remove(name)",
        "import os\nimport re\nimport sys\nimport time\na = 1\nb = 2\nc = 3\nd = 4",
        "Ann: coming tonight\nBob: not sure yet\nAnn: please do\nBob: fine",
        "Ingredients\n2 eggs\nSalt and pepper\nA pinch of sugar\nButter for the pan\nFresh parsley, chopped",
        "วันนี้อากาศดีมากเราจึงออกไปเดินเล่น\nแม่ทำอาหารเช้าให้ทุกคนในบ้าน\nพ่อขับรถไปทำงานตั้งแต่เช้า\nน้องสาวไปโรงเรียนกับเพื่อน",
    ],
)
def test_content_that_looks_like_boilerplate_stays(content):
    assert cleaned(page := f"{LINE}\n{content}\n{LINE}") == page


@pytest.mark.parametrize("width", [40, 50, 60, 72])
def test_wrapped_prose_stays_and_the_menus_around_it_go(width):
    for name, text in TEXTS.items():
        wrapped = "\n".join(textwrap.fill(line, width) for line in text.split("\n"))
        assert cleaned(wrapped) == wrapped, name
    for menu in (MENUS["en"], MENUS["en"].lower(), textwrap.indent(MENUS["en"], "  ")):
        wrapped = textwrap.fill(TEXTS["de"], width)
        assert cleaned(f"{menu}\n\n{wrapped}\n\n{menu}") == wrapped


@pytest.mark.parametrize(
    "notice",
    [
        "Privacy Policy | Terms of Use",
        "By signing up, you agree to the Terms of Use.",
        "See our cookie policy for the details.",
        "JavaScript is disabled in your browser.",
        "Your browser does not support JavaScript.",
        "This site requires JavaScript to work.",
        "Bitte aktivieren Sie JavaScript.",
        "JavaScriptを有効にしてください。",
    ],
)
def test_a_notice_goes(notice):
    assert cleaned(f"{LINE}\n{notice}\n{LINE}") == f"{LINE}\n{LINE}"


@pytest.mark.parametrize("counter", ["5 min read", "2 comments", "3 days ago"])
def test_a_counter_makes_no_recipe_of_a_menu(counter):
    assert cleaned(f"Home\nNews\nAbout us\nContact\nShop\n{counter}\n{LINE}") == f"{counter}\n{LINE}"


def test_citation_marks_go():
    cited = "Mills[edit]\nIt was built in 1702.[1] It burnt,[2][3] and was “lost.”[4] 很旧。[5]很大。[citation needed]"
    assert cleaned(cited) == "Mills\nIt was built in 1702. It burnt, and was “lost.” 很旧。很大。"


def test_a_title_after_a_menu_stays_and_notices_and_citations_go():
    title = "How the village saved its last water mill"
    notices = "Please enable JavaScript to see the comments.\nThis site USES COOKIES.\n" + "x" * 1001
    assert cleaned(f"{MENUS['en']}\n{title}\n{LINE}[1][23]\n{notices}") == f"{title}\n{LINE}"


def test_the_published_rules_can_be_chosen():
    page = f" {LINE}[1] \n\nHome\nA heading of five words\nAnd so it went on...\nWe teach JavaScript here."
    assert cleaned(page, LineRule.ORIGINAL) == LINE
    assert cleaned(page, LineRule.FINEWEB) == f"{LINE}\nA heading of five words\nAnd so it went on..."
    assert cleaned(f"{MENUS['zh'][:2]}\n{TEXTS['zh']}", LineRule.ORIGINAL) == TEXTS["zh"]
    one_sentence = PAGE.replace(".", ",").replace("\n", " ") + "."
    for lines, verdict in [("menus", None), ("fineweb", "c4 min_sentences")]:
        assert verdicts(Quality(quality="c4", quality_thresholds={"c4_lines": lines}), [one_sentence]) == [verdict]


def test_the_length_of_a_menu_can_be_set(mill):
    for lines, is_kept in [(None, True), (5, True), (4, False)]:
        thresholds = {"max_menu_lines": lines}
        dataset = mill([f"{MENUS['en']}\n{PAGE}"], quality="c4", quality_thresholds=thresholds)
        assert any("About us" in segment.text for segment in segments(dataset)) == is_kept


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("max_lorem_ipsum", f"{PAGE} Lorem Ipsum dolor."),
        ("max_curly_brackets", f"{PAGE} It ran {{fast}}."),
        ("min_sentences", LINE),
        ("min_sentences", MENUS["th"] * 20),
    ],
)
def test_each_rule_for_a_page_drops_it_unless_it_is_turned_off(rule, text):
    assert verdicts(Quality(quality="c4"), [PAGE, text]) == [None, f"c4 {rule}"]
    assert verdicts(Quality(quality="c4", quality_thresholds={rule: None}), [text]) == [None]


def test_only_whole_lines_go_and_never_prose():
    rng = random.Random(0)
    prose = [line for text in TEXTS.values() for line in text.split("\n")]
    others = [*"\n".join(MENUS.values()).split("\n"), "", " ", "\r", "Yes.", "1 egg", "More:", "# Mills", "\ud800"]
    for _ in range(500):
        lines = [rng.choice(prose if rng.random() < 0.2 else others) for _ in range(rng.randrange(25))]
        left = [line.strip() for line in cleaned("\n".join(lines)).split("\n") if line.strip()]
        given = iter(map(str.strip, lines))
        assert all(line in given for line in left)
        assert [line for line in left if line in prose] == [line for line in lines if line in prose]


def test_a_long_text_is_cleaned_to_its_end():
    long = f"{PAGE}\n" * 2000
    assert cleaned(long) == long
    assert cleaned(f"{long}{MENUS['en']}\nWe use cookies.\n{LINE}") == long + LINE


def test_what_cannot_be_edited_is_refused_at_launch(mill, tmp_path):
    with pytest.raises(UsageError, match="cannot edit a chat"):
        mill([chat("Why?", PAGE)], task="sft", quality="c4", output=tmp_path / "out")
    for ids, settings in [([{"input_ids": [1, 2, 3]}], {"columns": "input_ids"}), (mill([PAGE]), {})]:
        with pytest.raises(UsageError, match="cannot edit token ids"):
            mill(ids, quality="c4", output=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
