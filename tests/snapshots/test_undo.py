import pytest

from reader import GrainPipelineBuilder
from shard_format import UsageError
from tests.fixtures import documents, everything, same, summary, take, texts


def test_undo_commits_the_earlier_rows_and_the_files_can_be_added_again(nightly, tmp_path, cli):
    dataset = nightly(1, holdout_fraction=0.3)
    first = [everything(dataset), everything(f"{dataset}/holdout")]
    nightly(2, holdout_fraction=0.3)
    second = everything(dataset)
    assert "Undid snapshot 2" in cli("undo", dataset)[1]
    assert all(map(same, first, [everything(dataset), everything(f"{dataset}/holdout")]))
    assert (summary(dataset)["snapshot"], summary(dataset)["records_read"]) == (3, 30)

    cli("clean", dataset, "--grace-hours", 0)
    assert same(next(iter(GrainPipelineBuilder(dataset, snapshot=2).batch(len(second["inputs"])).build())), second)
    assert [cli("verify", dataset, "--snapshot", number)[0] for number in (1, 2, 3)] == [0, 0, 0]
    nightly(holdout_fraction=0.3)
    assert sorted(texts(dataset) + texts(f"{dataset}/holdout")) == sorted(documents(30, 1) + documents(30, 2))


def test_each_undo_goes_one_append_further_back_as_far_as_the_first(nightly, tmp_path, cli):
    for day in (1, 2, 3):
        dataset = nightly(day)
    cli("undo", dataset)
    (tmp_path / "raw/3.jsonl").unlink()
    nightly(4)
    for days in ((1, 2), (1,)):
        assert cli("undo", dataset)[0] == 0
        assert texts(dataset) == [text for day in days for text in documents(30, day)]
    status, _, errors = cli("undo", dataset)
    assert status == 2
    assert "no append to undo" in errors


def test_a_reader_moves_past_an_undo_only_from_before_the_undone_rows(nightly, cli):
    dataset = nightly(1)
    early = iter(GrainPipelineBuilder(dataset).shuffle(0).repeat(None).batch(2).build())
    late = iter(GrainPipelineBuilder(nightly(2)).shuffle(0).repeat(None).batch(2).build())
    for batches in (early, late):
        take(batches, 2)
    cli("undo", dataset)
    early.move_to_snapshot()
    assert {segment.file[-7:] for step in range(200) for segment in early.trace(step)} == {"1.jsonl"}
    with pytest.raises(UsageError, match="undone by snapshot 3"):
        late.move_to_snapshot()


def test_a_rechunked_copy_takes_no_append_from_a_source_that_was_undone(nightly, mill, tmp_path, cli):
    settings = {"tokenizer": None, "output": tmp_path / "copy", "append": True}
    for day in (1, 2):
        mill(nightly(day), **settings)
    cli("undo", tmp_path / "out")
    with pytest.raises(UsageError, match="no longer has all the rows .* undo here too"):
        mill(nightly(3), **settings)
    cli("undo", tmp_path / "copy")
    assert texts(mill(nightly(), **settings)) == texts(tmp_path / "out")
