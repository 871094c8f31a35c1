"""The adapter's own rules, with a plain config. `test_maxtext.py` runs the real trainers."""

import asyncio
import json
import random
from functools import cache, partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from beam_jobs.snapshots.removal.remove import remove
from reader import GrainPipelineBuilder, UsageError
from reader.io.remote import working_sets
from reader.maxtext import resuming, rl
from reader.maxtext_adapter import create_data_iterator
from reader.sources import Source
from tests.fixtures import chat, documents, everything, row_keys, same, take, write_jsonl
from tests.servers import Bucket, as_cloud_storage

MESH = jax.make_mesh((4, 2), ("data", "context"))


def iterators(dataset, used=8, loaded=8, window="auto", lanes=None, newest_snapshots=False, **settings):
    sizes = {"to_train_on": used, "to_eval_on": used, "to_load": loaded, "to_load_eval": loaded}
    defaults = {f"global_batch_size_{name}": size for name, size in sizes.items()}
    defaults |= {"dataset_type": "grain", "grain_train_files": dataset, "grain_eval_files": dataset, "num_epoch": 1}
    defaults |= {"max_target_length": 64, "vocab_size": 512, "enable_data_shuffling": True, "data_shuffle_seed": 0}
    defaults |= {"generate_padding_batch_train": False, "generate_padding_batch_eval": False}
    defaults |= {"eval_interval": 1, "eval_steps": -1, "data_sharding": [["data"]]}
    return create_data_iterator(
        SimpleNamespace(**defaults | settings), MESH, window=window, lanes=lanes, newest_snapshots=newest_snapshots
    )


@pytest.fixture(scope="module")
def other(mill):
    return mill(documents(30, seed=1))


@pytest.fixture
def large(web, monkeypatch):
    """The bucket, and `web` in it. A usual window is made so small that this is too large for a full shuffle."""
    monkeypatch.setattr(working_sets, "_USUAL_WINDOW", 3)
    with as_cloud_storage(Bucket()) as bucket:
        yield bucket, bucket.upload(web, "large")


def rows(batches):
    return [key for batch in batches for key in row_keys(batch)]


def until_it_stops(iterator):
    """As a wrapper does that passes on neither `iter()` nor `reset()`."""
    return list(iter(lambda: next(iterator, None), None))


@pytest.mark.parametrize("eval_steps", [-1, 4])
def test_every_evaluation_is_whole_however_it_is_started(web, eval_steps):
    _, evaluation = iterators(web, used=64, loaded=64, eval_steps=eval_steps)
    expected = row_keys(everything(web))[: None if eval_steps < 0 else 4 * 64]
    next(evaluation)
    assert [rows(evaluation), rows(until_it_stops(evaluation)), rows(evaluation)] == [expected] * 3
    next(evaluation)
    evaluation.reset()
    assert rows(until_it_stops(evaluation)) == expected


def test_iter_does_not_undo_a_restored_state(web):
    first, second = (iterators(web)[0] for _ in range(2))
    take(first, 3)
    second.local_iterator.set_state(first.local_iterator.get_state())
    assert same(next(iter(second)), next(first))


def test_the_rows_that_maxtext_ignores_are_empty_and_no_row_is_lost(web, mill):
    chats = mill([chat(text[:9], "a") for text in documents(30)], task="sft")
    for files, builder in (
        (web, GrainPipelineBuilder(web)),
        (f"{web},1;{chats},1", GrainPipelineBuilder.mix({web: 1, chats: 1})),
    ):
        training, _ = iterators(files, used=3, loaded=8, eval_interval=0)
        for batch, expected in zip(take(training, 9), builder.shuffle(0).batch(3).shift().build(), strict=False):
            assert same({key: np.asarray(array)[:3] for key, array in batch.items()}, expected)
            assert np.asarray(batch["targets_segmentation"])[3:].tolist() == [[0] * 64] * 5


def test_a_column_that_context_parallelism_would_leave_behind_is_refused(mill, web):
    dataset = mill([{"ids": [1] * 64, "score": [0.5] * 64}] * 8, columns="ids", token_columns="score")
    with pytest.raises(UsageError, match="column `score`.*context_parallel_load_balance=false"):
        iterators(dataset, context_parallel_load_balance=True)
    assert "score" in next(iterators(dataset, context_parallel_load_balance=False)[0])
    assert "targets" in next(iterators(web, context_parallel_load_balance=True)[0])


