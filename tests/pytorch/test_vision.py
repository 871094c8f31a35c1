"""Each family's batches, against its own processor and its own model on one example at a time."""

import json
from functools import cache

import pytest

pytest.importorskip("torch", reason="`make test-torch` installs PyTorch")

import datasets
import torch
import transformers
import trl
from PIL import Image

from reader import GrainPipelineBuilder
from reader.pytorch.trainers import DPOTrainer, SFTTrainer, Trainer
from shard_format import UsageError
from tests.photos import image_chats, write_chats, write_photos
from tests.pytorch.conftest import on_two_processes
from tests.pytorch.vision_models import FAMILIES, save_model

each_family = pytest.mark.parametrize("family", FAMILIES)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PIXELS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")


@pytest.fixture(scope="module")
def folder(in_the_job_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for family in FAMILIES:
        save_model(family, folder / "models" / family)
    in_the_job_environment("-m", "tests.pytorch.make_image_datasets", folder)
    return folder


def model_of(folder, family, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder / "models" / family, **options).eval()


processor_at = cache(transformers.AutoProcessor.from_pretrained)


def processed(processor, folder, messages, names, **options):
    """What transformers makes of one chat."""
    waiting = iter(names)

    def filled(part):
        return part | {"image": Image.open(folder / next(waiting))} if part["type"] == "image" else part

    chat = [each | {"content": list(map(filled, each["content"]))} for each in messages]
    return processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt", **options)


def records(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def alone(folder, family, name, segment):
    record = records(folder, name)[segment.record - 1]
    return processed(processor_at(folder / "models" / family), folder, record["messages"], record["images"])


def logits_of(model, batch):
    with torch.no_grad():
        return model(**{key: value for key, value in batch.items() if "labels" not in key}).logits


def whole(path, **options):
    """Returns every row as one batch, and its segments."""
    builder = GrainPipelineBuilder(path)
    builder = builder.batch(builder.batch(1).steps_per_epoch())
    return next(iter(builder.shift().to_torch(**options).build())), builder.trace(0)


@each_family
def test_ids_and_pixels_are_the_processors_and_only_answers_are_trained(folder, family):
    batch, segments = whole(folder / family / "packed")
    expected = [alone(folder, family, "packed", each) for each in segments]
    assert len(segments) == len(records(folder, "packed")) > 2 * len(batch["input_ids"])
    decode = processor_at(folder / "models" / family).decode
    for segment, own in zip(segments, expected, strict=True):
        place = segment.batch_row, slice(segment.start, segment.start + segment.length)
        assert batch["input_ids"][place].tolist() == own["input_ids"][0].tolist()
        for key in own.keys() & {"token_type_ids", "mm_token_type_ids"}:
            assert batch[key][place].tolist() == own[key][0].tolist()
        trained = decode(batch["labels"][place][batch["labels"][place] >= 0], skip_special_tokens=True)
        answers = [
            each["content"][0]["text"] for each in records(folder, "packed")[segment.record - 1]["messages"][1::2]
        ]
        assert "".join(trained.split()) == "".join("".join(answers).split())
    assert batch.keys() & PIXELS == expected[0].keys() & PIXELS
    for key in batch.keys() & PIXELS:
        ours, theirs = batch[key], [own[key] for own in expected if key in own]
        if family.startswith("smolvlm"):
            ours, theirs = ours[0], [each[0] for each in theirs]
        assert torch.equal(ours, torch.cat(theirs).to(ours.dtype))


@each_family
@pytest.mark.parametrize(
    ("name", "attention", "padding_free"),
    [("packed", "sdpa", False), ("packed", "eager", False), ("packed", "sdpa", True), ("alone", "sdpa", False)],
)
def test_a_row_gives_the_logits_of_its_examples_one_by_one(folder, family, name, attention, padding_free):
    model = model_of(folder, family, attn_implementation=attention)
    batch, segments = whole(folder / family / name, padding_free=padding_free)
    logits, done, offsets = logits_of(model, batch), 0, set()
    for segment in segments:
        row, start = (0, done) if padding_free else (segment.batch_row, segment.start)
        expected = logits_of(model, alone(folder, family, name, segment))[0]
        torch.testing.assert_close(logits[row, start : start + segment.length], expected, atol=2e-3, rtol=0)
        offsets.add(int((segment.tokens == segment.layout.images.token_id).argmax()))
        done += segment.length
    assert len(offsets) > 1 + (family != "llava")  # whose template puts a turn's images first


@each_family
def test_a_later_token_or_image_moves_no_earlier_logit(folder, family):
    model, (batch, segments) = model_of(folder, family), whole(folder / family / "packed")
    before, feature = logits_of(model, batch), segments[0].layout.images.token_id
    is_feature = batch["input_ids"] == feature
    for place in range(8, is_feature.shape[1], 23):
        ids = batch["input_ids"].clone()
        ids[:, place] = torch.where(is_feature[:, place], feature, (ids[:, place] + 1) % 200)
        moved = (logits_of(model, batch | {"input_ids": ids}) - before).abs()
        assert moved[:, :place].max() < 1e-5
        assert moved[:, place].max() > 1e-2 or is_feature[:, place].all()
    pixels = batch["pixel_values"].clone()
    (pixels[0] if family.startswith("smolvlm") else pixels)[-1] *= -1
    moved = (logits_of(model, batch | {"pixel_values": pixels}) - before).abs().amax(dim=-1).flatten()
    last = [each for each in segments if each.stored_images][-1]
    first_moved = int((moved > 1e-4).nonzero()[0])
    assert is_feature.flatten()[first_moved]
    assert first_moved >= last.batch_row * is_feature.shape[1] + last.start


@each_family
@pytest.mark.parametrize("name", ["alone", "pairs"])
def test_a_batch_with_no_image_still_runs_the_vision_tower_and_has_its_own_loss(folder, family, name):
    model, builder = model_of(folder, family), GrainPipelineBuilder(folder / family / name).batch(1)
    batches = list(builder.to_torch().build())
    used = []
    for batch in batches[0], batches[3]:
        model.zero_grad()
        loss = model(**{key: value for key, value in batch.items() if key != "completion_mask"}).loss
        loss.backward()
        used.append({key for key, weights in model.named_parameters() if weights.grad is not None})
    assert used[0] == used[1]
    prompt, *answers = (torch.tensor(each.tokens).long() for each in builder.trace(3))
    losses = []
    for ids in [torch.cat([prompt, each]) for each in answers] or [prompt]:
        labels = batch["labels"][len(losses), 1 : len(ids)]
        each = torch.nn.functional.cross_entropy(
            logits_of(model, {"input_ids": ids[None]})[0, :-1], labels, reduction="none"
        )
        losses.append(each[labels >= 0])
    assert loss.item() == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_a_rank_with_no_image_does_not_hang_the_other(folder):
    arguments = "-m", "tests.pytorch.train_on_images", folder / "models/qwen3-vl", folder / "qwen3-vl/alone"
    (status, first, errors), (_, second, _) = on_two_processes(*arguments)
    assert status == 0, errors[-2000:]
    assert float(first.split()[-1]) == float(second.split()[-1]) > 0


@each_family
def test_a_pair_gives_each_sides_logits(folder, family):
    model, processor = model_of(folder, family), processor_at(folder / "models" / family)
    batch = next(iter(GrainPipelineBuilder(folder / family / "pairs").batch(8).to_torch().build()))
    logits = logits_of(model, {key: value for key, value in batch.items() if key != "completion_mask"})
    sides = [(record, side) for side in ("chosen", "rejected") for record in records(folder, "pairs")]
    for row, (record, side) in enumerate(sides):
        length = int(batch["attention_mask"][row].sum())
        expected = logits_of(model, processed(processor, folder, record["prompt"] + record[side], record["images"]))
        assert length >= expected.shape[1] - 1  # a newline may follow the last turn
        torch.testing.assert_close(logits[row, :length], expected[0, :length], atol=2e-3, rtol=0)


@each_family
def test_prompts_generate_what_the_processors_do(folder, family):
    model, processor = model_of(folder, family), processor_at(folder / "models" / family)
    batch = next(iter(GrainPipelineBuilder(folder / family / "prompts").batch(4).for_sampling().to_torch().build()))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    for ours, record in zip(model.generate(**batch, **options), records(folder, "prompts"), strict=False):
        own = processed(processor, folder, record["prompt"], record["images"], add_generation_prompt=True)
        theirs = model.generate(**own, **options)[0]
        assert ours[-len(theirs) :].tolist() == theirs.tolist()


def arguments_for(kind, output, **others):
    usual = {"use_cpu": True, "bf16": False, "report_to": [], "logging_steps": 1, "disable_tqdm": True}
    return kind(str(output), **usual | {"save_strategy": "no", "gradient_checkpointing": False} | others)


def losses_of(trainer, **options):
    trainer.train(**options)
    return {each["step"]: each["loss"] for each in trainer.state.log_history if "loss" in each}


@each_family
@pytest.mark.parametrize(("kind", "config"), [(Trainer, transformers.TrainingArguments), (SFTTrainer, trl.SFTConfig)])
def test_a_trainers_first_loss_is_that_of_the_examples_one_by_one(folder, family, kind, config, tmp_path):
    model, data = model_of(folder, family), GrainPipelineBuilder(folder / family / "packed").batch(4)
    losses = []
    for segment in data.trace(0):
        logits = logits_of(model, alone(folder, family, "packed", segment))[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(segment.tokens[1:]).long(), reduction="none")
        losses.append(each[segment.trained[1:]])
    arguments = arguments_for(config, tmp_path, max_steps=2, gradient_accumulation_steps=2)
    trainer = kind(model, arguments, train_dataset=data, eval_dataset=data)
    assert losses_of(trainer)[1] == pytest.approx(torch.cat(losses).mean().item(), abs=2e-3)
    assert trainer.evaluate()["eval_loss"] > 0


@each_family
def test_dpo_trains_on_pairs_with_images(folder, family, tmp_path):
    data, arguments = GrainPipelineBuilder(folder / family / "pairs").batch(1), arguments_for(trl.DPOConfig, tmp_path)
    arguments.max_steps, arguments.learning_rate = 8, 1e-3
    losses = losses_of(DPOTrainer(model_of(folder, family), args=arguments, train_dataset=data))
    assert losses[1] == pytest.approx(0.6931, abs=1e-3)
    assert losses[8] < 0.69


def test_a_trainer_refuses_a_model_of_another_family_or_window(folder, tmp_path):
    arguments = arguments_for(transformers.TrainingArguments, tmp_path)
    with pytest.raises(UsageError, match="images for qwen3-vl, and the model is of type qwen2_5_vl"):
        Trainer(
            model_of(folder, "qwen2.5-vl"), arguments, train_dataset=GrainPipelineBuilder(folder / "qwen3-vl/packed")
        )
    with pytest.raises(UsageError, match="its attention to images"):
        Trainer(
            model_of(folder, "gemma4-causal"), arguments, train_dataset=GrainPipelineBuilder(folder / "gemma4/packed")
        )


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_trl_makes_the_stored_ids_of_an_export(folder, family):
    from trl.data_utils import prepare_multimodal_messages
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    processor = processor_at(folder / "models" / family)
    pair = datasets.load_dataset(str(folder / family / "pairs-parquet"), split="train")[0]
    assert DataCollatorForVisionPreference(processor)([dict(pair)])["input_ids"][1].tolist() == pair["rejected_ids"]
    for row in datasets.load_dataset(str(folder / family / "prompts-parquet"), split="train"):
        chat = prepare_multimodal_messages(row["prompt"], row["images"])
        assert processor.apply_chat_template(chat, tokenize=True, add_generation_prompt=True)[0] == row["prompt_ids"]


def test_the_real_smolvlm_is_fine_tuned_stopped_and_resumed(in_the_job_environment, tmp_path):
    try:
        processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    except OSError:
        pytest.skip(f"needs {SMOLVLM}, from the Hugging Face hub")
    chats = image_chats(write_photos(tmp_path, 4), 12, seed=2)
    flags = "--task", "sft", "--max-target-length", 200, "--image-args", '{"do_image_splitting": false}'
    paths = "--input", write_chats(tmp_path / "chats.jsonl", chats), "--output", tmp_path / "data"
    in_the_job_environment("-m", "tokenmill", "prepare", "--tokenizer", SMOLVLM, *flags, *paths)
    data = GrainPipelineBuilder(tmp_path / "data").shuffle(0).batch(1)
    for segment in data.trace(0):
        chat = chats[segment.record - 1]
        expected = processed(processor, tmp_path, chat["messages"], chat["images"])["input_ids"][0]
        assert segment.tokens.tolist() == expected[: segment.length].tolist()

    def trainer(**others):
        """The vision tower stays as it is, which halves the time."""
        model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        model.model.vision_model.requires_grad_(False)
        options = {"max_steps": 3, "learning_rate": 1e-3, "optim": "sgd"} | others
        return Trainer(model, arguments_for(transformers.TrainingArguments, tmp_path, **options), train_dataset=data)

    whole_run = losses_of(trainer(save_strategy="steps", save_steps=2))
    resumed = losses_of(trainer(), resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert resumed[3] == pytest.approx(whole_run[3], abs=1e-4)
