"""Agent and reasoning data, as it is published, gives what transformers makes of the same chat in the plain form."""

import json
import random
import re

import pytest

from beam_jobs.chat.templates.formatting import ChatFormatter
from shard_format import DataError, UsageError
from shard_format.reasons import Drop, Note
from tests.fixtures import (
    CASES,
    DATA,
    TEMPLATES,
    TOKENIZERS,
    chat,
    masked_texts,
    needs_assets,
    needs_data,
    previewed,
    said,
    summary,
    write_jsonl,
)
from tests.pinned.second_release import RELEASE

pytestmark = needs_assets
QWEN3 = TOKENIZERS / "qwen3-tokenizer"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Get weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]
TIGHT = '{"city":"Oslo"}'


def turn(role):
    return lambda content="", **more: {"role": role, "content": content, **more}


system, user, say, result = map(turn, ("system", "user", "assistant", "tool"))
ASK = user("Weather in Oslo?")


def call(arguments=None, name="weather", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments or {"city": "Oslo"}}, **more}


def calling(*calls, content="", **more):
    return say(content, tool_calls=list(calls or [call()]), **more)


@pytest.fixture(scope="module")
def render(qwen):
    def run(messages, tools=None, template=None, **variables):
        source = template and (TEMPLATES / f"{template}.jinja").read_text()
        text = qwen.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **variables)
        return re.sub(r"Current date: .*", "Current date: 2025-01-01", text)

    return run


@pytest.fixture
def look(tmp_path, qwen_like):
    def run(records, template=None, **settings):
        own = {"chat_template": TEMPLATES / f"{template}.jinja"} if template else {}
        source = write_jsonl(tmp_path / "in.jsonl", records)
        shown, preview = previewed(
            source, **{"tokenizer": qwen_like, "task": "sft", "max_target_length": 4096} | own | settings
        )
        return shown, said(preview)

    return run


def case(name, file="in.jsonl"):
    return [json.loads(line) for line in (CASES / "chats" / name / file).read_text().splitlines()]


def unmarked(text):
    return re.sub("[«»]", "", text)


def trained(text):
    return [part.replace("<think>\n\n</think>\n\n", "") for part in re.findall("«(.*?)<.im_end.>»", text, re.DOTALL)]


ROUND = [result("sunny"), say("Sunny.")]
REASONED = [ASK, calling(call(TIGHT), reasoning_content="Need the tool."), *ROUND]
CALLS_THEM = [system("You call functions."), ASK]
HERMES = [turn["value"] for turn in case("hermes")[0]["conversations"]]
PLAIN_FORMS = {  # for each record, its messages and tools, or why it is dropped
    "harmony": [
        ([system("Be brief."), user("2+2?"), say("4", reasoning_content="PRIVATE THOUGHT: simple sum.")], None),
        ([ASK, calling(call(TIGHT), reasoning_content="PRIVATE THOUGHT: use tool"), *ROUND], None),
    ],
    "responses": [
        ([system("Be brief."), *REASONED], TOOLS),
        (REASONED, TOOLS),
        ([system("SYSTEMWORDS Be brief."), user("Hi"), say("Sunny.")], None),
        (REASONED, TOOLS),
    ],
    "xlam": [([ASK, calling()], [{"type": "function", "function": WEATHER | {"description": "d"}}])],
    "nebius": [([system("SETTING"), user("ISSUE"), say("ls")], None)],
    "olmo3": [
        ([*CALLS_THEM, calling(), *ROUND], TOOLS),
        ([*CALLS_THEM, calling()], TOOLS),
        ([*CALLS_THEM, calling(content="Let me look.")], TOOLS),
    ],
    "nemotron-v1": [([ASK, calling(reasoning_content="use it"), *ROUND], TOOLS), *[Drop.EMPTY_PROMPT] * 2],
    "hermes": [
        ([system(HERMES[0]), ASK, calling(), result('{"name": "weather", "content": "sunny"}'), say("Sunny.")], None)
    ],
    "parallel-order": [
        (
            [
                user("Weather in Oslo and Rome?"),
                calling(call(), call({"city": "Rome"})),
                *map(result, ("-5C", "30C")),
                say("Oslo is -5C, Rome 30C."),
            ],
            TOOLS,
        )
    ],
    "developer": [([system("Reply in French."), user("Hello"), say("Bonjour")], None)],
    "llama-nemotron": [([system("detailed thinking on"), user("2+2?"), say("4", reasoning_content="sum")], None)],
    "openorca": [
        (
            [system("Answer like to a five year old."), user("Why is the sky blue?"), say("Because light bounces.")],
            None,
        ),
        ([user("When was it built?\n\nThe bridge was built in 1310."), say("1310")], None),
    ],
    "numina": [([user("2+2?"), say("Add the two: 2+2=4, so \\boxed{4}.")], None)],
}


