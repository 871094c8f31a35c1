"""Runs real chat templates against oracles.

`python -m tests.chat.conformance` prints the table in template_results.md, and one for templates from elsewhere.
Given a folder, it runs `FOLDER/*/*.jinja` alone.

Tokens are compared with transformers. Masks are checked three ways, none of which shares code with tokenmill:
each word of a chat says whose it is; the generation prompt shows where an answer starts; and, where it renders
alike, TRL's twin of the template marks the trained text with `{% generation %}` tags. Some twins also train white
space or EOS after the terminator, or a part of the generation prompt, which tokenmill does not.
"""

import datetime
import json
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import transformers
from transformers.utils import chat_template_utils
from transformers.utils.chat_template_utils import _compile_jinja_template

from beam_jobs import Recipe
from beam_jobs.dry_run.preview import Preview
from beam_jobs.settings.choices import Engine
from shard_format import UsageError
from shard_format.tables.inputs import Piece
from shard_format.tally import Group
from tests import fixtures
from tests.fixtures import TEMPLATES, TOKENIZERS

TODAY = datetime.datetime(2026, 3, 4)
_MARKER = re.compile(
    r"<[|｜][^<>\s'\"]+?[|｜]>|<\|\w+>|<\w+\|>|\[/?(?:INST|[A-Z]+_[A-Z_]+|THINK|ARGS|gMASK)\]|</?s>|<sop>"
    r"|<(?:start|end)_of_\w+>|</?(?:user|assistant|system)>|<(?:SPECIAL_|extra_id_)\d+>"
)
_SPEAKER = re.compile("assistant|model", re.IGNORECASE)
_ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "The place."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "THEIRStool", "parameters": _PARAMETERS}}]


def _turn(role, content, **more):
    return {"role": role, "content": content, **more}


def _call(number):
    function = {"name": "weather", "arguments": {"city": f"OURScity{number}"}}
    return _turn("assistant", "", tool_calls=[{"id": f"abcdefgh{number}", "type": "function", "function": function}])


def _result(number):
    return _turn("tool", f"THEIRSresult{number}", tool_call_id=f"abcdefgh{number}", name="weather")


_ASK, _ANSWER = (
    [_turn("user", f"THEIRSask{n} now?") for n in range(3)],
    [_turn("assistant", f"OURSsay{n} it.") for n in range(3)],
)
_THOUGHT = [_ANSWER[n] | {"reasoning_content": f"OURSthink{n}"} for n in range(2)]
CHATS = {
    "single": {"messages": [_ASK[0], _ANSWER[0]]},
    "multi": {
        "messages": [_turn("system", "THEIRSrule"), _ASK[0], _ANSWER[0], _ASK[1], _ANSWER[1], _ASK[2], _ANSWER[2]]
    },
    "reasoning": {"messages": [_ASK[0], _THOUGHT[0], _ASK[1], _THOUGHT[1]]},
    "tools": {"messages": [_ASK[0], _call(0), _result(0), _ANSWER[0]], "tools": TOOLS},
    "two calls": {"messages": [_ASK[0], _call(0), _result(0), _ANSWER[0], _ASK[1], _call(1)], "tools": TOOLS},
}


def other_templates(folder=fixtures.DATA / "templates"):
    """Those that are not TRL's, by `source/name`."""
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(folder.glob("*/*.jinja"))}


def template_names():
    return sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))


@cache
def _real(family):
    """The model's own tokenizer, as transformers loads it."""
    folder = Path(tempfile.mkdtemp())
    if family == "qwen3":
        return TOKENIZERS / "qwen3-tokenizer"
    if family == "smollm2":
        return fixtures.SMOLLM
    from transformers.convert_slow_tokenizer import TikTokenConverter

    names = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 8: "eom_id", 9: "eot_id"}
    specials = [f"<|{names.get(n, f'reserved_special_token_{n}')}|>" for n in range(10)] + ["<|python_tag|>"]
    model = TikTokenConverter(str(TOKENIZERS / "tokenizer_llama3.tiktoken")).converted()
    model.add_special_tokens(specials)
    named = {"bos_token": specials[0], "eos_token": specials[9]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=model, **named).save_pretrained(folder)
    return folder


REAL = {"qwen3": "qwen3", "qwen2_5": "qwen3", "smollm2": "smollm2", "llama3": "llama3", "llama3_2": "llama3"}


def _tokenizer_for(name, source, folder):
    """Where the real tokenizer cannot be had, a small one that has the template's markers as special tokens."""
    if name in REAL:
        return _real(REAL[name])
    specials = sorted(set(_MARKER.findall(source)))
    return fixtures.small_tokenizer(folder, specials, [tag for tag in _ORDINARY if tag in source], template=None)


