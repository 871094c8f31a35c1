"""`--language`: finds each document's language, and keeps only some.

A record's own `language` column stands in `--where`, but this stage and the quality rules take only a corpus's. Even
that is detected again if the user gives a model.
"""

import difflib
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator

from beam_jobs.bad_records import Dropped
from beam_jobs.curation.language.codes import ENGLISH, code_of, is_a_code
from beam_jobs.curation.large_files import File, LargeFile
from beam_jobs.document import LANGUAGE, LANGUAGE_SCORE, Document
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import Names, setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format import UsageError
from shard_format.io import storage
from shard_format.rules import Rules
from shard_format.tally import Tally

_CODES_SHOWN = 200


class Language(Stage):
    language: Annotated[
        Names,
        AfterValidator(lambda names: tuple(sorted(set(map(code_of, names))))),
        setting("curation", "Keep only these languages, such as en,zh.", value="CODE[,CODE...]"),
    ] = ()
    language_model: Annotated[
        File | None,
        setting(
            "curation", "A fastText model to detect languages with, such as GlotLID.", in_identity=False, value="FILE"
        ),
    ] = None

    changes_documents = False
    switches = 2
    measures = {LANGUAGE: str, LANGUAGE_SCORE: float}

    @classmethod
    def of(cls, recipe: BaseRecipe, wanted: Collection[str] = ()) -> list[Stage]:
        """A user's stage gets its columns."""
        stages = super().of(recipe, wanted)
        return super().of(recipe, cls.measures) if stages and getattr(recipe, "stage", None) else stages

    @property
    def edits(self) -> bool:
        """Later stages can find the built-in model's answer again, but not that of the user's."""
        return bool(self.language_model) or super().edits

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        from beam_jobs.curation.language.detector import model
        from beam_jobs.curation.language.users_model import UsersModel

        if self.language_model:
            file = LargeFile.at(self.language_model, recipe.output, "--language-model")
            _check_codes(self.language, UsersModel(file).codes, self.language_model)
            return Assets(file.encode(), {"language_model": file.digest})
        unknown = [code for code in self.language if code != ENGLISH and code not in model().codes]
        if unknown and reads_a_corpus(recipe):  # which may have had another model
            unknown = [code for code in unknown if not is_a_code(code)]
        if unknown:
            _check_codes(unknown, model().codes, "the built-in model")
        return Assets()

    def load(self, assets: bytes, rules: Rules) -> Curate:
        from beam_jobs.curation.language.detector import note_languages
        from beam_jobs.curation.language.users_model import UsersModel

        note = UsersModel(LargeFile.decode(assets)).note_languages if self.language_model else note_languages

        def curate(documents: list[Document]) -> None:
            note(documents)
            for document in documents:
                code = document.measures[LANGUAGE]
                if self.language and code not in self.language:
                    document.problem = Dropped("it is in another language", code)

        return curate


def _check_codes(codes: Collection[str], known: list[str], model: str) -> None:
    for code in codes:
        if code not in known:
            shown = known if len(known) <= _CODES_SHOWN else difflib.get_close_matches(code, known, 20, 0)
            raise UsageError(f"--language: {model} cannot detect `{code}`. Its codes include: {', '.join(shown)}.")


def reads_a_corpus(recipe: BaseRecipe) -> bool:
    from beam_jobs.corpus import data_folder
    from beam_jobs.sources.discovery import catalogues

    paths = (each if isinstance(each, str) else each.path for each in recipe.input)
    return any(data_folder.corpus_holding(storage.locate(path)) for path in paths if not catalogues.is_name(path))