def test_each_publishers_layout_gives_the_plain_chat_with_every_answer_trained(look, render):
    shown, remarks = look([record for name in PLAIN_FORMS for record in case(name)])
    expected = [each for forms in PLAIN_FORMS.values() for each in forms]
    for text, form in zip(shown, expected, strict=True):
        assert unmarked(text) == (form if isinstance(form, Drop) else render(*form))
        assert text.count("«") == text.count("<|im_start|>assistant\n«") == text.count("<|im_start|>assistant")
    assert re.findall("were not read.*", remarks) == [re.search("were not read.*: target. .*", remarks)[0]]


@pytest.mark.parametrize("template", ["olmo3_instruct", "olmo3_think"])
def test_olmos_templates_get_its_data_as_it_is(look, render, template):
    shown, _ = look(records := case("olmo3"), template)
    assert list(map(unmarked, shown)) == [render(record["messages"], template=template) for record in records]


def test_gpt_oss_gets_harmonys_settings_and_any_reasoning_on_its_own_channel(look, render):
    namespace = {"functions": {"name": "functions", "tools": [WEATHER]}}
    fragments = [
        system([{"type": "system_content", "model_identity": "You are Mill.", "reasoning_effort": "High"}], name=None),
        {
            "role": "developer",
            "content": [{"type": "developer_content", "instructions": "Be brief.", "tools": namespace}],
        },
        ASK,
        say("Hm.", channel="analysis"),
        say("Looking.", channel="commentary"),
        say(TIGHT, channel="commentary", recipient="functions.weather", content_type="json"),
    ]
    records = [{"messages": fragments}, chat(ASK, "<think>\nHm.\n</think>\n\nSunny."), *case("hermes")]
    (harmony, inline, hermes), _ = look(records, "gptoss")
    settings = {"template": "gptoss"}
    plain = [system("Be brief."), ASK, calling(thinking="Hm.\n\nLooking.")]
    assert unmarked(harmony) == render(
        plain, TOOLS, model_identity="You are Mill.", reasoning_effort="high", **settings
    )
    assert unmarked(inline) == render([ASK, say("Sunny.", thinking="Hm.")], **settings)
    assert (hermes.count("Get weather"), hermes.count("to=functions.weather"), "tool_response" in hermes) == (
        1,
        1,
        False,
    )


