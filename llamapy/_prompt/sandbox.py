"""The Jinja environment that transformers gives chat templates, with limits on time and memory."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, modifies_known_mutable
from jinja2.visitor import NodeTransformer

from .._util.errors import TemplateError
from .markers import Markers, cut, is_flagged, length, unflag

MAX_OUTPUT = 2**24  # characters
MAX_STEPS = 5_000_000  # turns of loops, and calls

_CALL_STEPS = 10  # a call takes about this many times as long as a turn
_MAX_INTEGER_BITS = 4096
_SEARCHES = ("startswith", "endswith", "find", "rfind", "index", "count")
_CUTS = ("split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix")

_steps_left: ContextVar[list[int]] = ContextVar("steps_left")
_given_ids: ContextVar[Callable[[], set[int]]] = ContextVar("given_ids")  # few templates need them


def _container_ids(variables: Mapping[str, Any]) -> set[int]:
    found, to_visit = set[int](), list(variables.values())
    while to_visit:
        value = to_visit.pop()
        if isinstance(value, dict | list | tuple) and id(value) not in found:
            found.add(id(value))
            to_visit += value.values() if isinstance(value, dict) else value
    return found


def _spend(steps: int) -> None:
    left = _steps_left.get()
    left[0] -= steps
    if left[0] < 0:
        raise TemplateError(f"the chat template took more than {MAX_STEPS:,} steps")


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


def _check_size(size: int) -> None:
    if size > MAX_OUTPUT:
        raise TemplateError(f"the chat template made more than {MAX_OUTPUT:,} characters")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _raise(message: object) -> NoReturn:
    raise TemplateError(f"the chat template refuses this conversation: {unflag(str(message))}")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON as transformers does.

    Jinja's own escapes HTML and sorts keys, which is not what models were trained on.
    """
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Let a template change the lists and dicts that it made, and none that it was given."""
        changes_given = modifies_known_mutable(obj, attr) and id(obj) in _given_ids.get()()
        return not changes_given and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise TemplateError("the chat template made too large a number")
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    _check_size(len(items) * times)
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _spend(_CALL_STEPS)
        text, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        # A flagged literal must still find the same characters in users' text.
        if isinstance(text, str) and arguments and name is not None:
            if name in _SEARCHES:
                function, arguments = getattr(unflag(text), name), unflag(arguments)
            elif name in _CUTS and not is_flagged(text):
                arguments = (unflag(arguments[0]), *arguments[1:])
        result = super().call(context, function, *arguments, **keywords)
        _bounded(text)  # a list that has been extended
        return _bounded(result)


class _Rewrite(NodeTransformer):
    """Adds the counting of steps, and flags the markers in literals."""

    def __init__(self, markers: Markers | None) -> None:
        self._markers = markers

    def visit(self, node: nodes.Node, *_arguments: Any, **_keywords: Any) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_counted")
        elif isinstance(node, nodes.Concat):
            return _filtered(node, "_bounded")
        elif self._markers is None:
            pass
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = self._markers.flag(node.value)
        elif isinstance(node, nodes.TemplateData):
            node.data = self._markers.flag(node.data)
        elif isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = _filtered(node.expr, "_unflag")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            bounds = (bound or nodes.Const(None) for bound in (node.arg.start, node.arg.stop, node.arg.step))
            return _filtered(node.node, "_cut", *bounds)
        return node


def _filtered(node: Any, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


def _environment() -> _Sandbox:
    # Not optimized: folding constants would run the template's code before any limit applies.
    extensions = (_GenerationTag, jinja2.ext.loopcontrols)
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
    replace = environment.filters["replace"]

    @jinja2.pass_eval_context
    def replace_flagged(context: Any, text: Any, old: Any, *rest: Any, **keywords: Any) -> Any:
        return _bounded(
            replace(context, text, old if is_flagged(str(text)) else unflag(old), *rest, **keywords)
        )

    environment.filters.update(tojson=_tojson, replace=replace_flagged, length=length, count=length)
    environment.filters.update(_counted=_counted, _bounded=_bounded, _unflag=unflag, _cut=cut)
    environment.globals["raise_exception"] = _raise
    return environment


# Takes the variables, the time and the most steps.
Renderer = Callable[[Mapping[str, Any], datetime, int], str]


def compile_template(source: str, markers: Markers | None) -> Renderer:
    """Compile a template, which with `markers` flags its own. That and rendering raise `TemplateError`."""
    environment = _environment()
    try:
        tree = _Rewrite(markers).visit(environment.parse(source))
        assert isinstance(tree, nodes.Template)
        template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
    except Exception as error:
        raise TemplateError(f"the chat template is broken: {error}") from None

    def render(variables: Mapping[str, Any], now: datetime, max_steps: int) -> str:
        parts, size = [], 0
        reset = _steps_left.set([max_steps])
        reset_ids = _given_ids.set(functools.cache(lambda: _container_ids(variables)))
        try:
            for part in template.generate(variables, strftime_now=lambda form: now.strftime(unflag(form))):
                parts.append(part)
                _check_size(size := size + len(part))
        except TemplateError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {unflag(str(error)) or repr(error)}") from None
        finally:
            _steps_left.reset(reset)
            _given_ids.reset(reset_ids)
        return "".join(parts)

    return render
