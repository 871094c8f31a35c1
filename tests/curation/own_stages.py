"""Stages and formatters as users write them. `SEEN` has what each was given, in this process."""

import re
from collections import Counter, defaultdict

import numpy as np

SEEN = defaultdict(Counter)


class Tidy:
    def __init__(self):
        SEEN["made"]["Tidy"] += 1

    def __call__(self, documents):
        for document in documents:
            SEEN["Tidy"][document.columns.get("id", 0)] += 1
            document.text = document.text.strip()
            document.columns["size"] = len(document.text)
            if "lorem ipsum" in document.text:
                document.drop("it is filler")


class Costly:
    def __call__(self, documents):
        for document in documents:
            SEEN["Costly"][document.id] += 1
            document.columns["grade"] = document.id % 3


class Mask:
    def __call__(self, documents):
        for document in documents:
            SEEN["Mask"][document.id] += 1
            for turn in document.turns:
                turn["content"] = re.sub(r"\S+@\S+", "someone", turn["content"])


class Unescape:
    def __call__(self, documents):
        for document in documents:
            document.columns["text"] = document.columns["text"].replace("_", " ")


class OnlyTheMill:
    def __call__(self, documents):
        for document in documents:
            if "mill" not in document.text:
                document.drop(f"no mill in record {document.id}")


class Runs:
    """Does what a record's column says."""

    def __call__(self, documents):
        for document in documents:
            exec(document.columns.get("code") or "", {"d": document, "documents": documents, "np": np})


class RunsAndSaysSo(Runs):
    sets = ["lang"]


class Divides:
    def __call__(self, documents):
        for document in documents:
            document.columns["inverse"] = 1 / document.columns["size"]


class NeedsAModel(Runs):
    def __init__(self, model):
        self.model = model


class Filters:
    def __call__(self, documents):
        return [document for document in documents if document.text]


def halves(record):
    SEEN["halves"][record["id"]] += 1
    return [record | {"text": text, "half": number} for number, text in enumerate(record["text"].split("|"))]


def checked(record):
    SEEN["checked"][record["id"]] += 1
    return {"text": record["text"] or None, "is_filled": bool(record["text"])}


def counted(record):
    SEEN["counted"][record["id"]] += 1
    return record


def with_a_tuple(record):
    return record | {"chat_template_kwargs": {"v": (1, {2: 3})}}
