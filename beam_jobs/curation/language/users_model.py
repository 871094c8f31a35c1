"""Finds languages with a user's fastText model, such as lid.176 or GlotLID. It reads up to 16,000 characters."""

from collections.abc import Sequence

import numpy as np

from beam_jobs.curation.fasttext.classifier import Classifier
from beam_jobs.curation.language.codes import UNDETERMINED, code_of
from beam_jobs.curation.language.detector import sample_of
from beam_jobs.curation.large_files import LargeFile
from beam_jobs.document import LANGUAGE, LANGUAGE_SCORE, Document

_WINDOW = 2000  # characters. Most pages are judged whole.


class UsersModel:
    def __init__(self, file: LargeFile) -> None:
        self._classifier = Classifier(file, "--language-model")
        self._codes = list(map(code_of, self._classifier.labels))
        self.codes = sorted({UNDETERMINED, *self._codes})

    def note_languages(self, documents: Sequence[Document]) -> None:
        """A text with no letter has none."""
        samples = [sample_of(document.text, _WINDOW) for document in documents]
        for document, sample, scores in zip(documents, samples, self._classifier.probabilities(samples), strict=True):
            best = int(np.argmax(scores))
            code = self._codes[best] if any(map(str.isalpha, sample)) else UNDETERMINED
            document.measure({LANGUAGE: code, LANGUAGE_SCORE: round(float(scores[best]), 3) * (code != UNDETERMINED)})
