import argparse
import dataclasses
from typing import Literal

import pytest

from octavo.cli.engine_flags import add_field_flags, engine_keywords
from octavo.cli.main import parse
from octavo.errors import ConfigurationError


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {}),
        (["--max-model-len", "4k"], {"max_model_len": 4000}),
        (["--max_model_len=4K"], {"max_model_len": 4096}),
        (["--max-model-len", "25.6k"], {"max_model_len": 25600}),
        (["--max-model-len", "auto"], {"max_model_len": None}),
        (["--kv-cache-memory-bytes", "2G"], {"kv_cache_memory_bytes": 2 << 30}),
        (["--max-logprobs", "-1"], {"max_logprobs": -1}),
        (["--no-enable_prefix_caching"], {"enable_prefix_caching": False}),
        (["--enforce-eager", "--dtype", "half"], {"enforce_eager": True, "dtype": "half"}),
        (["--hf_overrides", '{"rope_theta": 1}'], {"hf_overrides": {"rope_theta": 1}}),
        (["--hf-token"], {"hf_token": True}),
        (["--hf_token=a_b"], {"hf_token": "a_b"}),
    ],
)
def test_flags_become_engine_arguments(flags, expected):
    for command in ("serve", "chat"):
        assert engine_keywords(parse([command, "my_model", *flags])) == {"model": "my_model", **expected}


@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype", "int3"],
        ["--max-model-len", "4x"],
        ["--hf-overrides", "[1]"],
        ["--hf-overrides", "{"],
        ["--max-model", "4"],
    ],
)
def test_bad_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["serve", "m", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_model_is_named_once():
    assert engine_keywords(parse(["serve", "--model", "m"])) == {"model": "m"}
    for arguments in (["serve"], ["serve", "a", "--model", "b"]):
        with pytest.raises(ConfigurationError, match="model"):
            engine_keywords(parse(arguments))


def test_any_dataclass_gets_its_flags():
    @dataclasses.dataclass
    class Arguments:
        share: float = dataclasses.field(default=0.5, metadata={"help": "Up to 100%.", "aliases": ["-s"]})
        names: list[str] | None = None
        bits: Literal[4, 8] | None = None

    parser = argparse.ArgumentParser()
    add_field_flags(parser, Arguments, "test")
    options = parser.parse_args(["-s", "0.25", "--names", "a", "b", "--bits", "8"])
    assert Arguments(**vars(options)) == Arguments(0.25, ["a", "b"], 8)
    assert "Up to 100%. Default: 0.5." in " ".join(parser.format_help().split())
