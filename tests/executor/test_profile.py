import re

import pytest

from octavo import LLM, SamplingParams
from octavo.errors import ConfigurationError


@pytest.mark.parametrize("is_eager", [False, True])
def test_the_shares_cover_every_op_and_add_up(tiny_llama, caplog, is_eager):
    with LLM(tiny_llama, profile_ops=True, enforce_eager=is_eager) as llm:
        for _ in range(2):
            llm.generate({"prompt_token_ids": [5] * 7}, SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    report = next(message for message in caplog.messages if "3 steps of 3.0 tokens" in message)
    shares = {name: float(share) for name, share in re.findall(r"  ([a-z_ ]+?) +[\d.]+ ms +([\d.]+)%", report)}
    assert {"linear", "gated_linear", "attention", "norm", "sample", "outside the ops"} <= set(shares)
    assert sum(shares.values()) == pytest.approx(100, abs=1)


def test_another_back_end_is_refused(tiny_llama):
    with pytest.raises(ConfigurationError, match="times the cpu back end"):
        LLM(tiny_llama, profile_ops=True, backend="reference")
