"""Exports as `datasets`, TRL and Megatron-Core read them, and Megatron-Core's own files as inputs."""

import math

import numpy as np
import pytest

from reader import GrainPipelineBuilder
from tests.pytorch.test_models import chat_losses, records_of

torch = pytest.importorskip("torch", reason="`make test-torch` installs PyTorch")
datasets, transformers, trl = map(pytest.importorskip, ("datasets", "transformers", "trl"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture
def load(made, tmp_path):
    return lambda task: datasets.load_dataset(str(made / f"{task}-parquet"), cache_dir=tmp_path / "cache")


@pytest.fixture
def settings(tmp_path):
    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    return {"output_dir": tmp_path, "max_steps": 2, "use_cpu": True, "bf16": False, "max_length": 96, **quiet}


@pytest.fixture
def tokenizer(model_folder):
    return transformers.AutoTokenizer.from_pretrained(model_folder)


def logged_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trl_trains_on_the_answers_alone(load, settings, made, model_folder, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    chats = [record["messages"] for record in records_of(made, "sft")]
    alone = torch.cat([chat_losses(model, tokenizer, chat[:1], chat[1]["content"]) for chat in chats]).mean().item()
    config = trl.SFTConfig(per_device_train_batch_size=len(chats), **settings)
    first, second = logged_losses(trl.SFTTrainer(model, config, train_dataset=load("sft")["train"]))
    assert first == pytest.approx(alone, rel=1e-4)
    assert second < first


def test_trl_takes_exported_text_and_gives_finite_losses(load, settings, model_folder):
    splits = load("pretrain")
    assert list(splits) == ["train", "validation"]
    trainer = trl.SFTTrainer(str(model_folder), trl.SFTConfig(**settings), train_dataset=splits["train"])
    assert [math.isfinite(loss) for loss in logged_losses(trainer)] == [True, True]


def as_the_model_sees(tokenizer, messages, answer):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return prompt, tokenizer.encode(answer + "<|im_end|>", add_special_tokens=False)


@pytest.fixture
def instruct(made):
    tokenizer = transformers.AutoTokenizer.from_pretrained(made / "instruct")
    assert tokenizer.encode("")[0] == tokenizer.bos_token_id
    return tokenizer


def test_trls_dpo_trainer_gets_each_pairs_own_tokens(load, settings, made, model_folder, instruct):
    pairs = load("instruct-pairs")["train"]
    trainer = trl.DPOTrainer(
        str(model_folder), args=trl.DPOConfig(**settings), train_dataset=pairs, processing_class=instruct
    )
    assert logged_losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-3)
    for found, record in zip(trainer.train_dataset, records_of(made, "instruct-pairs"), strict=True):
        for side in ("chosen", "rejected"):
            wanted = as_the_model_sees(instruct, record["messages"], record[side])
            assert (found["prompt_ids"], found[f"{side}_ids"]) == wanted


def test_trls_kto_trainer_judges_only_the_last_answer(load, settings, made, model_folder, instruct):
    chats = load("judged")["train"]
    trainer = trl.KTOTrainer(
        str(model_folder), args=trl.KTOConfig(**settings), train_dataset=chats, processing_class=instruct
    )
    assert logged_losses(trainer)[0] == pytest.approx(0.5, abs=1e-3)
    wanted = [
        (*as_the_model_sees(instruct, record["messages"][:-1], record["messages"][-1]["content"]), record["label"])
        for record in records_of(made, "judged")
    ]
    found = [(each["prompt_ids"], each["completion_ids"], each["label"]) for each in trainer.train_dataset]
    assert sorted(found) == sorted(wanted)


def test_trls_kto_trainer_takes_pairs_whatever_their_kept_columns_are_called(load, settings, model_folder, instruct):
    pairs = load("instruct-pairs")["train"]
    trainer = trl.KTOTrainer(
        str(model_folder), args=trl.KTOConfig(**settings), train_dataset=pairs, processing_class=instruct
    )
    found = {(instruct.decode(each["completion_ids"]), each["label"]) for each in trainer.train_dataset}
    assert found == {(f"flour {n}<|im_end|>", True) for n in range(16)} | {("the old mill<|im_end|>", False)}
    assert set(pairs["kept_label"]) == {1}


def test_trls_reward_trainer_scores_each_answer_after_its_prompt(load, settings, made, model_folder, tokenizer):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    pairs = records_of(made, "dpo")

    def score(pair, side):
        prompt, answer = as_the_model_sees(tokenizer, pair["messages"], pair[side])
        return model(torch.tensor([prompt + answer])).logits.item()

    gaps = torch.tensor([score(pair, "chosen") - score(pair, "rejected") - pair["margin"] for pair in pairs])
    config = trl.RewardConfig(per_device_train_batch_size=len(pairs), **settings)
    trainer = trl.RewardTrainer(model, config, train_dataset=load("dpo")["train"])
    assert logged_losses(trainer)[0] == pytest.approx(-torch.nn.functional.logsigmoid(gaps).mean().item(), rel=1e-4)


def test_trls_own_rewards_and_a_users_get_messages_and_answers(load, settings, made, model_folder):
    from trl.rewards import think_format_reward

    answers = {record["question"]: record["answer"] for record in records_of(made, "prompts")}
    seen = []

    def reward(prompts, completions, question, answer, solution, **_):
        seen.extend(zip(prompts, question, answer, solution, strict=True))
        return [float(len(turns[0]["content"])) for turns in completions]

    del settings["max_length"]
    config = trl.GRPOConfig(num_generations=2, max_completion_length=4, **settings)
    prompts = load("prompts")["train"]
    trainer = trl.GRPOTrainer(str(model_folder), [reward, think_format_reward], config, train_dataset=prompts)
    trainer.train()
    assert trainer._tokenize_prompts(list(prompts["prompt"]))[0] == list(prompts["prompt_ids"])
    assert {type(answer) for _, _, answer, _ in seen} == {str, list}
    for prompt, question, answer, solution in seen:
        assert (prompt, answer) == ([{"role": "user", "content": question}], answers[question])
        assert solution == (answer if isinstance(answer, str) else answer[0])


def test_megatron_core_reads_whole_documents(made, tokenizer):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    wanted = [[*tokenizer.encode(each["text"]), tokenizer.eos_token_id] for each in records_of(made, "pretrain")]
    train, held_out = (
        IndexedDataset(str(made / name)) for name in ("pretrain-megatron", "pretrain-megatron-validation")
    )
    others = [ids.tolist() for ids in held_out[:]]
    assert [ids.tolist() for ids in train[:]] == [ids for ids in wanted if ids not in others]
    assert sorted(others) == sorted(ids for ids in wanted if ids in others)
    assert train.document_indices.tolist() == list(range(len(train) + 1))


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_cores_own_files_are_inputs(made, in_the_job_environment, tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    rng = np.random.default_rng(0)
    documents = [[rng.integers(300, size=size) for size in rng.integers(1, 9, rng.integers(1, 5))] for _ in range(200)]
    writer = IndexedDatasetBuilder(str(tmp_path / "web.bin"), dtype)
    for sentences in documents:
        writer.add_document(np.concatenate(sentences), list(map(len, sentences)))
    writer.finalize(str(tmp_path / "web.idx"))
    flags = [f"--tokenizer={made}/tokenizer", "--max-target-length=64", "--block-bytes=1000"]
    in_the_job_environment(
        "-m", "tokenmill", "prepare", f"--input={tmp_path}/web.idx", f"--output={tmp_path}/out", *flags
    )
    found = GrainPipelineBuilder(tmp_path / "out").batch(1000, drop_remainder=False).trace(0)
    assert {s.record: s.tokens.tolist() for s in found} == {
        n: np.concatenate(d).tolist() for n, d in enumerate(documents, 1)
    }
