"""`--score NAME=MODEL[:LABEL]`: a column with a fastText classifier's probability of one label.

The model sees the whole text with its lines joined by spaces, or all that a chat's turns say but the system's. The
probabilities are fastText's own, without the 0.00001 that it adds to each. The column replaces any of that name.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, TypeAdapter

from beam_jobs.columns import without
from beam_jobs.corpus.survey import DOMAIN
from beam_jobs.curation.fasttext.classifier import LABEL_PREFIX, Classifier
from beam_jobs.curation.large_files import LargeFile
from beam_jobs.document import Document
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import Location, setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.io import storage
from shard_format.rules import Rules
from shard_format.tally import Tally

_OPTION = "--score"
_MEAN, _TOP = "mean", "top"  # in the place of a label: the expected grade, and the likeliest label's name
_POSITIVE = ("hq", "high", "high_quality", "good", "keep", "positive", "pos", "yes", "true")
_MOST_LABELS_SHOWN = 30


class Entry(NamedTuple):
    column: str
    model: str
    label: str  # or nothing

    @classmethod
    def of(cls, text: str) -> "Entry":
        column, _, rest = text.partition("=")
        if not column.isidentifier() or not rest:
            raise ValueError("it must be NAME=MODEL[:LABEL], with a name of letters, digits and underscores")
        model, has_prefix, label = rest.partition(f":{LABEL_PREFIX}")
        if has_prefix:
            return cls(column, model, LABEL_PREFIX + label)
        model, _, label = rest.rpartition(":")
        return cls(column, model, label) if model and "/" not in label else cls(column, rest, "")


def _as_entries(value: Any) -> Any:
    if isinstance(value, dict):
        return [f"{name}={model}" for name, model in value.items()]
    return [value] if isinstance(value, str) else value


def _located(text: str) -> str:
    """Returns an entry that means the same from any folder. A last colon says that no label follows the model."""
    column, model, label = Entry.of(text)
    if label and os.path.isfile(storage.locate(f"{model}:{label}")):
        model, label = f"{model}:{label}", ""
    model = storage.locate(model)
    return f"{column}={model}:{label}" if label or ":" in model.rpartition("/")[2] else f"{column}={model}"


def _without_a_password(text: str) -> str:
    TypeAdapter(Location).validate_python(text.partition("=")[2] or text)
    return text


class Score(Stage):
    score: Annotated[
        tuple[Annotated[str, AfterValidator(_without_a_password), AfterValidator(_located)], ...],
        BeforeValidator(_as_entries),
        setting(
            "curation",
            "Add a column with a fastText classifier's probability of a label. The label may also be mean or top.",
            each="NAME=MODEL[:LABEL]",
            in_identity=False,
        ),
    ] = ()

    edits_in_place = False

    @classmethod
    def of(cls, recipe: BaseRecipe, wanted: Collection[str] = ()) -> list[Stage]:
        """Returns one for each entry, so that a condition on one can spare the next its work."""
        entries = getattr(recipe, "score", ())
        for name, count in Counter(Entry.of(entry).column.casefold() for entry in entries).items():
            if count > 1:
                raise UsageError(f"{_OPTION}: the name `{name}` is used twice. Give each score its own name.")
        return [cls.model_construct(score=(entry,)) for entry in entries]

    @property
    def name(self) -> str:
        return f"score {self._entry.column}"

    @property
    def _entry(self) -> Entry:
        return Entry.of(self.score[0])

    def sets(self) -> Collection[str]:
        return [self._entry.column]

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        from beam_jobs.curation.stages import STAGES  # which has this one

        column, model, _ = self._entry
        measures = (name for kind in STAGES for name in kind.measures)
        taken = ("text", "url", DOMAIN, recipe.id_column or "", *recipe.columns, *measures)
        if column.casefold() in map(str.casefold, taken):
            raise UsageError(f"{_OPTION}: the column `{column}` is already used by this job. Choose another name.")
        file = LargeFile.at(model, recipe.output, _OPTION)
        label, _ = self._chosen(Classifier(file, _OPTION))
        return Assets(file.encode(), {f"the model or label of --{self.name}": [file.digest, label]})

    def load(self, assets: bytes, rules: Rules) -> Curate:
        classifier, column = Classifier(LargeFile.decode(assets), _OPTION), self._entry.column
        _, value_of = self._chosen(classifier)

        def curate(documents: list[Document]) -> None:
            texts = (document.text for document in documents)
            for document, probabilities in zip(documents, classifier.probabilities(texts), strict=True):
                found = {column: value_of(probabilities)}
                if isinstance(found[column], float):
                    document.measure(found)
                document.columns = without(document.columns, [column]) | found

        return curate

    def _chosen(self, classifier: Classifier) -> tuple[str, Callable[[Array], float | str]]:
        """Returns the label, and what gives a document's value from the probabilities of all."""
        labels, (column, model, given) = classifier.labels, self._entry
        label = given.removeprefix(LABEL_PREFIX) or _positive_among(labels)
        if label in labels:
            number = labels.index(label)
            return label, lambda found: float(found[number])
        if label == _TOP:
            return label, lambda found: labels[found.argmax()]
        are_grades = classifier.are_exclusive and all(each.removeprefix("-").isdecimal() for each in labels)
        if label == _MEAN and are_grades:
            grades = np.array(labels, np.float64)
            return label, lambda found: float((found * grades).sum())
        shown = ", ".join(labels[:_MOST_LABELS_SHOWN]) + (", …" if labels[_MOST_LABELS_SHOWN:] else "")
        cause = f"has no label `{label}`" if given else "needs a label, as it has no obvious positive one"
        remedy = f"Give {column}={model}:LABEL, with one of: {shown}. `{_TOP}` gives the likeliest one's name."
        if are_grades:
            remedy += f" If those are grades, `{_MEAN}` gives the expected grade."
        raise UsageError(f"{_OPTION}: {model} {cause}. {remedy}")


def _positive_among(labels: list[str]) -> str:
    """Returns nothing unless there are two, and their names tell."""
    if sorted(labels) == ["0", "1"]:
        return "1"
    positive = [label for label in labels if label.lower().replace("-", "_") in _POSITIVE]
    return positive[0] if len(labels) == 2 and len(positive) == 1 else ""
