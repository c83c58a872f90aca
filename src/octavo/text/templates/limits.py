"""Jinja's sandbox, with limits on a rendering's time and on the size of what it builds.

They stop a template that is faulty, or that is given hostile data. One that is written to get past them can, which is
why a request's own template also runs in a limited subprocess.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from time import monotonic, thread_time
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_CHARS = 2**26
_MAX_INTEGER_BITS = 2**14
# An item of a list takes this many times a character's memory.
_ITEM_CHARS = 8


class TemplateLimitError(Exception):
    pass


class _Clock(threading.local):
    """Counts the thread's CPU time, so that load fails no request. That is slow to read, so wall time is read first."""

    def start(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = thread_time() + seconds
        self._next_check = monotonic() + seconds

    def check(self) -> None:
        if monotonic() > self._next_check:
            left = self._deadline - thread_time()
            if left <= 0:
                raise TemplateLimitError(f"it takes more than {self._seconds:g} s (--max-template-seconds)")
            self._next_check = monotonic() + left


clock = _Clock()


def check_size(size: int) -> None:
    if size > MAX_CHARS:
        raise TemplateLimitError(f"it makes more than {MAX_CHARS:,} characters")


def join_bounded(pieces: Iterable[str]) -> str:
    """Stops before a generator of pieces has filled the memory."""
    if isinstance(pieces, list | tuple):
        check_size(sum(map(len, pieces)))
        return "".join(pieces)
    kept, size = [], 0
    for piece in pieces:
        size += len(piece) + _ITEM_CHARS
        if size > MAX_CHARS:
            check_size(size)
        kept.append(piece)
    return "".join(kept)


def _size(value: object) -> int:
    return len(value) if isinstance(value, str) else _ITEM_CHARS * len(value) if isinstance(value, list | tuple) else 0


def _whole(value: object) -> int:
    return value if isinstance(value, int) else 0


def _padded_size(text: object, width: object = 0, *_: object, **__: object) -> int:
    return _whole(width)


def _indented_size(text: object, width: object = 4, *_: object, **__: object) -> int:
    return (str(text).count("\n") + 1) * (_whole(width) or _size(width))


def _expanded_size(text: str, tabsize: object = 8, **_: object) -> int:
    return text.count("\t") * _whole(tabsize)


def _replaced_size(text: object, old: object, new: object, count: int | None = None, **_: object) -> int:
    found = str(text).count(str(old))
    return (found if count is None or count < 0 else min(found, count)) * len(str(new))


def _joined_size(separator: object, items: object, **_: object) -> int:
    items = items if isinstance(items, Sized) and isinstance(items, Iterable) else ()
    return len(items) * _size(separator) + sum(map(_size, items))


# Methods and filters whose result can be far larger than their input, each with a function that predicts its size.
# Those functions ignore unknown keywords, since Jinja adds its own to a call inside a loop.
_STRING_METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded_size),
    "expandtabs": _expanded_size,
    "replace": _replaced_size,
    "join": _joined_size,
}
_FILTERS: dict[str, Callable[..., int]] = {
    "center": _padded_size,
    "indent": _indented_size,
    "replace": _replaced_size,
    "join": lambda items, d="", attribute=None: _joined_size(d, items),
}


def _listed(value: Any) -> Any:
    """A generator's items can be measured only once it has become a list."""
    return list(value) if isinstance(value, Iterator) else value


def _sized_filter(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def checked(*values: Any, **keywords: Any) -> Any:
        if name == "join":
            values = tuple(map(_listed, values))
        # Some filters get Jinja's evaluation context before their value.
        first = int(isinstance(values[0], nodes.EvalContext))
        check_size(_FILTERS[name](*values[first:], **keywords))
        return original(*values, **keywords)

    return checked


# With the context as an argument, Jinja does not run it while compiling.
@jinja2.pass_context
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        clock.check()
        yield item


def _bounded(value: Any) -> Any:
    if (len(value) if type(value) is str else _size(value)) > MAX_CHARS:
        check_size(_size(value))
    return value


class _AddChecks(NodeTransformer):
    """Adds a time check to every loop, and a size check to every sum that is stored, since it could keep doubling."""

    def generic_visit(self, node: nodes.Node, *values: Any, **keywords: Any) -> nodes.Node:
        is_kept = isinstance(node, nodes.Assign | nodes.With | nodes.Call | nodes.For | nodes.Macro)
        keeps = is_kept or (isinstance(node, nodes.Expr | nodes.Helper) and values == (True,))
        node = super().generic_visit(node, keeps)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        return _filtered(node, "_bounded") if keeps and isinstance(node, nodes.Add | nodes.Concat) else node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=node.environment)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    """Call `clock.start` before each rendering."""

    intercepted_binops = frozenset(("*", "**"))
    concat = staticmethod(join_bounded)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        self.filters.update({name: _sized_filter(name, self.filters[name]) for name in _FILTERS})
        self.filters.update(_timed=_timed, _bounded=_bounded)

    def limited_template(self, source: str) -> jinja2.Template:
        return self.from_string(_AddChecks().visit(self.parse(source)))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length() if operator == "*" else (left.bit_length() - 1) * right
            if bits > _MAX_INTEGER_BITS:
                raise TemplateLimitError(f"it makes a number of more than {_MAX_INTEGER_BITS:,} bits")
        else:
            check_size(_size(left) * _whole(right) + _size(right) * _whole(left))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *values: Any, **keywords: Any) -> Any:
        clock.check()
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str) and (size := _STRING_METHODS.get(function.__name__)):
            values = tuple(map(_listed, values))
            check_size(size(owner, *values, **keywords))
        return super().call(context, function, *values, **keywords)
