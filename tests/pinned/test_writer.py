"""The same inputs and recipe give the fingerprint, tables and row bytes that the first release gave.

A new dataset of pairs, prompts or token ids has more than that, so these are made under the rules of a released one.
"""

import pytest

from beam_jobs import Recipe, prepare
from tests.fixtures import needs_assets
from tests.pinned import cases


@pytest.fixture(autouse=True)
def raw_files():
    with cases.raw_files(), cases.released_rules():
        yield


@pytest.mark.parametrize("name", cases.WRITER_CASES)
def test_a_job_writes_what_the_release_wrote(name, tmp_path):
    assert cases.described(cases.run(cases.WRITER_CASES[name], tmp_path)) == cases.expected(name)


@pytest.mark.slow
@needs_assets
@pytest.mark.parametrize("name", cases.REAL_TOKENIZERS)
def test_so_does_each_kind_of_tokenizer(name, tmp_path):
    assert cases.described(cases.run(cases.with_real_tokenizer(name), tmp_path)) == cases.expected(name)


@pytest.mark.slow
def test_the_default_block_sizes_are_the_releases(tmp_path_factory):
    found = [cases.block_size(*case, tmp_path_factory.mktemp("sparse")) for case in cases.BLOCK_SIZE_CASES]
    assert found == cases.expected("block sizes")


@pytest.mark.on_beam
def test_beams_counters_have_the_releases_names(tmp_path):
    name = "pretrain, best_fit"
    outcome = prepare(Recipe(output=tmp_path, **cases.settings_of(cases.WRITER_CASES[name])))
    counters = {c.key.metric.name: c.result for c in outcome.result.metrics().query()["counters"]}
    assert {
        k: n for k, n in cases.expected(name)["tally"].items() if not k.startswith("lengths/")
    }.items() <= counters.items()