def _forms(record):
    """The ways in which a user might spell the chat for transformers."""
    for as_text, content, parts, reasoning in product((False, True), ("", None), (False, True), (False, True)):
        messages = deepcopy(record["messages"])
        for message in messages:
            for call in message.get("tool_calls", ()):
                message["content"] = content
                if as_text:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if parts and message["content"]:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if reasoning and "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]
            elif reasoning and message["role"] == "assistant":
                message["reasoning_content"] = ""
        yield messages


def _inline_forms(record):
    inline = "<think>\n{reasoning_content}\n</think>\n\n{content}"  # where a template has no place for reasoning
    for parts in (False, True):
        texts = [inline.format(**each) if "reasoning_content" in each else None for each in record["messages"]]
        if any(texts):
            contents = (text or each["content"] for text, each in zip(texts, record["messages"], strict=True))
            contents = ([{"type": "text", "text": text}] if parts else text for text in contents)
            yield [_turn(each["role"], content) for each, content in zip(record["messages"], contents, strict=True)]


def _matching_form(oracle, source, record, ids):
    for messages in (*_forms(record), *_inline_forms(record)):
        with suppress(Exception):
            if oracle.apply_chat_template(messages, record.get("tools"), chat_template=source)["input_ids"] == ids:
                return messages
    for messages in _forms(record):  # apply_chat_template removes a content of None, which DeepSeek R1 asks for
        with suppress(Exception):
            text = _compile_jinja_template(source).render(messages=messages, **oracle.special_tokens_map)
            if oracle.encode(text, add_special_tokens=False) == ids:
                return None
    raise AssertionError(f"no render by transformers has these tokens: {oracle.decode(ids)!r}")


def _words(text):
    return re.findall(r"(?:OURS|THEIRS)(?:rule|tool|[a-z]+\d)", text)


def _squeezed(text):
    return "".join(text.split())


def _check_each_start(oracle, source, record, messages, shown, earlier):
    """Each answer is trained from where the generation prompt for it ends, as far as the two agree."""
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for number, found in zip(answers[earlier:], re.finditer("«(.*?)»", shown, re.DOTALL), strict=True):
        last_word = re.search(r"THEIRS\w+", json.dumps(messages[number - 1]))[0]
        prompt = oracle.apply_chat_template(
            messages[:number], record.get("tools"), chat_template=source, tokenize=False, add_generation_prompt=True
        )
        if last_word not in prompt or last_word not in shown[: found.start()]:
            continue
        prompted = prompt.rpartition(last_word)[2]
        untrained = shown[: found.start()].rpartition(last_word)[2]
        opener = re.split("OURS|weather", found[1])[0]
        assert not re.search(r"(?i)(?<![/a-z])assistant(?!.?end)", opener), shown
        agreed = os.path.commonprefix([_squeezed(prompted), _squeezed(untrained + opener)])  # noqa: RUF071
        assert re.fullmatch(r"[<\[|｜/]*|[<\[][^>\]]*", agreed[len(_squeezed(untrained)) :]), (shown, prompted)
        if (untrained + opener).startswith(prompted):
            unprompted = untrained.removeprefix(prompted.rstrip())
            is_a_header = _SPEAKER.search(unprompted) and not _SPEAKER.search(prompted)
            assert not unprompted.strip() or is_a_header or "add_generation_prompt" not in source, (shown, prompted)
            assert "\n" not in prompted[len(untrained) :] or "\n" in opener[len(prompted) - len(untrained) :], shown


def _check_refusal(oracle, source, record, why):
    """A refusal that blames the template must be borne out by transformers."""
    renders = []
    for messages in _forms(record):
        with suppress(Exception):
            renders.append(
                oracle.apply_chat_template(messages, record.get("tools"), chat_template=source, tokenize=False)
            )
    words = re.findall(
        r"OURS(?:city|say|think)\d|THEIRS\w+" if "shown" in why or "reasoning" in why else r"OURS(?:city|say)\d",
        json.dumps(record),
    )
    whole = [text for text in renders if all(word in text for word in words) and "'OURScity" not in text]
    assert not whole or not is_the_templates_own(why), (why, whole[0])


def is_the_templates_own(refusal):
    return any(
        words in refusal for words in ("template refuses the record", "template left out", "template leaves out")
    )


