import json
import random

import numpy as np
import pytest
import transformers

from reader import GrainPipelineBuilder, UsageError
from shard_format import DataError
from tests.fixtures import (
    CASES,
    DATA,
    SMOLLM,
    TOKENIZERS,
    WORDS,
    chat,
    everything,
    needs_assets,
    needs_data,
    previewed,
    same,
    segments,
    summary,
)

PROMPT = "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"
ASK, GOOD, BAD = chat("why", "the mill")["messages"] + chat("why", "the stone")["messages"][1:]


def pairs(dataset, oracle):
    batch, parts = everything(dataset), ("prompt", "chosen", "rejected")
    rows = range(len(batch["prompt_ids"]))
    return [tuple(oracle.decode(batch[f"{p}_ids"][r][batch[f"{p}_mask"][r] > 0]) for p in parts) for r in rows]


def test_chat_pairs_in_every_shape_end_in_the_header_and_one_terminator(mill, oracle):
    shared_gpt = [{"from": "gpt", "value": turn["content"]} for turn in (GOOD, BAD)]
    records = [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "why", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": [ASK], "chosen": "the mill", "rejected": "the stone"},
        {"conversations": [{"from": "human", "value": "why"}], "chosen": shared_gpt[0], "rejected": shared_gpt[1]},
    ]
    assert pairs(mill(records, task="dpo"), oracle) == [(PROMPT, "the mill<|im_end|>", "the stone<|im_end|>")] * 5


def test_string_pairs_have_an_explicit_prompt_or_a_shared_prefix(mill, oracle):
    records = [
        {"prompt": "the", "chosen": " old mill", "rejected": " old stone"},
        {"chosen": "the old mill", "rejected": "the old stone"},
        {"prompt": "the ", "chosen": "mill", "rejected": "stone"},
    ]
    assert pairs(mill(records, task="dpo", add_bos=True, chat_template="none"), oracle) == [
        ("<s>the", " old mill</s>", " old stone</s>"),
        ("<s>the old", " mill</s>", " stone</s>"),
        ("<s>the", " mill</s>", " stone</s>"),
    ]


