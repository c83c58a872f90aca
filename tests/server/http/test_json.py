"""Measuring, reading and writing JSON, against Python's own parser and encoder."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from octavo.errors import InvalidRequestError
from octavo.server.http import json_reading, json_shape, json_writing
from octavo.server.http.json_shape import Shape, measure
from octavo.server.openai.bodies import ChatBody, CompletionBody
from octavo.server.openai.pooling_bodies import RerankBody
from octavo.server.openai.responses_body import ResponsesBody

TEXTS = st.text('[]{}"\\,:aé🦜', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from([0.5, -1.25]) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def count(value):
    """The depth, what counts as a value, and what counts as an eighth."""
    if isinstance(value, str):
        return 0, 1, sum(map(value.count, "[{,"))
    if not isinstance(value, list | dict):
        return (0, 1, 0) if isinstance(value, float) else (0, 0, 1)
    parts = [count(item) for item in ([*value, *value.values()] if isinstance(value, dict) else value)]
    depths, large, small = zip((0, 0, 0), *parts, strict=True)
    return 1 + max(depths), 1 + sum(large), sum(small)


@seeded
@given(VALUES, st.integers(1, 9), st.booleans())
def test_measure_agrees_with_the_parsed_value_wherever_the_pieces_end(value, piece_bytes, is_ascii):
    depth, large, small = count(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_shape, "_PIECE_BYTES", piece_bytes)
        shape = measure(json.dumps(value, ensure_ascii=is_ascii).encode())
    assert (shape.depth, shape.is_ascii) == (depth, json.dumps(value, ensure_ascii=False).isascii())
    assert large + (small - 1) // 8 <= shape.value_count <= large + (small + large) // 8


def test_floats_count_in_any_spelling():
    for number in (b"1.5,", b"1e5,", b"1.5E-5,"):
        assert measure(b"[" + number * 80 + b"true]").value_count == 81


def test_measure_stops_once_it_is_past_a_limit():
    content = b"[" + b"[]," * 3_000_000
    assert 1000 < measure(content, Shape(9, 1000)).value_count < 50_000
    assert 9 < measure(b"[" * 3_000_000, Shape(9, 10**9)).depth < 100_000


@seeded
@given(st.dictionaries(TEXTS, VALUES))
def test_long_texts_read_and_large_values_write_like_small_ones(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reading, "_LONG_BYTES", 0)
        patch.setattr(json_writing, "_ITEMS_AT_ONCE", 2)
        patch.setattr(json_writing, "_BLOCK_CHARACTERS", 7)
        assert repr(json_reading.parse_object(json.dumps(value).encode())) == repr(value)
        compact = {"separators": (",", ":")}
        assert json_writing.large_event_json(value) == json.dumps(value, **compact)
        assert b"".join(json_writing.large_body_blocks(value)).decode() == json.dumps(
            value, ensure_ascii=False, **compact
        )


@pytest.mark.parametrize("padding", [0, 100_000])
def test_numbers_that_json_or_python_cannot_hold(padding):
    def read(text):
        return json_reading.parse_object(text.encode() + b" " * padding)

    for number in ("NaN", "-Infinity", "1e999"):
        with pytest.raises(InvalidRequestError) as refusal:
            read(f'{{"a": 1.5, "tools": [{{"b": {number}}}]}}')
        assert refusal.value.field == "tools"
    assert read('{"logit_bias": {"1": -Infinity}}') == {"logit_bias": {"1": -math.inf}}
    with pytest.raises(InvalidRequestError, match="digits"):
        read('{"seed": ' + "9" * 5000 + "}")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionBody, {"prompt": [None] * 1000}),
        (CompletionBody, {"prompt": [[None] * 1000]}),
        (CompletionBody, {"prompt": "a", "logit_bias": {f"k{index}": None for index in range(1000)}}),
        (ChatBody, {"messages": [0] * 1000, "tools": [0] * 1000}),
        (ResponsesBody, {"input": "a", "metadata": dict.fromkeys(map(str, range(1000)))}),
        (RerankBody, {"query": "a", "documents": [{"text": "a", **dict.fromkeys(map(str, range(1000)))}] * 9}),
    ],
)
def test_a_long_field_is_refused_at_its_first_fault(kind, body):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate(body)
    assert refusal.value.error_count() <= 5
