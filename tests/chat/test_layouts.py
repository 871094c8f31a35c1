"""Other trainers' and providers' layouts give the rows of the plain one, and what is not read is named."""

import numpy as np
import pytest

from reader import GrainPipelineBuilder
from shard_format.reasons import Drop
from tests.fixtures import (
    CASES,
    GPT2,
    chat,
    everything,
    marked,
    needs_assets,
    previewed,
    said,
    summary,
    write_jsonl,
)

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Tide times.", "parameters": SCHEMA}
ASK = {"role": "user", "content": "Tides?"}


def say(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(port):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def result(text):
    return {"role": "tool", "content": text}


@pytest.fixture
def look(tmp_path, tokenizer):
    def run(source, task="sft", **settings):
        if isinstance(source, list):
            source = write_jsonl(tmp_path / "in.jsonl", source)
        elif isinstance(source, str):
            if (template := CASES / "chats" / source / "t.jinja").exists():
                settings["chat_template"] = template
            source = CASES / "chats" / source / "in.jsonl"
        shown, preview = previewed(source, **{"tokenizer": tokenizer, "task": task} | settings)
        return [text.replace("<|im_start|>", "<").replace("<|im_end|>", ">") for text in shown], said(preview)

    return run


PLAIN = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        ASK,
        say("Looking.", tool_calls=[call("North"), call("South")]),
        result('{"at": 12}'),
        result('{"at": 18}'),
        say("Noon and dusk.", reasoning_content="Both came."),
    ],
    "tools": [{"type": "function", "function": TIDE}],
}
TOOL_LAYOUTS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "tide", "description": "Tide times.", "input_schema": SCHEMA}],
        "messages": [
            ASK,
            say(
                [
                    {"type": "text", "text": "Looking."},
                    *({"type": "tool_use", "id": p, "name": "tide", "input": {"port": p}} for p in ("North", "South")),
                ]
            ),
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "North", "content": '{"at": 12}'},
                    {
                        "type": "tool_result",
                        "tool_use_id": "South",
                        "content": [{"type": "text", "text": '{"at": 18}'}],
                    },
                ],
            },
            say(
                [
                    {"type": "thinking", "thinking": "Both came.", "signature": "x"},
                    {"type": "text", "text": "Noon and dusk."},
                ]
            ),
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [
            {
                "functionDeclarations": [
                    TIDE | {"parameters": {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}}
                ]
            }
        ],
        "contents": [
            {"role": "user", "parts": [{"text": "Tides?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Looking."},
                    *({"functionCall": {"name": "tide", "args": {"port": p}}} for p in ("North", "South")),
                ],
            },
            {"parts": [{"functionResponse": {"name": "tide", "response": {"at": hour}}} for hour in (12, 18)]},
            {"role": "model", "parts": [{"text": "Both came.", "thought": True}, {"text": "Noon and dusk."}]},
        ],
    },
    "ms-swift": {
        "system": "Be brief.",
        "tools": [TIDE],
        "messages": [
            ASK,
            say("Looking."),
            *(
                {"role": "tool_call", "content": f'{{"name": "tide", "arguments": {{"port": "{p}"}}}}'}
                for p in ("North", "South")
            ),
            *({"role": "tool_response", "content": f'{{"at": {hour}}}'} for hour in (12, 18)),
            say("<think>\nBoth came.\n</think>\n\nNoon and dusk."),
        ],
    },
    "LangChain": PLAIN
    | {
        "messages": [
            *PLAIN["messages"][:2],
            say(
                "Looking.",
                tool_calls=[{"name": "tide", "args": {"port": p}, "type": "tool_call"} for p in ("North", "South")],
            ),
            *PLAIN["messages"][3:],
        ]
    },
}


@needs_assets
def test_every_layout_of_a_chat_with_tools_gives_what_transformers_makes_of_the_plain_one(look, qwen_like, qwen):
    expected = qwen.apply_chat_template(PLAIN["messages"], PLAIN["tools"], tokenize=False)
    (plain, *others), remarks = look([PLAIN, *TOOL_LAYOUTS.values()], tokenizer=qwen_like)
    assert plain.replace("«", "").replace("»", "") == expected.replace("<|im_start|>", "<").replace("<|im_end|>", ">")
    assert others == [plain] * len(others)
    assert "warning" not in remarks