def test_other_forms_of_those_layouts(look, render):
    two = calling(call(), call({"city": "Rome", "exact": True}))
    results = "".join(f"<tool_response>\n{text}\n</tool_response>\n" for text in ("cold", "warm"))
    in_tags = "".join(f"<tool_call>\n{each['function']!r}\n</tool_call>\n" for each in two["tool_calls"])
    in_python = 'weather(city="Oslo")\nweather(city="Rome", exact=true)'
    plain = [ASK, two, result("cold"), result("warm"), say("Mixed.")]
    items = [
        {"type": "function_call", "call_id": f"c{n}", **each["function"]} for n, each in enumerate(two["tool_calls"])
    ]
    items += [{"type": "function_call_output", "call_id": f"c{n}", "output": plain[2 + n]["content"]} for n in (1, 0)]
    records = [
        chat(ASK, say(in_tags), result(results), plain[-1]) | {"tools": TOOLS},
        chat(ASK | {"functions": json.dumps(TOOLS)}, say(None, function_calls=in_python), *plain[2:]),
        {"responses_create_params": {"input": [ASK], "tools": TOOLS}, "response": {"output": [*items, plain[-1]]}},
        {"trajectory": [*plain, {"role": "exit", "content": "done"}], "metadata": {"tools": TOOLS}, "resolved": 1},
        chat(ASK | {"role": " User "}, *plain[1:]) | {"tools": TOOLS},
    ]
    assert list(map(unmarked, look(records)[0])) == [render(plain, TOOLS)] * len(records)


def test_xlams_types_become_json_schema(look):
    parameters = {"a": {"type": "List[int]", "description": "A."}, "b": {"type": "str, optional", "default": "x"}}
    (shown,), _ = look([case("xlam")[0] | {"tools": json.dumps([{"name": "weather", "parameters": parameters}])}])
    assert json.loads(re.search("<tools>\n(.*)\n</tools>", shown)[1])["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "a": {"type": "array", "items": {"type": "integer"}, "description": "A."},
            "b": {"type": "string", "default": "x"},
        },
        "required": ["a"],
    }


def test_what_the_model_was_shown_is_in_the_prompt_or_the_record_is_not_trained(look):
    unanswered = calling(call(id="a"), call(id="b"))
    records = {
        Drop.RESULT_MISSING: chat(ASK, unanswered, result("warm", tool_call_id="b"), say("Warm.")),
        Drop.CONTEXT_NOT_IN_RECORD: {"input": [ASK], "output": [{"type": "web_search_call", "id": "w"}, say("Sunny.")]},
        Drop.PROMPT_LEFT_OUT: chat(ASK, "Sunny.") | {"tools": TOOLS},
    }
    following = {"input": [ASK], "output": [say("Sunny.")], "previous_response_id": "r"}
    assert look([*records.values(), following], "smollm2")[0] == [*records, Drop.CONTEXT_NOT_IN_RECORD]


def test_a_column_is_shown_once_also_in_a_pair_or_with_no_template(look):
    record = {"question": "Why?", "system_prompt": "Be brief.", "context": "It rained."}
    answered = record | {"answer": "Rain.", "rationale": "It says so."}
    whole = "Be brief.\n\nWhy?\n\nIt rained.«<think>\nIt says so.\n</think>\n\nRain.<|im_end|>»"
    assert look([answered], chat_template="none")[0] == [whole]
    (shown,), _ = look([answered], prompt_template="{system_prompt} {question}")
    assert (shown.count("Be brief."), shown.count("It rained.")) == (1, 0)
    (shown,), _ = look([record | {"chosen": "Rain.", "rejected": "Sun."}], task="dpo")
    assert (shown.count("Be brief."), shown.count("It rained."), trained(shown)) == (1, 1, ["Rain.", "Sun."])


def test_empty_unasked_and_bad_answers_are_not_trained(look):
    steps = [user("Fix it."), say("ls"), user("a.py")]
    records = [
        *case("empty-answer"),
        chat("Hi", "<think>\nI was cut"),
        chat("", "Welcome.", "2+2?", "4"),
        chat(*steps, say("Exit due to format error")),
        {"history": [user("Demo."), say("pwd", is_demo=True), *steps], "trajectory": [{"action": "ls"}]},
        chat(user("a", mask=True), say("no", mask=True), user("b", mask=True), say("yes", mask=False)),
        {"input": [ASK], "output": [say("Sun", type="message", status="incomplete")]},
        chat("a", "b") | {"resolved": False},
        *case("label-col", "kto01.jsonl"),
    ]
    expected = [["Hi!"], ["Hi!"], ["Hello"], [], ["I cannot help with that.", "4"], []]
    expected += [["4"], ["ls"], ["ls"], ["yes"], [], [], [], ["4"]]
    assert list(map(trained, look(records)[0])) == expected


