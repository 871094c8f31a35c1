"""`--quality`: removes a page's boilerplate, and judges it by the rules for its language."""

import difflib
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, FiniteFloat, TypeAdapter, ValidationError

from beam_jobs.curation.language.codes import ENGLISH, UNDETERMINED, code_of, is_a_code
from beam_jobs.curation.language.stage import reads_a_corpus
from beam_jobs.curation.quality.rules import (
    LINE_RULE,
    MEASURES,
    MENU_LINES,
    RULES,
    LineRule,
    RuleSet,
    is_a_minimum,
    measure_of,
)
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import as_mapping, as_names, setting
from beam_jobs.stage import Assets, Curate, Limits, Stage
from shard_format import UsageError
from shard_format.rules import QUALITY_BY_LANGUAGE, Rules
from shard_format.tally import Tally


def _checked(given: dict[str, Any], *, may_name_languages: bool = True) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, dict) and may_name_languages:
            found[code_of(name)] = found.get(code_of(name), {}) | _checked(value, may_name_languages=False)
        elif name == LINE_RULE:
            if value not in list(LineRule):
                raise ValueError(f"`{name}` must be one of {', '.join(LineRule)}")
            found[name] = str(value)
        else:
            try:
                found[name] = TypeAdapter(FiniteFloat | None).validate_python(value)
            except ValidationError:
                raise ValueError(f"`{name}` must be a finite number, or null") from None
    return found


class Quality(Stage):
    quality: Annotated[
        tuple[RuleSet, ...],
        BeforeValidator(as_names),
        AfterValidator(lambda names: tuple(name for name in RuleSet if name in names)),
        setting(
            "curation", "Rules for web pages in any language: c4,gopher,repetition,fineweb.", value="RULE[,RULE...]"
        ),
    ] = ()
    quality_thresholds: Annotated[
        dict[str, Any],
        BeforeValidator(as_mapping),
        AfterValidator(_checked),
        setting("curation", 'Other limits for those rules: {"min_words": 20, "zh": {...}}. null turns a rule off.'),
    ] = {}

    changes_documents = False
    measures = MEASURES

    @property
    def edits(self) -> bool:
        return RuleSet.C4 in self.quality or super().edits

    def limits(self, language: str) -> Mapping[str, Limits]:
        from beam_jobs.curation.quality.judge import Standard
        from beam_jobs.curation.quality.languages import norms_of

        found: dict[str, Limits] = {}
        for _, rule, limit in Standard.of(norms_of(language), self.quality, self.quality_thresholds).rules:
            lowest, highest = found.get(measure_of(rule), Limits())
            found[measure_of(rule)] = Limits(limit, highest) if is_a_minimum(rule) else Limits(lowest, limit)
        return found

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        if RuleSet.C4 in self.quality and not recipe.task.row_kind.holds_documents:
            raise _cannot_edit(f"a chat of --task {recipe.task}")
        for name, value in self.quality_thresholds.items():
            if isinstance(value, dict):
                _check_language(name, recipe)
            for rule in value if isinstance(value, dict) else [name]:
                self._check_name(rule)
        return Assets(identity={"quality_rule": QUALITY_BY_LANGUAGE})

    def _check_name(self, name: str) -> None:
        known = [rule for rule_set in self.quality for rule in RULES[rule_set]]
        known += [LINE_RULE, MENU_LINES] if RuleSet.C4 in self.quality else []
        if name not in known:
            similar = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean `{similar[0]}`?" if similar else ""
            hint += f" The rules of your --quality are: {', '.join(known)}."
            raise UsageError(f"--quality-thresholds: no chosen rule is called `{name}`.{hint}")

    def load(self, assets: bytes, rules: Rules) -> Curate:
        from beam_jobs.curation.quality.judge import Judge, Standard

        cleans = RuleSet.C4 in self.quality
        if cleans and rules.reads_ids:
            raise _cannot_edit("token ids")
        standard_of = partial(Standard.of, rule_sets=self.quality, given=self.quality_thresholds)
        return Judge(standard_of, self.wanted, cleans=cleans, by_language=rules.quality_rule >= QUALITY_BY_LANGUAGE)


def _check_language(code: str, recipe: BaseRecipe) -> None:
    """A code that FineWeb 2 lacks can come only from the user's model, now or when a corpus was made."""
    from beam_jobs.curation.quality.languages import has_norms

    if code == UNDETERMINED:
        raise UsageError(f"--quality-thresholds: a text in no language is judged as English. Use `{ENGLISH}` instead.")
    if has_norms(code) or (is_a_code(code) and (getattr(recipe, "language_model", None) or reads_a_corpus(recipe))):
        return
    raise UsageError(
        f"--quality-thresholds: `{code}` is not a language that this job can detect, so its thresholds would never "
        "apply. Fix the code, or give a --language-model that knows it."
    )


def _cannot_edit(what: str) -> UsageError:
    return UsageError(
        f"--quality c4 removes lines from a text, and cannot edit {what}. Leave out c4: the other rules still work."
    )
