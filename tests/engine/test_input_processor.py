import numpy
import pytest

from octavo import SamplingParams
from octavo.errors import InvalidRequestError
from tests.engine.fake_model import CONTEXT, VOCABULARY_SIZE, fake_parts, ids


def build(prompt, params=None, **arguments):
    return fake_parts(**arguments)[0].from_prompt(prompt, params, "id")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("hi", "hi"),
        ({"prompt": "hi", "multi_modal_data": None}, "hi"),
        ({"prompt_token_ids": ids("hi")}, None),
        ({"prompt_token_ids": ids("hi"), "prompt": "label"}, "label"),
        (ids("hi"), None),
        (numpy.array(ids("hi")), None),
        (list(numpy.array(ids("hi"))), None),
    ],
)
def test_each_form_of_prompt(prompt, text):
    request = build(prompt)
    assert (request.prompt, request.prompt_token_ids) == (text, ids("hi"))
    assert {type(token_id) for token_id in request.prompt_token_ids} == {int}


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({}, "must be a string"),
        (None, "NoneType"),
        (b"hi", "bytes"),
        ({"prompt": 3}, "not int"),
        ({"prompt": "hi", "multi_modal_data": {"image": 1}}, "multi_modal_data"),
        ([1, True], "bool"),
        ([1.0], "float"),
        ([[1]], "list"),
        ([-1], "token id -1"),
        ([VOCABULARY_SIZE], "token id 128"),
        pytest.param([10**5000], "huge", id="huge"),
        ("a\ud800", "surrogate"),
        ("a" * CONTEXT, "256 tokens.* 256"),
        ("a" * 5000, "256 tokens.* 5000"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        build(prompt)
    assert caught.value.field == "prompt"


@pytest.mark.parametrize("values", [{"stop_token_ids": [VOCABULARY_SIZE]}, {"logprobs": 21}, {"logprobs": -1}])
def test_params_are_checked_against_the_model(values):
    with pytest.raises(InvalidRequestError) as caught:
        build("hi", SamplingParams(**values))
    assert caught.value.field in values


def test_all_logprobs_can_be_allowed():
    assert build("hi", SamplingParams(logprobs=-1), max_logprobs=-1).params.logprobs == VOCABULARY_SIZE


@pytest.mark.parametrize(("max_tokens", "max_length"), [(3, 5), (None, CONTEXT), (10**9, CONTEXT)])
def test_max_tokens_is_cut_to_the_context(max_tokens, max_length):
    assert build("hi", SamplingParams(max_tokens=max_tokens)).max_length == max_length


def test_a_request_is_a_snapshot():
    prompt, params = [1, 2], SamplingParams(stop=["a"])
    request = build(prompt, params)
    prompt.append(3)
    params.stop.append("b")
    assert (request.prompt_token_ids, request.params.stop) == ([1, 2], ["a"])
    params.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        build(prompt, params)


def test_the_model_s_defaults_apply_only_without_params():
    assert (build("hi").params.top_k, build("hi", SamplingParams()).params.top_k) == (7, 0)