def _check_mask(oracle, path, record, messages, ids, mask, earlier):
    """Returns whether TRL's twin could be compared. The `earlier` answers are trained in another segment."""
    source, tools = path.read_text(), record.get("tools")
    shown = fixtures.marked(ids, mask, oracle.decode)
    trained = re.findall("«(.*?)»", shown, re.DOTALL)
    assert "THEIRS" not in "".join(trained), shown
    assert len(trained) + earlier == sum(message["role"] == "assistant" for message in record["messages"]), shown
    assert all(span == span.rstrip() for span in trained), shown

    if messages is None:
        return False

    _check_each_start(oracle, source, record, messages, shown, earlier)
    twin = path.with_stem(f"{path.stem}_training")
    if not twin.exists():
        return False
    theirs = oracle.apply_chat_template(
        messages, tools, chat_template=twin.read_text(), return_assistant_tokens_mask=True
    )
    if theirs["input_ids"][: len(ids)] != ids:
        return False
    twin_shown = fixtures.marked(ids, theirs["assistant_masks"][: len(ids)], oracle.decode)
    if "OURS" in re.sub("«.*?»", "", twin_shown, flags=re.DOTALL):  # Laguna's twin does not train reasoning
        return False
    expected = [span.strip() for span in re.findall("«(.*?)»", twin_shown, re.DOTALL)][earlier:]
    prompt = oracle.apply_chat_template(
        messages[:-1], tools, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert len(expected) == len(trained), (shown, twin_shown)
    for ours, span in zip(map(str.strip, trained), expected, strict=True):
        # A twin may also train what a model never writes: a part of the generation prompt, or EOS after a terminator.
        span = span if ours.endswith(oracle.eos_token) else span.removesuffix(oracle.eos_token).rstrip()
        assert span.endswith(ours) and span.removesuffix(ours).strip() in prompt[-80:], (shown, twin_shown)
    return True


@mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: TODAY))
def check(path):
    """For each kind of chat: `exact`, `exact, twin`, or why it is refused. Raises if any is silently wrong."""
    source = path.read_text()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = _tokenizer_for(path.stem if path.parent == TEMPLATES else "", source, folder)
        oracle = transformers.AutoTokenizer.from_pretrained(tokenizer)
        settings = {"task": "sft", "max_target_length": 1 << 14, "template_date": TODAY.date()}
        recipe = Recipe(output="unused", tokenizer=tokenizer, chat_template=path, **settings)
        try:
            preview = Preview(recipe, files=[], engine=Engine.AUTO)
        except UsageError as error:
            for record in CHATS.values():
                _check_refusal(oracle, source, record, str(error))
            return dict.fromkeys(CHATS, f"refused: {error}")
    outcomes = {}
    for kind, record in CHATS.items():
        found = preview.record(Piece(kind, "", 0, ""), 0, record)
        if not found.segments:
            reasons = [reject.cause for reject in found.rejects] + list(found.tally.group(Group.DROPPED))
            outcomes[kind] = f"refused: {reasons[0]}"
            _check_refusal(oracle, source, record, reasons[0])
            continue
        trained, have_twins = [], []
        for segment in sorted(found.segments, key=lambda each: _words(oracle.decode(each.tokens.tolist()))[-1][-1]):
            ids, mask = segment.tokens.tolist(), segment.trained.tolist()
            words = _words(oracle.decode(ids))
            end = max(at for at, each in enumerate(record["messages"]) if words[-1] in json.dumps(each)) + 1
            part = record | {"messages": record["messages"][:end]}
            assert {word for word in _words(json.dumps(part)) if "think" not in word} <= set(words), (kind, words)
            earlier = sum("think" not in word for word in trained)
            have_twins.append(
                _check_mask(oracle, path, part, _matching_form(oracle, source, part, ids), ids, mask, earlier)
            )
            trained += _words("".join(re.findall("«(.*?)»", fixtures.marked(ids, mask, oracle.decode), re.DOTALL)))
        assert sorted(trained) == sorted(word for word in _words(json.dumps(record)) if "OURS" in word), (kind, trained)
        outcomes[kind] = "exact, twin" if all(have_twins) else "exact"
    return outcomes


def refusals(outcomes):
    """A template's cell in the table: the chats that it refuses, and why."""
    kinds_by_reason = defaultdict(list)
    for kind, outcome in outcomes.items():
        if outcome.startswith("refused"):
            kinds_by_reason[outcome.removeprefix("refused: ")].append(kind)
    return "; ".join(f"{', '.join(kinds)}: {why}" for why, kinds in kinds_by_reason.items()) or "none"


def our_refusals(outcomes):
    """The same, for only the chats that transformers renders whole."""
    return refusals({kind: outcome for kind, outcome in outcomes.items() if not is_the_templates_own(outcome)})


def _table(paths, cell):
    groups, totals = defaultdict(list), Counter()
    for name, path in paths.items():
        try:
            outcomes = check(path)
        except AssertionError as error:
            print(f"WRONG: {name}: {error}")
            continue
        totals.update(outcome.partition(":")[0] for outcome in outcomes.values())
        groups[cell(outcomes)].append(name)
    print("| Templates | Refused chats, and why |\n|---|---|")
    for why, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        print(f"| {', '.join(names)} | {why} |")
    print(f"\n{len(paths)} templates: {dict(totals)}\n")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        _table({name: TEMPLATES / f"{name}.jinja" for name in template_names()}, refusals)
    _table(other_templates(*map(Path, sys.argv[1:])), our_refusals)
