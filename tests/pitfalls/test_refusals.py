"""What must be refused, clearly and without harm to the next request."""

import json
import shutil
import threading
from contextlib import contextmanager

import jsonschema
import pytest

from octavo import LLM
from octavo.errors import CheckpointError, ConfigurationError
from tests.support import calls
from tests.support.calls import chat, complete
from tests.support.server import PATIENCE_SECONDS
from tests.support.tiny_models import VOCABULARY_SIZE, edit_json

SMALL_CACHE = {"block_size": 16, "num_gpu_blocks_override": 8}


@contextmanager
def refused(server, field, words=None):
    """Also checks that the next request gets what it got before."""
    expected = complete(server, return_token_ids=True).choices
    with calls.refused(field, words):
        yield
    assert complete(server, return_token_ids=True).choices == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_without_tokens(serving, served, tiny_llama, stream):
    with serving(tiny_llama) as without_bos:
        for prompt in ("", [], [[]]):
            with refused(without_bos, "prompt", "empty"):
                complete(without_bos, prompt, stream)
    # Token ids are taken as they are, and get no BOS.
    for prompt in ([], [[]]):
        with refused(served, "prompt", "empty"):
            complete(served, prompt, stream)
    reply = complete(served, "", stream, return_token_ids=True)
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert parts[0].prompt_token_ids == [0]
    assert "".join(part.text for part in parts) == complete(served, [0]).choices[0].text != ""


@pytest.mark.parametrize("token_id", [VOCABULARY_SIZE, -1])
@pytest.mark.parametrize("field", ["stop_token_ids", "logit_bias", "allowed_token_ids", "prompt"])
def test_a_token_outside_the_vocabulary_while_another_request_runs(served, steer, field, token_id):
    fields = {"max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    expected = complete(served, **fields).choices[0].token_ids
    is_halfway, is_refused = threading.Event(), threading.Event()

    def pause_halfway(made, logits):
        if len(made) == 10:
            is_halfway.set()
            is_refused.wait(PATIENCE_SECONDS)
        return logits

    steer(pause_halfway)
    with served.client.completions.create(
        model="", prompt="Snow is white", temperature=0, stream=True, extra_body=fields
    ) as beside:
        try:
            assert is_halfway.wait(PATIENCE_SECONDS)
            with calls.refused(field, field):
                complete(served, min_tokens=2, **{field: {token_id: 1} if field == "logit_bias" else [token_id]})
        finally:
            is_refused.set()
        assert [each for chunk in beside for each in chunk.choices[0].token_ids] == expected
    assert complete(served, **fields).choices[0].token_ids == expected


def test_a_context_that_the_cache_cannot_hold_is_refused_at_the_start(tiny_llama):
    with pytest.raises(ConfigurationError, match=r"holds 128 tokens.* 1,024\. Lower --max-model-len"):
        LLM(tiny_llama, max_model_len=1024, **SMALL_CACHE)


def test_a_prompt_that_the_cache_cannot_hold_is_refused(serving, tiny_llama):
    with serving(tiny_llama, **SMALL_CACHE) as server, refused(server, "prompt", "128 .* 400 "):
        complete(server, [300] * 400)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_and_never_cut(serving, tiny_llama, stream):
    with serving(tiny_llama, max_model_len=128) as server:
        reply = complete(server, [300] * 127, stream, max_tokens=1, return_token_ids=True)
        (choice,) = (reply[0] if stream else reply).choices
        assert (choice.prompt_token_ids, len(choice.token_ids)) == ([300] * 127, 1)
        for length in (128, 129, 5000):
            # The client raises this error for a status only, and not for an event of a stream.
            with refused(server, "prompt", f"is 128 .* {length} "):
                complete(server, [300] * length, stream, max_tokens=1)


def test_a_schema_is_refused_or_obeyed(served):
    def response_format(schema):
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    with refused(served, "response_format"):
        chat(served, response_format=response_format({"type": "string", "pattern": "^(ab$"}))
    schema = {"type": "array", "items": {"$ref": "#/$defs/suit"}, "minItems": 2, "maxItems": 2}
    schema["$defs"] = {"suit": {"enum": ["clubs", "hearts"]}}
    for constraint in ({"response_format": response_format(schema)}, {"guided_json": schema}):
        jsonschema.validate(json.loads(chat(served, max_tokens=200, **constraint).choices[0].message.content), schema)


@pytest.mark.parametrize(
    "layout",
    [
        {"rope_parameters": None, "rope_scaling": {"type": "spiral"}},
        {"rope_parameters": None, "rope_scaling": {"rope_type": "spiral"}},
        {"rope_parameters": {"rope_type": "spiral", "rope_theta": 500_000}},
    ],
)
def test_an_unknown_kind_of_rope_under_each_key(tiny_llama, tmp_path, layout):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(folder / "config.json", **layout)
    with pytest.raises(CheckpointError, match=r"must be one of .*'spiral'"):
        LLM(str(folder))
