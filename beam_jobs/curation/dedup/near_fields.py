"""The fields that a signature has for --dedup near, and how they are filled from a record's words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_jobs.curation.dedup import subjects
from beam_jobs.curation.dedup.details import DETAILS, added_up, details_of
from beam_jobs.curation.dedup.sketches import BINS, minima_of, sketch, sketch_from
from beam_jobs.curation.text.folding import in_batches
from beam_jobs.document import Wording
from beam_jobs.hashes import UNKNOWN, hash_of
from shard_format.arithmetic import Array

OF_A_DOCUMENT: list[Any] = [("sketches", "u1", (1, BINS)), ("details", DETAILS, (1,)), ("subjects", "<u8", (1,))]


def of_a_chat(answers: int) -> list[Any]:
    return [
        ("sketches", "u1", (2 + answers, BINS)),  # of the whole, and of each key part
        ("details", DETAILS, (2,)),  # of the prompt, and of the answers
        ("subjects", "<u8", (2,)),  # its form, and its system turn
        ("prompt", "<u8"),
        ("questions", "<u8"),
        ("letters", "i1", subjects.LETTERS),
    ]


def fill_for_documents(signatures: Array, wordings: Sequence[Wording]) -> None:
    texts = [each.text for each in wordings]
    sketches, sums = [], []
    for batch, windows in in_batches(texts):
        found = [(minima_of(words), details_of(words, is_a_chat=False)) for words in windows]
        sketches.append(sketch_from(batch, [minima for minima, _ in found]))
        sums.append(added_up([own for _, own in found]))
    signatures["sketches"][:, 0] = np.concatenate(sketches)
    signatures["details"][:, 0] = np.concatenate(sums)
    signatures["subjects"][:, 0] = list(map(subjects.code_hash, texts))


def fill_for_chats(signatures: Array, wordings: Sequence[Wording]) -> None:
    for number, texts in enumerate(zip(*((each.text, *each.key_parts) for each in wordings), strict=True)):
        signatures["sketches"][:, number] = sketch(texts)
    for number, texts in enumerate(zip(*(("\n".join(each.prompt), each.answers) for each in wordings), strict=True)):
        in_windows = ([details_of(words, is_a_chat=True) for words in windows] for _, windows in in_batches(texts))
        signatures["details"][:, number] = np.concatenate(list(map(added_up, in_windows)))
    signatures["subjects"][:, 0] = [hash_of(each.form) for each in wordings]
    signatures["subjects"][:, 1] = [subjects.words_hash(each.setting) if each.setting else UNKNOWN for each in wordings]
    prompts = (subjects.of_prompt(each.prompt) for each in wordings)
    signatures["prompt"], signatures["questions"], signatures["letters"] = zip(*prompts, strict=True)