def test_a_name_alone_makes_no_convention(look, render):
    plain = [user("Q"), say("A")]
    extras = [{"channel": "email"}, {"recipient": "bob"}, {"tools": ["search"]}, {"mask": True}, {"type": "text"}]
    records = [{"messages": [each | extra for each in plain]} for extra in extras]
    others = [{"correct": 2}, {"solution": "Appendix 3"}, {"reasoning": "high"}, {"story": "Once."}]
    records += [{"question": "Q", "answer": "A"} | each for each in others]
    assert look(records)[0] == look([chat("Q", "A")])[0] * len(records)
    said_of_tags = ["<think> is a tag.", "End with </think>", "Exit due to a segfault."]
    (shown,), _ = look([chat(*(text for answer in said_of_tags for text in ("Q", answer)))], "qwen2_5")
    assert trained(shown) == said_of_tags
    (pair,), _ = look([{"prompt": "Q", "chosen": "a", "rejected": "b", "rationale": "It is shorter."}], task="dpo")
    assert trained(pair) == ["a", "b"]


def test_a_correct_of_0_stops_the_job_and_both_remedies_work(mill):
    records = [{"question": "Q", "answer": answer, "correct": number} for number, answer in enumerate(("No", "Yes"))]
    with pytest.raises(DataError, match='`correct` may mark a bad answer.*--where "correct = 1".*--columns'):
        mill(records, task="sft")
    remedies = ({"where": "correct = 1"}, {"columns": "question,answer"})
    assert [summary(mill(records, task="sft", **each))["records_kept"] for each in remedies] == [1, 2]


def test_a_good_label_does_not_excuse_a_correct_of_0(mill):
    with pytest.raises(DataError, match="`correct` may mark a bad answer"):
        mill([{"prompt": "Q", "completion": "No", "label": 1, "correct": 0}], task="sft")


@pytest.mark.parametrize("name", ["correct", "label"])
def test_a_column_that_a_template_uses_is_no_verdict(mill, name):
    records = [{"question": "Q", name: value} for value in (0, 1, "false", "true")]
    dataset = mill(records, task="sft", prompt_template="{question}", completion_template=f"It is {{{name}}}.")
    assert summary(dataset)["records_kept"] == 4


def test_rarer_forms_keep_the_rules_too(look):
    first, second = (calling(call({"city": city}, id=city)) for city in ("Oslo", "Rome"))
    late = [result(text, tool_call_id=city) for city, text in (("Rome", "warm"), ("Oslo", "cold"))]
    request = {"responses_create_params": json.dumps({"input": "Q"}), "response": json.dumps({"output": [say("A")]})}
    records = {
        "cold.*warm": chat(ASK, first, second, *late, say("Mixed.")),
        "Be brief.*Q": {"input": "Q", "output": [say("A")], "instructions": [system("Be brief.")]},
        "«<think>\n三加四": {"prompt": "Q", "response": "七", "reasoning": "三加四。"},
        "user\nQ.*«.*A": request,
        "Oslo.*«.*Sunny": {"history": [ASK], "response": "Sunny."},
        r'"code": "print\(\\"x=1\\"\)"': chat(ASK, say(None, function_calls='run(code="""print("x=1")""", more="")')),
        "no answer": chat("Q", "<think> all thought </think>"),
        '"name": "own"': chat(ASK, say("{}", recipient="own"), *ROUND),
        "First.*Second": {"prompt": "Q", "completion": "A", "system": "First.", "system_prompt": "Second."},
        "shown more": {"input": [ASK], "output": [say("A")], "conversation": {"id": "c"}},
        '"get-tide".*"from": "a=b\\("': chat(ASK, say(None, function_calls='get-tide(from="a=b(", n=-1)')),
        "labelled as a bad": chat("Q", "A") | {"resolved": False},
        "--where \"label <> 'bad'\"": chat("Q", "A") | {"label": "bad"},
    }
    for pattern, text in zip(records, look(records.values(), where="resolved IS NULL OR NOT resolved")[0], strict=True):
        assert re.search(pattern, text, re.DOTALL), text


