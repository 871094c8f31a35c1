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
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from beam_jobs.chat.messages import ASSISTANT, Message
from beam_jobs.sources.reading import BadRecord
from shard_format import UsageError

Span = tuple[int, int]
_TRACER = "tokenmill_tracer"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


@dataclass(frozen=True)
class Render:
    text: str
    runs: list[list[Span]]  # for each message, the stretches of text that were written while it was current


class Template:
    def __init__(self, source: str, variables: dict[str, Any], today: datetime.date) -> None:
        self.source = source
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters.update(tojson=_to_json, visit=_Tracer.visit, claim=_Tracer.claim)
        environment.globals.update(raise_exception=_raise, strftime_now=today.strftime, documents=None)
        try:
            tree = _Instrument().visit(environment.parse(_GENERATION_TAG.sub(r"\1with\2", source)))
            self._template = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        self._variables = {**environment.globals, **variables}

    def render(self, messages: list[Message], tools: Any = None, *, add_generation_prompt: bool = False) -> Render:
        tracer = _Tracer()
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt, _TRACER: tracer}
        context = self._template.new_context(self._variables | given, shared=True)
        try:
            for chunk in self._template.root_render_func(context):
                tracer.chunks.append(chunk)
        except Exception as error:  # a template is a program, and may fail in any way
            remedy = "Mend the record, or give another --chat-template"
            raise BadRecord("the chat template refuses the record", str(error)[:200], remedy) from None
        return Render("".join(tracer.chunks), tracer.runs(messages))


class _Tracer:
    def __init__(self) -> None:
        self.chunks: list[str] = []
        self._current: dict[int, Message] = {}  # by loop, outermost first
        self._changes: list[tuple[int, Message | None]] = []

    def visit(self, loop: int, item: Any) -> None:
        """A loop has moved to this item, or has ended."""
        was_current = self._current.pop(loop, None) is not None
        if type(item) is dict and "role" in item:
            self._current[loop] = item
        elif not was_current:
            return
        self._changes.append((len(self.chunks), next(reversed(self._current.values()), None)))

    def claim(self, loop: int, item: Any) -> None:
        """A loop over numbers has taken `messages[i]`."""
        if loop not in self._current:
            self.visit(loop, item)

    def runs(self, messages: list[Message]) -> list[list[Span]]:
        offsets = [0, *accumulate(map(len, self.chunks))]
        found: dict[int, tuple[Message, list[Span]]] = {}
        for (first, owner), (last, _) in pairwise([*self._changes, (len(self.chunks), None)]):
            start, stop = offsets[first], offsets[last]
            if owner is not None and start < stop:
                spans = found.setdefault(id(owner), (owner, []))[1]
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        runs = [found.pop(id(message), (None, []))[1] for message in messages]
        # Some templates loop over their own copies. Those are matched by order, if every answer has one.
        copies = [spans for owner, spans in found.values() if owner["role"] == ASSISTANT]
        answers = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        if len(copies) == len(answers) and not any(runs[number] for number in answers):
            for number, spans in zip(answers, copies, strict=True):
                runs[number] = spans
        return runs


class _Instrument(NodeTransformer):
    def __init__(self) -> None:
        self._numbers, self._loops = count(), list[int]()

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self._loops.append(next(self._numbers))
        self.generic_visit(node)
        loop = self._loops.pop()
        node.body.insert(0, _report("visit", loop, node.target))
        return [node, _report("visit", loop, None)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        is_lookup = isinstance(node.node, nodes.Getitem) and isinstance(node.node.arg, nodes.Name)
        return [node, _report("claim", self._loops[-1], node.target)] if self._loops and is_lookup else [node]


def _report(event: str, loop: int, target: nodes.Node | None) -> nodes.Node:
    item = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
    call = nodes.Filter(nodes.Name(_TRACER, "load"), event, [nodes.Const(loop), item], [], None, None)
    return nodes.ExprStmt(call).set_lineno(1)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's checks cost more than the rest of a render, and these common cases need none."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = {
    LoopContext: {"first", "last", "index", "index0", "length"},
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith"},
    dict: {"get", "items"},
}


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
