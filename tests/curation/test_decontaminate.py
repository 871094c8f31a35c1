"""Test items are found however they are set, and what many of them share is no evidence."""

import functools
import json
import random
import re
import textwrap
import unicodedata
from itertools import permutations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs import Recipe
from beam_jobs.curation.decontamination.benchmarks import read_benchmarks
from beam_jobs.curation.decontamination.detector import Detector
from beam_jobs.curation.decontamination.stage import Decontamination
from beam_jobs.document import Text
from beam_jobs.maintain.verify import verify
from benchmarks.near_copies import python_files
from benchmarks.printed_items import BENCHMARKS
from shard_format import UsageError
from shard_format.snapshot import Snapshot
from shard_format.tally import Tally
from tests.curation.helpers import as_documents, drops, numbered, prose, words
from tests.fixtures import CASES, DATA, chat, needs_data, previewed, said, summary, write_jsonl

INSTRUCTION = (
    "Read the following problem with care, think step by step, and give only the final number as your answer. "
)
QUESTION = (
    "Zoë’s well-known café sells 1,200 crêpes a day; if she doesn't open on Straße days, how many are left unsold?"
)
SLOW = {"ARC": pytest.mark.slow}
DISGUISES = [
    str.upper,
    lambda text: re.sub(r"[^\w\s]", "", text),
    lambda text: re.sub(r"[^\w\s]", " ", text),
    lambda text: textwrap.fill(text, 12).replace("\n", "\r\n> "),
    lambda text: unicodedata.normalize("NFD", text).replace("sells", "se\u00adlls"),
    lambda text: text.replace(" a day", " each day"),
]


@pytest.fixture
def found(mill, tmp_path):
    """Returns the items that each dropped record holds, both numbered from 0. Plain texts need no job."""

    def run(records, items, columns="", **settings):
        benchmark = write_jsonl(tmp_path / "bench.jsonl", items) if isinstance(items, list) else items
        settings["decontaminate"] = f"{benchmark}{columns}"
        if not all(isinstance(each, str) for each in records):
            dataset = mill(numbered(records), id_column="id", max_target_length=4096, **settings)
            return {drop["id"]: [item["record"] - 1 for item in drop["items"]] for drop in drops(dataset)}
        stage, documents = Decontamination(**settings), as_documents(map(Text, records))
        assets = stage.assets(Recipe(output=tmp_path / "unused", max_target_length=8), Tally())
        stage.load(assets.content, rules=None)(documents)
        return {n: [hit.record - 1 for hit in each.problem.hits] for n, each in enumerate(documents) if each.problem}

    return run


@functools.cache
def real_pages():
    return pq.read_table(DATA / "text/c4_parquet/c4-train-00000-of-01637.parquet")["text"].to_pylist()


def hidden(text, seed=0, length=400):
    return f"{prose(1000 + seed, length)[seed:]} {text} {prose(2000 + seed, length)}"


def test_an_item_is_found_in_any_disguise_and_at_any_alignment(found):
    texts = [hidden(disguise(QUESTION), seed) for seed in range(9) for disguise in DISGUISES]
    clean = [hidden(QUESTION[:50]), hidden(""), "!"]
    assert found(texts + clean, [prose(0, 16), QUESTION]) == {number: [1] for number in range(len(texts))}


def test_an_item_is_found_across_the_cut_in_a_very_long_document(found):
    text = ("mill wheel " * 100_000)[: (1 << 20) - 40] + QUESTION + hidden("")
    assert found([text, "mill"], [QUESTION]) == {0: [0]}


@pytest.mark.parametrize("count", [2, 5, 60])
@pytest.mark.parametrize("is_a_column", [False, True])
def test_a_shared_instruction_is_no_evidence_and_hides_no_item(found, count, is_a_column):
    instruction = INSTRUCTION + prose(99)
    questions = [prose(seed, 16) for seed in range(count)]
    items = [{"task": instruction, "q": each} if is_a_column else {"q": f"{instruction} {each}"} for each in questions]
    texts = [
        hidden(instruction),
        f"{instruction} {prose(77, 16)}",
        hidden(questions[0]),
        f"{instruction} {questions[1]}",
    ]
    assert found(texts, items) == {2: [0], 3: [1]}