def test_only_a_new_run_on_a_large_remote_dataset_gets_a_window(large, web, other):
    def window(training):
        return training.local_iterator.get_state()["shuffle"]["window"]

    bucket, remote = large
    assert [window(iterators(path)[0]) for path in (remote, bucket.upload(other, "small"), web)] == [3, None, None]
    assert [window(iterators(remote, window=given)[0]) for given in (5, None)] == [5, None]
    earlier, restored = iterators(web)[0], iterators(remote)[0]
    take(earlier, 2)
    restored.local_iterator.set_state(earlier.local_iterator.get_state())
    assert rows(restored) == rows(earlier)
    restored.close()


def test_the_usual_window_is_64_shards_or_as_many_as_fit(web):
    sources = [Source.open(web)]
    assert working_sets.window_for(sources) == 64
    assert working_sets.window_for(sources, 5 * working_sets._mean_shard_bytes(sources[0])) == 5


def test_a_trainer_that_saves_no_state_goes_on_from_its_step_even_with_another_batch_size(web, tmp_path):
    seen = []
    for step, size, window in ((0, 8, 2), (3, 4, "auto"), (6, 8, "auto")):
        training, _ = iterators(web, used=size, loaded=size, window=window)
        resuming.go_to_step(training, step, str(tmp_path))
        seen += take(training, 3)
    assert rows(seen) == rows(take(iter(GrainPipelineBuilder(web).shuffle(0, window=2).batch(60).build()), 1))


def test_any_resumes_with_any_accumulation_read_each_row_once(web, tmp_path):
    """Each run goes further than the step that the next one restores."""
    rng, seen, step = random.Random(0), [], 0
    for _ in range(8):
        size, accumulation, kept = rng.choice([4, 8]), rng.randint(1, 3), rng.randint(0, 3)
        training, _ = iterators(web, used=size, loaded=size, num_epoch=9)
        resuming.go_to_step(training, step, str(tmp_path), accumulation)
        seen += rows(take(training, (kept + 1) * accumulation)[: kept * accumulation])
        step += kept
    assert seen == row_keys(next(iter(GrainPipelineBuilder(web).shuffle(0).repeat(9).batch(len(seen)).build())))


@pytest.mark.parametrize("has_its_state", [False, True])
def test_another_runs_checkpoint_goes_on_in_its_data_and_starts_other_data(web, other, tmp_path, has_its_state):
    first, _ = iterators(web, used=4, loaded=4)
    resuming.go_to_step(first, 0, str(tmp_path / "first"))
    take(first, 3)
    if has_its_state:
        (tmp_path / "first" / resuming.HISTORY_FILE).unlink()
        write_jsonl(tmp_path / "first/2/iter/process_0.json", [first.local_iterator.get_state()])
    checkpoint = f"{tmp_path}/first/2/items"
    same_data, other_data = iterators(web)[0], iterators(other)[0]
    resuming.go_to_step(same_data, 3, str(tmp_path / "second"), loaded_from=checkpoint)
    assert rows(take(same_data, 1)) == rows(take(first, 2))
    with pytest.warns(UserWarning, match="starts at row 0"):
        resuming.go_to_step(other_data, 3, str(tmp_path / "third"), loaded_from=checkpoint)
    resuming.go_to_step(resumed := iterators(other)[0], 5, str(tmp_path / "third"), loaded_from=checkpoint)
    assert same(next(resumed), take(other_data, 3)[2])


def test_a_checkpoint_from_another_pipeline_never_ends_a_run_before_it_begins(web, tmp_path):
    with pytest.raises(UsageError, match="step 5,000 is past the end.*load_parameters_path"):
        resuming.go_to_step(iterators(web)[0], 5000, str(tmp_path / "a"), loaded_from=f"{tmp_path}/4999/items")
    write_jsonl(tmp_path / "4999/iter/process_0-of-1.json", [{"next_index": 7}])
    with pytest.warns(UserWarning, match="starts at row 0"):
        resuming.go_to_step(
            training := iterators(web)[0], 5000, str(tmp_path / "a"), loaded_from=f"{tmp_path}/4999/items"
        )
    assert same(next(training), next(iterators(web)[0]))


def test_the_epochs_of_a_mixture_of_pairs_count_tunixs_accumulation(mill):
    pairs = mill([{"prompt": text[:9], "chosen": "a", "rejected": "b"} for text in documents(40)], task="dpo")
    with pytest.raises(UsageError, match="num_epoch=4"):
        iterators(f"{pairs},1", use_dpo=True, steps=5, gradient_accumulation_steps=4, eval_interval=0)


@pytest.fixture(scope="module")
def prepared(mill):
    """Prepares the same records for any task, once for each recipe."""
    answers = {"prompt": "a", "completion": "b", "chosen": "c", "rejected": "d"}
    return cache(partial(mill, [{"text": text} | answers for text in documents(40)]))


