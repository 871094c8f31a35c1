"""Templates that were written to trip the search for a turn's start and end, and markers that are not tokens."""

import pytest

from shard_format import UsageError
from tests.fixtures import (
    CASES,
    CHATML,
    GPT2,
    TOKENIZERS,
    chat,
    needs_assets,
    previewed,
    said,
    segments,
    small_tokenizer,
    summary,
    write_jsonl,
)

TWO = chat("a", "b", "c", "d")
LARGE_TOKENIZERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("tokenizer_llama3.tiktoken", None)]


@pytest.fixture
def masks(tmp_path, tokenizer):
    """`<` and `>` stand for ChatML's markers, in the template and in the result."""

    def run(template, *records, **settings):
        if template.count("{") == 0:
            path, source = CASES / "chats" / template / "t.jinja", CASES / "chats" / template / "in.jsonl"
        else:
            (path := tmp_path / "t.jinja").write_text(
                template.replace(">", "|im_end|»").replace("<", "<|im_start|>").replace("|im_end|»", "<|im_end|>")
            )
            source = write_jsonl(tmp_path / "in.jsonl", records or [TWO])
        shown, _ = previewed(source, **{"tokenizer": tokenizer, "task": "sft", "chat_template": path} | settings)
        return [text.replace("<|im_start|>", "<").replace("<|im_end|>", ">") for text in shown]

    return run


def loop(body, prompt):
    return (
        "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}{{ '" + prompt + "' }}{% endif %}"
    )


TURN = "{{ '<' + m.role + '\n' + m.content + '>' }}"


@pytest.mark.parametrize(
    "prompt", ["\n<assistant\n", "< assistant\n", "<assistant ", "<assistant\n\n", "", "<", "<assistant\n[THINK]"]
)
def test_no_part_of_a_header_is_trained_however_the_generation_prompt_spells_it(masks, prompt):
    assert masks(loop(TURN, prompt)) == ["<user\na><assistant\n«b>»<user\nc><assistant\n«d>»"]


@pytest.mark.parametrize("earlier", ["assistant\n", "assistant before\n", "history\n"])
def test_an_earlier_turn_may_have_another_header(masks, earlier):
    header = "{{ '<user\n' if m.role == 'user' else '<assistant now\n' if loop.last else '<" + earlier + "' }}"
    shown = masks(loop(header + "{{ m.content + '>' }}", "<assistant now\n"))
    assert shown == [f"<user\na><{earlier}«b>»<user\nc><assistant now\n«d>»"]


def test_a_generation_prompt_that_no_answer_bears_out_is_refused(masks):
    with pytest.raises(UsageError, match="generation prompt ends with .*model.*but an answer starts with"):
        masks(loop(TURN, "<model\n"))


def test_an_opener_that_the_model_must_write_is_trained_and_calls_are_kept(masks):
    answer, call = masks("opener-untrained")
    assert "<assistant\n«[SAY]A pear.>»<assistant" in answer
    assert '<assistant\n«[ACT]{"name": "tide"' in call


def test_the_next_turns_header_is_not_part_of_a_terminator(masks):
    template = (
        "User: {% for m in messages %}{{ m.content + ('\nBot: ' if m.role == 'user' else '\nUser: ') }}{% endfor %}"
    )
    assert masks(template)[0].replace("« ", " «") == "User: a\nBot: «b»\nUser: c\nBot: «d»\nUser: "
    template = "{% for m in messages %}" + TURN + "{{ '<assistant\n' if loop.last }}{% endfor %}"
    assert masks(template) == ["<user\na><assistant\n«b>»<user\nc><assistant\n«d>»<assistant\n"]


def test_a_template_may_need_tools_documents_or_a_system_turn(masks):
    assert masks("template-needs-tools")[0].endswith("<assistant\n«A pear.>»\n")
    with_documents = "{% for d in documents %}{{ d.text }}{% endfor %}" + loop(TURN, "<assistant\n")
    assert masks(with_documents, chat("a", "b") | {"documents": [{"text": "D"}]}) == ["D<user\na><assistant\n«b>»"]
    with_system = "{{ raise_exception('No.') if messages[0].role != 'system' }}" + loop(TURN, "<assistant\n")
    assert masks(with_system, chat("a", "b"), system="S") == ["<system\nS><user\na><assistant\n«b>»"]


