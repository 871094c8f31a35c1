"""Made `tests/golden/writer-3`, and checked what it expects against transformers and the ids that are listed here.

`python -m tests.pinned.record_third_release` records only what is not stored yet. It never writes a file again.
"""

import gzip
import hashlib
import importlib
import io
import json
import re
import runpy
import tempfile
import zipfile
from itertools import groupby
from pathlib import Path

import fsspec
import transformers

from examples.sample_crawl import response
from tests.curation.helpers import prose
from tests.fixtures import ROOT, chat, small_tokenizer, take
from tests.images.conftest import PROCESSOR, TEMPLATE
from tests.photos import opened, photo
from tests.pinned import interface
from tests.pinned import third_release as release
from tests.pinned.format_2 import command
from tests.pinned.third_release import DATASETS, GOLDEN, HOME

PHOTOS = {f"{n}.png": photo(n, size) for n, size in enumerate([(16, 16), (32, 16), (16, 48), (32, 32)])}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
ARTICLE = (
    "The miller of {0} opens the gate at dawn, and the water runs over the wheel with a steady sound. "
    "Farmers bring their grain to the door in sacks that have been dried for a week. "
    "The stones turn slowly, so that the flour stays cool and keeps its taste. "
    "Anyone who wants to visit the mill at {0} may write to {1} before the end of the month."
)


def page(number, text=None, **others):
    return {"id": number, "text": text or prose(number, 32)} | others


def asked(number, question=None, answer=None, **others):
    return {"id": number} | chat(question or prose(number, 8), answer or prose(-1 - number, 8)) | others


def shown(number, *images):
    return asked(number, "<image>" * len(images) + "what turns", "the wheel", images=[f"{n}.png" for n in images])


def pair(number):
    return {"id": number, "prompt": prose(number, 8), "chosen": "the mill", "rejected": "a stone"}


def token_ids(number):
    ids = list(range(number, number + 9))
    return {"id": number, "ids": ids} | ({"labels": [-100] * 4 + ids[4:]} if number > 2 else {})


def site(town, text=None):
    return {"id": f"https://{town}.example/", "text": text or ARTICLE.format(town, "desk@mill.example")}


def program(name):
    return {"id": f"{name}.py", "text": f"def {name}():\n    return 42\n"}


def _inputs():
    """For each dataset, its files. None deletes one."""
    sums = [
        asked(number, f"What is the flour of 3x {sign} 5 sacks, if the old mill wheel turns all day?", "water runs")
        for number, sign in ((20, "+"), (21, "-"), (22, "*"), (23, "+"))
    ]
    chats = [*map(asked, range(6)), sums[0], sums[1], asked(0) | {"id": 24}, asked(0) | {"id": 25, "reward": 2}]
    again = [asked(30 + n, prose(n, 8).upper(), "the river") for n in range(6)]  # the same questions, in capitals
    graded = [page(n, grade=1 + n % 2) for n in range(6)]
    return {
        "images": {
            "1/a.jsonl": [shown(0, 0), shown(1, 1, 2), shown(2), shown(3, 0), shown(4, 2, 0)],
            **{f"1/{name}": content for name, content in PHOTOS.items()},
            "later/b.jsonl": [shown(5, 1, 2), shown(6, 3)],
        },
        "chats": {
            "1/a.jsonl": [{"reward": 1} | each for each in chats],
            "2/b.jsonl": [asked(6, reward=1)],
            "later/c.jsonl": [{"reward": 1} | each for each in (*sums[2:], asked(6) | {"id": 26}, *again)],
        },
        "pairs": {"1/a.jsonl": [pair(0), pair(1), pair(2)], "later/b.jsonl": [pair(3)]},
        "prompts": {"1/a.jsonl": [asked(0), asked(1), asked(2)], "later/b.jsonl": [asked(3)]},
        "token_ids": {"1/a.jsonl": [token_ids(0), token_ids(1), token_ids(2)], "later/b.jsonl": [token_ids(3)]},
        "code": {"1/mill.py": [program("mill")], "1/river.py": [program("river")], "later/weir.py": [program("weir")]},
        "archive": {"1/a.jsonl": [page(0), page(1)], "1/b.zip": [page(2), page(3)], "later/c.jsonl": [page(4)]},
        "pages": {
            "1/a.warc.gz": [site("Ash"), site("Short", "The mill is shut today."), site("Elm")],
            "later/b.warc.gz": [site("Long", ARTICLE.format("Yew", "us") + " " + prose(0)), site("Oak")],
        },
        "corpus": {
            "1/a.jsonl": [*graded, page(6, prose(0, 32) + " Yes.", grade=2)],
            "later/b.jsonl": [page(7, grade=2, note="late"), page(8, prose(1, 32), grade=2), page(9, grade=3)],
        },
        "from_corpus": {},
        "purged": {
            "1/a.jsonl": [*map(page, range(6)), page(6, prose(0, 32) + " Yes.")],
            "2/b.jsonl": list(map(page, range(10, 16))),
            "later/c.jsonl": [
                page(20, prose(1, 32)),
                page(2, prose(21, 32)),
                page(3, prose(22, 32)),
                page(23, prose(3, 32)),
                page(24, prose(10, 32) + " No."),
                page(25),
            ],
        },
        "against": {
            "1/a.jsonl": [page(30), page(31, prose(4, 32) + " Yes."), page(32, prose(1, 32)), page(33)],
            "later/b.jsonl": [page(34, prose(11, 32).upper()), page(35, prose(2, 32)), page(36)],
        },
        "corrected": {
            "1/a.jsonl": list(map(page, range(8))),
            "1/b.jsonl": [page(10, prose(0, 32)), page(11), page(12)],
            "2/a.jsonl": [page(n, prose(40 + n, 32)) for n in range(1, 6)],
            "later/c.jsonl": [page(20, prose(41, 32)), *(page(20 + n, prose(40 + n, 32).upper()) for n in range(2, 6))],
        },
        "orphaned": {
            "1/a.jsonl": [page(0), page(1)],
            "1/b.jsonl": [page(10, prose(0, 32)), page(11)],
            "2/a.jsonl": [page(1), page(2)],
            "2/b.jsonl": None,
            "later/b.jsonl": [page(10, prose(0, 32)), page(11)],
        },
    }