def test_a_long_chat_is_expanded_only_as_far_as_a_row_goes(look, monkeypatch):
    renders, original = [], ChatFormatter.format
    monkeypatch.setattr(ChatFormatter, "format", lambda *given: renders.append(1) or original(*given))
    turns = [each for number in range(200) for each in (user("Q"), say("A", reasoning_content=f"R{number}"))]
    (shown,), _ = look([{"messages": turns}], max_target_length=100)
    assert 1 < len(trained(shown)) <= len(renders) < len(trained(shown)) + 4


def test_a_label_that_may_be_a_class_stops_the_job_and_both_remedies_work(look, mill):
    records = case("label-col", "int.jsonl")
    with pytest.raises((DataError, UsageError), match='--where "label = 1".*--columns'):
        mill(records, task="sft")
    assert list(map(trained, look(records, where="label = 1")[0])) == [[], ["positive"]]
    assert list(map(trained, look(records, columns="messages")[0])) == [["negative"], ["positive"]]


def test_an_answer_is_trained_with_its_reasoning_also_after_a_cut(look, render):
    first, second = case("strip-reason")
    both = render(first["messages"][:2]) + "|" + render(first["messages"])
    assert list(map(unmarked, look([first, second])[0])) == [both] * 2
    assert trained(look(case("overlong"), max_target_length=64)[0][0]) == ["<think>\nR1 add\n</think>\n\n4"]
    assert trained(look([first], "qwen2_5")[0][0]) == [each["content"] for each in second["messages"][1::2]]
    assert look([second], "deepseek_r1_distill")[0] == [Drop.REASONING_LEFT_OUT]


def trajectory(rng):
    """Each text is its number, and words. Some are longer than a row."""
    messages = [system("#0 "), user("#1 the task")]

    def words():
        return f"#{len(messages)} " + "mill " * rng.choice([1, 3, 10, 30, 30, rng.choice([60, 400])])

    for _ in range(rng.randrange(1, 12)):
        reasoning = {"reasoning_content": f"thought{len(messages)}."} if rng.random() < 0.6 else {}
        is_a_call = rng.random() < 0.6
        messages.append(calling(content=words(), **reasoning) if is_a_call else say(words(), **reasoning))
        messages.append((result if is_a_call else user)(words()))
    return messages[:-1]


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
@pytest.mark.slow
def test_windows_train_each_turn_that_can_fit_once_with_as_much_history_as_fits(look, render, qwen, template):
    rng, length, left_out = random.Random(template), 300, 0
    chats = [trajectory(rng) for _ in range(25)]
    if template == "qwen2_5":
        chats = [[{key: each[key] for key in each.keys() - {"reasoning_content"}} for each in own] for own in chats]
    shown, remarks = look(
        [{"messages": each} for each in chats], template, overlong="windows", max_target_length=length
    )
    for messages, segments in zip(chats, shown, strict=True):

        def text_of(numbers, messages=messages):
            return render([messages[at] for at in numbers], template=template).rstrip()

        seen = {}
        for segment in re.split(r"(?<=[»\n])\|(?=<\|im_start)", segments):
            numbers = list(map(int, re.findall(r"#(\d+) ", segment)))
            for answer in trained(segment):
                number = int(re.search(r"#(\d+) ", answer)[1])
                assert number not in seen
                assert messages[number].get("reasoning_content", "") in answer
                seen[number] = numbers[: numbers.index(number) + 1]
            assert not numbers or text_of(numbers) == unmarked(segment).rstrip() or numbers[-1] == len(numbers) - 1
        answers = range(2, len(messages), 2)
        for at in answers:
            question = max(each for each in range(at) if messages[each]["role"] == "user")
            starts = [*range(2, at + (at == 2), 2), *([at - 1] if question == at - 1 else [])]
            choices = [sorted({0, 1, question, *range(start, at + 1)}) for start in starts]
            fitting = [each for each in choices if len(qwen.encode(text_of(each))) <= length]
            assert seen.get(at) == next(iter(fitting), None)
        left_out += len(answers) - len(seen)
    assert f"{left_out} {Note.TURN_FITS_NO_WINDOW}" in remarks


