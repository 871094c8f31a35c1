"""Finds the settings that were given, but that these files and this tokenizer have no use for."""

import json
from collections.abc import Iterator

from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import ARCHIVES, TEXT_FORMATS, Format, Packing
from shard_format.manifest import TokenizerInfo
from shard_format.saved_tokenizer import CHAT_TEMPLATE, HuggingFaceModel, TiktokenModel
from shard_format.tables.inputs import Piece

_TABLES = {Format.CSV, Format.TSV}
_FORMATS_THAT_USE = {
    "encoding": set(TEXT_FORMATS),
    "text_unit": {Format.TEXT, Format.CODE},
    "token_dtype": {Format.TOKENS},
    "records_key": {Format.JSON},
    **dict.fromkeys(("header", "csv_quotes", "csv_backslashes"), _TABLES),
}


def unused_settings(recipe: BaseRecipe, files: list[Piece], tokenizer: TokenizerInfo) -> Iterator[str]:
    formats = {file.format for file in files}
    paths = [path for path, _ in recipe.inputs()]
    is_packed = not recipe.task.row_kind.roles
    is_always_templated = recipe.task.row_kind.stores_loss_mask and CHAT_TEMPLATE in tokenizer.checksums
    is_used = {
        **{name: bool(formats & {*some, *ARCHIVES}) for name, some in _FORMATS_THAT_USE.items()},
        "dataset_revision": any(path.startswith("hf:") for path in paths),
        "data_dir": any(path.startswith("tfds:") for path in paths),
        "tokenizer_revision": tokenizer.kind == HuggingFaceModel.KIND,
        "tiktoken_encoding": tokenizer.kind == TiktokenModel.KIND,
        "packing": is_packed and not (recipe.fim_rate and recipe.packing is Packing.CONCAT),
        "max_segments_per_seq": is_packed,
        **dict.fromkeys(("add_bos", "add_eos"), not is_always_templated),
    }
    given = set(recipe.model_dump(exclude_defaults=True))
    given.update(name for _, settings in recipe.inputs() for name in json.loads(settings or "{}"))
    return (name for name in sorted(given) if not is_used.get(name, True))
