"""The reader's trainers, against training by hand on unpacked examples."""

import json
import re
import shutil
import signal
from types import SimpleNamespace

import pytest

from reader import GrainPipelineBuilder, UsageError
from tests.pytorch.conftest import on_two_processes

torch = pytest.importorskip("torch", reason="`make test-torch` installs PyTorch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

from reader.pytorch.trainers.refusals import refuse_another_parallelism  # noqa: E402
from tests.pytorch.oracle import Oracle, records_in  # noqa: E402
from tests.pytorch.runs import CONFIGS, RATE, WARM_UP, mixture, trainer_of, whole_run  # noqa: E402


def logged(trainer, key):
    return {entry["step"]: entry for entry in trainer.state.log_history if key in entry}


def agree(found, wanted, prefix=""):
    assert {name: found[prefix + name] for name in wanted} == pytest.approx(wanted, rel=2e-3, abs=2e-5)


def held_out_records(dataset):
    return records_in(GrainPipelineBuilder(f"{dataset}/holdout").batch(1000, drop_remainder=False).trace(0))


def losses(trainer):
    return [(entry["loss"], entry["learning_rate"]) for entry in logged(trainer, "loss").values()]


@pytest.fixture
def chats(made):
    return GrainPipelineBuilder(made / "short-chats").shuffle(0)


@pytest.fixture
def trainer(model_folder, tmp_path):
    def make(data, held_out=None, kind="Trainer", model=model_folder, **settings):
        return trainer_of(kind, model, tmp_path, data, held_out, **settings)

    return make


@pytest.mark.parametrize("kind", CONFIGS)
def test_killed_on_two_processes_and_resumed_on_one_it_is_the_run_by_hand(kind, made, model_folder, tmp_path):
    ended = on_two_processes("-m", "tests.pytorch.runs", kind, made, tmp_path)
    assert -signal.SIGKILL in [status for status, _, _ in ended], ended[0][2][-3000:]
    (tmp_path / "checkpoint-4").mkdir()  # as if the kill had come while it was being written
    resumed = whole_run(kind, made, tmp_path, accumulation=1, evaluated_at_once=3)
    resumed.train(resume_from_checkpoint=True)

    data, oracle = mixture(kind, made, tmp_path), Oracle(model_folder)
    steps, trained, evaluated = len(data.to_torch().build()), logged(resumed, "loss"), logged(resumed, "eval_loss")
    held_out = dict(zip("ab", map(held_out_records, data.source_names), strict=True))
    assert (list(trained), steps > 6) == (list(range(1, steps + 1)), True)
    assert {2, 4, 6} <= evaluated.keys()
    for step, wanted in enumerate(oracle.train(data, steps, RATE, WARM_UP), 1):
        if step <= 2:  # until the first update, a pair is a tie that rounding decides
            wanted.pop("rewards/accuracies", None)
        agree(trained[step], wanted)
        if step in evaluated:
            agree(evaluated[step], oracle.evaluate(held_out["a"] + held_out["b"]), "eval_")
            for name, records in held_out.items():
                agree(evaluated[step], oracle.evaluate(records), f"eval_{name}_")


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_last_batch_with_empty_microbatches_has_the_mean_of_its_own_rows(kind, trainer, made, model_folder):
    builder = GrainPipelineBuilder(made / ("long-pairs" if kind == "DPOTrainer" else "long-chats")).repeat(1)
    size = 4 * ((builder.batch(1).steps_per_epoch() - 1) // 4)
    data = builder.batch(size, drop_remainder=False)
    (run := trainer(data, kind=kind, gradient_accumulation_steps=4, warmup_steps=1e-9)).train()
    assert len(losses(run)) == 2
    for step, wanted in enumerate(Oracle(model_folder).train(data, 2, RATE, 1), 1):
        agree(logged(run, "loss")[step], {name: wanted[name] for name in ("loss", "grad_norm")})


@pytest.mark.parametrize(
    ("repeats", "settings", "epochs"),
    [((), {}, 3), ((), {"num_train_epochs": 2}, 2), ((3,), {}, 3), ((2,), {}, 2), ((2,), {"num_train_epochs": 1}, 2)],
)
def test_the_epochs_are_counted_once_and_each_has_a_new_order(trainer, chats, model_folder, repeats, settings, epochs):
    data = (chats.repeat(*repeats) if repeats else chats).batch(4).to_torch().build()
    (run := trainer(data, chats.held_out(), eval_strategy="epoch", **settings)).train()
    builder = chats.repeat(epochs).batch(4)
    wanted = list(Oracle(model_folder).train(builder, len(builder.to_torch().build()), RATE, WARM_UP))
    assert [loss for loss, _ in losses(run)] == pytest.approx([each["loss"] for each in wanted], rel=2e-3)
    assert len(logged(run, "eval_loss")) == epochs


@pytest.mark.parametrize("settings", [{}, {"max_steps": 11}, {"num_train_epochs": 2.5, "ignore_data_skip": True}])
def test_a_resume_from_any_step_has_the_same_losses_even_with_dropout(trainer, chats, model_folder, tmp_path, settings):
    def run(checkpoint=None, **others):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, attention_dropout=0.2)
        (each := trainer(chats.batch(2), model=model, gradient_accumulation_steps=2, **settings, **others)).train(
            checkpoint
        )
        return losses(each)

    whole = run(save_strategy="steps", save_steps=1)
    assert len(whole) == settings.get("max_steps", len(whole)) > 6
    for step in range(1, len(whole) + 1):
        if step % 3 == 0:  # as a trainer leaves it that knows nothing of the reader
            (tmp_path / f"checkpoint-{step}/reader.json").unlink()
        assert run(tmp_path / f"checkpoint-{step}") == whole


@pytest.mark.parametrize(
    ("first", "stop", "then", "steps"), [(20, 7, 40, 8), (20, 7, 5, 15), (60, 2, 10, 8), (60, 1, 55, 4)]
)
def test_a_part_of_an_epoch_has_its_rows_at_any_batch_size(trainer, made, tmp_path, first, stop, then, steps):
    data, settings = GrainPipelineBuilder(made / "unpacked"), {"num_train_epochs": 1.5}  # of 120 rows
    whole = trainer(data.batch(first), save_strategy="steps", save_steps=stop, **settings).train()
    resumed = trainer(data.batch(then), **settings).train(tmp_path / f"checkpoint-{stop}")
    assert (whole.global_step, resumed.global_step) == (180 // first, steps)


def test_a_dataset_that_was_restored_by_hand_skips_nothing_twice(trainer, chats, tmp_path):
    builder = chats.repeat(2).batch(4).to_torch()
    (whole := trainer(builder.build(), save_strategy="steps", save_steps=3, dataloader_num_workers=2)).train()
    state = tmp_path / "checkpoint-3/reader.json"
    (dataset := builder.build()).load_state_dict(json.loads(state.read_text()))
    state.unlink()
    (resumed := trainer(dataset)).train(state.parent)
    assert losses(resumed) == losses(whole)


def test_a_run_that_skipped_keeps_its_schedule_when_it_resumes(trainer, chats, tmp_path):
    class Skip(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            whole.reader.skip(2 * (state.global_step == 2))

    whole = trainer(chats.batch(2), callbacks=[Skip()], save_strategy="steps", save_steps=3)
    with pytest.warns(UserWarning, match="after a skip or a move"):
        whole.train()
    (resumed := trainer(chats.batch(2))).train(tmp_path / "checkpoint-3")
    assert losses(resumed) == losses(whole)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_label_smoothing_on_text_does_not_depend_on_the_accumulation(trainer, made, kind):
    data, settings = GrainPipelineBuilder(made / "pretrain").batch(8), {"label_smoothing_factor": 0.1, "max_steps": 1}
    one, four = (trainer(data, kind=kind, gradient_accumulation_steps=n, **settings).train() for n in (1, 4))
    assert one.training_loss == pytest.approx(four.training_loss, rel=1e-6)


def test_rows_that_fill_a_batch_do_not_reach_a_balancing_loss(trainer, chats):
    config = transformers.AutoConfig.for_model("mixtral", **WITH_GROUPS, output_router_logits=True)
    run = trainer(None, model=transformers.AutoModelForCausalLM.from_config(config))
    assert len({run.evaluate(chats.held_out().batch(size))["eval_loss"] for size in (20, 64)}) == 1


def test_trls_flag_for_answers_only_is_taken_where_the_masks_agree(trainer, chats):
    run = trainer(chats.batch(4), kind="SFTTrainer", assistant_only_loss=True, max_steps=1)
    assert run.train().training_loss == pytest.approx(trainer(chats.batch(4), max_steps=1).train().training_loss)


def test_processes_that_the_trainer_does_not_know_of_are_refused(trainer, chats, monkeypatch):
    arguments = trainer(None).args
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *_: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 2)
    with pytest.raises(UsageError, match="2 processes.*use_cpu=True"):
        refuse_another_parallelism(SimpleNamespace(args=arguments))


def test_another_tokenizers_dataset_is_refused(trainer, chats, made, tmp_path):
    swapped = shutil.copytree(made / "tokenizer", tmp_path / "swapped")
    names = {"</s>": "<s>", "<s>": "</s>"}
    text = (swapped / "tokenizer.json").read_text()
    (swapped / "tokenizer.json").write_text(re.sub("</?s>", lambda found: names[found[0]], text))
    run = trainer(None)
    others = map(transformers.AutoTokenizer.from_pretrained, ("openai-community/gpt2", swapped))
    for run.processing_class in (*others, transformers.ByT5Tokenizer(extra_ids=0)):
        with pytest.raises(UsageError, match="another tokenizer"):
            run.evaluate(chats.held_out())


def test_a_model_may_lack_the_markers_that_no_batch_has(trainer, made, model_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    unused, used = (GrainPipelineBuilder(made / f"marker-{name}").batch(2) for name in ("unused", "used"))
    assert unused.layout.vocab_size == model.config.vocab_size + 1
    assert trainer(unused, model=model, max_steps=1).train().training_loss > 0
    with pytest.raises(UsageError, match="A batch has the id.*resize_token_embeddings"):
        trainer(used, model=model, max_steps=1).train()
    with pytest.raises(UsageError, match="has a vocabulary of"):
        trainer(GrainPipelineBuilder(made / "new-pad").batch(2), model=model)
    model.resize_token_embeddings(used.layout.vocab_size)
    assert trainer(used, model=model, max_steps=1).train().training_loss > 0
    model.resize_token_embeddings(300)
    with pytest.raises(UsageError, match="has a vocabulary of"):
        trainer(unused, model=model)


def test_text_is_trained_on_the_token_after_each_chunk_with_no_shift(trainer, made, model_folder):
    builder = GrainPipelineBuilder(made / "pretrain").held_out()
    (batch,) = builder.batch(100, drop_remainder=False).shift().to_torch().build()
    wanted = transformers.AutoModelForCausalLM.from_pretrained(model_folder)(**batch).loss.item()
    assert trainer(None).evaluate(builder.batch(3))["eval_loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_users_own_loss_and_metrics_work(trainer, chats, model_folder, tmp_path):
    plain = trainer(chats.batch(4), chats.held_out(), max_steps=1, gradient_accumulation_steps=2)
    own = trainer(chats.batch(4), chats.held_out(), max_steps=1)
    own.compute_loss = lambda model, inputs, **_: 2 * model(**inputs).loss
    own.compute_metrics = lambda found: {"targets": int((found.label_ids != -100).sum())}
    plain.train(), own.train()
    assert losses(own)[0][0] == pytest.approx(2 * losses(plain)[0][0])
    (batch,) = chats.held_out().batch(100, drop_remainder=False).to_torch().build()
    assert own.evaluate()["eval_targets"] == (batch["labels"] != -100).sum()


SIZES = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WITH_GROUPS = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2}
KEEP_APART = {
    "qwen3": WITH_GROUPS,
    "gemma3_text": WITH_GROUPS | {"sliding_window": 6},
    "gpt2": SIZES,
    "mixtral": WITH_GROUPS,
    "gpt_oss": WITH_GROUPS | {"num_local_experts": 8},
}
LEAK = {
    "lfm2": WITH_GROUPS | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": WITH_GROUPS | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba": SIZES,
    "bloom": SIZES,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", [*KEEP_APART, *LEAK])
def test_a_trial_refuses_just_the_models_that_leak_and_the_remedy_works(trainer, chats, made, family, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(KEEP_APART | LEAK)[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    data = chats.batch(2)
    if family in LEAK:
        unpacked = GrainPipelineBuilder(made / "unpacked").batch(2)
        with pytest.raises(UsageError, match="its own row, prepare the dataset with --packing none"):
            trainer(data, model=model, max_steps=1).train()
        with pytest.raises(UsageError, match="its own row, leave padding_free off"):
            trainer(None, model=model).evaluate(unpacked.to_torch(padding_free=True).build())
        data = unpacked
    assert trainer(data, model=model, max_steps=1).train().training_loss > 0


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (lambda chats: chats.repeat(None).batch(4), {}, "for ever. Set max_steps"),
        (lambda chats: chats.repeat(1).batch(4), {"max_steps": 99}, "ends after . steps"),
        (lambda chats: chats.batch(2).start_at(2), {"num_train_epochs": 0.1}, "ends after 0 steps"),
        (lambda chats: chats.repeat(4).batch(4), {"num_train_epochs": 2}, "leave num_train_epochs=2 out"),
        (lambda chats: chats.batch(4), {"gradient_accumulation_steps": 3}, "do not divide"),
        (lambda chats: chats, {}, "Call batch"),
        (lambda chats: chats.batch(4).to_torch(1, 2).build(), {}, "rank 0 of 1"),
        (lambda chats: chats.batch(4), {"kind": "DPOTrainer"}, "Use Trainer or SFTTrainer"),
        (lambda chats: chats.batch(4), {"kind": "SFTTrainer", "max_length": 50}, "never cut"),
        (lambda chats: chats.batch(4), {"kind": "SFTTrainer", "completion_only_loss": False}, "contradict"),
        (lambda chats: chats.batch(4), {"kind": "DPOTrainer", "precompute_ref_log_probs": True}, "leave precompute"),
        (lambda chats: [{"input_ids": [1]}], {}, "not list"),
    ],
)
def test_what_cannot_be_honoured_is_refused(trainer, chats, data, settings, message):
    with pytest.raises(UsageError, match=message):
        trainer(data(chats), **settings).train()
