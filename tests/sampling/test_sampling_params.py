import dataclasses
import math

import numpy
import pytest

from octavo import SamplingParams
from octavo.errors import InvalidRequestError

NUMBERS = ["presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p", "min_p"]
INTEGERS = ["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs"]


def assert_refused(name, value):
    with pytest.raises(InvalidRequestError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.field == name


def test_order_and_defaults_are_vllm_s():
    expected = (1, 0.0, 0.0, 1.0, 1.0, 1.0, 0, 0.0, None, [], [], False, 16, 0, None)
    assert dataclasses.astuple(SamplingParams())[: len(expected)] == expected


@pytest.mark.parametrize("name", NUMBERS + INTEGERS)
def test_what_is_no_usable_number_is_refused(name):
    for value in (math.nan, math.inf, -math.inf, True, "1", [1], 10**5000, -(10**5000), 1j):
        assert_refused(name, value)
    assert_refused(name, 1.5 if name in INTEGERS else None)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", [0, 16385]),
        ("presence_penalty", [-2.1, 2.1]),
        ("frequency_penalty", [-2.1, 2.1]),
        ("repetition_penalty", [0]),
        ("temperature", [-0.1, 2.1]),
        ("top_p", [0, 1.1]),
        ("top_k", [-2]),
        ("min_p", [-0.1, 1.1]),
        ("max_tokens", [0]),
        ("min_tokens", [-1, 17]),
        ("logprobs", [-2]),
        ("stop", ["", ["a", ""], [1], 3, b"a"]),
        ("stop_token_ids", [3, "3", [-1], [True], [2**40]]),
        ("ignore_eos", ["false", None]),
        ("output_kind", ["delta"]),
    ],
)
def test_a_value_out_of_range_is_refused(name, values):
    for value in values:
        assert_refused(name, value)


def test_values_are_normalised():
    params = SamplingParams(temperature=1e-30, seed=-1, stop="a", stop_token_ids=numpy.array([3]))
    assert (params.temperature, params.seed, params.stop, params.stop_token_ids) == (0.01, None, ["a"], [3])
    assert type(params.stop_token_ids[0]) is int
    assert SamplingParams(temperature=0).temperature == 0


def test_stop_strings_need_text():
    with pytest.raises(InvalidRequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_from_optional():
    params = SamplingParams.from_optional(top_p=None, top_k=3, max_tokens=None)
    assert params == SamplingParams(top_k=3, max_tokens=None)
