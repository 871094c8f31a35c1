"""A corpus as other programs see it."""

from pathlib import Path

import duckdb

from beam_jobs import Recipe, prepare
from tests.curation.helpers import prose


def curate(source, output, **settings):
    prepare(Recipe(task="corpus", input=source, output=output, **{"block_bytes": 6000} | settings))
    return output


def pages(numbers, **more):
    return [
        {"id": n, "url": f"https://site{n % 3}.example/{n}", "text": prose(n), "grade": n % 3, **more} for n in numbers
    ]


def query(corpus, what="*", folder="**", order="id"):
    source = f"{corpus}/data/{folder}/*.parquet"
    return (
        duckdb.sql(f"SELECT {what} FROM read_parquet(?) ORDER BY {order}", params=[source]).to_arrow_table().to_pylist()
    )


def ids_in(corpus, folder="**"):
    return [each["id"] for each in query(corpus, "id", folder)]


def data_of(corpus):
    return {str(file.relative_to(corpus)): file.read_bytes() for file in Path(corpus).glob("data/**/*.parquet")}