def test_windows_suit_a_template_that_insists_on_turns_and_are_only_for_sft(mill, cli, qwen_like):
    demo = [user("mill " * 100, is_demo=True), say("Shown.", is_demo=True)]
    records = [chat(*demo, *(f"Turn {number} " + "mill " * (150 if number == 5 else 4) for number in range(8)))]
    settings = {"tokenizer": qwen_like, "chat_template": TEMPLATES / "mistral.jinja", "overlong": "windows"}
    dataset = mill(records, task="sft", max_target_length=130, **settings)
    assert sorted(re.findall(r"« ?Turn (\d)", "".join(masked_texts(dataset)))) == ["1", "3", "7"]
    assert (summary(dataset)["records_kept"], cli("verify", dataset, "--deep")[0]) == (1, 0)
    with pytest.raises(UsageError, match="--task sft"):
        mill(records, task="dpo", **settings)


@needs_data
@pytest.mark.slow
def test_swe_agents_runs_are_read_and_every_step_is_trained_in_windows(render):
    histories = [json.loads(path.read_text())["history"] for path in sorted((DATA / "agents").glob("*.traj"))]
    settings = {"tokenizer": QWEN3, "task": "sft"}
    whole, preview = previewed(DATA / "agents", max_target_length=32768, **settings)
    assert (list(map(unmarked, whole)), "warning" in said(preview)) == (list(map(render, histories)), False)
    windows, _ = previewed(DATA / "agents", max_target_length=6144, overlong="windows", **settings)
    assert list(map(trained, windows)) == list(map(trained, whole))
    assert windows[1].count("SETTING: You are") > 1


@pytest.mark.slow
def test_a_dataset_of_0_2_knows_its_chats_as_that_release_read_them(released, tmp_path, qwen_like, cli):
    records = [{"question": f"Why {n}?", "context": f"Rain {n}.", "answer": "So.", "label": n % 2} for n in range(24)]
    write_jsonl(tmp_path / "raw/a.jsonl", records)
    line = ["prepare", "--task=sft", "--input", tmp_path / "raw", "--output", dataset := tmp_path / "out", "--append"]
    line += ["--tokenizer", qwen_like, "--max-target-length=128", "--holdout-fraction=0.5"]
    released(RELEASE, *line)

    def numbers(folder, pattern):
        return sorted(map(int, re.findall(pattern, "".join(masked_texts(folder)))))

    trained_first, held_first = (numbers(each, r"Why (\d+)") for each in (dataset, dataset / "holdout"))
    assert cli("remove", dataset, "--record", f"{tmp_path}/raw/a.jsonl:{trained_first[0] + 1}")[0] == 0
    write_jsonl(tmp_path / "raw/b.jsonl", records[::-1])
    assert cli(*line)[0] == 0
    assert numbers(dataset, r"Rain (\d+)") == trained_first[1:]
    assert numbers(dataset / "holdout", r"Rain (\d+)") == held_first
    status, output, _ = cli("verify", dataset, "--deep", "--sample", "all")
    assert (status, "older version" in output) == (0, False)