@pytest.mark.parametrize(
    ("settings", "recipe", "remedy"),
    [
        ({"packing": False}, {}, {"packing": "none"}),
        ({"max_segments_per_seq": 2}, {}, {"max_segments_per_seq": 2}),
        ({"max_segments_per_seq": 2}, {"max_segments_per_seq": 3}, {"packing": "none"}),
        ({"add_eos": False}, {}, {"add_eos": False}),
        ({"use_truncation": False}, {"use_truncation": True}, {}),
        ({"grain_packing_type": "concat_then_split"}, {}, {"packing": "concat"}),
        ({"use_sft": True, "sft_train_on_completion_only": False}, {"task": "sft"}, {"train_on": "everything"}),
        ({"dpo": SimpleNamespace(max_prompt_length=40)}, {"task": "dpo"}, {"max_prompt_length": 40}),
    ],
)
def test_a_setting_that_the_rows_contradict_is_refused_and_the_remedy_works(prepared, settings, recipe, remedy):
    with pytest.raises(UsageError, match=next(iter(settings)).removeprefix("use_")):
        iterators(prepared(**recipe), **settings)
    task = {"task": recipe["task"]} if "task" in recipe else {}
    assert next(iterators(prepared(**task, **remedy), **settings)[0])


def test_settings_that_would_be_ignored_are_refused(web, other, tmp_path):
    run = tmp_path / "run.yaml"
    run.write_text(f"{{seed: 7, sources: {{a: {{path: {web}}}}}}}")
    for files, settings, message in [
        (web, {"grain_train_mixture_config_path": "mix.json"}, "cannot honour grain_train_mixture_config_path"),
        (web, {"enable_rampup_batch_size": True}, "`batch` schedule"),
        (web, {"elastic_enabled": True, "elastic_backup_kind": "snapshot"}, "elastic_backup_kind=checkpoint"),
        (web, {"use_dpo": True}, "holds no pairs"),
        (str(run), {"data_shuffle_seed": 3}, "Leave data_shuffle_seed=3 out"),
        (f"{web},1;{other},1", {"steps": 20}, f"would read {other} [23].. times.*num_epoch=[34]"),
    ]:
        with pytest.raises(UsageError, match=message):
            iterators(files, **settings)


def test_without_reset_attention_mask_a_row_is_one_segment(web):
    assert np.asarray(next(iterators(web)[0])["inputs_segmentation"]).max() > 1
    merged = next(iterators(web, reset_attention_mask=False)[0])
    assert np.asarray(merged["inputs_segmentation"]).max() == 1


def test_the_rl_trainer_keeps_its_snapshot_once_it_has_a_checkpoint(mill, oracle, tmp_path):
    def append(numbers):
        settings = {"task": "prompts", "packing": "none", "keep_answers": True, "append": True}
        return mill([{"question": f"{n}?", "answer": "a"} for n in numbers], output=tmp_path / "rl", **settings)

    def questions(batch_size=4):
        config = {"num_test_batches": 0, "data_shuffle_seed": 0, "num_epoch": 1, "num_batches": 5, "train_fraction": 1}
        config |= {"rl": None, "max_prefill_predict_length": 64, "enable_checkpointing": True}
        config = SimpleNamespace(grain_train_files=dataset, checkpoint_dir=tmp_path, batch_size=batch_size, **config)
        return [question for batch in rl.prepare_datasets(config, oracle)[0] for question in batch["question"]]

    dataset = append(range(20))
    died_early = questions()
    append(range(20, 30))
    first = questions()
    (tmp_path / "actor/2").mkdir(parents=True)
    append(range(30, 40))
    assert died_early != first == questions()
    with pytest.raises(UsageError, match="began with batch_size=4"):
        questions(batch_size=2)


@pytest.mark.filterwarnings("ignore::reader.RemovalWarning")
def test_an_rl_run_that_resumes_after_a_purge_misses_no_prompt(mill, oracle, tmp_path):
    records = [{"question": f"{n}?", "answer": "a", "id": f"{n}?"} for n in range(21)]
    dataset = mill(records, task="prompts", packing="none", keep_answers=True, id_column="id")
    remove(dataset, ["20?"])
    config = {"num_test_batches": 0, "data_shuffle_seed": 0, "num_epoch": 1, "num_batches": 5, "train_fraction": 1}
    config |= {"rl": None, "max_prefill_predict_length": 64, "enable_checkpointing": True, "batch_size": 4}
    config = SimpleNamespace(grain_train_files=dataset, checkpoint_dir=tmp_path, **config)

    def questions():
        return [question for batch in rl.prepare_datasets(config, oracle)[0] for question in batch["question"].tolist()]

    before = questions()
    (tmp_path / "actor/2").mkdir(parents=True)
    remove(dataset, [before[3]], purge=True)
    assert sorted(before) == sorted(f"{n}?" for n in range(20))
    assert before[3] not in questions() and questions()[8:] == before[8:]


