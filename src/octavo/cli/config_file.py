"""Reads `--config FILE.yaml`, whose keys are the names of flags."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from octavo.config.text_files import read_text
from octavo.errors import ConfigurationError


class Setting(NamedTuple):
    key: str
    # The file, line and key, for errors.
    location: str
    # As YAML reads it.
    value: Any
    # A scalar or a list of them as it was typed, since YAML makes 1.1 of the revision 1.10, and 8 of the key 010.
    words: list[str] | None
    # Under the key `models`: the settings of each.
    entries: list[list[Setting]] | None = None


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_settings(path: str) -> list[Setting]:
    """A key with no value is left out."""
    try:
        text = read_text(path)
    except OSError as error:
        raise ConfigurationError(f"Cannot read the config file {path}: {error.strerror}.") from error
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return [] if root is None else list(_settings(path, loader, root))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        odd_space = re.search(r"(?m)^ *\t|\xa0", text)
        remedy = " Replace its tabs and no-break spaces with plain spaces." if odd_space else ""
        # What reads as an alias or a tag may be a key that starts with * or !.
        problem, count = re.subn(r"\b(alias|tag|handle) ['\"].*", r"\1", str(error.problem))
        remedy = " Put quotes around the value." if count else remedy
        raise ConfigurationError(f"{path}, line {line}, is not valid YAML: {problem}.{remedy}") from error
    except ConfigurationError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path} is not valid YAML: {error}") from error


def _settings(path: str, loader: _Loader, root: yaml.Node) -> Iterator[Setting]:
    if not isinstance(root, yaml.MappingNode):
        raise ConfigurationError(f"{path} must have a flag's name and value on each line, as in `max-model-len: 4096`.")
    lines: dict[str, int] = {}
    for key_node, node in root.value:
        line = key_node.start_mark.line + 1
        name, dot, rest = str(key_node.value).lstrip("-").partition(".")
        key = name.replace("_", "-") + dot + rest
        location = f"{path}, line {line}, key `{key_node.value}`"
        if key in lines:
            raise ConfigurationError(f"{location}: line {lines[key]} sets it too. Keep one.")
        lines[key] = line
        members = node.value if isinstance(node, yaml.SequenceNode) else [node]
        is_flat = all(isinstance(member, yaml.ScalarNode) for member in members)
        words = [member.value for member in members] if is_flat else None
        value = loader.construct_object(node, deep=True)
        # A template that was not filled in must not open the server.
        if key == "api-key" and value is None:
            raise ConfigurationError(f"{location} is empty. Give a key, or remove the line to admit everyone.")
        if value is not None:
            entries = list(_entries(path, loader, node, location)) if key == "models" else None
            yield Setting(key, location, value, words, entries)


def _entries(path: str, loader: _Loader, models: yaml.Node, location: str) -> Iterator[list[Setting]]:
    if not isinstance(models, yaml.SequenceNode):
        raise ConfigurationError(f"{location} must be a list, with a line such as `- model: NAME` for each model.")
    for node in models.value:
        place = f"{path}, line {node.start_mark.line + 1}"
        if isinstance(node, yaml.MappingNode):
            settings = list(_settings(path, loader, node))
        else:
            is_name = isinstance(node, yaml.ScalarNode) and node.value
            settings = [Setting("model", place, node.value, [node.value])] if is_name else []
        if all(setting.key != "model" for setting in settings):
            raise ConfigurationError(f"{place}: this entry of `models` names no model. Write `- model: NAME`.")
        yield settings
