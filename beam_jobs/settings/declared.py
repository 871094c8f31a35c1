"""The settings of a job, but for those that its stages declare. The YAML keys and the flags are these fields."""

import codecs
import datetime
from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from beam_jobs.settings.choices import (
    Dedup,
    Engine,
    Format,
    LikelyDuplicates,
    Overlong,
    Packing,
    PageExtractor,
    TextUnit,
    TokenDtype,
    TrainOn,
)
from beam_jobs.settings.fields import Arguments, Folders, Location, Locations, Names, setting
from shard_format.rows.kinds import Chats, Corpus, Documents, Pairs, Prompts, Task

_job = partial(setting, "job", in_identity=False)
_TOKENIZED = (Documents, Chats, Pairs, Prompts)
_tokenizer = partial(_job, only_for=_TOKENIZED)
_rows = partial(setting, "rows", only_for=_TOKENIZED)
_pretrain = partial(setting, "rows", only_for=(Documents,))
_source = partial(setting, "input files")
_reading = partial(_source, in_identity=False)
_curation = partial(setting, "curation")
_formatter = partial(setting, "your own code")
_chat = partial(setting, "chats", only_for=(Chats, Pairs, Prompts))
_images = partial(setting, "images", only_for=(Chats, Pairs, Prompts))


class RecipeSettings(BaseModel):
    """Each field is checked alone here. `Recipe` checks their combinations."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    input: Annotated[
        Locations, _job("A file, glob, folder, hf:NAME, tfds:NAME, corpus or dataset.", each="PATTERN")
    ] = ()
    output: Annotated[Location, _job("The folder to write, local, gs:// or s3://.", value="DIR")]
    tokenizer: Annotated[
        Location | None,
        _tokenizer("A Hugging Face name or folder, a SentencePiece model or a tiktoken file.", value="NAME"),
    ] = None
    tokenizer_revision: Annotated[str | None, _tokenizer("A Hugging Face tokenizer's branch, tag or commit.")] = None
    tiktoken_encoding: Annotated[
        str | None, _tokenizer("llama3, r50k_base, cl100k_base or o200k_base. Default: by the file's vocabulary size.")
    ] = None
    add_tokens: Annotated[Names, _tokenizer("Special tokens to add to the tokenizer: A[,B...].")] = ()
    engine: Annotated[Engine, _tokenizer("auto uses a faster library where it gives the same tokens.")] = Engine.AUTO
    partition_by: Annotated[
        str | None, setting("job", "Write a folder for each value of this column.", only_for=(Corpus,), value="COLUMN")
    ] = None
    max_bad_records: Annotated[int, Field(ge=0), _job("How many bad records a run may skip. It lists them.")] = 0
    append: Annotated[bool, _job("Add only the new input files, as a new snapshot.")] = False
    replace_changed: Annotated[bool, _job("With --append, replace the old version of a file that has changed.")] = False
    exclude_removed: Annotated[
        Folders, _job("A dataset whose removed records must stay out of this one.", each="DIR")
    ] = ()
    likely_duplicates: Annotated[
        LikelyDuplicates, _job("What to do with a file that looks like one that was added with no content hash.")
    ] = LikelyDuplicates.REFUSE
    workers: Annotated[
        int | None, Field(ge=1), _job("Worker processes. Default: one for each core, if memory allows.")
    ] = None

    task: Annotated[Task, setting("rows", "What the rows are for. `tokenmill curate` is --task corpus.")] = (
        Task.PRETRAIN
    )
    max_target_length: Annotated[int, Field(ge=1, le=1 << 24), _rows("Tokens in a row.")] = 0
    packing: Annotated[Packing, _rows("How segments share rows. DPO pairs never do.")] = Packing.BEST_FIT
    max_segments_per_seq: Annotated[int | None, Field(ge=1), _rows("The most segments in a row.")] = None
    use_truncation: Annotated[bool, _pretrain("Keep only the first row of a long document.")] = False
    add_bos: Annotated[
        bool | None,
        _rows("Start plain text with BOS. Default: as the tokenizer does; off for token ids.", in_identity=False),
    ] = None
    add_eos: Annotated[
        bool | None, _rows("End plain text with EOS. Default: on, but off for token ids.", in_identity=False)
    ] = None
    eos_token: Annotated[
        str | None, _rows("The special token to use as EOS, in a template too. Default: the tokenizer's.")
    ] = None
    fim_rate: Annotated[
        float, Field(ge=0, le=1), _pretrain("The share of documents to rearrange for filling in the middle.")
    ] = 0.0
    fim_tokens: Annotated[
        Names, _pretrain("The markers for that: PREFIX,SUFFIX,MIDDLE. Default: those that the tokenizer has.")
    ] = ()
    bos_every_chunk: Annotated[bool, _pretrain("Start every chunk with BOS, as Gemma needs.")] = False
    trust_tokens: Annotated[Names, _rows("Special tokens that stay tokens where the data spells them: A[,B...].")] = ()
    loss_mask: Annotated[
        bool | None,
        _rows(
            "Apply the labels and masks beside token ids, and mask tools' results in pairs. Default: on.",
            only_for=(Documents, Pairs),
        ),
    ] = None
    holdout_fraction: Annotated[
        float, Field(ge=0, lt=1), _rows("The share of records, chosen by hash, for OUTPUT/holdout.")
    ] = 0.0
    holdout_key: Annotated[str | None, _rows("A column that decides the holdout, to keep a site together.")] = None
    block_bytes: Annotated[
        int | None, Field(ge=1, le=1 << 29), setting("job", "Input bytes for each shard. Default: 1 to 256 MiB.")
    ] = None

    columns: Annotated[Names, _source("The columns to read. Default: text, or recognised from the records.")] = ()
    token_columns: Annotated[
        Names, _pretrain("Per-token columns beside token ids: NAME (int32 or float32) or NAME:DTYPE.")
    ] = ()
    keep_columns: Annotated[
        Names,
        _source(
            "Values to keep with each example, such as a reward: NAME, NAME:number or NAME:json.", only_for=_TOKENIZED
        ),
    ] = ()
    format: Annotated[
        Format | None, _source("The format of files, or of an archive's members, whose names do not tell.")
    ] = None
    extractor: Annotated[
        PageExtractor,
        _source("The library that finds a page's main text. trafilatura is more precise, and far slower."),
    ] = PageExtractor.RESILIPARSE
    encoding: Annotated[str, _source("The encoding of JSON, CSV and text files. Web pages give their own.")] = "utf-8"
    text_unit: Annotated[TextUnit, _source("What one document of a text file is.")] = TextUnit.FILE
    header: Annotated[Names, _source("Column names for CSV or TSV files that have no header row.")] = ()
    csv_quotes: Annotated[bool, _source("Whether double quotes enclose CSV and TSV cells. Default: on.")] = True
    csv_backslashes: Annotated[bool, _source('Whether a quote in a cell is \\", as Spark writes it.')] = False
    records_key: Annotated[
        str | None, _source("The key of the records in a file like {KEY: [...]}, which is read whole.")
    ] = None
    token_dtype: Annotated[TokenDtype, _source("The ids' type in a token file with no header.")] = TokenDtype.UINT32
    split: Annotated[
        str,
        _reading("The split to read, of a dataset or by files' names. all includes test and validation data."),
    ] = "train"
    dataset_config: Annotated[str | None, _reading("The config of a Hugging Face dataset.")] = None
    dataset_revision: Annotated[str | None, _reading("The revision of a Hugging Face dataset.")] = None
    data_dir: Annotated[Location | None, _reading("Where tfds:NAME is looked up.")] = None
    max_record_bytes: Annotated[int, Field(ge=1), _reading("The limit on a record's size.")] = 128 << 20
    max_nesting: Annotated[int, Field(ge=1, le=250), _reading("The limit on a chat's nesting, up to 250.")] = 64

    id_column: Annotated[str | None, _curation("The column with each record's own id or URL, which is kept.")] = None
    where: Annotated[
        str | None,
        Field(min_length=1),
        _curation("Keep only the records for which this SQL condition is true.", value="CONDITION"),
    ] = None
    min_tokens: Annotated[
        int, Field(ge=0), _curation("Drop records with fewer tokens than this.", only_for=_TOKENIZED)
    ] = 0
    dedup: Annotated[Dedup | None, _curation("Keep only the first of equal or similar records, across appends.")] = None
    dedup_threshold: Annotated[
        float, Field(ge=0.5, le=1), _curation("The Jaccard similarity from which records are near duplicates.")
    ] = 0.8
    dedup_against: Annotated[
        Folders, _curation("Drop what this dataset has, trained or held out.", each="DIR", in_identity=False)
    ] = ()

    formatter: Annotated[
        str | None,
        _formatter("Your own MODULE:FUNCTION, which edits, splits or drops each record.", value="MODULE:FUNCTION"),
    ] = None
    formatter_args: Annotated[Arguments, _formatter("Keyword arguments for the formatter, as JSON.")] = {}
    formatter_files: Annotated[
        Names, _formatter("The data files, folders or globs of the formatter and stages: A[,B...].", in_identity=False)
    ] = ()
    accept_formatter: Annotated[
        str | None,
        _formatter("Accept a change to your code, by the code in its error.", value="CODE", in_identity=False),
    ] = None

    chat_template: Annotated[
        Location | None, _chat("A Jinja file, or none for plain text. Default: the tokenizer's.", in_identity=False)
    ] = None
    template_args: Annotated[Arguments, _chat('Variables for the template: {"enable_thinking": false}.')] = {}
    template_date: Annotated[datetime.date, _chat("Today's date, for a template.")] = datetime.date(2025, 1, 1)
    trust_content: Annotated[bool, _chat("Let special tokens spelled in messages become those tokens.")] = False
    system: Annotated[str | None, _chat("A system turn for each chat that has none.", value="TEXT")] = None
    template_strings: Annotated[
        bool, _chat("Needed only to append to a dataset that 0.2 made with it.", only_for=(Pairs,))
    ] = False
    prompt_template: Annotated[str | None, _chat("Make the prompt from columns: 'Solve: {question}'.")] = None
    completion_template: Annotated[
        str | None, _chat("Make the completion from columns, {reasoning} and {answer}.", only_for=(Chats, Prompts))
    ] = None
    reasoning_separator: Annotated[
        str | None,
        _chat("Split a completion into reasoning and answer at this, such as ####.", only_for=(Chats, Prompts)),
    ] = None
    keep_answers: Annotated[
        bool, _chat("Keep each prompt's question and accepted answer as plain text, for rewards.", only_for=(Prompts,))
    ] = False
    train_on: Annotated[TrainOn, _chat("Which tokens are trained.", only_for=(Chats,))] = TrainOn.ASSISTANT
    expand_turns: Annotated[bool, _chat("Make one example for each assistant turn.", only_for=(Chats,))] = False
    overlong: Annotated[
        Overlong, _chat("What to do with a chat or pair that is longer than a row.", only_for=(Chats, Pairs))
    ] = Overlong.WHOLE_TURNS
    max_prompt_length: Annotated[
        int | None,
        Field(ge=1),
        _chat("The longest prompt. For dpo, each answer must then fit the rest of the row.", only_for=(Pairs, Prompts)),
    ] = None

    image_root: Annotated[
        Folders,
        _images("The folder that images' paths start from. Default: the input file's.", each="DIR", in_identity=False),
    ] = ()
    image_policy: Annotated[
        str | None,
        Field(pattern="^(transformers|none|maxtext:.+)$"),
        _images(
            "transformers, maxtext:MODEL or none. Default: transformers, if the first records have images.",
            value="POLICY",
            in_identity=False,
        ),
    ] = None
    image_args: Annotated[Arguments, _images('Settings for the image processor: {"max_pixels": 262144}.')] = {}
    max_images_per_row: Annotated[
        int | None, Field(ge=1, le=1 << 24), _images("The most images in a row. Default: as many as fit.")
    ] = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError("Python knows no such text encoding") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @field_validator("format")
    @classmethod
    def _one_json(cls, name: Format | None) -> Format | None:
        return Format.JSON if name is Format.JSONL else name  # the content tells the two apart