REMOVALS = {
    "corpus": [["--id=3"]],
    "purged": [["--id=1"], [f"--record={HOME}/inputs/purged/a.jsonl:4"], ["--id=2", "--purge"]],
}
# The ids that each dataset must have, and those that its append must add.
KEPT = {
    "images": ([0, 1, 2, 4], [6]),
    "chats": ([0, 1, 2, 3, 4, 5, 6, 20, 21, 25], [22, 30, 31, 32, 33, 34, 35]),
    "pairs": ([0, 1, 2], [3]),
    "prompts": ([0, 1, 2], [3]),
    "token_ids": ([0, 1, 2], [3]),
    "code": (["mill.py", "river.py"], ["weir.py"]),
    "archive": ([0, 1, 2, 3], [4]),
    "pages": (["https://Ash.example/", "https://Elm.example/"], ["https://Oak.example/"]),
    "corpus": ([0, 1, 2, 4, 5], [7, 9]),
    "from_corpus": ([1, 5], [7]),
    "purged": ([0, 4, 5, 10, 11, 12, 13, 14, 15], [3, 25]),
    "against": ([30, 33], [36]),
    "corrected": ([1, 2, 3, 4, 5, 10, 11, 12], [22, 23, 24, 25]),
    "orphaned": ([1, 2, 11], [10]),
}


def _as_file(name, records):
    if records is None or isinstance(records, bytes):
        return records or b""
    if name.endswith(".py"):
        return records[0]["text"].encode()
    if name.endswith(".zip"):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("part.jsonl"), _as_file("part.jsonl", records))
        return content.getvalue()
    if name.endswith(".warc.gz"):
        html = "<html><body><nav><a href='/'>Home</a></nav><main><p>{}</p></main></body></html>"
        return b"".join(gzip.compress(response(each["id"], html.format(each["text"])), mtime=0) for each in records)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)


def _write_model(folder):
    specials = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
    small_tokenizer(folder, specials, template=TEMPLATE)
    names = {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}
    _write(folder / "preprocessor_config.json", json.dumps(PROCESSOR | names).encode())


def _copy_out(root, folder):
    memory = fsspec.filesystem("memory")
    for path in memory.find(root):
        _write(folder / path.removeprefix(root.removeprefix("memory:/") + "/"), memory.cat_file(path))
    return folder


def _check(name, found, ids, files):
    """Each record must be there once, as transformers encodes it, and each question on one side of the holdout."""
    records = {each["id"]: each for file in files if isinstance(file, list) for each in file}
    folder = GOLDEN / "model" if name == "images" else release.FIRST_RELEASE / "tokenizer"
    tokenizer, sides = transformers.AutoTokenizer.from_pretrained(folder), {}
    in_order = sorted(
        ((each["id"], each.get("offset", 0), split, each) for split in found for each in found[split]),
        key=lambda each: each[:2],
    )
    assert sorted({each[0] for each in in_order}) == sorted(ids), (name, [each[0] for each in in_order])
    for number, group in groupby(in_order, lambda each: each[0]):
        _, _, splits, segments = zip(*group, strict=True)
        record = records[number]
        _check_record(name, record, segments, tokenizer)
        essence = record.get("text") or str(record.get("messages", [number])[0])
        assert {sides.setdefault(essence.lower(), splits[0])} == set(splits)


