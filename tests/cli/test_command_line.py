import argparse
import dataclasses
import logging
from typing import Literal

import pytest

from octavo.cli.main import main, parse
from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.flags import add_field_flags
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
        (["--hf_overrides.a_b.c", "1", "--hf-overrides.d=x.y"], {"hf_overrides": {"a_b": {"c": 1}, "d": "x.y"}}),
        (["--hf-overrides.a+", "1,b", "--hf-overrides", '{"a": [0]}'], {"hf_overrides": {"a": [0, 1, "b"]}}),
        (
            ["--rope-theta", "1e6", "-tp", "1", "--swap_space=4", "-O3", "-cc.mode=0"],
            {"tensor_parallel_size": 1, "hf_overrides": {"rope_theta": 1e6}},
        ),
        (["--structured-outputs-config.backend", "xgrammar", "--enable-chunked-prefill", "False"], {}),
    ],
)
def test_flags_become_engine_arguments(flags, expected):
    for command in ("serve", "chat", "run-batch"):
        assert parse([command, "my_model", *flags]).values == {"model": "my_model", **expected}


@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype", "int3"],
        ["--max-model-len", "4x"],
        ["--hf-overrides", "[1]"],
        ["--hf-overrides", "{"],
        ["--max-model", "4"],
        ["--revision.a", "4"],
        ["--hf-overrides.a"],
    ],
)
def test_bad_flag_is_named(flags, capsys):
    assert main(["serve", "m", *flags]) == 2
    assert flags[0].partition(".")[0] in capsys.readouterr().err.splitlines()[-1]


def test_model_is_named_once():
    assert parse(["serve", "--model", "m"]).values == {"model": "m"}
    for arguments in (["serve"], ["serve", "a", "--model", "b"]):
        with pytest.raises(ConfigurationError, match="model"):
            parse(arguments).build(EngineArgs)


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


def test_server_flags_of_vllm():
    flags = ["--api-key", "a", "b", "--api_key=c", "--allowed-origins", '["*"]', "--disable-log-requests"]
    options = parse(["serve", *flags, "--structured-outputs-config.reasoning_parser=qwen3", "-q", "fp8", "m"])
    assert options.values == {
        "model": "m",
        "api_key": ["a", "b", "c"],
        "allowed_origins": ["*"],
        "reasoning_parser": "qwen3",
        "quantization": "fp8",
    }
    assert parse(["chat", "-q", "Hello."]).values == {"quick": "Hello."}


def test_misspelt_flag_gets_a_suggestion_and_a_missing_feature_a_refusal(capsys):
    assert main(["serve", "m", "--max-modle-len=4"]) == 2
    assert "Did you mean --max-model-len?" in capsys.readouterr().err
    assert main(["serve", "m", "--tool-parser-plugin", "x.py"]) == 1
    assert "does not support tool_parser_plugin" in capsys.readouterr().err


def test_log_level_comes_from_the_flag_then_the_environment(monkeypatch, request):
    request.addfinalizer(lambda level=logger.level: logger.setLevel(level))
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    parse(["serve", "m"])
    assert logger.level == logging.ERROR
    parse(["serve", "m", "--log-level", "DEBUG"])
    assert logger.level == logging.DEBUG


CONFIG = """# A comment
model: in/file

port: 8080
max_model_len: 4K
revision: 1.10
api-key: 010
uds:
enable-prefix-caching: false
no-enforce-eager: true
swap-space: 4
served-model-name: [é, no]
hf-overrides: {rope_theta: 1e6, a: 1}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_file_in_any_encoding_yields_to_the_command_line(tmp_path, encoding, newline):
    path = tmp_path / "server.yaml"
    path.write_text(CONFIG, encoding, newline=newline)
    values = parse(["serve", "--config", str(path)]).values
    assert values == {
        "config": str(path),
        "model": "in/file",
        "port": 8080,
        "max_model_len": 4096,
        "revision": "1.10",
        "api_key": ["010"],
        "enable_prefix_caching": False,
        "enforce_eager": False,
        "served_model_name": ["é", "no"],
        "hf_overrides": {"rope_theta": 1e6, "a": 1},
    }
    flags = ["m", "--port", "1", "--api-key", "k", "--hf-overrides.a", "2", "--config", str(path)]
    changed = {"model": "m", "port": 1, "api_key": ["k"], "hf_overrides": {"rope_theta": 1e6, "a": 2}}
    assert parse(["serve", *flags]).values == values | changed


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"prot: 1", "key `prot`: There is no flag --prot. Did you mean --port?"),
        (b"port: many", "key `port`"),
        (b"api_key:", "remove the line to admit everyone"),
        (b"max_num_seqs: 0", "key `max_num_seqs`: max_num_seqs must be at least 1"),
        (b"tool-parser-plugin: x.py", "key `tool-parser-plugin`: Octavo does not support"),
        (b"enforce-eager: maybe", "true or false"),
        (b"revision: [a, b]", "single value"),
        (b"model: again", "line 1 sets it too"),
        (b"\tport: 1", "plain spaces"),
        (b"a: b: c", "not valid YAML"),
        (b"revision: \xe9", "Save the file as UTF-8"),
    ],
)
def test_config_error_names_the_file_and_line(tmp_path, line, words):
    path = tmp_path / "server.yaml"
    path.write_bytes(b"model: m\n" + line)
    with pytest.raises(ConfigurationError, match=r"(?i)line 2") as caught:
        parse(["serve", "--config", str(path)]).build(EngineArgs)
    assert str(path) in str(caught.value)
    assert words in str(caught.value)
