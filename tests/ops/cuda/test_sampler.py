import numpy as np
import pytest
import torch

from octavo.ops.cuda import sampler as sampler_module
from octavo.ops.cuda.sampler import DeviceSampler
from octavo.ops.reference.backend import ReferenceOps
from octavo.ops.sample_request import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, Bias, Penalties, SampleRequest


@pytest.fixture
def sampler(target, monkeypatch):
    monkeypatch.setattr(sampler_module, "_LOGITS_AT_ONCE", 15000)
    return DeviceSampler(target, uses_flashinfer=False)


@pytest.mark.parametrize(("size", "dtype"), [(1, torch.float32), (33, torch.bfloat16), (5003, torch.float32)])
def test_samples_match_the_reference(target, sampler, size, dtype):
    rng = np.random.default_rng(size)
    # Whole numbers in the last row, so that there are many ties.
    logits = torch.cat([torch.randn(3, size) * 3, torch.randn(1, size).round()]).to(target.device, dtype)
    original = logits.clone()

    def edits():
        count = min(size, rng.choice([0, 20]))
        return rng.choice(size, count, replace=False).astype(np.int32), rng.normal(0, 3, count).astype(np.float32)

    sample_requests = [
        SampleRequest(
            index % 4,
            temperature=rng.choice([0, 1e-300, 0.01, 0.7, 2]),
            top_k=int(rng.choice([-1, 0, 1, 3, 700, 2000, 2**31 - 1])),
            top_p=rng.choice([1, 1, 0.93, 0.31, 1e-60]),
            min_p=rng.choice([0, 0, 0.02, 1]),
            uniform=rng.random(),
            bias=Bias(*edits()) if index % 3 == 0 else None,
            penalties=Penalties(*edits(), rng.choice([0.8, 1.3])) if index % 5 == 0 else None,
            allowed_bits=rng.choice([0, -1, 0x5A5A1234], -(-size // 32)).astype(np.int32) if index % 7 == 0 else None,
        )
        for index in range(400)
    ]
    assert sampler.sample(logits, sample_requests) == ReferenceOps().sample(logits.float().cpu(), sample_requests)
    assert torch.equal(logits, original)


def test_failures_belong_to_their_own_rows(target, sampler):
    logits = torch.tensor([[1.0, 30, 2], [1, torch.nan, 2], [torch.inf, 0, 0]], device=target.device)
    ban_all = Bias(np.array([0, 1, 2, 2], np.int32), np.full(4, -np.inf, np.float32))
    for settings in ({}, {"temperature": 1.0, "uniform": 0.5}, {"temperature": 1.0, "top_p": 0.5}):
        sample_requests = [SampleRequest(row, **settings) for row in range(3)] + [
            SampleRequest(0, bias=ban_all, **settings)
        ]
        assert sampler.sample(logits, sample_requests) == [1, LOGITS_NOT_FINITE, LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED]
    assert sampler.sample(logits, []) == sampler.logprobs(logits, []) == []


def test_the_ends_of_the_range_never_give_a_banned_token(target, sampler):
    logits = torch.zeros(1, 9000, device=target.device)
    bias = Bias(np.array([0, 8999], np.int32), np.full(2, -np.inf, np.float32))
    assert sampler.sample(logits, [SampleRequest(0, 1.0, uniform=point, bias=bias) for point in (0, 1 - 2**-53)]) == [
        1,
        8998,
    ]


@pytest.mark.parametrize("repetition", [1e-30, 1e38])
def test_extreme_penalties_match_the_reference(target, sampler, repetition):
    logits = torch.tensor([[1e12, -1e12, 0], [-9, -8, -7]])
    penalties = Penalties(np.arange(3, dtype=np.int32), np.zeros(3, np.float32), repetition)
    sample_requests = [SampleRequest(row, 1.0, uniform=0.5, penalties=penalties) for row in range(2)]
    assert sampler.sample(logits.to(target.device), sample_requests) == ReferenceOps().sample(logits, sample_requests)


def test_logprobs_match_the_reference(target, sampler):
    logits = torch.cat([torch.randn(1, 5003) * 4, torch.randn(1, 5003).round(), torch.full((1, 5003), torch.nan)])
    queries = [(0, 17, 0), (0, 5002, 5), (2, 1, 3), (1, 4, 20), (1, 0, 6000), (1, 9, 0), (0, 3, 0)]
    expected = ReferenceOps().logprobs(logits, queries)
    for found, wanted in zip(sampler.logprobs(logits.to(target.device), queries), expected, strict=True):
        assert found[1:3] == wanted[1:3]
        assert [found[0], *found[3]] == pytest.approx([wanted[0], *wanted[3]], abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("token_id", [4, -1])
def test_a_token_outside_the_vocabulary_never_reaches_the_gpu(target, sampler, token_id):
    logits, bias = torch.zeros(2, 4, device=target.device), Bias(np.array([token_id], np.int32), np.ones(1, np.float32))
    with pytest.raises(ValueError, match="vocabulary"):
        sampler.sample(logits, [SampleRequest(0, bias=bias), SampleRequest(1)])
    with pytest.raises(ValueError, match="vocabulary"):
        sampler.logprobs(logits, [(0, token_id, 0)])
