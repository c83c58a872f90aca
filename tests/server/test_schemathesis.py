"""No request made from the OpenAPI document gets a 5xx.

Nearly every generated body has a field that is refused. It is sent as it is, and then laid over a good body and sent
again without each field that the server names, so that what is left of it reaches the engine.

The models read no images and take no adapters, so nothing can be fetched. For a longer run, set OCTAVO_FUZZ_EXAMPLES
and OCTAVO_FUZZ_SEED.
"""

import json
import os
import re
from collections import Counter
from contextlib import closing

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from octavo import AsyncLLM, EngineArgs
from tests.server.fuzzed_bodies import GOOD_BODIES, damaged
from tests.server.protocols.conftest import TEMPLATE
from tests.support.app import served_in_process
from tests.support.pooling_models import save_pooling_model

EXAMPLES = int(os.environ.get("OCTAVO_FUZZ_EXAMPLES", "20"))
SEED = int(os.environ.get("OCTAVO_FUZZ_SEED", "0"))
POOLING_PATHS = re.compile("embed|score|rerank")
ENGINELESS_PATHS = re.compile("token|show|pull")


@pytest.fixture(params=["generate", "pooling"])
def served(request, tiny_llama, tmp_path):
    if request.param == "generate":
        short = {"max_model_len": 512, "override_generation_config": {"max_new_tokens": 8}}
        arguments = EngineArgs(tiny_llama, num_threads=1, scheduling_policy="priority", **short)
    else:
        save_pooling_model(tmp_path, is_matryoshka=True)
        arguments = EngineArgs(str(tmp_path), num_threads=1, runner="pooling")
    engine = AsyncLLM.from_engine_args(arguments, chat_template=TEMPLATE)
    with served_in_process(engine, max_n=4, max_prompts=8) as running, closing(requests.Session()) as running.session:
        running.session.trust_env = False
        running.pools = request.param == "pooling"
        yield running
    engine.shutdown()


def send_until_taken(served, path, generated, good):
    """Returns how many of the generated fields were in the body that was taken, or None if none was."""
    while True:
        body = {**good, **generated}
        reply = served.session.post(served.url + path, json=body)
        assert reply.status_code < 500, (path, body, reply.text)
        if reply.status_code == 200:
            # A stream carries its failures.
            assert not re.search(r'"code":5\d\d|"api_error"|"server_error"|^{"error"', reply.text), (
                path,
                body,
                reply.text,
            )
            return len(generated)
        if not generated:
            return None
        error = reply.json()["error"]
        # Ollama's errors are plain text.
        words = re.findall(r"\w+", error if isinstance(error, str) else f"{error.get('param')} {error['message']}")
        blamed = next((word for word in words if word in generated), next(reversed(generated)))
        generated = {name: value for name, value in generated.items() if name != blamed}


def fuzz(served, operation, mode, counts):
    is_served = operation.path in GOOD_BODIES and bool(POOLING_PATHS.search(operation.path)) == served.pools
    for good in GOOD_BODIES[operation.path] if is_served else ():
        assert send_until_taken(served, operation.path, {}, good) == 0, good
    good_bodies = st.sampled_from(GOOD_BODIES[operation.path]).flatmap(damaged) if is_served else st.none()

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES if is_served else max(2, EXAMPLES // 10),
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(mode), good_bodies)
    def check(case, good):
        case.call_and_validate(session=served.session, checks=[not_a_server_error], allow_redirects=False)
        counts["cases"] += 1
        if good is not None:
            generated = case.body if isinstance(case.body, dict) else {}
            kept = send_until_taken(served, operation.path, generated, good)
            if not ENGINELESS_PATHS.search(operation.path):
                counts.update({"for the engine": 1, "ran": kept is not None, "generated fields that ran": kept or 0})

    check()


@pytest.mark.slow
def test_no_generated_request_gets_a_server_error(served):
    document = served.session.get(f"{served.url}/openapi.json").json()
    assert {path for path, item in document["paths"].items() if "requestBody" in item.get("post", {})} == set(
        GOOD_BODIES
    )
    schema = schemathesis.openapi.from_dict(document, config=schemathesis.Config())
    schema.config.update(base_url=served.url)
    counts = Counter()
    for result in schema.get_all_operations():
        operation = result.ok()
        fuzz(served, operation, GenerationMode.POSITIVE, counts)
        if operation.path in GOOD_BODIES:
            fuzz(served, operation, GenerationMode.NEGATIVE, counts)
    print(json.dumps(counts))
    assert counts["ran"] > counts["for the engine"] * 0.4
    assert served.session.get(f"{served.url}/health").status_code == 200
