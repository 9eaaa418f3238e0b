"""transformers' Jinja environment, in which each operation is paid for from a budget.

Jinja's own sandbox keeps a template from Python's internals, but bounds neither time nor memory. Work is counted and
not timed, so a template passes or fails alike on every machine. The unit is about one character of text. Whatever can
cost more than reading its operands is priced before it runs.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from types import MethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes, pass_context
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace

MAX_SOURCE_CHARACTERS = 1_000_000
MAX_CODE_TOKENS = 25_000  # compiling takes up to 7 kB for each; the largest real chat templates have 15,000
MAX_PROMPT_CHARACTERS = 1_000_000

_ITEM = 16  # an item of a list, or a node of the template
_DEEPEST_VALUE = 32
_LIST_ITERATOR: type = type(iter([]))

# Filters, methods and functions whose work grows only as their operands do. Those that they call are priced in turn.
_LINEAR = {
    *("abs", "attr", "capitalize", "casefold", "copy", "count", "cycle", "d", "default", "dict", "e", "endswith"),
    *("escape", "find", "first", "float", "get", "index", "int", "items", "keys", "last", "length", "lower", "map"),
    *("namespace", "partition", "raise_exception", "range", "reject", "rejectattr", "removeprefix", "removesuffix"),
    *("safe", "select", "selectattr", "split", "splitlines", "startswith", "string", "truncate", "upper", "values"),
    *("changed", "next", "test"),
}
_SCANNING = {"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"}
_QUADRATIC = {"decode", "encode", "fromkeys", "round", "striptags", "sum", "unescape", "unique", "urlize", "wordwrap"}
_BUDGET = 32_000_000  # for one prompt
_TOTAL_BUDGET = 8 * _BUDGET  # for all prompts of a template
_LARGEST_VALUE = 2_000_000
# What each character of a user's conversation adds to those limits.
_COPIES = 8  # to the largest value and the longest prompt
_BUDGET_BY_CHARACTER = 128
_BUDGET_BY_MESSAGE = 8  # for each message, since templates look at all messages again for each one
_CALL = 8 * _ITEM
_LONG_BRANCH = 64 * _ITEM
# Jinja's compiler writes out every variable in scope for each of these.
_COPYING_THE_SCOPE = (nodes.Block, nodes.Include, nodes.Import, nodes.FromImport)
_REPEATABLE = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)


class LimitError(Exception):
    """The template wants more time or memory than any sane one does."""


class Sandbox(ImmutableSandboxedEnvironment):
    """The environment of one template."""

    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self, source: str) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Syntax],
            undefined=_Undefined,
            optimized=False,
            finalize=pass_context(lambda context, value: self._read(value)),
        )
        self._spent = 0
        self._limit = _BUDGET
        self._largest = _LARGEST_VALUE
        # Nothing is random, so that the same template always gives the same text.
        self.globals |= {"raise_exception": raise_exception, "dict": _Dict(), "lipsum": lambda *_, **__: "Lorem ipsum"}
        filters: dict[str, Any] = {**self.filters, "tojson": _tojson, "random": self.filters["first"]}
        self.filters = {name: self._priced(name, function) for name, function in filters.items()}
        self.filters |= {"_read": self._read, "_spend": self.spend, "length": self._length}
        tests: dict[str, Any] = self.tests
        self.tests = {name: self._priced("test", function) for name, function in tests.items()}
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise LimitError(f"it is longer than {MAX_SOURCE_CHARACTERS:,} characters")
        tree = self.parse(source)
        self._names: set[str] = set()
        self._branches = 0
        self._meter(tree)
        self.spend(len(self._names) * self._branches * 4)  # the compiler copies the table of names for each branch
        self._template = self.from_string(tree)

    def run(self, variables: Mapping[str, Any]) -> str:
        self._limit = min(self._spent + _BUDGET, _TOTAL_BUDGET)
        return self._render(variables, 0)

    def run_conversation(self, variables: Mapping[str, Any]) -> str:
        """Render with a fresh budget that grows with the input: a user may have any number of long conversations."""
        size = size_of(variables)
        self._spent = 0
        self._limit = _BUDGET + size * (_BUDGET_BY_CHARACTER + _BUDGET_BY_MESSAGE * len(variables["messages"]))
        return self._render(variables, _COPIES * size)

    def _render(self, variables: Mapping[str, Any], more_room: int) -> str:
        self._largest = _LARGEST_VALUE + more_room
        longest = MAX_PROMPT_CHARACTERS + more_room
        prompt = self._template.render(variables)
        if len(prompt) > longest:
            raise LimitError(f"its output is longer than {longest:,} characters")
        return prompt

    def size_of(self, value: object) -> int:
        return size_of(value, self._largest)

    def spend(self, cost: int) -> bool:
        """Charge the budget. It returns true, so that it can stand in a loop's condition."""
        self._spent = min(self._spent + abs(int(cost)), self._limit + 1)
        if self._spent > self._limit:
            raise LimitError("it takes too much time or memory")
        return True

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.spend(_operator_cost(operator, self._read(left), self._read(right)))
        return self._read(super().call_binop(context, operator, left, right))

    def getitem(self, obj: Any, argument: Any) -> Any:
        self.spend(4 * _ITEM)  # filters come here once for each item and attribute
        return super().getitem(obj, self._read(argument))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}  # Jinja's own
        self.spend(_CALL + self.size_of([args, named]))
        if not isinstance(function, Macro | LoopContext | Undefined):  # the first two pay as they go
            self._pay_for_method(function, args, named)
        return self._read(super().call(context, function, *args, **kwargs))

    def _pay_for_method(self, function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        wrapped = getattr(function, "__wrapped__", None)
        method = wrapped if hasattr(wrapped, "__self__") else function  # Jinja wraps `format`
        name = getattr(method, "__name__", "dict").lower()
        owner = self._read(getattr(method, "__self__", None))
        if isinstance(owner, str) and name in ("format", "format_map"):
            _PayingFormatter(self).vformat(str(owner), args, args[0] if args and name == "format_map" else named)
        elif name in ("join", "fromkeys"):  # they work on their argument, as the filter does
            self.spend(_call_cost(name, [*args, owner]))
        elif owner is not None:
            self.spend(_call_cost(name, [owner, *args, *named.values()]))

    def _read(self, value: Any) -> Any:
        """Charge for the size of a value, and return it."""
        self.spend(self.size_of(value))
        return value

    def _length(self, value: Any) -> int:
        """The `length` filter at a flat price: templates ask for the length of all messages at each one."""
        self.spend(_CALL)
        return len(value)

    def _priced(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        start = int(hasattr(function, "jinja_pass_arg"))  # some take Jinja's state first

        @wraps(function)
        def priced(*args: Any, **kwargs: Any) -> Any:
            operands = [*args[start:], *kwargs.values()]
            self.spend(_CALL + self.size_of([operands, list(kwargs)]))
            self.spend(_call_cost(name, operands))
            result = function(*args, **kwargs)
            if isinstance(result, Iterator) and not isinstance(result, LoopContext):
                result = iter([self._read(item) for item in result])  # a generator's size could not be known
            return self._read(result)

        return priced

    def _meter(self, node: nodes.Node) -> int:
        """Make the code under `node` pay for what no hook above sees. Return the cost that its parent has to pay."""
        if isinstance(node, _COPYING_THE_SCOPE):
            self.spend(_BUDGET // 16)
        if isinstance(node, nodes.Name):
            self._names.add(node.name)
        self._branches += isinstance(node, nodes.If | nodes.CondExpr)
        costs = {id(child): self._meter(child) for child in node.iter_child_nodes()}
        cost = _ITEM + sum(costs.values())
        if isinstance(node, nodes.TemplateData):
            return cost + len(node.data)
        if isinstance(node, nodes.Const):
            return self.size_of(node.value)
        if isinstance(node, _REPEATABLE):
            node.body.insert(0, nodes.ExprStmt(_payment(cost), lineno=node.lineno))
        if isinstance(node, nodes.If) and (branch := sum(costs[id(each)] for each in node.body)) > _LONG_BRANCH:
            node.body.insert(0, nodes.ExprStmt(_payment(branch), lineno=node.lineno))
            return cost - branch
        _read_operands(node)
        if isinstance(node, nodes.For) and node.test:
            node.test = nodes.And(_payment(costs[id(node.test)]), node.test, lineno=node.lineno)
        return cost


def _read_operands(node: nodes.Node) -> None:
    """Charge for the operands of those operations that Jinja compiles to plain Python, past every hook."""
    if isinstance(node, nodes.Concat):
        node.nodes = list(map(_reading, node.nodes))
    elif isinstance(node, nodes.Compare | nodes.Operand):
        node.expr = _reading(node.expr)
    elif isinstance(node, nodes.Pair):
        node.key = _reading(node.key)
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
        node.node = _reading(node.node)
    elif isinstance(node, nodes.For):
        node.iter = _reading(node.iter)


def _reading(value: nodes.Node) -> nodes.Expr:
    if isinstance(value, nodes.Const | nodes.Filter | nodes.Call):  # these are paid for
        return value
    return nodes.Filter(value, "_read", [], [], None, None, lineno=value.lineno)


def _payment(cost: int) -> nodes.Expr:
    return nodes.Filter(nodes.Const(cost), "_spend", [], [], None, None, lineno=1)


class _Syntax(Extension):
    """`{% generation %}`, which only marks spans for training, and a limit on the code to compile."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        for count, token in enumerate(stream):
            if count == MAX_CODE_TOKENS:
                raise LimitError(f"it has more than {MAX_CODE_TOKENS:,} words and signs of code")
            yield token


class _PayingFormatter(SandboxedFormatter):
    """Pays for each field of `str.format`, whose width may come from another field."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self._sandbox = sandbox

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[Any, str]:
        value, key = super().get_field(field_name, args, kwargs)
        self._sandbox.spend(_CALL + self._sandbox.size_of(value))
        return value, key

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._sandbox.spend(_widths_in(format_spec))
        return super().format_field(value, format_spec)


class _Undefined(Undefined):
    """A special token that GGUF has no key for, such as `image_token`, can still be added to a text."""

    def __add__(self, other: Any) -> Any:
        if isinstance(other, str) and str(self._undefined_name).endswith("_token"):
            return other
        return self._fail_with_undefined_error()

    __radd__ = __add__


class _Dict:
    """`dict`, without the methods that would change one that is passed to them."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def size_of(value: object, largest: float = math.inf) -> int:
    """About the length of a value when it is printed. A part counts as often as it occurs.

    What a template has built is first measured against a `largest`, since it may have any number of parts.
    """
    size, pending = 0, [(value, 0)]
    while pending:
        each, depth = pending.pop()
        size += _ITEM
        if isinstance(each, str | bytes):
            size += len(each)
        elif isinstance(each, int):
            size += each.bit_length() ** 2 // 64  # as the time to divide or print it grows
        elif isinstance(each, range):
            size += len(each) * max(_ITEM, size_of(max(abs(each.start), abs(each.stop))) - _ITEM)
        else:
            pending += ((part, depth + 1) for part in _parts(each))
        if size + _ITEM * len(pending) > largest or depth > _DEEPEST_VALUE:
            raise LimitError("it builds a value that is too large")
    return size


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, LoopContext):
        return [range(value.length)]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, _LIST_ITERATOR):
        return list(copy.copy(value))  # type: ignore[call-overload,no-any-return]
    return value if isinstance(value, Collection) else ()


def _operator_cost(operator: str, left: Any, right: Any) -> int:
    """The price of arithmetic, beyond reading its operands."""
    if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
        return (left.bit_length() * max(right, 0)) ** 2 // 64
    if operator == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and isinstance(times, int):
                return (size_of(repeated) - _ITEM) * max(times, 0)
    if operator == "%" and isinstance(left, str | bytes):
        return _printf_cost(str(left), right if isinstance(right, tuple) else (right,))
    return 0


def _call_cost(name: str, operands: Sequence[Any]) -> int:
    """The price of a filter or a method, beyond reading its operands. The first of those is what it works on."""
    if name in _LINEAR or not operands:
        return 0
    subject, *arguments = operands
    size, others = size_of(subject), [size_of(each) - _ITEM for each in arguments]
    if name == "format":
        return _printf_cost(str(subject), arguments)
    if name == "join":
        items = len(subject) if isinstance(subject, Collection) else size // _ITEM
        return items * (_ITEM + sum(others))
    if name == "replace" and isinstance(subject, str) and len(arguments) == 2:
        texts = list(map(str, arguments))  # in either order, since a filter takes them by name too
        return max(subject.count(old) * len(new) for old, new in (texts, texts[::-1]))
    if name in _SCANNING:
        return size * sum(others)
    # Any argument may be a width or a text that is repeated for each part of the subject.
    growth = sum(others) + _numbers(arguments)
    return (size + growth) ** 2 if name in _QUADRATIC else size * (2 * _ITEM + growth)


def _widths_in(specification: str) -> int:
    """The most that the numbers in a format's specification can pad a value to."""
    return sum(map(int, re.findall(r"\d+", specification)))


def _printf_cost(format_: str, arguments: Sequence[object]) -> int:
    specifications = " ".join(re.findall(r"[%)][-+ #.*\d]*", format_))
    starred = _numbers(arguments) if "*" in specifications else 0
    return format_.count("%") * size_of(arguments) + _widths_in(specifications) + starred


def _numbers(values: Iterable[object]) -> int:
    return sum(abs(value) for value in values if isinstance(value, int))