@pytest.mark.parametrize("files", [1, 3])
def test_a_question_in_several_wordings_is_still_found(mill, tmp_path, files):
    questions = [prose(seed, 24) for seed in range(30)]
    items = [
        form.format(each)
        for form in ("Question: {} Answer:", "{} Think step by step.", "Solve. {}")
        for each in questions
    ]
    size = len(items) // files
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", items[n * size :][:size]) for n in range(files)]
    listed = drops(mill([*map(hidden, questions), hidden("")], decontaminate=paths))
    assert [len(drop["items"]) for drop in listed] == [3] * 30


def test_short_choices_are_no_evidence_by_themselves(found):
    choices = ["United States", "United Kingdom", "Canada", "Australia"]
    item = {"id": "geo-1", "q": "Which of these countries is the largest by area?", "choices": choices}
    assert found([hidden(", ".join(choices)), hidden(item["q"])], [item]) == {1: [0]}


def test_the_first_item_of_a_file_with_no_header_is_found(found, tmp_path):
    (tmp_path / "bench.tsv").write_text(f"{prose(1, 16)}\t1\n{prose(0, 16)}\t2\n")
    assert found([prose(1, 16), prose(0, 16), "mill"], tmp_path / "bench.tsv") == {0: [0], 1: [1]}


def test_items_that_differ_only_in_a_number_must_be_there_whole(found):
    items = [f"{INSTRUCTION}What is {number} times 7?" for number in range(100, 400)]
    assert found([INSTRUCTION + "What is 9 times 7?", hidden(items[5].lower())], items) == {1: [5]}


def test_short_items_are_counted_and_drop_nothing(found, tmp_path, tokenizer):
    items = [{"q": "The mill?", "a": "yes"}, {"q": "What turns the old wheel", "a": "the water of the river"}]
    assert found(
        ["The mill? yes", "What turns the old wheel? The water of the river.", "What turns the old wheel"], items
    ) == {1: [1]}
    _, preview = previewed(
        write_jsonl(tmp_path / "a.jsonl", ["a"]), decontaminate=tmp_path / "bench.jsonl", tokenizer=tokenizer
    )
    assert f"{tmp_path}/bench.jsonl: 1 item too short to search for" in said(preview)


def test_only_the_named_columns_count_and_each_by_itself(found):
    items = [{"q": prose(0, 16), "a": {"text": prose(1, 24)}, "notes": prose(2, 24)}]
    texts = [hidden(prose(seed, 24)) for seed in range(3)]
    assert found([*texts, "mill"], items) == {0: [0], 1: [0], 2: [0]}
    assert found(texts, items, ":q,a.text") == {0: [0], 1: [0]}


def test_chats_and_pairs_are_searched_in_every_turn(found):
    shots = {"role": "system", "content": f"For example: {QUESTION}"}
    chats = [chat("Hi", "Hello"), chat("Hi", QUESTION), {"messages": [shots, *chat("a", "b")["messages"]]}]
    call = {"name": "solve", "arguments": {"problem": textwrap.fill(QUESTION, 15)}}
    chats.append(chat("Hi", {"role": "assistant", "content": "", "tool_calls": [call]}))
    assert found(chats, [chat(QUESTION, "Many.")], task="sft") == {1: [0], 2: [0], 3: [0]}
    pairs = [{"prompt": "Say", "chosen": " a", "rejected": rejected} for rejected in (" b", QUESTION)]
    assert found(pairs, [QUESTION], task="dpo") == {1: [0]}


@pytest.mark.parametrize("kind", ["parquet", "csv", "txt", "folder", "dataset"])
def test_any_source_is_a_benchmark(found, mill, tmp_path, kind):
    path = tmp_path / f"bench.{kind}"
    if kind == "parquet":
        pq.write_table(pa.table({"question": [prose(0, 16), QUESTION]}), path)
    elif kind == "folder":
        write_jsonl(path / "test.jsonl", [prose(0, 16), QUESTION])
        write_jsonl(path / "train.jsonl", [prose(1, 16)])
    elif kind == "dataset":
        path = mill([prose(0, 16), QUESTION])
    else:
        path.write_text(f'question\n"{QUESTION}"\n')
    assert found([hidden(QUESTION), hidden(prose(1, 16))], path) == {0: [1]}


