import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from octavo.ops.reference.backend import ReferenceOps
from octavo.ops.sample_request import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, Bias, Penalties, SampleRequest


def sample(ops, logits, sample_requests):
    return ops.sample(ops.from_tensor(logits), sample_requests)


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.05}, {"top_k": 40, "top_p": 0.9, "min_p": 0.01}], ids=str
)
def test_the_distribution_is_that_of_transformers(cpu, settings):
    logits, count = torch.randn(1, 1031) * 2, 4000
    scores = TemperatureLogitsWarper(0.8)(None, logits)
    for name, warper in (("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper)):
        if name in settings:
            scores = warper(settings[name])(None, scores)
    # Evenly spaced points give each token its expected count to within one sample.
    sample_requests = [SampleRequest(0, 0.8, uniform=(index + 0.5) / count, **settings) for index in range(count)]
    sampled = torch.bincount(torch.tensor(sample(cpu, logits, sample_requests)), minlength=1031)
    assert (sampled - scores.softmax(1)[0] * count).abs().max() < 1.01
    assert not sampled[scores[0].isinf()].any()


@pytest.mark.parametrize("size", [1, 5, 33, 5003])
def test_samples_match_the_reference(cpu, size):
    rng = np.random.default_rng(size)
    # Whole numbers in the last row, so that there are many ties.
    logits = torch.cat([torch.randn(3, size) * 3, torch.randn(1, size).round()])

    def edits():
        count = min(size, 20)
        return rng.choice(size, count, replace=False).astype(np.int32), rng.normal(0, 3, count).astype(np.float32)

    sample_requests = [
        SampleRequest(
            index % 4,
            temperature=rng.choice([0, 0.01, 0.7, 2]),
            top_k=int(rng.choice([-1, 0, 1, 3, 700, 2**31 - 1])),
            top_p=rng.choice([1, 1, 0.93, 0.31, 1e-60]),
            min_p=rng.choice([0, 0, 0.02, 1]),
            uniform=rng.random(),
            bias=Bias(*edits()) if index % 3 == 0 else None,
            penalties=Penalties(*edits(), 1.3) if index % 5 == 0 else None,
            allowed_bits=rng.choice([0, -1, 0x5A5A1234], -(-size // 32)).astype(np.int32) if index % 7 == 0 else None,
        )
        for index in range(300)
    ]
    assert sample(cpu, logits, sample_requests) == sample(ReferenceOps(), logits, sample_requests)


def test_failures_belong_to_their_own_rows(cpu):
    logits = torch.tensor([[1.0, 3, 2], [1, torch.nan, 2], [torch.inf, 0, 0]])
    ban_all = Bias(np.arange(3, dtype=np.int32), np.full(3, -np.inf, np.float32))
    sample_requests = [SampleRequest(0), SampleRequest(1), SampleRequest(2, 1.0), SampleRequest(0, 1.0, bias=ban_all)]
    for ops in (cpu, ReferenceOps()):
        assert sample(ops, logits, sample_requests) == [1, LOGITS_NOT_FINITE, LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED]


@pytest.mark.parametrize("repetition", [1e-30, 1e38])
def test_extreme_penalties_still_give_a_token(cpu, repetition):
    penalties = Penalties(np.arange(3, dtype=np.int32), np.zeros(3, np.float32), repetition)
    sample_requests = [SampleRequest(row, 1.0, uniform=0.5, penalties=penalties) for row in range(2)]
    assert min(sample(cpu, torch.tensor([[1e12, -1e12, 0], [-9, -8, -7]]), sample_requests)) >= 0


def test_logprobs_match_the_reference(cpu):
    logits = torch.cat([torch.randn(1, 3001) * 4, torch.randn(1, 3001).round()])
    queries = [(0, 17, 0), (0, 3000, 5), (1, 4, 20), (0, 0, 3001)]
    expected = ReferenceOps().logprobs(logits, queries)
    for found, wanted in zip(cpu.logprobs(cpu.from_tensor(logits), queries), expected, strict=True):
        assert found[1:3] == wanted[1:3]
        assert [found[0], *found[3]] == pytest.approx([wanted[0], *wanted[3]], abs=1e-5)


def test_a_token_outside_the_vocabulary_raises(cpu):
    with pytest.raises(ValueError, match="vocabulary"):
        sample(cpu, torch.zeros(1, 4), [SampleRequest(0, bias=Bias(np.array([4], np.int32), np.zeros(1, np.float32)))])
