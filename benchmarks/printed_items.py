"""The items of ARC, GSM8K and HumanEval in the forms in which pages print them."""

import gzip
import html
import json
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Item = dict[str, Any]
Form = Callable[[Item], str]

_SENTENCE_END = re.compile(r"(?<=[.?!])\s+")
_EXAMPLES = re.compile(r"\n\s*(?:>>>|(?:for )?examples?\b|e\.g\.|\w+\(.*\)\s*(?:==|=>|->|➞|#|should|returns))", re.I)
_LONG_QUESTION = 30  # words


class Benchmark(NamedTuple):
    file: str
    whole: dict[str, Form]
    cut: dict[str, Form]  # each gives "" for an item that it does not apply to

    def items(self, samples: Path) -> list[Item]:
        content = (samples / self.file).read_bytes()
        return list(map(json.loads, (gzip.decompress(content) if self.file.endswith(".gz") else content).splitlines()))


def _asked(item: Item) -> str:
    return str(item["query"].removeprefix("Question: "))


def _choices(item: Item, line: str, labels: str = "ABCDE") -> str:
    return "".join(line.format(label, choice) for label, choice in zip(labels, item["choices"], strict=False))


def _numbers_as(form: str, text: str) -> str:
    return re.sub(r"\d+(?:[.,]\d+)*", lambda number: form.replace("N", number[0]), text.replace("$", r"\$"))


def _highlighted(code: str) -> str:
    return "".join(f'<span class="tok">{html.escape(token)}</span>' for token in re.findall(r"\w+|\W", code))


def _without_last_sentence(question: str) -> str:
    *start, _ = _SENTENCE_END.split(question)
    return " ".join(start) if len(question.split()) >= _LONG_QUESTION else ""


def _first_half(question: str) -> str:
    words = question.split()
    return " ".join(words[: len(words) // 2]) if len(words) >= _LONG_QUESTION else ""


def _without_examples(item: Item) -> str:
    start = item["prompt"].rindex(f"def {item['entry_point']}")
    examples = _EXAMPLES.search(item["prompt"], start)
    return f'{item["prompt"][start : examples.start()]}\n    """\n    pass' if examples else ""


BENCHMARKS = {
    "ARC": Benchmark(
        "benchmarks/arc_challenge.jsonl",
        {
            "lettered": lambda item: f"7. {_asked(item)}\n{_choices(item, '{}. {}  ')}",
            "numbered": lambda item: f"Q: {_asked(item)}\nOptions:\n{_choices(item, '({}) {}  ', '12345')}\nA: 2",
            "HTML": lambda item: f"<h3>{html.escape(_asked(item))}</h3>{_choices(item, '<li id=c><b>{}</b> {}</li>')}",
            "its answer": lambda item: f"**{_asked(item)}**\nAnswer: {item['choices'][item['gold']]}",
        },
        {
            "no last sentence": lambda item: _without_last_sentence(_asked(item)),
            "first half": lambda item: _first_half(_asked(item)),
        },
    ),
    "GSM8K": Benchmark(
        "chat/gsm8k_test.jsonl",
        {
            "wrapped": lambda item: textwrap.fill(f"Problem 4: {item['question']}", 40),
            "LaTeX": lambda item: _numbers_as(r"$\mathbf{N}$", item["question"]),
            "HTML": lambda item: _numbers_as('<span class="num">N</span>&nbsp;', item["question"]),
            "BBCode": lambda item: _numbers_as("[b]N[/b]", item["question"]),
            "JSON chat": lambda item: json.dumps([{"role": "user", "content": item["question"]}]),
        },
        {
            "no last sentence": lambda item: _without_last_sentence(item["question"]),
            "first half": lambda item: _first_half(item["question"]),
        },
    ),
    "HumanEval": Benchmark(
        "benchmarks/HumanEval.jsonl.gz",
        {
            "Markdown": lambda item: f"Complete this:\n```python\n{item['prompt']}```",
            "highlighted": lambda item: _highlighted(item["prompt"]),
            "JSON chat": lambda item: json.dumps([{"role": "user", "content": item["prompt"]}]),
            "line numbers": lambda item: "".join(f"{n} {line}\n" for n, line in enumerate(item["prompt"].split("\n"))),
        },
        {"no examples": _without_examples},
    ),
}
