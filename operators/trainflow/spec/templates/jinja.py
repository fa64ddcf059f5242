"""Jinja limited to values, `if` and `for`. A template cannot run for long, use much memory or call Python code."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from trainflow.errors import suggest
from trainflow.spec.keys.dotted import nested, under
from trainflow.spec.keys.fields import as_text
from trainflow.spec.templates import hydra

MAX_LENGTH = 16 << 20
MAX_STEPS = 500_000

Names = Mapping[str, "Names | None"]
"""The names that a template may use: each maps to its own attributes, or to None if they are not checked."""

_OWN_FILTERS: dict[str, Callable[..., Any]] = {"overrides": hydra.overrides, "tojson": lambda value: json.dumps(value)}
_FILTERS = (
    "abs default first float format int join last length list lower max min overrides replace round sort string tojson "
    "trim upper"
)
_STATEMENTS = (nodes.Output, nodes.If, nodes.For)
_steps: ContextVar[Iterator[int]] = ContextVar("steps")


class TemplateError(ValueError):
    pass


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def check(text: str, names: Names) -> None:
    """Refuse bad syntax and unknown names, even in a branch that this run would not take."""
    for reference in references(text):
        known: Names | None = names
        for depth, name in enumerate(reference):
            if known is None:
                break
            if name not in known:
                unfilled = "fill in the placeholder, or " if depth == 0 and name.isupper() else ""
                shown = ".".join(reference[: depth + 1])
                raise TemplateError(f"unknown name '{shown}'; {unfilled}{suggest(name, known)}")
            known = known[name]


def takes_apart(text: str, name: str) -> bool:
    """Whether the template does more with a name's value than write it, or test whether it is empty."""

    def looks_inside(node: nodes.Node) -> bool:
        if isinstance(node, nodes.Compare):
            return any(each.op not in ("eq", "ne") or each.expr != nodes.Const("") for each in node.ops)
        return not (isinstance(node, nodes.Filter) and node.name in ("default", "string"))

    tree = _parse(text) if is_template(text) and name in text else nodes.Template([])
    inner = [*tree.find_all((nodes.Filter, nodes.Getitem, nodes.Getattr, nodes.Compare, nodes.Mod, nodes.Test))]
    inner += [nodes.Tuple([loop.iter], "load") for loop in tree.find_all(nodes.For)]
    return any(each.name == name for node in filter(looks_inside, inner) for each in node.find_all(nodes.Name))


def pieces(text: str, context: Mapping[str, Any]) -> list[Any]:
    """The template's own text (at even indexes) and the values of its placeholders (at odd ones)."""
    if not is_template(text):
        return [text]
    values: list[Any] = []
    length = 0

    def keep(value: Any) -> str:
        nonlocal length
        length += len(str(value))
        _limit(length)
        values.append(value)
        return "\0"

    _steps.set(iter(range(MAX_STEPS)))
    output = []
    try:
        for chunk in _compile(text).generate({**context, "_keep": keep}):
            length += len(chunk)
            _limit(length)
            output.append(chunk)
    except TemplateError:
        raise
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError, LookupError) as error:
        raise TemplateError(f"the template cannot be rendered: {error}") from None
    first, *rest = "".join(output).split("\0")
    return [first, *(piece for pair in zip(values, rest, strict=True) for piece in pair)]


def render(text: str, context: Mapping[str, Any]) -> str:
    return "".join(" ".join(words(piece)) for piece in pieces(text, context))


def evaluate(text: str, context: Mapping[str, Any]) -> Any:
    """Like `render`, but a lone placeholder keeps its type."""
    found = pieces(text, context)
    if len(found) == 3 and found[0] == found[2] == "" and isinstance(found[1], bool | int | float | list):
        return found[1]
    return "".join(" ".join(words(piece)) for piece in found)


