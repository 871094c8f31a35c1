"""A line gives the same record, whichever of the parsers takes it."""

import json
import random

import orjson

from beam_jobs.sources.formats.json_records import _parse

SCALARS = [None, True, 0, -0.0, 1.0, 1e300, 0.1, 2**63 - 1, 2**63, -(2**63), 2**64, 10**30, "", "é’\n\0", "😀"]


def value(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice([*SCALARS, rng.random() * 10 ** rng.randint(-30, 30)])
    parts = [value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return parts if rng.random() < 0.5 else {rng.choice("abé"): part for part in parts}


def test_records_of_any_depth_and_any_numbers():
    rng = random.Random(0)
    for _ in range(3000):
        line = json.dumps({"text": value(rng, 6), "more": value(rng, 2)}, ensure_ascii=rng.random() < 0.5) + "\r\n"
        assert repr(_parse(line.encode())) == repr(_parse(line)) == repr(orjson.loads(line))
