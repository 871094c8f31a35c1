"""Renders a chat template as transformers does, and notes which message each part of the output is for.

Templates walk the messages in a loop. The loops are instrumented to report their current message, so one render of
the whole chat gives each message's place. No text is searched for, and no prefix is assumed to be stable.
"""

import datetime
import json
import re
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, Message
from shard_format import UsageError
from shard_format.reasons import Rejection

Span = tuple[int, int]
_TRACER = "tokenmill_tracer"
_OURS = {"messages", "tools", "add_generation_prompt"}  # the variables that no user can set
_REMEDY = "Fix the record, or give another --chat-template"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = {
    LoopContext: {"first", "last", "index", "index0", "length"},
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith"},
    dict: {"get", "items"},
}


def no_span(why: str) -> BadRecord:
    return BadRecord(Rejection.TURN_NOT_LOCATED, why, _REMEDY)


@dataclass(frozen=True)
class Render:
    text: str
    runs: list[list[Span]]  # for each message, the stretches of text that were written while it was current

    def text_of(self, number: int) -> str:
        return "".join([self.text[start:stop] for start, stop in self.runs[number]])

    def text_before_messages(self) -> str:
        """Returns what was written before the first message that has any text of its own."""
        first_start = next((runs[0][0] for runs in self.runs if runs), 0)
        return self.text[:first_start]

    def visible_runs(self, number: int) -> list[Span]:
        """Returns those of a message's runs that are more than white space."""
        return [(start, stop) for start, stop in self.runs[number] if not self.text[start:stop].isspace()]


class Template:
    """`names` are the variables that it reads, and `keys` those that it may look up in a message."""

    def __init__(self, source: str, variables: dict[str, Any], today: datetime.date) -> None:
        self.source = source
        environment = _Sandbox(today)
        environment.filters.update(visit=_Tracer.visit, claim=_Tracer.claim)
        without_generation_tags = _GENERATION_TAG.sub(r"\1with\2", source)  # `with` is a block that does nothing
        try:
            tree = environment.parse(without_generation_tags)
            self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"} - _OURS
            self.keys = {node.attr for node in tree.find_all(nodes.Getattr)}  # and any string, as in `get("name")`
            self.keys |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self._template = environment.from_string(_Instrument().visit(tree).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        self._variables = {**environment.globals, **variables}

    def render(
        self,
        messages: list[Message],
        tools: Any = None,
        variables: dict[str, Any] | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> Render:
        """Renders a chat once, with any variables of its own. Raises `BadRecord` if the template refuses it."""
        tracer = _Tracer()
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt, _TRACER: tracer}
        context = self._template.new_context(self._variables | (variables or {}) | given, shared=True)
        try:
            for chunk in self._template.root_render_func(context):  # one by one: the tracer counts them as they come
                tracer.chunks.append(chunk)
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(Rejection.TEMPLATE_REFUSES, str(error)[:200], _REMEDY) from None
        return Render("".join(tracer.chunks), tracer.runs(messages))


class _Tracer:
    """Collects a render's output, and hears from the template's loops which message is current."""

    def __init__(self) -> None:
        self.chunks: list[str] = []
        self._current: dict[int, Message] = {}  # by loop, outermost first
        self._changes: list[tuple[int, Message | None]] = []  # the chunks written so far, and the new current message

    def visit(self, loop: int, item: Any) -> None:
        """Notes that a loop has moved to this item, or with None, that it has ended."""
        was_on_a_message = self._current.pop(loop, None) is not None
        if type(item) is dict and "role" in item:
            self._current[loop] = item
        elif not was_on_a_message:
            return
        innermost = next(reversed(self._current.values()), None)
        self._changes.append((len(self.chunks), innermost))

    def claim(self, loop: int, item: Any) -> None:
        """Notes that a loop over numbers has taken `messages[i]`."""
        if loop not in self._current:
            self.visit(loop, item)

    def runs(self, messages: list[Message]) -> list[list[Span]]:
        """Returns, for each message, the spans of text that were written while it was current."""
        written = self._spans_by_object()
        runs = [written.pop(id(message), (message, []))[1] for message in messages]
        # Some templates loop over their own copies. Those are matched by order, if every answer has one.
        copies = [spans for copy, spans in written.values() if copy["role"] == ASSISTANT]
        answers = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        if len(copies) == len(answers) and not any(runs[number] for number in answers):
            for number, spans in zip(answers, copies, strict=True):
                runs[number] = spans
        return runs

    def _spans_by_object(self) -> dict[int, tuple[Message, list[Span]]]:
        """Returns each dict that was current for some text, and its spans, by its `id`. Touching spans are joined."""
        offsets = [0, *accumulate(map(len, self.chunks))]
        written: dict[int, tuple[Message, list[Span]]] = {}
        for (first_chunk, message), (next_chunk, _) in pairwise([*self._changes, (len(self.chunks), None)]):
            start, stop = offsets[first_chunk], offsets[next_chunk]
            if message is None or start == stop:
                continue
            _, spans = written.setdefault(id(message), (message, []))
            if spans and spans[-1][1] == start:
                start, _ = spans.pop()
            spans.append((start, stop))
        return written


class _Instrument(NodeTransformer):
    """Adds calls to the tracer to a template's syntax tree."""

    def __init__(self) -> None:
        self._loop_numbers = count()
        self._open_loops: list[int] = []

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        """Reports each item at the top of the loop's body, and the loop's end after it."""
        self._open_loops.append(next(self._loop_numbers))
        self.generic_visit(node)
        loop = self._open_loops.pop()
        node.body.insert(0, _report("visit", loop, node.target))
        return [node, _report("visit", loop, None)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        """Reports the value of `{% set message = messages[i] %}` in a loop."""
        is_lookup = isinstance(node.node, nodes.Getitem) and isinstance(node.node.arg, nodes.Name)
        if is_lookup and self._open_loops:
            return [node, _report("claim", self._open_loops[-1], node.target)]
        return [node]


def _report(event: str, loop: int, target: nodes.Node | None) -> nodes.Node:
    """Returns the statement `tracer | event(loop, target)`. A filter escapes the sandbox's slow check of a call."""
    item = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
    call = nodes.Filter(nodes.Name(_TRACER, "load"), event, [nodes.Const(loop), item], [], None, None)
    return nodes.ExprStmt(call).set_lineno(1)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The environment that templates run in, with the filters and globals that transformers gives."""

    def __init__(self, today: datetime.date) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters.update(tojson=_to_json)
        self.globals.update(raise_exception=_raise, strftime_now=today.strftime, documents=None)
        self.globals.update(dict=_DictMaker(), namespace=_Namespace)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answers the common, harmless lookups at once. The sandbox's checks cost more than the rest of a render."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _DictMaker:
    """Stands for `dict`. With the class itself, a template could change its input by `dict.update(message, ...)`."""

    def __call__(self, /, *arguments: Any, **items: Any) -> dict[Any, Any]:
        return dict(*arguments, **items)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    """Refuses a private name. Jinja and Python call some of those, such as `__html__`, outside the sandbox."""

    def __init__(self, /, *arguments: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
