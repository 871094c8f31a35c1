"""`--language`. `make bench ROWS=languages` measures the model on real text."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from py3langid import langid

from beam_jobs.curation.language.codes import code_of, is_a_code
from beam_jobs.curation.language.detector import detect, model
from beam_jobs.curation.quality.languages import norms_of
from beam_jobs.curation.signs import count_signs
from shard_format import UsageError
from tests.corpus.helpers import curate, query
from tests.curation.fasttext_models import predicted, text_like, train
from tests.curation.helpers import drops, kept_ids, numbered
from tests.curation.languages import MENUS, TEXTS
from tests.fixtures import chat, segments, write_jsonl

PAGES = {code: text for code, text in TEXTS.items() if is_a_code(code)}
LABELS = ("en", "cmn_Hani", "ceb_Latn")


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("zh", "zh ZH zh-Hant zh_CN zho chi cmn_Hani __label__zh Chinese"),
        ("he", "iw heb heb_Hebr"),
        ("no", "nb nob_Latn nor nb-NO"),
        ("en", "eng_Latn en-US English"),
        ("sq", "als_Latn"),
        ("als", "__label__als"),
        ("ceb", "ceb_Latn"),
        ("und", "und zxx_Latn"),
    ],
)
def test_a_language_has_one_code(code, names):
    assert set(map(code_of, names.split())) == {code}


def test_threads_find_what_one_finds():
    texts = [text[:300] for text in PAGES.values()] * 40
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(detect, [texts] * 8)) == [detect(texts)] * 8


def test_each_of_the_models_languages_has_thresholds():
    assert [code for code in model().codes if norms_of(code).stop_words == () or code_of(code) != code] == []


@pytest.mark.parametrize("code", PAGES)
def test_a_page_is_known_in_any_case_at_any_length_and_under_an_english_menu(code):
    text = PAGES[code]
    found = detect([text, text.upper(), text * 600, f"{MENUS['en']}\n{text}", text.replace(" ", " " * 40)])
    assert [each for each, _ in found] == [code] * 5 and 0.9 < found[0][1] <= 1


def test_the_compiled_model_gives_what_its_library_does():
    library, rng = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True), random.Random(0)
    rare = ("an", "ary", "arz", "ext", "hbo", "pcm", "wuu", "yue")
    for text in rng.choices(list(TEXTS.values()), k=150):
        sample = text[rng.randrange(100) :][: rng.randrange(20, 200)]
        odds = {code_of(label): score / 20 if label in rare else score for label, score in library.rank(sample)}
        code, score = model().classify(sample)
        assert score == pytest.approx(odds[code] / sum(odds.values()), abs=0.03)
        assert score == pytest.approx(max(odds.values()) / sum(odds.values()), abs=0.03)


def test_any_text_gets_an_answer():
    assert set(detect(["", " \n", "Hi", "\0\ud800", "1234 5678 " * 99, "ދިވެހިރާއްޖެ " * 9])) == {("und", 0)}
    rng = random.Random(0)
    sizes = [(rng.choice([0x80, 0x800, 0x110000]), rng.choice([1, 3, 9, 600])) for _ in range(300)]
    texts = ["".join(chr(rng.randrange(highest)) for _ in range(length)) for highest, length in sizes]
    assert all(code in model().codes and 0 <= score <= 1 for code, score in detect(texts))
    assert detect([]) == []


def test_signs_are_counted_as_plain_python_does():
    rng, signs = random.Random(0), (" the", "and ", "mill")
    lines = "\n".join(PAGES.values()).split("\n")
    texts = [" ".join(rng.choices(lines, k=rng.randrange(30))) for _ in range(300)] + ["MILL", "mil", "l", "ŭill"]
    counts, sizes = count_signs(texts, signs)
    assert counts.tolist() == [[text.lower().count(sign) for sign in signs] for text in texts]
    assert sizes.tolist() == [len(text.encode()) for text in texts]


def test_a_quotation_in_english_does_not_decide():
    assert [code for code, _ in detect([PAGES["en"] + PAGES[each] * 3 for each in ("de", "zh")])] == ["de", "zh"]


@pytest.mark.parametrize("dedup", [None, "near"])
def test_a_job_keeps_the_languages_that_are_named(mill, dedup):
    dataset = mill(numbered([*PAGES.values(), "1 2 3"]), language="zh-CN,iw,German", id_column="id", dedup=dedup)
    codes = [*PAGES, "und"]
    assert {codes[number] for number in kept_ids(dataset)} == {"zh", "he", "de"}
    assert all((drop["stage"], drop["detail"]) == ("language", codes[drop["id"]]) for drop in drops(dataset))


def test_a_chat_has_the_language_of_its_turns(mill):
    chats = numbered(chat(*PAGES[code].split("\n")[:2]) for code in ("en", "fr"))
    assert kept_ids(mill(chats, task="sft", language="fr", id_column="id", max_target_length=512)) == [1]


@pytest.mark.parametrize("code", ["xx", "cn", "klingon", ""])
def test_a_code_that_the_model_never_gives_is_refused(mill, code):
    with pytest.raises(UsageError, match=f"cannot detect `{code}`. Its codes include: ace, af, "):
        mill(["mill"], language=f"en,{code}")


def test_a_users_stage_and_a_condition_see_the_columns(mill, write_module):
    write_module(
        "label.py",
        "class Label:\n    def __call__(self, documents):\n        for each in documents:\n"
        "            each.text = '{language} {language_score:.0f}'.format(**each.columns)\n",
    )
    dataset = mill(list(PAGES.values()), language="ru,th", stage="label:Label")
    assert sorted(segment.text[:4] for segment in segments(dataset)) == ["ru 1", "th 1"]
    dataset = mill(numbered(PAGES.values()), where="language = 'de' AND language_score > 0.9", id_column="id")
    assert kept_ids(dataset) == [1]


@pytest.fixture(scope="module")
def users_model(tmp_path_factory):
    return train(tmp_path_factory.mktemp("model") / "languages.bin", LABELS)


def test_a_users_model_gives_the_codes_and_scores_that_fasttext_does(users_model, tmp_path):
    rng = random.Random(0)
    texts = [text_like(label, rng) for label in LABELS]
    raw = write_jsonl(tmp_path / "raw.jsonl", numbered([*texts, "1 2 3"]))
    rows = query(curate(raw, tmp_path / "corpus", language_model=users_model), "language, language_score")
    assert [row["language"] for row in rows] == ["en", "zh", "ceb", "und"]
    scores = [predicted(users_model, texts)[label][number] for number, label in enumerate(LABELS)]
    assert [row["language_score"] for row in rows] == pytest.approx([*scores, 0], abs=1e-3)


def test_a_users_model_decides_which_codes_there_are_and_is_part_of_the_recipe(users_model, mill, tmp_path):
    pages = numbered(text_like(label, random.Random(0)) for label in LABELS)
    source, settings = write_jsonl(tmp_path / "raw.jsonl", pages), {"id_column": "id", "output": tmp_path / "out"}
    with pytest.raises(UsageError, match="cannot detect `de`. Its codes include: ceb, en, und, zh"):
        mill(source, language="de", language_model=users_model)
    assert kept_ids(mill(source, language="ceb", language_model=users_model, dedup="exact", **settings)) == [2]
    other = train(tmp_path / "other.bin", LABELS, dim=4)
    with pytest.raises(UsageError, match="language_model"):
        mill(source, language="ceb", language_model=other, dedup="exact", append=True, **settings)


def test_a_corpus_keeps_its_languages_unless_a_model_is_given(users_model, mill, tmp_path):
    raw = write_jsonl(tmp_path / "raw.jsonl", numbered(text_like(label, random.Random(0)) for label in LABELS))
    by_model, built_in = curate(raw, tmp_path / "a", language_model=users_model), curate(raw, tmp_path / "b")
    assert kept_ids(mill(by_model, language="ceb", id_column="id")) == [2]
    assert kept_ids(mill(built_in, language="ceb", language_model=users_model, id_column="id")) == [2]
    again = curate(built_in, tmp_path / "c", language_model=users_model)
    assert query(again, "language, language_score") == query(by_model, "language, language_score")
