"""Against the real MaxText and Tunix, in an environment of their own."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from reader import GrainPipelineBuilder
from tests.fixtures import GPT2, ROOT, chat, documents, everything, free_port, summary, take, write_jsonl

PYTHON = ROOT / ".tools/maxtext/bin/python"
pytestmark = [
    pytest.mark.maxtext,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-maxtext` installs MaxText"),
]
TINY = (
    "dataset_type=grain max_target_length=64 per_device_batch_size=2 vocab_size=512 base_emb_dim=32 base_mlp_dim=32 "
    "base_num_decoder_layers=1 base_num_query_heads=2 base_num_kv_heads=2 head_dim=16 attention=dot_product "
    "hardware=cpu skip_jax_distributed_system=true enable_tensorboard=false enable_goodput_recording=false "
    "monitor_goodput=false learning_rate_schedule_steps=6 learning_rate=0.01 async_checkpointing=false "
    "max_prefill_predict_length=32 tokenizer_type=huggingface"
)


def in_maxtext(*arguments, fails=False, devices=2):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "DECOUPLE_GCLOUD": "TRUE"}
    done = subprocess.run([PYTHON, *map(str, arguments)], capture_output=True, text=True, env=environment, cwd=ROOT)
    assert bool(done.returncode) == fails, re.sub(r"(?m)^I\d{4} .*\n", "", done.stderr)[-4000:]
    return done.stdout + done.stderr


class Run:
    """What a trainer logged: (loss, targets) for each step, and for each evaluation."""

    def __init__(self, log):
        self.log = log
        steps = re.findall(r"completed step: (\d+),.*?total_weights: (\d+), loss: ([\d.]+)", log)
        self.steps = {int(step): (float(loss), int(targets)) for step, targets, loss in steps}
        evaluations = re.findall(r"Completed eval after train step (\d+), loss=([\d.]+),.*?total_weights=(\d+)", log)
        self.evaluations = {int(step): (float(loss), int(targets)) for step, loss, targets in evaluations}


@pytest.fixture
def command_line(tmp_path, tokenizer):
    def make(trainer, dataset, name, steps, settings):
        data = f"grain_train_files={dataset} grain_eval_files={dataset}/holdout tokenizer_path={tokenizer}"
        own = f"base_output_directory={tmp_path} run_name={name} steps={steps}"
        merged = dict(setting.split("=", 1) for setting in f"{TINY} {data} {own} {settings}".split())
        return [trainer, *(f"{key}={value}" for key, value in merged.items())]

    return make


@pytest.fixture
def train(command_line):
    def run(*arguments, start=("-m", "reader.maxtext_adapter"), fails=False):
        return Run(in_maxtext(*start, *command_line(*arguments), fails=fails))

    return run


def found_in(log):
    return json.loads(log.split("found: ")[1].splitlines()[0])


def targets_in(batch):
    masks = ["targets_segmentation"] if "targets" in batch else ["chosen_mask", "rejected_mask"]
    return sum(int(np.count_nonzero(batch[mask])) for mask in masks)


def targets_of_batches(dataset, size, count, seed=None):
    """From the reader itself, with no adapter."""
    builder = GrainPipelineBuilder(dataset)
    builder = (builder if seed is None else builder.shuffle(seed)).batch(size)
    return [
        targets_in(b) for b in take(iter((builder if builder.layout.task == "dpo" else builder.shift()).build()), count)
    ]


CHATS = [chat(text[:20], text[20:50] + ".") for text in documents(200)]
PAIRS = [{"prompt": text[:35], "chosen": "a" + text[35:50], "rejected": "b" + text[50:70]} for text in documents(200)]


@pytest.mark.parametrize(
    ("trainer", "records", "settings", "rows"),
    [
        (
            "pretrain",
            documents(300),
            "per_device_batch_size=0.5 eval_per_device_batch_size=0.5 sharding_tolerance=1",
            1,
        ),
        ("sft", CHATS, "", 4),
        ("dpo", PAIRS, "override_model_config=true", 4),
    ],
    ids=["pretrain", "sft", "dpo"],
)
def test_a_trainer_trains_evaluates_and_resumes_with_the_same_losses(mill, train, trainer, records, settings, rows):
    dataset = mill(records, task=trainer, holdout_fraction=0.2)
    settings += " eval_interval=2 eval_steps=2"
    whole = train(trainer, dataset, "whole", 6, settings)
    first = train(trainer, dataset, "stopped", 3, settings)
    mill(records[:40], task=trainer, holdout_fraction=0.2, output=dataset, append=True)  # a night passes
    rest = train(trainer, dataset, "stopped", 6, settings)

    assert (len(first.steps), len(rest.steps)) == (3, 3)
    assert first.steps | rest.steps == whole.steps
    builder_at_start = GrainPipelineBuilder(dataset, snapshot=1).shuffle(0).batch(rows)
    batches = take(iter((builder_at_start if trainer == "dpo" else builder_at_start.shift()).build()), 6)
    assert [targets for _, targets in whole.steps.values()] == list(map(targets_in, batches))

    assert len(whole.evaluations) >= 3
    assert {targets for _, targets in whole.evaluations.values()} == {
        sum(targets_of_batches(f"{dataset}/holdout", rows, 2))
    }
    assert whole.evaluations.items() <= (rest.evaluations | first.evaluations).items()


def test_a_single_controller_trains_on_what_its_hosts_read_and_resumes(mill, train):
    dataset = mill(documents(300), holdout_fraction=0.2)
    colocated = "eval_interval=2 eval_steps=2 enable_single_controller=true colocated_python_data_input=true"
    watched = (
        "import atexit, sys; from reader import maxtext_adapter; from reader.batches.colocated import _Host; "
        "take, taken = _Host.take, []; _Host.take = lambda *each: taken.append(1) or take(*each); "
        "atexit.register(lambda: print('found:', len(taken))); maxtext_adapter.main(sys.argv[1:])"
    )
    first = train("pretrain", dataset, "run", 2, colocated)
    rest = train("pretrain", dataset, "run", 4, colocated, start=("-c", watched))
    assert [targets for _, targets in (first.steps | rest.steps).values()] == targets_of_batches(dataset, 4, 4, seed=0)
    evaluations = first.evaluations | rest.evaluations
    assert {targets for _, targets in evaluations.values()} == {sum(targets_of_batches(f"{dataset}/holdout", 4, 2))}
    assert found_in(rest.log) >= len(rest.steps) + 2 * len(rest.evaluations)


def test_pretraining_goes_on_from_its_step_however_that_is_restored(mill, train, tmp_path):
    dataset = mill(documents(300))
    wanted = targets_of_batches(dataset, 4, 12, seed=0)
    settings = "eval_interval=-1 checkpoint_period=2"

    def targets(name, steps, settings, **others):
        return {step: n for step, (_, n) in train("pretrain", dataset, name, steps, settings, **others).steps.items()}

    assert targets("usual", 3, settings) == dict(enumerate(wanted[:3]))
    for kind in ("enable_emergency_checkpoint", "enable_multi_tier_checkpointing"):
        (tmp_path / kind).mkdir()
    modes = {
        kind: f"{settings} {kind}=true local_checkpoint_directory={tmp_path / kind} local_checkpoint_period=1 "
        "multi_tier_checkpointing_backup_interval_minutes=9"
        for kind in ("enable_emergency_checkpoint", "enable_multi_tier_checkpointing")
    }
    for kind, own in modes.items():
        assert targets(f"with-{kind}", 3, own, start=distributed()) == dict(enumerate(wanted[:3]))
    mill(documents(40, seed=1), output=dataset, append=True)  # a night passes
    for kind, own in modes.items():
        assert targets(f"with-{kind}", 5, own, start=distributed()) == {3: wanted[3], 4: wanted[4]}

    loading = f"{settings} load_full_state_path={tmp_path}/usual/checkpoints/2/items"
    assert targets("another", 5, loading) == {3: wanted[3], 4: wanted[4]}
    shutil.rmtree(tmp_path / "another/checkpoints/4/iter")
    accumulating = f"{settings} gradient_accumulation_steps=2"
    assert targets("another", 7, accumulating) == {5: sum(wanted[5:7]), 6: sum(wanted[7:9])}


def distributed():
    """Orbax's emergency checkpoints need JAX's coordinator, which here is this one process, on loopback."""
    address = f"127.0.0.1:{free_port()}"
    start = f"import jax, sys; jax.distributed.initialize('{address}', 1, 0, coordinator_bind_address='{address}')"
    start += "; from orbax.checkpoint import multihost as m; m.initialize_runtime_to_distributed_ids()"
    start += "; m.initialize_distributed_to_device_ids()"
    return "-c", f"{start}; from reader import maxtext_adapter; maxtext_adapter.main(sys.argv[1:])"


def test_a_readers_error_is_a_failure(mill, train):
    dataset = mill(documents(300), block_bytes=8000)
    for shard in sorted(Path(dataset).glob("shards/*"))[1:]:
        shard.unlink()
    log = train("pretrain", dataset, "broken", 6, "eval_interval=-1 enable_checkpointing=false", fails=True).log
    assert ("array_record is missing" in log, "Training stopped" in log) == (True, False)


def test_tunix_goes_on_with_another_accumulation(mill, train):
    dataset = mill(CHATS, task="sft")
    wanted = targets_of_batches(dataset, 4, 9, seed=0)
    first = train("sft", dataset, "run", 2, "gradient_accumulation_steps=3 eval_interval=-1")
    rest = train("sft", dataset, "run", 4, "gradient_accumulation_steps=1 eval_interval=-1")
    assert [targets for _, targets in (first.steps | rest.steps).values()] == [wanted[n] for n in (2, 5, 6, 7)]


@pytest.mark.parametrize("algorithm", ["dpo", "orpo"])
def test_pairs_are_whole_their_results_untrained_and_their_means_exact(mill, train, algorithm):
    def answer(*turns):
        return [{"role": ("assistant", "tool")[n % 2], "content": turn} for n, turn in enumerate(turns)]

    pairs = [
        {
            "prompt": chat(text[: 40 + 2 * n])["messages"],
            "chosen": answer("a", "the mill", f"{n}"),
            "rejected": answer("b"),
        }
        for n, text in enumerate(documents(40))
    ]
    dataset = mill(pairs, task="dpo", holdout_fraction=0.25)
    held_out = everything(f"{dataset}/holdout")
    assert len(held_out["prompt_ids"]) % 4 and held_out["prompt_mask"].sum(axis=1).max() > 32
    settings = f"override_model_config=true dpo.algo={algorithm} eval_interval=2 eval_steps=-1 dtype=float32"
    log = train("dpo", dataset, "run", 2, settings, start=("-m", "tests.reader.maxtext_dpo")).log
    found = found_in(log)
    assert found["logged"] == pytest.approx(found["by hand"], rel=1e-3, abs=1e-5)
    assert Run(log).evaluations[2][0] == pytest.approx(found["by hand"]["loss"], abs=1e-3)


PADDED = "elastic_simulate_job_devices=3 elastic_global_batch_size_mode=constant_padded per_device_batch_size=1"
REFUSED_IN_PRETRAINING = {
    "dataset_type=hf hf_path=web": "Set dataset_type=grain",
    "grain_train_mixture_config_path=mix.json": "cannot honour grain_train_mixture_config_path",
    "enable_rampup_batch_size=true per_device_batch_size_start=1 per_device_batch_size_increment=1": "`batch` schedule",
    "num_data_replicas_per_process=2": "cannot honour num_data_replicas_per_process",
    "use_multimodal=true": "has no images. Leave use_multimodal out",
    "mmap_npy_split=9,1": "--holdout-fraction",
    "chat_template=text": "cannot honour chat_template=",
    "chat_template_path=template.json": "cannot honour chat_template_path",
    "default_prompt=text": "--prompt-template",
    "eod_mask_loss=true reset_attention_mask=false": "eod_mask_loss cannot be used",
    f"{PADDED} grain_use_elastic_iterator=true packing=false": "cannot pad an elastic batch",
    "max_target_length=128": "has rows of 64",
    "vocab_size=128": "but vocab_size is 128",
    "max_segments_per_seq=2": "Prepare it with --max-segments-per-seq 2",
    "packing=false": "Set packing=true, or prepare it with --packing none",
    "grain_packing_type=concat_then_split": "--packing concat",
    "add_eos=false": "--no-add-eos",
}


def test_each_setting_that_cannot_be_honoured_stops_the_real_trainer(mill, web, command_line, tmp_path):
    chats, pairs, prompts = mill(CHATS, task="sft"), mill(PAIRS, task="dpo"), mill(CHATS, task="prompts")
    truncated, run_file = mill(documents(90), use_truncation=True), tmp_path / "run.yaml"
    run_file.write_text(f"{{seed: 7, sources: {{a: {{path: {web}}}}}}}")
    cases = {("pretrain", web, settings): message for settings, message in REFUSED_IN_PRETRAINING.items()} | {
        ("pretrain", truncated, "use_truncation=false"): "has truncated documents",
        ("pretrain", pairs, ""): "Start the `dpo` trainer",
        ("pretrain", prompts, ""): "for the `rl` trainer",
        ("pretrain", run_file, "data_shuffle_seed=3"): "Leave data_shuffle_seed=3 out",
        ("pretrain", f"{web},1;{truncated},1", "steps=500"): "Set num_epoch=",
        ("sft", chats, "formatting_func_path=module.function"): "cannot honour formatting_func_path",
        ("sft", chats, "sft_train_on_completion_only=false"): "to train only the answers",
        ("sft_native", chats, "sft_train_on_completion_only=false"): "to train only the answers",
        ("dpo", chats, "override_model_config=true"): "holds no pairs",
        ("dpo", pairs, "override_model_config=true dpo.max_prompt_length=40"): "--max-prompt-length 40",
    }
    lines = [
        command_line(trainer, dataset, f"run-{n}", 2, f"eval_interval=-1 {settings}")
        for n, (trainer, dataset, settings) in enumerate(cases)
    ]
    errors = found_in(in_maxtext("-m", "tests.reader.maxtext_refusals", json.dumps(lines)))
    found = zip(cases.items(), errors, strict=True)
    others = [f"{case}: {error}" for (case, message), error in found if message not in error]
    assert not others, "\n".join(others)


def test_the_manual_says_what_becomes_of_each_data_setting():
    script = (
        "from maxtext.configs import types; groups = types.DatasetGeneral, types.GrainDataset, types.MMapDataset, "
        "types.Tokenizer, types.FineTuning; print('found:', *(name for g in groups for name in g.model_fields))"
    )
    manual = (ROOT / "docs/maxtext.md").read_text()
    names = in_maxtext("-c", script).split("found: ")[1].splitlines()[0].split()
    named = [name.replace("*", ".*") for name in re.findall(r"`([a-z_*]+)[`=]", manual)]
    assert len(names) > 60
    assert [name for name in names if not re.fullmatch("|".join(named), name)] == []


def test_expansion_and_tunixs_gradient_accumulation_lose_no_row(mill, train):
    """The loss is that of the same rows when MaxText loads no more than it uses."""
    dataset = mill(CHATS, task="sft")
    plain = train("sft", dataset, "plain", 2, "gradient_accumulation_steps=2 eval_interval=-1")
    expanded = train(
        "sft", dataset, "expanded", 2, "gradient_accumulation_steps=2 eval_interval=-1 expansion_factor_real_data=2"
    )
    assert [targets for _, targets in plain.steps.values()] == targets_of_batches(dataset, 4, 4, seed=0)[1::2]
    assert list(expanded.steps.values()) == [(pytest.approx(loss, abs=2e-3), n) for loss, n in plain.steps.values()]


def test_distillation_from_stored_logits_resumes_where_it_stopped(mill, tmp_path, tokenizer):
    rng = np.random.default_rng(0)
    ids = [rng.integers(1, 300, size) for size in rng.integers(5, 90, 100)]
    records = [
        {"ids": i.tolist(), "top_k_logits": [[3.0, 1.0]] * len(i), "top_k_indices": [[t % 7, 9] for t in i.tolist()]}
        for i in ids
    ]
    dataset = mill(records, columns="ids", token_columns="top_k_logits,top_k_indices")
    settings = dict(setting.split("=") for setting in TINY.split())
    settings |= {"tokenizer_path": tokenizer, "offline_data_dir": dataset, "base_output_directory": tmp_path}
    settings |= {"base_config": "base.yml", "grain_train_files": dataset, "checkpoint_period": 3, "eval_interval": -1}
    (tmp_path / "distill.yml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))

    def losses(name, steps):
        log = in_maxtext(
            "-m", "reader.maxtext_adapter", "distill", tmp_path / "distill.yml", f"run_name={name}", f"steps={steps}"
        )
        return dict(re.findall(r"Train step (\d+) training loss: ([\d.]+)", log))

    first, rest = losses("stopped", 3), losses("stopped", 6)
    assert (list(first), list(rest)) == (["1", "2", "3"], ["4", "5", "6"])
    (state,) = tmp_path.glob("stopped/checkpoints/6/iter/process_0*.json")
    assert json.loads(state.read_text())["step"] == 6
    shutil.rmtree(state.parent)
    assert list(losses("stopped", 9)) == ["7", "8", "9"]
    (state,) = tmp_path.glob("stopped/checkpoints/9/iter/process_0*.json")
    assert json.loads(state.read_text())["step"] == 9


def test_install_works_after_a_trainer_was_imported():
    script = (
        "import maxtext.trainers.post_train.sft.train_sft; from maxtext.trainers.post_train import hooks; "
        "from reader import maxtext_adapter as ours; ours.install(); "
        "options = {'window': 4, 'lanes': 2, 'allow_rebuilt': ['web'], 'newest_snapshots': True}; "
        "ours.install(**options); "
        "found = hooks.create_data_iterator; "
        "assert (found.func, found.keywords) == (ours.create_data_iterator, options)"
    )
    in_maxtext("-c", script)


def test_unmodified_maxtext_reads_an_export(mill, tmp_path, cli):
    dataset = mill(documents(300), tokenizer=GPT2, max_target_length=2048)
    cli("export", dataset, "--to", "tfds", "--output", tmp_path)
    script = (
        "from absl import flags; flags.FLAGS.mark_as_parsed(); from benchmarks.peers.maxtext_reader import batches; "
        f"found = batches('ids', '{tmp_path}/*-train.array_record-*', '{GPT2}', epochs=1); "
        "print('tokens', sum(int(((b['inputs_segmentation'] > 0) & (b['inputs'] != 50256)).sum()) for b in found))"
    )
    assert f"tokens {summary(dataset)['tokens'] - 300}\n" in in_maxtext("-c", script)


def test_maxtexts_mmap_path_reads_a_megatron_export(mill, tmp_path, cli):
    dataset = mill(documents(300, longest=2000), tokenizer=GPT2, max_target_length=512)
    cli("export", dataset, "--to", "megatron", "--output", tmp_path / "web")
    script = (
        "from absl import flags; flags.FLAGS.mark_as_parsed(); import json; from transformers import AutoTokenizer; "
        "from maxtext.input_pipeline._mmap_datasource import MMapIndexedDataset; "
        f"stored = MMapIndexedDataset('{tmp_path}/web'); decode = AutoTokenizer.from_pretrained('{GPT2}').decode; "
        f"json.dump([decode(stored[n]) for n in range(len(stored))], open('{tmp_path}/texts.json', 'w')); "
        "from benchmarks.peers.maxtext_reader import batches; "
        f"print('shape', next(iter(batches('mmap', '{tmp_path}/web', '{GPT2}')))['inputs'].shape)"
    )
    assert "shape (256, 2048)" in in_maxtext("-c", script)
    assert json.loads((tmp_path / "texts.json").read_text()) == [
        t + "<|endoftext|>" for t in documents(300, longest=2000)
    ]


def test_the_rl_trainer_gets_the_strings_of_its_own_loader_and_rewards_them(mill, tokenizer, tmp_path):
    records = [
        {"question": f"{n} + {n}?", "answer": [str(2 * n), f"{2 * n}.0"] if n % 2 else str(2 * n)} for n in range(40)
    ]
    settings = {"packing": "none", "keep_answers": True, "max_prompt_length": 48, "holdout_fraction": 0.3}
    dataset = mill(records, task="prompts", **settings)
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"question": "1 + 1?", "answer": "2"}] * 12)
    arguments = f"rl grain_train_files={dataset} grain_eval_files={dataset}/holdout tokenizer_path={tokenizer}"
    arguments += " model_name=llama3.1-8b batch_size=4 num_batches=3 num_epoch=2 num_test_batches=2 hardware=cpu"
    arguments += (
        f" skip_jax_distributed_system=true base_output_directory={tmp_path} run_name=rl hf_train_files={plain}"
    )
    arguments += " enable_checkpointing=true"

    def started():
        return found_in(in_maxtext("-m", "tests.reader.maxtext_rl", *arguments.split()))

    refused = in_maxtext(
        "-m", "tests.reader.maxtext_rl", *arguments.split(), "dataset_processor_path=own.py", fails=True
    )
    assert "cannot honour dataset_processor_path" in refused
    found = started()
    (tmp_path / "rl/checkpoints/actor/1").mkdir(parents=True)  # where Tunix would have saved one
    later = [record | {"question": f"And {record['question']}"} for record in records]
    mill(later, task="prompts", output=dataset, append=True, **settings)
    assert started()["train"] == found["train"]
    assert found["our form"] == found["their form"]
    assert (len(found["train"]), len({question for question, _, _ in found["train"]})) == (24, 24)
    for question, prompt, is_rewarded in found["train"]:
        assert (prompt, is_rewarded) == (f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", True)
    assert found["evaluated"] == [[8, 8], [8, 8]]
