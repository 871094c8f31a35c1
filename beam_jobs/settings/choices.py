"""The values that a recipe's settings choose among."""

from enum import StrEnum


class Packing(StrEnum):
    BEST_FIT = "best_fit"
    FIRST_FIT = "first_fit"
    CONCAT = "concat"
    NONE = "none"


class Engine(StrEnum):
    AUTO = "auto"
    REFERENCE = "reference"


class Format(StrEnum):
    JSON = "json"
    JSONL = "jsonl"
    PARQUET = "parquet"
    ARROW = "arrow"
    CSV = "csv"
    TSV = "tsv"
    TEXT = "text"
    CODE = "code"
    TFRECORD = "tfrecord"
    ARRAY_RECORD = "array_record"
    WARC = "warc"
    WET = "wet"
    HTML = "html"
    TAR = "tar"
    ZIP = "zip"
    MEGATRON = "megatron"
    TOKENS = "tokens"


ARCHIVES = (Format.TAR, Format.ZIP)
TEXT_FORMATS = (Format.JSON, Format.CSV, Format.TSV, Format.TEXT, Format.CODE)  # those that have an --encoding
PAGE_FORMATS = (Format.WARC, Format.HTML)
TOKEN_FILES = (Format.MEGATRON, Format.TOKENS)


class PageExtractor(StrEnum):
    RESILIPARSE = "resiliparse"
    TRAFILATURA = "trafilatura"


class TokenDtype(StrEnum):
    UINT16 = "uint16"
    UINT32 = "uint32"


class TextUnit(StrEnum):
    FILE = "file"
    LINE = "line"
    PARAGRAPH = "paragraph"


class TrainOn(StrEnum):
    ASSISTANT = "assistant"
    LAST = "last"
    EVERYTHING = "everything"


class Overlong(StrEnum):
    WHOLE_TURNS = "whole_turns"
    WINDOWS = "windows"
    TRUNCATE = "truncate"
    DROP = "drop"


class LikelyDuplicates(StrEnum):
    REFUSE = "refuse"
    SKIP = "skip"
    ADD = "add"


class Dedup(StrEnum):
    EXACT = "exact"
    NEAR = "near"