def test_the_rl_trainer_is_refused_the_prompts_of_another_tokenizer(mill, oracle):
    records = [{"question": "why does the mill turn?", "answer": "a"}]
    dataset = mill(records, task="prompts", packing="none", keep_answers=True)
    config = SimpleNamespace(grain_train_files=dataset, num_test_batches=0, max_prefill_predict_length=64)
    with pytest.raises(UsageError, match="another tokenizer than the model's"):
        rl.prepare_datasets(config, oracle.train_new_from_iterator(["grain and flour"], len(oracle)))


def test_a_run_whose_history_file_is_lost_needs_its_window_named(large, web, tmp_path):
    _, remote = large
    expected = take(iter(GrainPipelineBuilder(web).shuffle(0, window=5).batch(8).shift().build()), 4)[3]
    with pytest.raises(UsageError, match="tokenmill_reader.json is missing.*--window"):
        resuming.go_to_step(iterators(remote)[0], 3, str(tmp_path))
    training = iterators(remote, window=5)[0]
    with pytest.warns(UserWarning, match="as if from step 3"):
        resuming.go_to_step(training, 3, str(tmp_path))
    assert same(next(training), expected)
    (tmp_path / resuming.HISTORY_FILE).write_text("")
    with pytest.raises(UsageError, match="tokenmill_reader.json is damaged"):
        resuming.go_to_step(training, 3, str(tmp_path))
    training.close()


def test_a_path_that_a_mixture_names_twice_gets_both_weights(web, other):
    twice, once = (
        iterators(files, eval_interval=0)[0] for files in (f"{web},1;{web},2;{other},1", f"{web},3;{other},1")
    )
    assert rows(take(twice, 3)) == rows(take(once, 3))
    assert len(rows(take(iterators(f"{web},1", eval_interval=0)[0], 2))) == 16


def test_a_state_that_distillation_fails_to_restore_stops_the_run(web, tmp_path):
    async def load(iterator):
        await (await iterator.local_iterator.load(tmp_path))

    first, same_seed, other_seed = (iterators(web, teacher_config=1, data_shuffle_seed=seed)[0] for seed in (0, 0, 1))
    take(first, 3)
    (tmp_path / "process_0-of-4.json").write_text(json.dumps(first.local_iterator.get_state()))
    asyncio.run(load(same_seed))
    assert same(next(same_seed), next(first))
    with pytest.raises(UsageError):
        asyncio.run(load(other_seed))
    with pytest.raises(UsageError, match="cannot be restored.*seed"):
        next(other_seed)


def test_a_run_file_gives_the_order_the_batch_schedule_and_the_evaluation(mill, tmp_path):
    web, code = (mill(documents(40, seed), holdout_fraction=0.3, max_target_length=128) for seed in (0, 1))
    run = tmp_path / "run.yaml"
    run.write_text(
        f"{{seed: 7, batch: {{0: 3, 2: 8}}, split_rows: 64, sources: {{a: {{path: {web}}}, b: {{path: {code}}}}}}}"
    )
    training, evaluation = iterators(str(run))
    found, builder = take(training, 4), GrainPipelineBuilder.from_file(run)
    assert {batch["inputs"].shape for batch in found} == {(8, 64)}
    assert rows(found) == rows(take(iter(builder.build()), 4))
    assert rows(evaluation) == rows(builder.held_out().batch(8, drop_remainder=False).build())
    with pytest.raises(UsageError, match="largest batch is 8 rows, but MaxText takes 16"):
        iterators(str(run), used=16, loaded=16)


@pytest.mark.parametrize("newest", [False, True])
def test_a_restored_run_takes_up_a_removal_only_when_asked(mill, newest, recwarn):
    dataset = mill([{"text": text, "id": number} for number, text in enumerate(documents(20))], id_column="id")
    state = iterators(dataset)[0].local_iterator.get_state()
    remove(dataset, ["3"])
    training, _ = iterators(dataset, newest_snapshots=newest)
    training.local_iterator.set_state(state)
    assert (3 in {segment.id for step in range(9) for segment in training.batches.trace(step)}) != newest
    assert any("--newest-snapshots" in str(each.message) for each in recwarn) != newest