@needs_assets
def test_a_calls_arguments_are_found_or_the_record_is_rejected(look, qwen_like):
    for text in look("tool-arguments-emptied", tokenizer=qwen_like)[0]:
        assert '"arguments": {"port": "Northport"}' in text
    assert "not valid JSON" in look("tool-arguments-not-json", tokenizer=qwen_like)[0][0]
    unknown = [chat("a", say("", tool_calls=[{"name": "tide", "kwargs": {"port": "North"}}]))]
    assert "it has `kwargs` and none of" in look(unknown, tokenizer=qwen_like)[0][0]
    assert look("parallel-calls-split", tokenizer=qwen_like)[0][0].count("<assistant") == 2
    assert "<tool_response>\nnoon\n</tool_response>" in look("tool-result-block", tokenizer=qwen_like)[0][0]


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"loss_scale": 0}, {"masked": True}]
)
def test_other_trainers_keys_turn_a_loss_off(look, flag):
    shown, remarks = look([chat("a", say("no", **flag), "b", "yes")])
    assert shown == ["<user\na>\n<assistant\nno>\n<user\nb>\n<assistant\n«yes>»\n"]
    assert "not read" not in remarks


def test_a_loss_that_cannot_be_honoured_is_rejected_and_an_unknown_key_is_named(look):
    detail = [{"begin_offset": 0, "end_offset": 1, "train": False}]
    records = [
        say("b", loss_scale=0.5),
        say("b", train_detail=detail),
        say([{"type": "text", "text": "b", "train": False}]),
    ]
    shown, _ = look([chat("a", answer) for answer in records])
    causes = ["`loss_scale` is 0.5", "it has `train_detail`", "a part has `train`"]
    assert [cause in text for cause, text in zip(causes, shown, strict=True)] == [True] * 3
    _, remarks = look([chat("a", say("b", skip_loss=True, rating=5))])
    assert "message keys rating and skip_loss, in 1 record" in remarks
    assert "These message keys were not read: skip_loss." in remarks


def test_a_column_is_used_or_named_and_only_a_likely_part_of_the_example_warns(look):
    assert look("columns-lost")[0][2].endswith("Two?>\n<assistant\n«2>»\n")
    assert "may belong in the examples: choices." in look([{"question": "a", "choices": ["b"], "answer": "b"}])[1]
    _, remarks = look([chat("a", "b") | {"id": 1, "source": "web", "image": "python:3.11", "note": None}])
    assert remarks == "columns   messages, in 1 record\nnot read  columns id, image and source, in 1 record"
    assert "images, audio" in look([chat("a", "b") | {"image": "cats/1.JPG"}])[0][0]


def test_an_answer_that_is_labelled_bad_is_dropped(look):
    assert look("kto-label-ignored")[0] == [Drop.LABELLED_BAD] * 2
    shown, remarks = look([chat("a", "b") | {"kto_tag": True}, chat("a", "b") | {"label": 2}])
    assert all("«b>»" in text for text in shown)
    assert "may belong in the examples: label." in remarks


def test_a_prompt_keeps_its_reference_answer(look):
    assert look("ground-truth-lost", task="prompts")[0] == ["<user\nThree and four?>\n<assistant\n|=7>"] * 3


def test_numbers_are_text_and_nan_is_empty(look):
    shown, _ = look(CASES / "files/nan-input/alpaca.jsonl")
    prompts = [text.removeprefix("<user\n").partition(">")[0] for text in shown]
    assert prompts == ["Name a pear.", "Square it.\n\n12", "Square it.\n\n0"]
    assert look([{"prompt": "a", "completion": float("nan")}])[0] == ["there is no answer to train"]


def test_a_templates_field_may_have_a_space_and_one_that_names_nothing_is_named(look):
    templates = {"prompt_template": "{Customer Question} {Order no}", "completion_template": "{Agent Reply}"}
    shown, remarks = look(CASES / "files/template-field-with-space/tickets.csv", **templates)
    assert shown[0] == "<user\nWhere is my parcel? {Order no}>\n<assistant\n«On its way.>»\n"
    assert "as they stand: {Order no}." in remarks


def test_a_default_system_turn_goes_only_where_there_is_none(look):
    shown, _ = look([chat("a", "b"), chat("a", "b") | {"system": "Own."}], system="Usual.")
    assert [text.partition(">")[0] for text in shown] == ["<system\nUsual.", "<system\nOwn."]


def test_a_records_variables_reach_the_template_and_unused_ones_are_named(look):
    shown, remarks = look("per-record-template-variables", template_args={"mdoe": 1})
    assert shown[0].startswith("<system\nmode: brief\nThe blue team won.>")
    assert "had no effect: `mdoe` of --template-args." in remarks
    _, remarks = look([chat("a", "b") | {"chat_template_kwargs": {"mode": "brief"}}])
    assert "does not read what the records give as: mode." in remarks