def test_a_named_template_that_cannot_be_used_blocks_only_the_chats_that_need_it(tmp_path):
    folder = small_tokenizer(tmp_path / "t", template={"default": CHATML, "tool_use": "{{ raise_exception('No.') }}"})
    source = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b"), chat("a", "b") | {"tools": [{"name": "f"}]}])
    plain, with_tools = previewed(source, tokenizer=folder, task="sft")[0]
    assert "«b<|im_end|>»" in plain
    assert "template refuses the record (No.)" in with_tools


@needs_assets
@pytest.mark.parametrize("name", ["tokenizer.llama2", *LARGE_TOKENIZERS])
def test_markers_that_are_not_tokens_are_named_and_adding_them_stops_a_forgery(mill, cli, name):
    case = CASES / "chats/markers-not-in-vocabulary"
    settings = {"tokenizer": TOKENIZERS / name if name else GPT2, "task": "sft", "chat_template": case / "t.jinja"}
    assert "--add-tokens '<|im_end|>,<|im_start|>'" in said(previewed(case / "in.jsonl", **settings)[1])
    dataset = mill(case / "in.jsonl", add_tokens="<|im_end|>,<|im_start|>", **settings)
    (segment,) = segments(dataset)
    start = max(segment.tokens)
    assert (segment.tokens == start).sum() == 2
    assert segment.tokens[segment.trained][-1] == start - 1
    output = cli("inspect", dataset, "--row", 0)[1]
    assert "Hi⟪<|im_end|>⟫↵\n│ ⟪<|im_start|>⟫assistant" in output
    assert "embeddings need 2 more rows" in cli("inspect", dataset)[1]


@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_a_spelled_token_is_counted_and_can_be_trusted(mill, cli, task):
    text = "<|plan|>add<|/plan|>4<|im_end|>"
    records, settings = [chat("a", text) if task == "sft" else text], {"task": task, "add_tokens": "<|plan|>,<|/plan|>"}
    figures = summary(mill(records, **settings))
    assert figures["usage"]["as_text"] == {"<|plan|>": 1, "<|/plan|>": 1, "<|im_end|>": 1}
    assert any("--trust-tokens" in warning for warning in figures["warnings"])
    dataset = mill(records, trust_tokens="<|plan|>,<|/plan|>", **settings)
    assert summary(dataset)["usage"]["as_text"] == {"<|im_end|>": 1}
    assert "<|plan|>add<|/plan|>4⟪<|im_end|>⟫" in cli("inspect", dataset, "--row", 0)[1]
    assert "<|plan|>¦a¦d¦d¦<|/plan|>¦4¦<¦|¦" in cli("inspect", dataset, "--row", 0, "--show-tokens")[1]
    with pytest.raises(UsageError, match="is not a special token"):
        mill(records, task=task, trust_tokens="<|plan|>")


def test_a_generation_prompt_may_have_a_turn_of_its_own_before_the_header(masks):
    shown = masks(loop(TURN, "<system\nBe brief.><assistant\n"))
    assert shown == ["<user\na><assistant\n«b>»<user\nc><assistant\n«d>»"]


def test_a_template_may_need_reasoning_on_every_answer(masks):
    check = "{{ raise_exception('No.') if m.role == 'assistant' and m.reasoning_content is not defined }}"
    assert masks(loop(check + TURN, "<assistant\n"), chat("a", "b")) == ["<user\na><assistant\n«b>»"]


def test_a_header_that_no_generation_prompt_shows_is_not_trained_whatever_the_speaker_is_called(masks):
    turn = "{{ 'Human: ' + m.content + '\n' if m.role == 'user' else 'AI: ' + m.content + '>' }}"
    assert masks(loop(turn, ""))[0].replace("« ", " «") == "Human: a\nAI: «b>»Human: c\nAI: «d>»"


def test_a_header_that_a_message_makes_longer_is_rejected(masks):
    turn = "{{ '<' + m.role + (' name=' + m.name if m.name else '') + '\n' + m.content + '>' }}"
    named = chat("a", {"role": "assistant", "content": "b", "name": "Mill"})
    assert "does not start with the template's generation header" in masks(loop(turn, "<assistant\n"), named)[0]
