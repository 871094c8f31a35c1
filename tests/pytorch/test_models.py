"""A real model's loss on our batches, against its loss on each example alone, as the tokenizer makes that."""

import json

import pytest

from reader import GrainPipelineBuilder
from tests.pytorch.conftest import ROOT, on_two_processes

torch = pytest.importorskip("torch", reason="`make test-torch` installs PyTorch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(params=["sdpa", "eager"])
def model(request, model_folder):
    with torch.no_grad():
        yield transformers.AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation=request.param)


@pytest.fixture
def tokenizer(model_folder):
    return transformers.AutoTokenizer.from_pretrained(model_folder)


def records_of(made, task):
    return [json.loads(line) for line in (made / f"{task}.jsonl").read_text().splitlines()]


def losses(model, ids, first_target):
    """The loss of each token from `first_target` on."""
    logits = model(torch.tensor([ids[:-1]])).logits[0]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")[first_target - 1 :]


def chat_losses(model, tokenizer, prompt, answer):
    start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    return losses(model, start + tokenizer.encode(answer + "<|im_end|>"), len(start))


def whole(made, task, padding_free, shift=False):
    """The whole dataset as one batch, with two rows that are empty."""
    builder = GrainPipelineBuilder(made / task)
    builder = builder.batch(builder.batch(1).steps_per_epoch() + 2, drop_remainder=False)
    (batch,) = (builder.shift() if shift else builder).to_torch(padding_free=padding_free).build()
    return batch, builder.trace(0)


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("shift", [False, True])
def test_packed_chats_have_the_loss_of_each_alone(model, tokenizer, made, padding_free, shift):
    batch, segments = whole(made, "sft", padding_free, shift)
    chats = [record["messages"] for record in records_of(made, "sft")]
    alone = torch.cat([chat_losses(model, tokenizer, chat[:1], chat[1]["content"]) for chat in chats])
    assert segments[-1].batch_row < len(chats) / 1.5
    assert model(**batch).loss.item() == pytest.approx(alone.mean().item(), rel=1e-5)
    with_cache = model(**batch | {"use_cache": True}).loss.item()  # this test can tell a leak
    assert with_cache != pytest.approx(alone.mean().item(), rel=1e-3)


@pytest.mark.parametrize("padding_free", [False, True])
def test_text_trains_every_token_but_a_documents_first(model, tokenizer, made, padding_free):
    batch, segments = whole(made, "pretrain", padding_free)
    records = records_of(made, "pretrain")
    alone = []
    for number in {segment.record for segment in segments}:
        ids = [*tokenizer.encode(records[number - 1]["text"]), tokenizer.eos_token_id]
        alone += [losses(model, ids[start : start + 97], 1) for start in range(0, len(ids) - 1, 96)]
    assert (batch["shift_labels"] != -100).sum() == sum(map(len, alone))
    assert model(**batch).loss.item() == pytest.approx(torch.cat(alone).mean().item(), rel=1e-5)


@pytest.mark.parametrize("padding_free", [False, True])
def test_pairs_have_the_loss_of_each_answer_alone(model, tokenizer, made, padding_free):
    batch, _ = whole(made, "dpo", padding_free)
    pairs = records_of(made, "dpo")
    alone = [chat_losses(model, tokenizer, p["messages"], p[side]) for side in ("chosen", "rejected") for p in pairs]
    assert model(**batch).loss.item() == pytest.approx(torch.cat(alone).mean().item(), rel=1e-5)
    assert batch["margin"][:-2, 0].tolist() == [pair["margin"] for pair in pairs]


def test_the_keys_are_those_of_transformers_own_collator(made):
    batch, segments = whole(made, "sft", padding_free=True)
    examples = [
        {
            "input_ids": s.tokens.tolist(),
            "labels": [int(t) if on else -100 for t, on in zip(s.tokens, s.trained, strict=True)],
        }
        for s in segments
    ]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(examples)
    assert batch.keys() - theirs.keys() == {"use_cache", "margin"}
    for key, value in theirs.items():
        assert type(batch[key]) is type(value)
        torch.testing.assert_close(batch[key], value)


def test_left_padded_prompts_give_what_each_gives_alone(model, tokenizer, made):
    batch = next(iter(GrainPipelineBuilder(made / "prompts").batch(6).for_sampling(with_text=True).to_torch().build()))
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    together = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **settings)
    for row, record in enumerate(records_of(made, "prompts")[:6]):
        chat = [{"role": "user", "content": record["question"]}]
        alone = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        assert together[row, -4:].tolist() == model.generate(**alone, **settings)[0, -4:].tolist()
        assert (batch["question"][row], batch["answer"][row]) == (record["question"], record["answer"])


def test_the_example_trains_on_two_processes_and_saves_its_place(made, model_folder, tmp_path):
    line = [ROOT / "examples/finetune.py", made / "short-chats", model_folder, tmp_path]
    assert [status for status, _, _ in on_two_processes(*line)] == [0, 0]
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    steps = GrainPipelineBuilder(made / "short-chats").batch(4).steps_per_epoch()
    assert (checkpoint / "rng_state_1.pth").exists()  # of the second process
    assert json.loads((checkpoint / "reader.json").read_text())["step"] == steps > 1
