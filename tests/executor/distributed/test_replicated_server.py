"""Two replicas, each a real process, behind one real server."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import httpx2
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import LLM, SamplingParams
from tests.support.logits import random_token_ids
from tests.support.server import PATIENCE_SECONDS, running_server


@pytest.mark.slow
def test_two_replicas_serve_as_one_and_fall_as_one(tiny_llama):
    first, second = (random_token_ids(49, seed=seed) for seed in (1, 2))
    # Taking turns would find neither prefix again.
    prompts = [first, second, second, first]
    with LLM(tiny_llama, num_threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    expected = [[entry.logprob for at in result.outputs[0].logprobs for entry in at.values()] for result in results]

    with ThreadPoolExecutor(2) as callers, running_server(tiny_llama, "--data-parallel-size", "2") as server:

        def logprobs(prompt):
            reply = server.client.completions.create(
                model=server.model,
                prompt=prompt,
                temperature=0,
                max_tokens=6,
                logprobs=0,
                extra_body={"ignore_eos": True},
            )
            return reply.choices[0].logprobs.token_logprobs

        assert [logprobs(prompt) for prompt in prompts] == expected
        families = text_string_to_metric_families(httpx2.get(f"{server.url}/metrics").text)
        totals = {sample.name: sample.value for family in families for sample in family.samples}
        assert (totals["vllm:prefix_cache_queries_total"], totals["vllm:prefix_cache_hits_total"]) == (4 * 49, 2 * 48)

        ranks = psutil.Process(server.process.pid).children()
        assert len(ranks) == 2
        ranks[0].suspend()
        try:
            # One goes to each replica, and the one that is stuck does not hold up the other.
            calls = [callers.submit(logprobs, [token_id]) for token_id in (5, 6)]
            (answered,), (stuck,) = wait(calls, PATIENCE_SECONDS, FIRST_COMPLETED)
            assert len(answered.result()) == 6
            while httpx2.get(f"{server.url}/load").json()["server_load"] != 1:
                assert not stuck.done()
        finally:
            ranks[0].kill()
        with pytest.raises(openai.APIStatusError, match=r"503.*engine has stopped"):
            stuck.result()
        assert httpx2.get(f"{server.url}/health").status_code == 503
        server.wait_for_log("Rank [01] .*SIGKILL")
        assert not psutil.wait_procs(ranks, PATIENCE_SECONDS)[1]