def _check_record(name, record, segments, tokenizer):
    def encoded(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def rendered(messages, **options):
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    if name == "corpus":
        assert [(row["text"], row["folder"]) for row in segments] == [(record["text"], str(record["grade"]))]
        return
    tokens, mask = ([value for each in segments for value in each[key]] for key in ("tokens", "trained"))
    trained = [token for token, is_trained in zip(tokens, mask, strict=True) if is_trained]
    if name == "token_ids":
        assert (tokens, trained) == (record["ids"], [n for n in record.get("labels", tokens) if n != -100])
    elif name == "pairs":
        prompt = rendered([{"role": "user", "content": record["prompt"]}], add_generation_prompt=True)
        by_role = {each["role"]: tokenizer.decode(each["tokens"]).strip() for each in segments}
        assert by_role == {"prompt": prompt.strip()} | {k: f"{record[k]}<|im_end|>" for k in ("chosen", "rejected")}
    elif name == "prompts":
        assert tokens == encoded(rendered(record["messages"][:1], add_generation_prompt=True))
        assert tokenizer.decode(segments[0]["completion"]).startswith(record["messages"][1]["content"])
    elif "messages" in record:
        text, images = rendered(record["messages"]), [PHOTOS[each] for each in record.get("images", ())]
        for image in images:
            features = transformers.Qwen2VLImageProcessorPil(**PROCESSOR)(opened(image))["image_grid_thw"].prod() // 4
            text = text.replace("<image>", IMAGE.replace("<|image_pad|>", "<|image_pad|>" * int(features)), 1)
        assert (tokens, trained) == (encoded(text), encoded(record["messages"][1]["content"] + "<|im_end|>"))
        assert segments[0]["images"] == [hashlib.sha256(image).hexdigest() for image in images]
    else:
        text = record["text"].replace("desk@mill.example", "email@example.com")
        assert tokens == trained == [*encoded(text), tokenizer.eos_token_id], (tokenizer.decode(tokens), text)


def _state_and_sequel(batches):
    """What a state must give is taken from the reader that goes on, and not from one that restores it."""
    take(batches, 2)
    state = json.loads(json.dumps(batches.get_state()).replace(str(ROOT), "/tokenmill"))
    return {"state": state, "resumed": release.next_batches(batches)}


def _record_dataset(name, scratch):
    output, files = f"{HOME}/output/{name}", _inputs()[name]
    for file, records in files.items():
        _write(GOLDEN / "inputs" / name / file, _as_file(file, records))
    with release.raw_files(name, days="1"):
        command(*release.nightly(name, output))
        if any(file.startswith("2/") for file in files):
            release.add_day(name, "2")
            command(*release.nightly(name, output))
        for flags in REMOVALS.get(name, ()):
            command("remove", output, *flags)
        dataset = _copy_out(output, DATASETS / name)
        release.add_day(name, "later")
        command(*release.nightly(name, output))
        found = {"stored": release.contents(dataset), "appended": release.contents(_copy_out(output, scratch))}
    first, added = KEPT[name]
    files = files or _inputs()["corpus"]
    _check(name, found["stored"], first, [files[file] for file in files if not file.startswith("later/")])
    _check(name, found["appended"], first + added, files.values())
    return found if name == "corpus" else found | _state_and_sequel(iter(release.reader_of(dataset).batch(2).build()))


def _record_state(name):
    first, *later = release.STATES[name]()
    batches = iter(first.build())
    for builder in later:
        next(batches)
        state, batches = batches.get_state(), iter(builder.build())
        batches.set_state(state)
        if name.startswith("moved"):
            batches.move_to_snapshot()
    return _state_and_sequel(batches)


def _promised(name, reference, built_by_users):
    """Returns the facts about a name that the reference shows."""
    short, facts = name.partition(":")[2], interface.facts_about_name(name)
    section = re.split(r"\n###? ", reference.partition(f"\n### {short}\n")[2])[0]
    shown = {"call", *re.findall(r"(?m)^(?:\| `|#### )(\w+)", section)}
    if short in built_by_users or "is a PTransform" in facts:
        shown.add("__init__")
    else:
        shown.update(re.findall(r"(?m)^- `(\w+)", section.partition("####")[0]))
    bases = [f"is a {base}" for base in ("PTransform", "IterDataset", "DatasetIterator", "TokenmillError")]
    return [fact for fact in facts if fact in bases or fact.removeprefix("has ").split()[0] in shown]


def _interface():
    """PyTorch's names are left out, as the tests' usual environment lacks it."""
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    modules = {package: importlib.import_module(package).__all__ for package in interface.PACKAGES}
    modules |= maker["OTHER_NAMES"]
    names = [f"{module}:{name}" for module in modules if "pytorch" not in module for name in modules[module]]
    reference = maker["pages"]()[ROOT / "docs/reference/python.md"]
    found = {"recipe": interface.recipe_keys(), "flags": interface.flags()}
    found["names"] = {name: _promised(name, reference, maker["BUILT_BY_USERS"]) for name in names}
    return found | {name: interface.printed_keys(name) for name in interface.JSON_COMMANDS}


def _record(file, make, *arguments):
    if not (GOLDEN / file).exists():
        _write(GOLDEN / file, json.dumps(make(*arguments)).encode())


if __name__ == "__main__":
    if not (GOLDEN / "model").exists():
        _write_model(GOLDEN / "model")
    with tempfile.TemporaryDirectory() as folder:
        for dataset_name in release.FLAGS:
            _record(f"expected/{dataset_name}.json", _record_dataset, dataset_name, Path(folder, dataset_name))
    for state_name in release.STATES:
        _record(f"expected/state-{state_name}.json", _record_state, state_name)
    _record("interface.json", _interface)
