"""Runs a Jinja template with the functions that Transformers gives it. It imports little, as subprocesses load it."""

from __future__ import annotations

import gc
import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from octavo.text.templates.limits import LimitedEnvironment, TemplateLimitError, check_size, clock, join_bounded

_LONGEST_MESSAGE = 1000


class TemplateFailure(Exception):
    """`kind` is `syntax`, `limit` or `error`."""

    def __init__(self, kind: str, message: str) -> None:
        # The message may be the client's text, which can be long, or hold half of a surrogate pair.
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode())
        self.kind = kind


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    check_size(indent if isinstance(indent, int) else 0)
    return join_bounded(encoder.iterencode(value))


def _strftime_now(pattern: str) -> str:
    now = datetime.now()

    def unpadded(match: re.Match[str]) -> str:
        return str(int(now.strftime(f"%{match[1]}"))) if match[1] else match[0]

    # Templates are written on Linux, and Windows raises on its unpadded numbers, such as %-d.
    return now.strftime(re.sub(r"%(?:%|-([dHIjmMS]))", unpadded, pattern))


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = LimitedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment.limited_template(source)


def run_template(source: str, variables: Mapping[str, Any] | None, seconds: float) -> str:
    """With no variables, this only compiles. Raises `TemplateFailure`."""
    clock.start(seconds)
    try:
        template = _compile(source)
        return "" if variables is None else template.render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateFailure("syntax", f"at line {error.lineno}: {error.message}") from None
    except TemplateLimitError as error:
        raise TemplateFailure("limit", str(error)) from None
    except MemoryError:
        raise TemplateFailure("limit", "it takes too much memory") from None
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TemplateFailure("error", _message(error)) from None


def _message(error: Exception) -> str:
    try:
        return str(error) or type(error).__name__
    except Exception:  # The template chose the error's argument.
        return type(error).__name__


def start_rendering(seconds: float) -> Callable[[str, Mapping[str, Any]], tuple[str | None, str]]:
    """The job returns the kind of its failure and the message, or None and the prompt."""
    # This runs in the subprocess. Without the imported modules to walk, a collection after each job is quick.
    gc.freeze()

    def job(source: str, variables: Mapping[str, Any]) -> tuple[str | None, str]:
        try:
            return None, run_template(source, variables, seconds)
        except TemplateFailure as failure:
            return failure.kind, str(failure)
        finally:
            # Jinja leaves a template's variables in cycles, which would count against the next job's memory limit.
            gc.collect()

    return job
