"""Turns a command's flags and its config file into the dataclasses that hold its options."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from octavo.cli.config_file import Setting, read_settings
from octavo.cli.llama_cpp_flags import explain_llama_cpp_flag
from octavo.common.logs import logger
from octavo.common.plain_data import parse_json_or_text
from octavo.common.suggestions import did_you_mean
from octavo.compat.engine_args import resolve
from octavo.compat.flags import add_old_flags
from octavo.config.arguments import EngineArgs, option
from octavo.config.flags import add_field_flags, with_dashes
from octavo.errors import ConfigurationError
from octavo.server.models.options import ModelsOptions
from octavo.server.serving.options import ServerOptions

T = TypeVar("T")

_DOTTED_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)\.([^=\s]+)(?:=(.*))?", re.DOTALL)
_MODEL_HELP = EngineArgs.__dataclass_fields__["model"].metadata["help"]
_FIELDS_OF_A_MODEL = {field.name for kind in (EngineArgs, ServerOptions) for field in dataclasses.fields(kind)}


class UsageError(ConfigurationError):
    """A flag is unknown, or its value cannot be read."""


@dataclasses.dataclass
class _GeneralOptions:
    config: str | None = option(None, "A YAML file whose keys are flags. The command line wins over it.")
    log_level: Literal["debug", "info", "warning", "error", "critical"] | None = option(
        None, "The least that is logged. Default: VLLM_LOGGING_LEVEL, or info."
    )


@dataclasses.dataclass
class Options:
    """What the user set, under the names of dataclass fields."""

    command: str
    values: dict[str, Any]
    # Where the config file sets a value that is in force.
    locations: dict[str, str]
    # The entries of the config file's `models`.
    models: list[Options] = dataclasses.field(default_factory=list)

    def given(self, kind: type[Any]) -> dict[str, Any]:
        return {field.name: self.values[field.name] for field in dataclasses.fields(kind) if field.name in self.values}

    def build(self, kind: type[T]) -> T:
        if kind is EngineArgs and not self.values.get("model"):
            raise ConfigurationError(f"Name a model, as in: octavo {self.command} HuggingFaceTB/SmolLM2-360M-Instruct")
        try:
            return kind(**self.given(kind))
        except ConfigurationError as error:
            raise _with_location(error, self.locations) from None


class CommandParser(argparse.ArgumentParser):
    def __init__(
        self, command: str, summary: str, groups: Mapping[str, type[Any]], common: Collection[str] = ()
    ) -> None:
        """`groups` has a dataclass of options under each title of the help. With `common`, --help shows only those."""
        self._has_engine = has_engine = EngineArgs in groups.values()
        self._has_models = ModelsOptions in groups.values()
        self._common = common
        usage = "%(prog)s [MODEL] [flags]" if has_engine else "%(prog)s [flags]"
        # No abbreviations: a script that used one would break when a later flag starts alike.
        super().__init__(f"octavo {command}", usage, summary, allow_abbrev=False, add_help=False)
        actions = [self.add_argument("-h", "--help", action="help", help="Show this help, and leave.")]
        self._command = command
        self._names: list[str] = []
        self._secret_names: set[str] = set()
        for title, kind in {**groups, "general": _GeneralOptions}.items():
            actions += add_field_flags(self, kind, title)
            self._names += [field.name for field in dataclasses.fields(kind)]
            self._secret_names |= {field.name for field in dataclasses.fields(kind) if not field.repr}
        if has_engine:
            self._model = self.add_argument("MODEL", nargs="?", help=_MODEL_HELP)
            actions += add_old_flags(self, is_server=True)
        self._flags = {flag: action for action in actions for flag in action.option_strings}

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def format_help(self) -> str:
        if not self._common:
            return super().format_help()
        formatter = argparse.HelpFormatter(self.prog, max_help_position=32)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        formatter.start_section("the usual flags")
        formatter.add_arguments([self._model, *(self._flags[f"--{name.replace('_', '-')}"] for name in self._common)])
        formatter.end_section()
        formatter.add_text("--help=all shows every flag.")
        return formatter.format_help()

    def read(self, arguments: Sequence[str]) -> Options:
        """Also sets the log's level, since old names are noted there."""
        if "--help=all" in arguments:
            self._common, arguments = (), ["--help"]
        plain, dotted = _split_dotted(arguments)
        typed = self._read_plain(plain)
        settings = read_settings(typed["config"]) if "config" in typed else []
        entries = [entry for setting in settings for entry in setting.entries or ()]
        values, locations = self._read_settings([s for s in settings if s.entries is None or not self._has_models])
        values |= typed
        for flag, path, value in dotted:
            self._apply_dotted(values, flag, path, value)
        locations = {name: location for name, location in locations.items() if name not in typed}
        _set_log_level(values.get("log_level"))
        return dataclasses.replace(self._resolve(values, locations), models=list(map(self._read_model, entries)))

    def _resolve(self, values: dict[str, Any], locations: dict[str, str]) -> Options:
        try:
            return Options(self._command, resolve(values, self._names), locations)
        except ConfigurationError as error:
            raise _with_location(error, locations) from None

    def _read_settings(self, settings: Sequence[Setting]) -> tuple[dict[str, Any], dict[str, str]]:
        """The values, and where each is set."""
        values: dict[str, Any] = {}
        locations: dict[str, str] = {}
        for setting in settings:
            try:
                locations[self._apply_setting(values, setting)] = setting.location
            except UsageError as error:
                raise ConfigurationError(f"{setting.location}: {error}") from None
        return values, locations

    def _read_model(self, settings: Sequence[Setting]) -> Options:
        model = self._resolve(*self._read_settings(settings))
        for name in model.values.keys() - _FIELDS_OF_A_MODEL:
            location = model.locations.get(name, settings[0].location)
            raise ConfigurationError(f"{location}: It is for the whole server. Move it out of `models`.")
        return model

    def _read_plain(self, arguments: Sequence[str]) -> dict[str, Any]:
        # Before argparse, which would read -hf as -h, and -t as the start of -tp.
        for flag in (word.partition("=")[0] for word in arguments):
            if explain_llama_cpp_flag(flag):
                self._find(flag)
        namespace, unknown = self.parse_known_args(with_dashes(arguments))
        for flag, word in self._words_after_secrets(with_dashes(arguments)):
            is_second_model = word == getattr(namespace, "MODEL", None) and getattr(namespace, "model", word) != word
            if is_second_model or (word in unknown and not word.startswith("--")):
                raise UsageError(f"A word after {flag} belongs to no flag. Write {flag}='VALUE', with the quotes.")
        for word in unknown:
            if word.startswith("-"):
                self._find(word.partition("=")[0])
        if unknown:
            raise UsageError(f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces.")
        values = vars(namespace)
        if (model := values.pop("MODEL", None)) is not None and values.setdefault("model", model) != model:
            raise ConfigurationError(f"Two models are named, {model} and {values['model']}. Give one.")
        return values

    def _words_after_secrets(self, arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
        """An error must not quote them, for they may be a part of the secret."""
        flag = None
        for word in arguments:
            if action := self._flags.get(name := word.partition("=")[0]):
                flag = name if action.dest in self._secret_names else None
            elif word.startswith("--"):
                flag = None
            elif flag is not None:
                yield flag, word

    def _find(self, flag: str) -> argparse.Action:
        if flag not in self._flags:
            advice = explain_llama_cpp_flag(flag) if self._has_engine else None
            raise UsageError(advice or f"There is no flag {flag}.{did_you_mean(flag, self._flags)}")
        return self._flags[flag]

    def _apply_setting(self, values: dict[str, Any], setting: Setting) -> str:
        """Returns the name that it set."""
        flag, _, path = f"--{setting.key}".partition(".")
        action, value, words = self._find(flag), setting.value, setting.words
        if action.dest in ("config", "help"):
            raise UsageError("It works only on the command line.")
        is_switch = action.nargs == 0 or action.const is True
        truth = {"true": True, "false": False}.get(str(value).lower())
        if path:
            self._apply_dotted(values, flag, path, value)
        elif is_switch and truth is not None:
            values[action.dest] = truth != flag.startswith("--no-")
        elif action.nargs == 0:
            raise UsageError("It takes true or false.")
        elif words is not None and action.nargs == "+":
            values |= self._read_plain([f"{flag}={json.dumps(words) if isinstance(value, list) else words[0]}"])
        elif words is not None and not isinstance(value, list):
            values |= self._read_plain([f"{flag}={words[0]}"])
        else:
            values |= self._read_plain([f"{flag}={json.dumps(value, default=str)}"])
            if not isinstance(values[action.dest], type(value)):
                raise UsageError("It takes a single value.")
        return action.dest

    def _apply_dotted(self, values: dict[str, Any], flag: str, path: str, value: Any) -> None:
        action = self._find(flag)
        if action.metavar != "JSON" and action.type is not parse_json_or_text:
            raise UsageError(f"{flag} takes no JSON object, so it has no key {path}.")
        *keys, last = action.dest, *path.split(".")
        for key in keys:
            if not isinstance(values.get(key), dict):
                values[key] = {}
            values = values[key]
        if last.endswith("+"):
            # vLLM's way to write a list: --flag.key+ a,b
            last, earlier = last[:-1], values.get(last[:-1])
            value = [*(earlier if isinstance(earlier, list) else ()), *map(parse_json_or_text, str(value).split(","))]
        values[last] = value


def _split_dotted(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str, Any]]]:
    """Takes out each `--flag.path value`, which sets one key of a JSON flag."""
    plain, dotted = [], []
    words = iter(arguments)
    for word in words:
        if (match := _DOTTED_FLAG.fullmatch(word)) is None:
            plain.append(word)
            continue
        flag, path, text = match.groups()
        if text is None and (text := next(words, "--")).startswith("--"):
            raise UsageError(f"{word} needs a value.")
        dotted.append((flag.replace("_", "-"), path, parse_json_or_text(text)))
    return plain, dotted


def _with_location(error: ConfigurationError, locations: Mapping[str, str]) -> ConfigurationError:
    """Points to the config file, if that set the option which the error names first."""
    for word in re.findall(r"\w+", str(error).replace("--", "").replace("-", "_")):
        if word in locations:
            return ConfigurationError(f"{locations[word]}: {error}")
    return error


def _set_log_level(name: str | None) -> None:
    if name := name or os.environ.get("VLLM_LOGGING_LEVEL"):
        level = logging.getLevelName(name.upper())
        if not isinstance(level, int):
            raise ConfigurationError(f"VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, but is {name!r}.")
        logger.setLevel(level)