def test_the_benchmark_may_move_but_not_change_and_is_not_needed_to_verify(mill, tmp_path):
    benchmark = write_jsonl(tmp_path / "bench.jsonl", [QUESTION])
    settings = {"output": tmp_path / "out", "append": True}
    dataset = mill([QUESTION, "mill"], decontaminate=benchmark, **settings)
    moved = benchmark.rename(tmp_path / "moved.jsonl")
    assert verify(Snapshot.open(dataset), deep=1).problems == []
    mill([QUESTION, "wheel"], decontaminate=moved, **settings)
    assert summary(dataset)["benchmark_hits"] == {str(benchmark): 1, str(moved): 1}
    with pytest.raises(UsageError, match="--decontaminate's items"):
        mill(["stone"], decontaminate=write_jsonl(moved, [prose(0)]), **settings)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent.jsonl", "No input file matches"),
        ("bench.jsonl:question", "no text in `question`; the columns are: q, n"),
        ("bench.jsonl:q,n", "no text in `n`"),
        ("short.jsonl", "enough text of its own"),
        ("cut.jsonl", "record 2: the line is not valid JSON"),
    ],
)
def test_a_bad_benchmark_is_refused_before_any_work(mill, tmp_path, given, message):
    write_jsonl(tmp_path / "bench.jsonl", [{"q": QUESTION, "n": 1}])
    write_jsonl(tmp_path / "short.jsonl", ["yes"])
    (tmp_path / "cut.jsonl").write_text(json.dumps({"q": QUESTION}) + '\n{"q": "Wh')
    with pytest.raises(UsageError, match=f"--decontaminate .*{message}"):
        mill(["mill"], decontaminate=tmp_path / given, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs_data
@pytest.mark.parametrize("name", ["chat/gsm8k_test.jsonl", "text/mgsm_ja.tsv", "text/mgsm_te.tsv"])
def test_real_questions_are_found_in_real_pages_and_nothing_else_is(found, name):
    lines = (DATA / name).read_text().splitlines()
    questions = [json.loads(line)["question"] if name.endswith("jsonl") else line.split("\t")[0] for line in lines]
    pages = real_pages()
    planted = dict(enumerate(random.Random(0).sample(range(len(questions)), 50)))
    texts = [page + textwrap.fill(questions[planted[n]], 30) if n in planted else page for n, page in enumerate(pages)]
    assert found(texts, questions) == {number: [item] for number, item in planted.items()}


@pytest.mark.parametrize(
    ("case", "benchmark", "expected"),
    [
        ("decontam-column-order", "choices-first.jsonl", [0]),
        ("decontam-column-order", "question-first.jsonl", [0]),
        ("decontam-lettered-choices", "quiz.csv", [0, 1]),
        ("decontam-turns", "bench.jsonl", [0]),
        ("partial-contamination", "bench.jsonl", [0, 1]),
        ("decontam-source-url", "quiz.csv", []),
        ("decontam-shared-instruction", "quiz.jsonl", [0]),
    ],
)
def test_benchmarks_as_they_are_downloaded(found, case, benchmark, expected):
    records = list(map(json.loads, (CASES / f"curation/{case}/in.jsonl").read_text().splitlines()))
    is_chat = "messages" in records[0]
    clean = chat("Hi", "Hello") if is_chat else "mill"
    assert (
        list(found([*records, clean], CASES / f"curation/{case}/{benchmark}", task="sft" if is_chat else "pretrain"))
        == expected
    )


@pytest.mark.parametrize("names", [("topic", "question", "choices"), ("a", "b", "c")])
def test_the_order_and_the_names_of_columns_do_not_matter_and_a_topic_is_no_evidence(found, names):
    values = [
        "The long history of water mills along the river",
        "Which river runs through the old town to the sea?",
        ["Lea", "Tam"],
    ]
    for order in permutations(range(3)):
        item = {names[place]: values[place] for place in order}
        assert found([hidden(values[0]), hidden(values[1])], [item]) == {1: [0]}


def test_the_threshold_is_the_share_of_a_question_that_must_be_there(found):
    question = prose(0, 80)
    texts = [hidden(question[: len(question) * tenths // 10]) for tenths in (2, 4, 7, 10)] + [hidden(question[250:])]
    assert list(found(texts, [question])) == [1, 2, 3, 4]
    assert list(found(texts, [question], decontaminate_threshold=0.6)) == [2, 3]
    assert list(found(texts, [question], decontaminate_threshold=1)) == [3]
    with pytest.raises(UsageError, match="--decontaminate-threshold needs --decontaminate"):
        Recipe(output="unused", max_target_length=8, decontaminate_threshold=0.5)


def test_choices_inside_a_question_may_have_other_labels_and_another_order(found):
    item = "What turns a mill? (A) running water (B) a tame horse (C) the wind"
    page = "<p>What turns a <i>mill</i>?</p><ol><li>1: the wind</li><li>2: running water</li></ol>"
    assert found([hidden(page), hidden("What turns a mill?"), hidden("running water, the wind")], [item]) == {0: [0]}


def test_the_items_that_are_counted_as_too_short_are_the_very_ones_that_planting_does_not_find(mill, tmp_path):
    rng = random.Random(0)

    def phrase(most):
        count = rng.randint(1, most)
        return (
            " ".join(words(rng, count))
            if rng.random() < 0.8
            else "".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(count))
        )

    items = [
        {
            "id": f"quiz-{number}",
            "choices": [phrase(2) for _ in range(rng.choice([0, 0, 2, 4]))],
            "question": "Which of the following sentences is the true one?"
            if number % 9 == 0
            else phrase(7) + rng.choice("? "),
            "answer": rng.choice(["A", "yes", phrase(2)]),
        }
        for number in range(600)
    ]
    pages = [
        hidden(
            f"Q: {item['question']} {' '.join(map('({}) {}'.format, 'ABCD', item['choices']))} A: {item['answer']}",
            length=16,
        )
        for item in items
    ]
    benchmark = write_jsonl(tmp_path / "bench.jsonl", items)
    dataset = mill(numbered(pages), decontaminate=benchmark, id_column="id")
    hits = {drop["id"]: [item["record"] - 1 for item in drop["items"]] for drop in drops(dataset)}
    assert all(own == [number] for number, own in hits.items())
    assert 50 < summary(dataset)["usage"]["short_item"][str(benchmark)] == 600 - len(hits) < 300


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW.get(name, ())) for name in BENCHMARKS])
def test_real_items_are_found_as_pages_print_them_and_clean_text_is_spared(name):
    benchmark = BENCHMARKS[name]
    recipe = Recipe(output="unused", max_target_length=8, decontaminate=DATA / benchmark.file)
    detector = Detector(
        read_benchmarks(recipe.decontaminate, recipe.output, Tally())[0], recipe.decontaminate_threshold
    )
    for forms, share in ((benchmark.whole, 0.98), (benchmark.cut, 0.95)):
        texts = [hidden(text, length=8) for form in forms.values() for text in map(form, benchmark.items(DATA)) if text]
        assert len(detector.hits(texts)) >= share * len(texts) > 100
    assert detector.hits(real_pages() + python_files()) == {}