def words(value: Any) -> list[str]:
    return [as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _limit(length: float) -> None:
    if length > MAX_LENGTH:
        raise TemplateError(f"the template expands to more than {MAX_LENGTH >> 20} MiB; build long text in the program")


def _sized(value: Any) -> Any:
    _limit(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _stepped(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if next(_steps.get(), None) is None:
            raise TemplateError(f"the template loops more than {MAX_STEPS:,} times; do that work in the program")
        yield item


def _check_widths(pattern: Any) -> None:
    if isinstance(pattern, str) and re.search(r"%[^a-zA-Z%]*(\d{4}|\*)", re.sub(r"\([^)]*\)", "", pattern)):
        raise TemplateError("a format's width must be a number below 1000")


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses a filter's call before it could build something huge."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        subject, *others = (*args[hasattr(function, "jinja_pass_arg") :], *kwargs.values())
        if name == "format":
            _check_widths(subject)
        elif name == "round" and others and isinstance(others[0], int):
            _limit(abs(others[0]) * 100_000)
        elif name in ("join", "replace"):
            count = len(subject) if name == "join" else str(subject).count(str(others[0]))
            _limit(count * max((len(str(other)) for other in others), default=0))
        return _sized(function(*args, **kwargs))

    return call


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%", "+"))

    def __init__(self) -> None:
        # Jinja's comments are off: `${#x}` is shell.
        super().__init__(undefined=jinja2.StrictUndefined, comment_start_string="\0#", keep_trailing_newline=True)
        self.filters = {name: _bounded(name, (self.filters | _OWN_FILTERS)[name]) for name in _FILTERS.split()}
        self.filters.update(_sized=_sized, _stepped=_stepped, _dotted=self._dotted)
        self.globals = {"range": self.globals["range"]}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A param may be called `items` or `values`.
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)

    def _dotted(self, params: Any, *names: str) -> Any:
        """params.a.b is the param a.b, or else the group of that name, or else b inside the param a."""
        name = ".".join(names)
        if isinstance(params, dict) and (name in params or under(params, name)):
            found = params[name] if name in params else nested(under(params, name))
        else:
            found = self.getattr(self._dotted(params, *names[:-1]) if names[1:] else params, names[-1])
        return hydra.Group(found) if isinstance(found, dict) else found

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_widths(left)
        elif operator != "+":
            for operand in (left, right):
                if not isinstance(operand, int | float) or abs(operand) > 1e18:
                    raise TemplateError(f"'{operator}' takes numbers below 1e18")
            if operator == "**" and abs(right) > 64:
                raise TemplateError("an exponent must be at most 64")
        return _sized(super().call_binop(context, operator, left, right))


class _Instrument(NodeTransformer):
    """Rewrites a template so that each placeholder's value is captured, and loops and concatenations are limited."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        for index, child in enumerate(node.nodes):
            if not isinstance(child, nodes.TemplateData):
                node.nodes[index] = nodes.Call(nodes.Name("_keep", "load"), [child], [], None, None)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        is_name = isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str)
        return self.visit_Getattr(node) if is_name else self.generic_visit(node)

    def visit_Getattr(self, node: nodes.Getattr | nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        inner, name = node.node, nodes.Const(node.attr) if isinstance(node, nodes.Getattr) else node.arg
        if isinstance(inner, nodes.Name) and inner.name == "params":
            return nodes.Filter(inner, "_dotted", [name], [], None, None)
        if isinstance(inner, nodes.Filter) and inner.name == "_dotted":
            return nodes.Filter(inner.node, "_dotted", [*inner.args, name], [], None, None)
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_stepped", [], [], None, None)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [nodes.Filter(child, "string", [], [], None, None) for child in node.nodes]
        return functools.reduce(nodes.Add, node.nodes)


_SANDBOX = _Sandbox()


def _parse(text: str) -> nodes.Template:
    try:
        tree = _SANDBOX.parse(text)
        found = list(tree.find_all(nodes.Node))
    except jinja2.TemplateSyntaxError as error:
        cure = "fill it in, or keep it as text with {% raw %}...{% endraw %}"
        raise TemplateError(f"not a valid template ({error.message}); {cure}") from None
    except (RecursionError, ValueError):
        raise TemplateError("the template is too deeply nested; simplify it") from None
    for node in found:
        if (isinstance(node, nodes.Stmt) and not isinstance(node, _STATEMENTS)) or getattr(node, "recursive", False):
            raise TemplateError("a template may hold only placeholders, {% if %} and {% for %}")
        if isinstance(node, nodes.Call) and not (isinstance(node.node, nodes.Name) and node.node.name == "range"):
            raise TemplateError("a template may call only range(); use a filter, as in {{ name | upper }}")
        if isinstance(node, nodes.Filter) and node.name not in _FILTERS.split():
            raise TemplateError(f"unknown filter '{node.name}'; {suggest(node.name, _FILTERS.split())}")
    return tree


@functools.lru_cache(maxsize=1024)
def _compile(text: str) -> jinja2.Template:
    try:
        tree = _Instrument().visit(_parse(text)).set_lineno(1).set_environment(_SANDBOX)
        return _SANDBOX.from_string(tree)
    except (RecursionError, SyntaxError):
        raise TemplateError("the template is too deeply nested; simplify it") from None


@functools.lru_cache(maxsize=1024)
def references(text: str) -> list[tuple[str, ...]]:
    """Each name that a template uses, with its attributes, such as ("data", "corpus")."""
    tree = _parse(text)
    local = {"loop", "range", *(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")}

    def chain(node: nodes.Node) -> tuple[str, ...]:
        if isinstance(node, nodes.Name) and node.name not in local:
            return (node.name,)
        if isinstance(node, nodes.Getattr):
            base, key = chain(node.node), node.attr
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
            base, key = chain(node.node), node.arg.value
        else:
            return ()
        return (*base, key) if base and isinstance(key, str) else ()

    return list(filter(None, map(chain, tree.find_all((nodes.Name, nodes.Getattr, nodes.Getitem)))))