@needs_assets
def test_a_records_variable_moves_the_start_of_its_mask(look, qwen_like):
    records = [chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": value}} for value in (False, True)]
    without, with_thinking = look(records, tokenizer=qwen_like)[0]
    assert without.endswith("</think>\n\n«b>»\n")
    assert with_thinking.endswith("«<think>\n\n</think>\n\nb>»\n")


def test_a_glued_answer_gets_a_warning(look):
    record = {"prompt": "the mill wh", "completion": "eel"}
    assert "fused" in look([record], chat_template="none")[1]
    assert "fused" not in look([record], chat_template="none", prompt_template="{prompt}\n")[1]


@pytest.mark.slow
def test_alpacas_answers_are_glued_to_its_prompts_by_gpt_2(look):
    assert "fused" in look("alpaca-base-glued", tokenizer=GPT2)[1]
    assert "fused" not in look("alpaca-base-glued", tokenizer=GPT2, prompt_template="{instruction} {input}\n")[1]


PAIR = "<user\nTides?>\n<assistant\n|«Noon.>»|«Never.>»"


def test_every_layout_of_a_pair_gives_the_same_row(look):
    def model(text):
        return {"role": "model", "parts": [{"text": text}]}

    good, bad = say("Noon."), say("Never.")
    scored = [{"score": 0, "completion": model("Never.")}, {"score": 1, "completion": model("Noon.")}]
    records = [
        {"input": {"messages": [ASK]}, "preferred_output": [good], "non_preferred_output": [bad]},
        {"contents": [{"role": "user", "parts": [{"text": "Tides?"}]}], "completions": scored},
        {"messages": [ASK, good], "rejected_response": "Never."},
        {"messages": [ASK, good], "rejected_messages": [ASK, bad]},
        {"messages": [ASK, good], "chosen": [good], "rejected": [bad]},
        {"messages": [ASK, good], "chosen": "Noon.", "rejected": "Never."},
        {"prompt": "Tides?", "chosen": [ASK, good], "rejected": [ASK, bad]},
        {"prompt": [ASK], "chosen": [ASK, good], "rejected": [ASK, bad]},
    ]
    shown, remarks = look(records, task="dpo")
    assert shown == [PAIR] * len(records)
    assert "warning" not in remarks
    assert look("dpo-prompt-ignored", task="dpo")[0][0].startswith("<system\nAnswer in French.>\n<user\nHello>")
    assert (
        "neither the chosen"
        in look([{"messages": [ASK, say("Hm.")], "chosen": "a", "rejected": "b"}], task="dpo")[0][0]
    )


def test_a_prompt_loses_no_turn_that_an_answer_happens_to_repeat(look):
    prompt = chat("hi", "ok", "a poem?", "verse", "hi")["messages"]
    (shown,), _ = look(
        [{"prompt": prompt, "chosen": chat("hi", "g")["messages"], "rejected": chat("hi", "b")["messages"]}], task="dpo"
    )
    assert (shown.count("<user"), "verse" in shown, shown.endswith("|«g>»|«b>»")) == (3, True, True)


def test_pairs_of_strings_get_the_template(look):
    shown, remarks = look([{"prompt": "Tides?", "chosen": "Noon.", "rejected": "Never."}], task="dpo")
    assert (shown, "warning" in remarks) == ([PAIR], False)


@needs_assets
def test_a_tools_result_in_a_pairs_answer_has_no_loss(mill, cli, qwen_like, qwen):
    trajectory = {
        "prompt": [ASK],
        "chosen": [say("", tool_calls=[call("North")]), result("12"), say("Noon.")],
        "rejected": [say("No.")],
    }
    settings = {"task": "dpo", "tokenizer": qwen_like, "max_target_length": 512}
    dataset = mill([trajectory], **settings)
    batch = everything(dataset)
    real = batch["chosen_mask"][0] == 1
    shown = marked(batch["chosen_ids"][0][real], batch["chosen_loss_mask"][0][real], qwen.decode)
    assert shown.startswith("«<tool_call>")
    assert (
        "</tool_call><|im_end|>»\n<|im_start|>user\n<tool_response>\n12\n</tool_response><|im_end|>\n<|im_start|>assistant\n«"
        in shown
    )
    assert summary(dataset)["tokens_trained"] == batch["chosen_loss_mask"].sum() + batch["rejected_loss_mask"].sum()
    assert cli("verify", dataset, "--deep")[0] == 0

    late = [{"prompt": [ASK], "chosen": [say("a")], "rejected": [say("b")]}] * 9 + [trajectory]
    assert np.array_equal(everything(mill(late, **settings))["chosen_loss_mask"][9], batch["chosen_loss_mask"][0])
    trained_too = mill(late, loss_mask=False, **settings)
    assert "chosen_loss_mask" not in next(iter(GrainPipelineBuilder(trained_too).batch(1).build()))
    assert "a tool's result in an answer is trained" in summary(trained_too)["noted"]