def test_an_item_that_is_counted_as_searched_for_is_found_as_it_stands(mill, tmp_path):
    items = ["What is 6 x 9? (A) 54 (B) 56 (C) 51 (D) 64", "Sort the list.\nExample: 2 1", "Add 7. (A) 1 (B) 2"]
    items += ["Which is wet? (A) the river (B) the stone", "By www.mill.example, how far is the Moon from the Earth?"]
    items += ["See https://mill.example/a/long/address and say what turns the wheel of the mill."]
    benchmark = write_jsonl(tmp_path / "bench.jsonl", items)
    dataset = mill(list(map(hidden, items)), decontaminate=benchmark)
    assert [drop["record"] for drop in drops(dataset)] == [4, 5, 6]
    assert summary(dataset)["usage"]["short_item"] == {str(benchmark): 3}


def test_items_in_lists_of_one_object_count_each_by_itself(found, tmp_path):
    asked = [
        {"question": text, "answers": [{"text": answer}]}
        for text, answer in (("Who ground the corn?", "The old miller"), (QUESTION, "9"))
    ]
    scored = {"examples": [{"input": "What turns a mill?", "target_scores": {"running water": 1, "a horse": 0}}]}
    for name, content in {"a": {"data": [{"paragraphs": [{"context": prose(5), "qas": asked}]}]}, "b": scored}.items():
        write_jsonl(tmp_path / f"bench/{name}.json", [content])
    texts = ["Who ground the corn? The old miller.", QUESTION, "What turns a mill? a) a horse b) running water", "mill"]
    assert found(texts, tmp_path / "bench") == {0: [0], 1: [1], 2: [0]}


