import dataclasses
import json
import pickle
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, AsyncEngineArgs, EngineArgs, PoolingParams, SamplingParams
from octavo.checkpoints.source import fetch_other_tokenizer
from octavo.cli.main import parse
from octavo.compat.engine_args import OLD_NAMES, resolve
from octavo.config.pooling import PoolerOverrides, read_pooler_config
from octavo.config.speculation import read_speculation
from octavo.utils import FlexibleArgumentParser
from tests.support.tiny_models import edit_json


def test_each_name_has_one_fate_and_is_no_field():
    assert all(sum(map(bool, (entry.rename, entry.note, entry.refusal))) == 1 for entry in OLD_NAMES.values())
    assert not OLD_NAMES.keys() & vars(EngineArgs("m")).keys()


def test_neutral_values_and_none_pass_in_silence(caplog):
    neutral = {name: entry.neutral[-1] for name, entry in OLD_NAMES.items() if entry.neutral}
    nothing = dict.fromkeys([*OLD_NAMES, *vars(EngineArgs("m"))])
    assert EngineArgs("m", **neutral) == EngineArgs(**{**nothing, "model": "m"}) == EngineArgs("m")
    assert not caplog.messages


def test_tuning_gets_one_note(caplog):
    arguments = EngineArgs("m", swap_space=4, num_scheduler_steps=8)
    assert pickle.loads(pickle.dumps(arguments)) == dataclasses.replace(arguments) == EngineArgs("m")
    assert [message.split()[0] for message in caplog.messages] == ["swap_space", "num_scheduler_steps"]


def test_renamed_names_work():
    overrides = {"vocab_size": 7}
    arguments = EngineArgs("m", rope_theta=5, hf_overrides=overrides, device_memory_utilization=0.5, dtype=torch.half)
    assert arguments == EngineArgs(
        "m", hf_overrides={"vocab_size": 7, "rope_theta": 5}, gpu_memory_utilization=0.5, dtype="float16"
    )
    assert overrides == {"vocab_size": 7}
    config = {"backend": "auto", "reasoning_parser": "qwen3"}
    assert resolve({"structured_outputs_config": config}, ["reasoning_parser"]) == {"reasoning_parser": "qwen3"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"nnodes": 2}, "nnodes=2"),
        ({"enable_prompt_adapter": True}, "enable_prompt_adapter"),
        ({"task": "reward"}, "task='reward'"),
        ({"logprobs_mode": "processed_logprobs"}, "logprobs_mode"),
        ({"structured_outputs_config": {"disable_any_whitespace": True}}, "disable_any_whitespace"),
        ({"max_modle_len": 5}, r"Did you mean max_model_len\?"),
        ({"tensor_parralel_size": 1}, r"Did you mean tensor_parallel_size\?"),
        ({"zzz": 1}, r"no argument zzz\.$"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "at most 1"),
        ({"rope_theta": "big"}, "rope_theta must"),
        ({"rope_theta": 1, "hf_overrides": {"rope_theta": 2}}, "disagree"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(ValueError, match=message):
        EngineArgs("m", **values)


@pytest.mark.parametrize("config", [{"model": "[ngram]"}, {"model": "ngram"}, {"method": "[ngram]"}])
def test_old_ways_to_choose_ngrams(config):
    speculation = read_speculation(EngineArgs("m", speculative_config=config))
    assert (speculation.method, speculation.model) == ("ngram", None)


def test_other_keys_of_pooler_config():
    config = {"seq_pooling_type": "mean", "pooling_type": "MEAN", "softmax": False, "activation": None}
    assert read_pooler_config(config) == PoolerOverrides("mean", None, False)
    with pytest.raises(ValueError, match="activation and softmax mean the same"):
        read_pooler_config({"activation": True, "softmax": False})


def test_values_that_run_batch_digests_stay_as_typed():
    arguments = EngineArgs("m", dtype="half", pooler_config={"softmax": False})
    assert (arguments.dtype, arguments.pooler_config) == ("half", {"softmax": False})


def test_a_script_s_own_parser():
    parser = FlexibleArgumentParser()
    parser.add_argument("--own_flag")
    parser.add_argument("-q", "--quiet", action="store_true")
    parser.set_defaults(model="m", seed=3, max_log_len=9)
    flags = "--own_flag x --max_model_len 1k -tp 1 --swap-space 4 --enable-chunked-prefill False --rope-theta 1e4"
    options = AsyncEngineArgs.add_cli_args(parser).parse_args(flags.split())
    assert (options.own_flag, options.pipeline_parallel_size, options.dtype) == ("x", 1, "auto")
    assert (options.max_log_len, options.tokenizer_mode, parser.parse_args(["-q"]).quiet) == (9, "auto", True)
    assert AsyncEngineArgs.from_cli_args(options) == AsyncEngineArgs("m", seed=3, max_model_len=1000, rope_theta=1e4)
    with pytest.raises(ValueError, match="nnodes"):
        EngineArgs.from_cli_args(parser.parse_args(["--nnodes", "2"]))
    for values in ({}, {"model": None}):
        with pytest.raises(ValueError, match="Name a model"):
            EngineArgs(**values)


def test_rope_arguments_reach_the_model(tiny_llama, caplog):
    prompt = list(range(3, 90))
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_llama, rope_parameters=rope)(torch.tensor([prompt])).logits
    with LLM(tiny_llama, rope_theta=50, rope_scaling={"type": "linear", "factor": 2}, gpu_memory_utilization=1) as llm:
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=0))
    assert result.outputs[0].cumulative_logprob == pytest.approx(logits[0, -1].log_softmax(0).max().item(), abs=1e-4)
    assert sum("gpu_memory_utilization" in message for message in caplog.messages) == 1


