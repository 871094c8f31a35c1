"""`--quality`: the rules of Gopher (Rae et al., 2021) and FineWeb (Penedo et al., 2024), at datatrove's thresholds."""

import difflib
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from itertools import islice
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, FiniteFloat

from beam_jobs.bad_records import Dropped
from beam_jobs.curation.characters import CHARACTERS_AT_ONCE
from beam_jobs.curation.quality.measures import Measures
from beam_jobs.document import Document
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import as_mapping, as_names, setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format import UsageError
from shard_format.arithmetic import Array, groups
from shard_format.rules import Rules
from shard_format.tally import Tally

_CHARACTERS_JUDGED = 1 << 21  # of a text, to bound the memory


class RuleSet(StrEnum):
    GOPHER = "gopher"
    REPETITION = "repetition"
    FINEWEB = "fineweb"


class Rule(NamedTuple):
    name: str  # it starts with min_ or max_. It is stored in each drop's reason, so never change one.
    limit: float
    measure: Callable[[Measures], Array]


def _gram_rules(name: str, limits: dict[int, float]) -> list[Rule]:
    return [Rule(name.format(n), limit, partial(Measures.repeated_grams, size=n)) for n, limit in limits.items()]


RULES = {
    RuleSet.GOPHER: [
        Rule("min_words", 50, Measures.words),
        Rule("max_words", 100_000, Measures.words),
        Rule("min_word_length", 3, Measures.word_length),
        Rule("max_word_length", 10, Measures.word_length),
        Rule("max_hashes_per_word", 0.1, Measures.hashes_per_word),
        Rule("max_ellipses_per_word", 0.1, Measures.ellipses_per_word),
        Rule("max_bullet_lines", 0.9, Measures.bullet_lines),
        Rule("max_ellipsis_lines", 0.3, Measures.ellipsis_lines),
        Rule("min_words_with_letters", 0.8, Measures.words_with_letters),
        Rule("min_stop_words", 2, Measures.stop_words),
    ],
    RuleSet.REPETITION: [
        Rule("max_repeated_paragraphs", 0.3, Measures.repeated_paragraphs),
        Rule("max_repeated_paragraph_characters", 0.2, Measures.repeated_paragraph_characters),
        Rule("max_repeated_lines", 0.3, Measures.repeated_lines),
        Rule("max_repeated_line_characters", 0.2, Measures.repeated_line_characters),
        *_gram_rules("max_top_{}_gram", {2: 0.2, 3: 0.18, 4: 0.16}),
        *_gram_rules("max_repeated_{}_grams", {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}),
    ],
    RuleSet.FINEWEB: [
        Rule("min_punctuated_lines", 0.12, Measures.punctuated_lines),
        Rule("max_short_lines", 0.67, Measures.short_lines),
        Rule("max_duplicate_line_characters", 0.01, Measures.repeated_text_line_characters),
        Rule("max_newlines_per_word", 0.3, Measures.newlines_per_word),
    ],
}


class Quality(Stage):
    quality: Annotated[
        tuple[RuleSet, ...],
        BeforeValidator(as_names),
        AfterValidator(lambda names: tuple(name for name in RuleSet if name in names)),
        setting("curation", "Rules for English text: gopher,repetition,fineweb.", value="RULE[,RULE...]"),
    ] = ()
    quality_thresholds: Annotated[
        dict[str, FiniteFloat | None],
        BeforeValidator(as_mapping),
        setting("curation", 'Other limits for those rules: {"min_words": 20}. null turns a rule off.'),
    ] = {}

    edits = False

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        known = [rule.name for name in self.quality for rule in RULES[name]]
        for name in sorted(self.quality_thresholds.keys() - set(known)):
            similar = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean `{similar[0]}`?" if similar else ""
            hint += f" They are: {', '.join(known)}."
            raise UsageError(f"--quality-thresholds: no chosen rule is called `{name}`.{hint}")
        return Assets()

    def load(self, assets: bytes, rules: Rules) -> Curate:
        return self._curate

    def _curate(self, documents: list[Document]) -> None:
        texts = {document: document.text[:_CHARACTERS_JUDGED] for document in documents}
        for rule_set in self.quality:
            left = [document for document in documents if document.problem is None]
            waiting = iter(left)
            for group in groups([texts[document] for document in left], CHARACTERS_AT_ONCE):
                self._judge(rule_set, list(islice(waiting, len(group))), Measures(group))

    def _judge(self, rule_set: RuleSet, documents: list[Document], measures: Measures) -> None:
        """Drops each document under the first rule that it breaks."""
        is_left = np.ones(len(documents), bool)
        for rule in RULES[rule_set]:
            limit = self.quality_thresholds.get(rule.name, rule.limit)
            if limit is None or not is_left.any():
                continue
            values = rule.measure(measures)
            is_broken = values < limit if rule.name.startswith("min_") else values > limit
            for number in np.flatnonzero(is_broken & is_left).tolist():
                detail = f"{round(values[number].item(), 3):g}, and the limit is {limit:g}"
                documents[number].problem = Dropped(f"{rule_set} {rule.name}", detail)
            is_left &= ~is_broken
