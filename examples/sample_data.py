"""Writes the made-up files that the manual's examples read, under data/. It replaces no file."""

import base64
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import sample_images
import sample_pages
from sample_crawl import write_warc

Record = dict[str, object]

PEOPLE = ["miller", "baker", "farmer", "weaver", "sailor", "teacher", "potter", "doctor", "gardener", "carpenter"]
TRAITS = ["old", "young", "careful", "tired", "cheerful", "quiet", "patient", "clever", "busy", "honest"]
DEEDS = ["carried", "sold", "counted", "washed", "borrowed", "painted", "found", "weighed", "repaired", "hid"]
THINGS = ["baskets", "wheels", "ropes", "barrels", "stones", "lamps", "boats", "ladders", "boxes", "tools"]
PLACES = ["river", "market", "bridge", "harbour", "orchard", "village", "station", "garden", "forest", "school"]
TIMES = ["at dawn", "last winter", "before the rain", "after lunch", "that evening", "in spring", "with care"]
NEAR = ["near", "behind", "beside", "beyond", "below"]

rng = random.Random(0)


def sentence() -> str:
    trait, person, deed, thing, near, place, time = map(
        rng.choice, (TRAITS, PEOPLE, DEEDS, THINGS, NEAR, PLACES, TIMES)
    )
    return f"The {trait} {person} {deed} {rng.randint(2, 99)} of the {thing} {near} the {place} {time}."


def story(fewest: int, most: int) -> str:
    return " ".join(sentence() for _ in range(rng.randint(fewest, most)))


def pages(site: str, count: int, fewest: int = 6, most: int = 20) -> list[Record]:
    return [{"url": f"https://{site}/{number}", "text": story(fewest, most)} for number in range(count)]


def programs(count: int) -> Iterator[Record]:
    for _ in range(count):
        functions = [
            f"def count_{thing}({place}):\n    return len({place}.{thing}) + {rng.randint(1, 999)}\n"
            for thing, place in zip(rng.sample(THINGS, rng.randint(2, 9)), rng.sample(PLACES, 10), strict=False)
        ]
        yield {"text": "\n\n".join(functions)}


def problem() -> tuple[str, str, int]:
    """Returns a question, the working and the answer."""
    person, thing, place = map(rng.choice, (PEOPLE, THINGS, PLACES))
    had, bought = rng.randint(2, 99), rng.randint(2, 99)
    question = f"The {person} has {had} {thing} and buys {bought} more at the {place}. How many is that?"
    return question, f"{had} + {bought} = {had + bought}.", had + bought


def turn(role: str, content: str) -> Record:
    return {"role": role, "content": content}


def chats(count: int) -> Iterator[Record]:
    for _ in range(count):
        question, working, answer = problem()
        messages = [turn("user", question), turn("assistant", working)]
        yield {"messages": [*messages, turn("user", "And twice that?"), turn("assistant", f"{2 * answer}.")]}


def pairs(count: int) -> Iterator[Record]:
    for _ in range(count):
        question, working, answer = problem()
        chosen, rejected = turn("assistant", working), turn("assistant", f"About {answer + 7}.")
        yield {"prompt": [turn("user", question)], "chosen": [chosen], "rejected": [rejected]}


def crawl(test_question: str) -> list[Record]:
    """Returns pages with what a crawl brings: low scores, another language, spam, copies and a leaked test item."""
    found = pages("town.example", 1000)
    found += [{"url": f"https://shop.example/{number}", "text": f"Cheap {THINGS[number]}!"} for number in range(10)]
    found += [{"url": f"https://mirror.example/{n}", "text": f"{found[n]['text']} Share this."} for n in range(20)]
    found += [{"url": "https://homework.example/0", "text": f"{story(4, 4)} {test_question.upper()} {story(4, 4)}"}]
    records = [page | {"score": 4, "meta": {"lang": "en"}} for page in found]
    records += [page | {"score": 1, "meta": {"lang": "en"}} for page in pages("ads.example", 100)]
    records += [{"url": "https://dorf.example/0", "text": "Die Mühle dreht sich.", "score": 4, "meta": {"lang": "de"}}]
    return records


def forum() -> list[Record]:
    """Returns short posts, of which one is noise."""
    posts = pages("forum.example", 240, 2, 6)
    posts[120]["text"] = base64.b64encode(rng.randbytes(90)).decode()
    return posts


def write(name: str, records: Iterable[Any]) -> None:
    """Takes JSON objects, or for a WARC file, pairs of an address and a page."""
    records = list(records)
    path = Path("data", name)
    if path.exists():
        print(f"{path} is there already, and was left as it is.")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".warc" in name:
        write_warc(path, records)
    else:
        path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), encoding="utf-8")
    print(f"{path}: {len(records):,} records")


def main() -> None:
    quiz = [problem() for _ in range(20)]
    write("quiz.jsonl", ({"question": q, "answer": f"{working} #### {answer}"} for q, working, answer in quiz))
    write("web/a.jsonl", pages("web.example", 2000, 2, 60))
    write("code/a.jsonl", programs(1000))
    write("crawl/a.jsonl", crawl(quiz[0][0]))
    write("pages.warc.gz", sample_pages.pages(quiz[0][0]))
    write("forum.jsonl", forum())
    write("chats.jsonl", chats(200))
    write("pairs.jsonl", pairs(50))
    verdicts = {"Hello! How can I help?": True, "Go away.": False}
    write(
        "kto.jsonl",
        ({"messages": [turn("user", "Hi"), turn("assistant", text)], "label": good} for text, good in verdicts.items()),
    )
    monday = pages("news.example/monday", 300)
    reprints = [page | {"url": f"{page['url']}?again"} for page in monday[:5]]
    write("news/monday.jsonl", monday)
    write("news/tuesday.jsonl", pages("news.example/tuesday", 200) + reprints)
    write("squares/chats.jsonl", sample_images.chats(Path("data/squares"), 60))


if __name__ == "__main__":
    main()
