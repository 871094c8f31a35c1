"""A record's own verdict on its answer. A bad answer is not trained, unless a kept column tells the trainer of it.

`kto_tag` decides over `label`. A `label` of 0 is a verdict only in KTO's layout, beside `prompt` and `completion`.
Elsewhere 0, -1 or `bad` may be a class, so the record is rejected, unless --where tests `label`. So it is with
`correct`, which may be the number of a choice. A column that a template puts into the chat is no verdict.
"""

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.curation.where.stage import columns_of
from beam_jobs.records.kept_columns import JSON, TRUTH, as_number, name_and_type
from beam_jobs.settings.base_recipe import BaseRecipe
from shard_format.reasons import Drop, Rejection
from shard_format.rows.payloads.kept_values import VERDICTS

_OUTCOMES = ("resolved", "correct", "is_correct")  # of an agent's run, or of a check of the answer
_COLUMNS = (*VERDICTS, *_OUTCOMES)
_WORDS_THAT_MAY_BE_VERDICTS = ("bad", "wrong", "incorrect", "rejected", "undesirable")


class Verdicts:
    def __init__(self, recipe: BaseRecipe, template_fields: list[str]) -> None:
        self._in_the_chat = set(map(str.casefold, template_fields))
        self._kept = {name.casefold(): kind for name, kind in map(name_and_type, recipe.keep_columns)}
        self._trainers = next((name for name in VERDICTS if self._kept.get(name, JSON) != JSON), None)
        self._left_to_the_user = {*self._kept, *self._in_the_chat, *map(str.casefold, columns_of(recipe.where))}

    def follow(self, record: TrackedRecord, *, may_stop: bool) -> None:
        """Raises `Dropped` for a bad answer, and with `may_stop`, `BadRecord` for a label that may mean that."""
        if not record.has_any(_COLUMNS):
            return
        said = {name: verdict for name in VERDICTS if (verdict := self._verdict_in(record, name)) is not None}
        if said:
            self._follow_label(record, *next(iter(said.items())))
        if record.as_by_0_2:
            return
        for name in (name for name in _OUTCOMES if name not in self._kept):
            if (is_good := self._verdict_in(record, name)) is not None:
                record.take(name)
                if not is_good:
                    raise Dropped(Drop.LABELLED_BAD)
        if may_stop and not said:
            self._refuse_if_unclear(record, "label", Rejection.UNCLEAR_LABEL)
        if may_stop and next(iter(said.values()), True):
            self._refuse_if_unclear(record, "correct", Rejection.UNCLEAR_CORRECT)

    def _refuse_if_unclear(self, record: TrackedRecord, name: str, reason: Rejection) -> None:
        if name not in self._left_to_the_user and _may_be_bad(value := record.peek(name)):
            good = f"{name} = 1" if as_number(value) is not None else f"{name} <> '{value}'"
            remedy = (
                f'If it marks a bad answer, keep the good ones, as with --where "{good}". '
                "If it is a class, name the chat's columns with --columns"
            )
            raise BadRecord(reason, remedy=remedy)

    def _follow_label(self, record: TrackedRecord, name: str, is_good: bool) -> None:
        told = as_number(record.peek(self._trainers)) if self._trainers else None
        if told == (not is_good):
            raise BadRecord(Rejection.VERDICTS_DIFFER, remedy=f"Give --keep-columns {name} too, which then decides")
        if told == is_good or name in self._kept:
            return
        if not is_good:
            raise Dropped(Drop.LABELLED_BAD)
        record.take(name)

    def _verdict_in(self, record: TrackedRecord, name: str) -> bool | None:
        """CSV has a verdict as text. 0 may be a choice in `correct`, and a class in `label`, but in KTO's layout."""
        if name in self._in_the_chat and not record.as_by_0_2:
            return None
        value = record.peek(name)
        has_ktos_layout = record.peek("prompt") is not None and record.peek("completion") is not None
        is_ktos_label = has_ktos_layout and not record.as_by_0_2 and name not in self._kept
        is_a_verdict = is_ktos_label if name == "label" else name != "correct"
        if is_a_verdict and (number := as_number(value)) in (0, 1):
            return bool(number)
        return TRUTH.get(str(value).strip().lower())


def _may_be_bad(label: object) -> bool:
    return as_number(label) in (0, -1) or str(label).strip().lower() in _WORDS_THAT_MAY_BE_VERDICTS