def test_where_sampling_defaults_come_from(tiny_llama, tmp_path, caplog):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(model / "generation_config.json", temperature=0.3, top_k=4, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 9}))

    def defaults(**arguments):
        with LLM(model, **arguments) as llm:
            (result,) = llm.generate("a", SamplingParams(allowed_token_ids=[7]))
            assert result.outputs[0].finish_reason == "stop"
            params = llm.get_default_sampling_params()
            return params.temperature, params.top_k

    assert defaults(generation_config="vllm") == (1, 0)
    assert defaults(generation_config=tmp_path) == (1, 9)
    assert defaults(override_generation_config={"temperature": 0.5}) == (0.5, 4)
    with pytest.raises(ValueError, match="Did you mean top_k"):
        defaults(override_generation_config={"top_kk": 1})
    with pytest.raises(ValueError, match="override_generation_config, temperature"):
        defaults(override_generation_config={"temperature": -1})
    with pytest.raises(ValueError, match="does not exist"):
        defaults(generation_config="nowhere")


def test_the_tokenizer_may_have_its_own_revision(monkeypatch, tiny_llama):
    from octavo.checkpoints import source

    asked, real = [], source.open_repository

    def record(name, arguments, revision):
        asked.append((name, revision))
        return real(tiny_llama, arguments, None)

    monkeypatch.setattr(source, "open_repository", record)
    assert fetch_other_tokenizer(EngineArgs("a/b", revision="v1", tokenizer_revision="v1")) is None
    fetch_other_tokenizer(EngineArgs("a/b", revision="v1", tokenizer_revision="v2"))
    assert asked == [("a/b", "v2")]


def test_newer_flags_are_read_in_their_own_forms(caplog):
    flags = "serve m --numa-bind --moe-backend triton --offload-params a b --watchdog-config.timeout 5 --monokernel"
    flags += " --decode-context-parallel-size 1"
    assert parse(flags.split()).build(EngineArgs) == EngineArgs("m")
    noted = {message.split()[0] for message in caplog.messages}
    assert noted == {"numa_bind", "moe_backend", "offload_params", "watchdog_config", "monokernel"}
    with pytest.raises(ValueError, match=r"masked_token_ids=\[3, 4\]. Give each request logit_bias"):
        parse(["serve", "m", "--masked-token-ids", "3", "4"])


def test_fields_that_pooling_lacks():
    assert PoolingParams(dimensions=8, late_chunking_params=None) == PoolingParams(dimensions=8)
    with pytest.raises(ValueError, match="does not support late_chunking_params"):
        PoolingParams(late_chunking_params={"chunk_size": 4})