@pytest.mark.parametrize(
    "top",
    ["Planets orbit,input,stars and suns,A\n", "A quiz\n\nquestion,A,B,answer\nPlanets orbit,input,stars and suns,A\n"],
)
def test_a_tables_first_row_or_title_hides_no_item(found, tmp_path, top):
    (tmp_path / "bench.csv").write_text(f"{top}{prose(0, 8)}?,yes,no,B\n{prose(1, 8)}?,yes,no,A\n")
    assert list(found([hidden(prose(0, 8)), "mill"], tmp_path / "bench.csv")) == [0]


def test_variants_with_other_numbers_and_a_numbered_instruction_hide_no_part_of_a_question(found):
    twins = [f"{number} {prose(0, 24)} {number} {prose(1, 24)}" for number in (7, 8)]
    numbered_steps = [f"Follow the rules. 1. Think it over. 2. Be brief. {prose(seed, 48)}" for seed in range(2, 20)]
    assert list(
        found([twins[0][:200], prose(2, 24), "Follow the rules. 1. Think it over."], twins + numbered_steps)
    ) == [0, 1]


def test_escapes_and_any_attributes_hide_nothing(found):
    question = "磨坊的水车是靠什么力量来推动的呢？🙂"
    forms = [json.dumps(question), "".join(f'<span data-w class="w">{each}</span>&amp;nbsp;' for each in question)]
    assert list(found([*forms, "[url=" * 99, r"\ud800"], [question])) == [0, 1]


PANGRAM = "the quick brown fox jumps over the lazy dog"


@pytest.mark.parametrize("name", ["question", "description"])
@pytest.mark.parametrize(
    ("count", "cases"),
    [
        (1, lambda text: {"tests": [{"input": text, "output": "1"}, {"input": "2 2", "output": "4"}]}),
        (3, lambda text: {"tests": [{"input": text}, {"input": "2 2"}]}),
        (3, lambda text: {"examples": [{"input": text}, {"input": "2 2"}]}),
        (3, lambda text: {"public_tests": {"input": [text], "output": ["1"]}, "solution": f"{prose(9, 99)} {text}?"}),
    ],
)
def test_a_problems_test_cases_are_no_items(found, name, count, cases):
    items = [{"name": f"p{n}", name: prose(n, 48)} | cases(f"{n} 2" if n else PANGRAM) for n in range(count)]
    assert found([hidden(prose(0, 24)), hidden(PANGRAM)], items) == {0: [0]}


def asked(name, seeds):
    return [{name: f"{INSTRUCTION}{prose(seed, 16)}", "target": "1"} for seed in seeds]


@pytest.mark.parametrize(
    "records",
    [
        [{"instruction": PANGRAM, "examples": asked("input", range(8))}],
        [{"name": f"t{n}", "examples": asked("input", range(n, n + 4))} for n in (0, 4)],
        [{"text": prose(50 + n), "questions": asked("question", range(n, n + 4))} for n in (0, 4)],
    ],
)
def test_what_stands_round_a_list_of_items_is_none(found, records):
    assert found([hidden(prose(5, 16)), hidden(INSTRUCTION), hidden(PANGRAM)], records) == {0: [5]}


@pytest.mark.parametrize("count", [1, 3])
def test_a_question_is_found_beside_its_steps(found, count):
    items = [{"question": prose(seed, 16), "steps": [{"question": "Who?"}] * 2} for seed in range(count)]
    assert found([hidden(prose(0, 16)), "mill"], items) == {0: [0]}


@pytest.mark.parametrize(
    "form",
    ["What is {} times {}? {}", "{2}\nAdd {0} and {1}.\nBe brief, and do not explain yourself.", "Add {} to {} and {}"],
)
def test_a_template_with_other_numbers_is_no_item(found, form):
    *items, other = (form.format(100 + 7 * n, 900 - 11 * n, INSTRUCTION) for n in range(31))
    assert found([hidden(items[3]), hidden(INSTRUCTION), hidden(other)], items) == {0: [3]}


@pytest.mark.parametrize("size", [2, 8])
def test_questions_with_one_last_sentence_are_found_whole(found, size):
    items = [f"{' '.join(words(random.Random(seed), size))}. How many does that make altogether?" for seed in range(20)]
    assert found([hidden(items[3]), hidden("How many does that make altogether?")], items) == {0: [3]}