def test_with_fixed_widths_the_prompt_is_padded_on_the_left_and_the_answers_on_the_right(mill, oracle):
    records = [
        {"prompt": p, "chosen": " mill", "rejected": " old stone wheel"} for p in ("the", "the river runs", "a b c d")
    ]
    dataset = mill(records, task="dpo", max_target_length=7, max_prompt_length=3, chat_template="none")
    batch = next(iter(GrainPipelineBuilder(dataset).batch(3, drop_remainder=False).build()))
    assert batch["prompt_mask"].tolist() == [[0, 0, 1], [1, 1, 1], [0, 0, 0]]
    assert batch["chosen_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
    assert batch["rejected_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]]
    assert [oracle.decode(row) for row in batch["prompt_ids"][:2]] == ["</s></s>the", "the river runs"]
    assert summary(dataset)["dropped"] == {"the pair's prompt is longer than --max-prompt-length": 1}
    with pytest.raises(UsageError, match="DPO"):
        GrainPipelineBuilder(dataset).batch(2).shift()


def test_pairs_that_teach_nothing_are_dropped_and_counted(mill):
    long = " mill" * 99
    answers = [(" mill", " stone"), (" mill", " mill"), ("", " mill"), (long, " mill"), (long + "!", long + ".")]
    records = [{"prompt": "the", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    too_long = "the pair is longer than a row, with no earlier turn left to lose"
    dropped = {"the two answers are the same": 1, "an answer is empty": 1}
    assert summary(mill(records, task="dpo"))["dropped"] == dropped | {too_long: 2}
    cut = summary(mill(records, task="dpo", overlong="truncate"))
    assert cut["dropped"] == dropped | {"the two answers are the same once cut": 1}


@pytest.mark.parametrize("settings", [{}, {"max_prompt_length": 40}, {"overlong": "drop"}, {"overlong": "truncate"}])
def test_a_pair_is_whole_or_loses_only_its_earliest_exchanges(mill, oracle, settings):
    rng, records, wanted = random.Random(0), [], []

    def words():
        return " ".join(rng.choices(WORDS, k=rng.choice([1, 2, 3, 5, 30, 55])))

    for number in range(150):
        system = [{"role": "system", "content": words()[:9]}] * rng.randrange(2)
        turns = chat(*(words() for _ in range(rng.randrange(1, 9, 2))))["messages"]
        answers = [f"{number} {words()}", f"not {words()}"]
        records.append({"prompt": system + turns, "chosen": answers[0], "rejected": answers[1]})
        answers = [oracle.encode(f"{answer}<|im_end|>") for answer in answers]
        starts = range(0, 1 if settings.get("overlong") == "drop" else len(turns), 2)
        prompts = [oracle.apply_chat_template(system + turns[at:], add_generation_prompt=True) for at in starts]
        fixed, longest = settings.get("max_prompt_length"), max(map(len, answers))
        fitting = (each["input_ids"] for each in prompts if len(each["input_ids"]) <= (fixed or 64 - longest))
        prompt = next(fitting, prompts[-1]["input_ids"] if settings.get("overlong") == "truncate" else None)
        room = prompt and 64 - (fixed or len(prompt))
        if prompt and (longest <= room or (room > 0 and settings.get("overlong") == "truncate")):
            wanted.append(tuple(map(oracle.decode, (prompt, answers[0][:room], answers[1][:room]))))
    dataset = mill(records, task="dpo", **settings)
    assert pairs(dataset, oracle) == wanted
    assert 10 < len(wanted) < 140
    assert bool(summary(dataset)["noted"]) == (settings != {"overlong": "drop"})


@pytest.mark.slow
@needs_assets
def test_a_long_question_is_whole_or_its_pair_is_dropped(mill):
    (record,) = map(json.loads, (CASES / "chats/dpo-cut/in.jsonl").read_text().splitlines())
    settings = {"task": "dpo", "tokenizer": TOKENIZERS / "qwen3-tokenizer"}
    ((shown,), _), ((reason,), _) = (
        previewed(CASES / "chats/dpo-cut/in.jsonl", max_target_length=n, **settings) for n in (300, 150)
    )
    assert all(turn["content"] in shown for turn in record["prompt"])
    assert reason == "the pair is longer than a row, with no earlier turn left to lose"


@pytest.mark.slow
@needs_data
def test_public_pairs_that_fit_a_row_are_all_kept_whole(mill):
    tokenizer, wanted = transformers.AutoTokenizer.from_pretrained(SMOLLM), set()
    for number, record in enumerate(json.loads((DATA / "preference/dpo_en_demo.json").read_text()), 1):
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        chats = [[*record["conversations"], record[side]] for side in ("chosen", "rejected")]
        chats = [[{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns] for turns in chats]
        prompt = tokenizer.apply_chat_template(chats[0][:-1], add_generation_prompt=True)["input_ids"]
        if chats[0] != chats[1] and max(len(tokenizer.apply_chat_template(c)["input_ids"]) - 1 for c in chats) <= 1024:
            wanted.add((number, len(prompt)))
    dataset = mill(DATA / "preference/dpo_en_demo.json", task="dpo", tokenizer=SMOLLM, max_target_length=1024)
    found = {(segment.record, segment.length) for segment in segments(dataset) if segment.offset == 0}
    assert (len(wanted) > 200, wanted - found) == (True, set())


def test_pairs_of_other_widths_and_with_no_loss_mask_can_be_mixed(mill, oracle):
    records = [{"prompt": "why", "chosen": "the mill", "rejected": "the stone"}]
    fixed, whole = mill(records, task="dpo", max_prompt_length=30, loss_mask=False), mill(records, task="dpo")
    batch = next(iter(GrainPipelineBuilder.mix({fixed: 1, whole: 1}).batch(2).build()))
    assert same(batch, {key: np.vstack([array] * 2) for key, array in everything(whole).items()})


def test_a_pair_that_would_train_a_user_turn_is_rejected(mill):
    with pytest.raises(DataError, match="a user turn would be trained"):
        mill([{"chosen": [ASK, GOOD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]}], task="dpo")


def test_packed_prompts_can_each_be_found_with_their_completion_and_budget(mill, oracle):
    long = " mill" * 99
    records = [chat("why", "the mill"), {"prompt": "why"}, {"question": "why", "answer": long}, chat(long, "b")]
    dataset = mill(records, task="prompts", max_prompt_length=30)
    batch, found, size = everything(dataset), segments(dataset), len(oracle.encode(PROMPT))
    assert summary(dataset)["dropped"] == {"the prompt is longer than --max-prompt-length": 1}
    assert [(s.batch_row, s.start, s.length, s.record) for s in found] == [(0, n * size, size, n + 1) for n in range(3)]
    assert oracle.decode(batch["inputs"][0, : 3 * size]) == PROMPT * 3
    assert [s.completion_text for s in found] == ["the mill<|im_end|>", "", f"{long}<|im_end|>"]
    assert [s.completion_budget for s in found] == [3, 0, 64 - size]
    assert not batch["targets_segmentation"].any()


def test_pairs_with_a_system_column_all_take_the_chat_form(mill, oracle):
    records = [{"system": system, "question": "why", "chosen": "a", "rejected": "b"} for system in ("so", "")]
    assert [pair[0].endswith(PROMPT) for pair in pairs(mill(records, task="dpo"), oracle)] == [True, True]


def test_a_pair_with_no_prompt_is_never_kept(mill):
    records = [{"chosen": "the mill", "rejected": "the stone"}, {"chosen": "mill", "rejected": "stone"}]
    records += [records[0] | {"prompt": None}, {"query": "why", "chosen": [GOOD], "rejected": [BAD]}]
    figures = summary(mill(records, task="dpo", add_bos=True, max_bad_records=2))
    assert figures["dropped"] == {"the two texts share no prompt": 1}
    assert figures["rejected"] == {"a column is null": 1, "a column is missing": 1}
