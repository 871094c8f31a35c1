"""Tells a benchmark's questions from its other texts, by the columns' names or else by what they hold.

Questions are in the columns with a name such as `question`, `prompt` or `turns`, and in a chat's user turns. With no
such name, they are in the column that asks most often, or else in the longest. A test case's `input` is no question,
and a programming task also counts without its examples. Each string of a list counts by itself, and so does each item
of a nested list, as in SQuAD.

Web addresses are no evidence, and neither are columns such as `id`, `topic` and `source`, unless the user names them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from beam_jobs.curation.decontamination.evidence import QUESTION_MARKS, Texts, without_markup

_QUESTION = re.compile(
    r"(.*[_ ])?(q|questions?|query|prompts?|problem|instructions?|inputs?|turns|stem|goal|ctx|sentence\d?|premise"
    r"|hypothesis|claim)([_ ](text|stem|content|statement|body))?|text"
)
_ANSWER = re.compile(r".*(answer|choice|option|solution|label|target).*")
_ABOUT_THE_ITEM = re.compile(
    r"(.*[_ -])?(id|uid|idx|index|url|link|source|topic|subtopic|subject|category|categories|domain|type|level"
    r"|difficulty|split|lang|language|licen[cs]e|title|tag|author|date|meta|metadata)s?"
)
_TEST_CASES = re.compile(r".*test(s|[_ ]?cases)", re.IGNORECASE)
_UNDER_ANOTHER_NAME = ("text", "content", "value")  # as in `question.text`
_SPEAKERS = ("role", "from")
_ADDRESS = re.compile(r"\s*(?:https?://|www\.)\S+\s*")
_CHOICE_LABEL = re.compile(r"(?:^|\s)\(?[A-Ja-j1-9][.)）．]\s")
_EXAMPLES = re.compile(r"\n[ \t]*+(?:>>>|(?:for )?examples?\b)", re.IGNORECASE)

Text = tuple[tuple[str, ...], str]  # its column, of which a nested one has several names, and the text


def texts_in(value: Any, column: tuple[str, ...] = ()) -> Iterator[Text]:
    """Yields each string, however it is nested. What the user says in a chat is a question."""
    if isinstance(value, str):
        yield column, value
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each, column)
    elif isinstance(value, dict):
        if column and (speaker := next((value[key] for key in _SPEAKERS if key in value), None)):
            column = (*column, "question" if speaker in ("user", "human") else "answer")
            value = {key: each for key, each in value.items() if key not in _SPEAKERS}
        if column and "score" in column[-1]:  # as BIG-bench has its choices
            yield from (((*column, "choices"), str(key)) for key in value)
        for key, each in value.items():
            yield from texts_in(each, (*column, str(key)))


def items_in(record: dict[str, Any], *, is_alone: bool) -> list[dict[str, Any]]:
    """Returns the record, or the items that it holds in a list, each with what stands round it, such as its passage.

    Among other records, one with a question of its own is an item, and `input`s beside its prose are its test cases.
    """
    texts = {name: value for name, value in record.items() if isinstance(value, str)}
    asked = {name for name in texts if name not in _UNDER_ANOTHER_NAME and _QUESTION.fullmatch(str(name).lower())}
    may_hold_inputs = is_alone or not any(map(is_prose, texts.values()))
    for name, value in record.items():
        may_be_inputs = may_hold_inputs and not _TEST_CASES.fullmatch(str(name))
        if isinstance(value, list) and value and all(_holds_a_question(each, may_be_inputs) for each in value):
            if asked and (not is_alone or asked & value[0].keys()):
                break
            around = {key: each for key, each in record.items() if key != name}
            return [around | item for each in value for item in items_in(each, is_alone=False)]
    return [record]


def is_a_columns_name(name: str) -> bool:
    return any(pattern.fullmatch(name.strip().lower()) for pattern in (_QUESTION, _ANSWER, _ABOUT_THE_ITEM))


def _holds_a_question(value: Any, may_be_an_input: bool) -> bool:
    if not isinstance(value, dict) or any(key in value for key in _SPEAKERS):
        return False
    lists = (each for each in value.values() if isinstance(each, list) and each)
    names = (str(key).lower() for key in value if key not in _UNDER_ANOTHER_NAME)
    is_named = any(_QUESTION.fullmatch(name) and (may_be_an_input or "input" not in name) for name in names)
    return is_named or any(_holds_a_question(each[0], may_be_an_input=False) for each in lists)


def sort_texts(items: list[list[Text]], *, are_all_wanted: bool) -> tuple[list[Texts], list[str]]:
    """Takes the items of one file. Returns their texts, and the columns that those are from."""
    by_column = defaultdict(list)
    for column, text in (each for item in items for each in item):
        by_column[column].append("" if _ADDRESS.fullmatch(text) else text.strip())
    about = {column for column in by_column if any(_ABOUT_THE_ITEM.fullmatch(name.lower()) for name in column)}
    cases = set(filter(_is_of_a_test_case, by_column))
    questions = {column for column in by_column.keys() - about - cases if _QUESTION.fullmatch(_own_name(column))}
    constant = {column for column, texts in by_column.items() if len(items) > 1 and len(set(texts)) == 1}
    if are_all_wanted or questions <= constant:  # `source` may be what is to be translated
        about = set()
    if questions <= constant and (others := sorted(by_column.keys() - constant) or sorted(by_column)):
        likeness = {column: _likeness_to_questions(by_column[column]) for column in others}
        likely = [column for column in others if column not in cases and not _ANSWER.fullmatch(_own_name(column))]
        with_prose = [column for column in likely if likeness[column][1]]
        questions = {max(with_prose or others, key=likeness.__getitem__)}
    found = []
    for item in items:
        texts = Texts([], [])
        for column, text in item:
            if column not in about and not _ADDRESS.fullmatch(text):
                plain = without_markup(text)
                own = _parts_of_question(plain) if column in questions else Texts([], [plain])
                texts.questions.extend(own.questions)
                texts.others.extend(own.others)
        found.append(texts)
    return found, list(dict.fromkeys(column[0] for column in by_column if column not in about))


def _is_of_a_test_case(column: tuple[str, ...]) -> bool:
    is_listed = any(_TEST_CASES.fullmatch(name) or name == "examples" for name in column[:-1])
    return is_listed and column[-1].lower().removesuffix("s").endswith(("input", "output"))


def _own_name(column: tuple[str, ...]) -> str:
    names = [name.strip().lower() for name in column]
    return names[-2] if len(names) > 1 and names[-1] in _UNDER_ANOTHER_NAME else names[-1]


def is_prose(text: str) -> bool:
    """An id has no space, but neither has Chinese."""
    return " " in text or not text.isascii()


def _likeness_to_questions(texts: list[str]) -> tuple[bool, float]:
    """Questions often ask, and are longer than their choices."""
    asking = sum(any(mark in text for mark in QUESTION_MARKS) for text in texts)
    lengths = (len(text) for text in texts if is_prose(text))
    return asking > len(texts) / 4, sum(lengths) / len(texts)


def _parts_of_question(question: str) -> Texts:
    """Pages leave out a task's examples or its signature, and print `(A) wind (B) water` with other labels."""
    if examples := _EXAMPLES.search(question):
        task = question[: examples.start()]
        return Texts([question, task, task.rpartition('"""')[2]], [])
    first, *choices = _CHOICE_LABEL.split(question)
    return Texts([question, first], choices) if len(choices) >= 2 and first.strip() else Texts([question], [])
