import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.sampling_params import SamplingParams
from octavo.text.output_text import OutputText
from octavo.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
FRAGMENTS = ["the", " object", " ", "\n", "é", "龘", "🦜", "1", "</s>", "ab"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@pytest.fixture(scope="module")
def by_style(make_folder, tokenizer_files):
    return {style: Tokenizer.load(make_folder(style)) for style in tokenizer_files}


def stream(tokenizer, token_ids, prompt=(1,), unchecked=0, **params):
    """The pieces shown, and the stop string that matched."""
    output = OutputText(tokenizer, list(prompt), SamplingParams(**params))
    pieces, stop = [], None
    for count, token_id in enumerate(token_ids):
        stop = output.append(token_id, check_stop=count >= unchecked)
        pieces.append(output.take())
        if stop:
            break
    output.finish()
    return [*pieces, output.take()], stop


@pytest.mark.parametrize("style", ["byte_level", "byte_fallback", "metaspace"])
@seeded
@given(prompt=texts, text=texts, skip=st.booleans())
def test_output_continues_the_prompt_as_the_library_decodes_it(by_style, style, prompt, text, skip):
    tokenizer = by_style[style]
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(text, False)
    pieces, _ = stream(tokenizer, ids, prompt_ids, skip_special_tokens=skip)
    assert tokenizer.decode(prompt_ids, skip) + "".join(pieces) == tokenizer.decode(prompt_ids + ids, skip)


@seeded
@given(ids=st.lists(st.integers(0, 620), max_size=30))
def test_random_tokens_decode_as_in_the_library(by_style, ids):
    tokenizer = by_style["byte_level"]
    ids = [*ids, *tokenizer.encode(".", False)]
    assert "".join(stream(tokenizer, ids)[0]) == tokenizer.decode(ids, skip_special_tokens=True)


@settings(seeded, max_examples=600)
@given(
    parts=st.lists(st.sampled_from(["t", "h", "e", "the", " the", " ", "龘"]), max_size=12),
    stops=st.lists(st.text("the 龘", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stop_strings_equal_a_plain_search(by_style, parts, stops, include):
    tokenizer = by_style["byte_level"]
    ids = [token_id for part in parts for token_id in tokenizer.encode(part, False)]
    expected, expected_stop = "".join(parts), None
    for end in range(len(expected) + 1):
        if matches := [stop for stop in stops if expected[:end].endswith(stop)]:
            expected_stop = max(matches, key=len)
            expected = expected[: end if include else end - len(expected_stop)]
            break
    pieces, stop = stream(tokenizer, ids, stop=stops, include_stop_str_in_output=include)
    assert ("".join(pieces), stop) == (expected, expected_stop)


def test_only_a_possible_start_is_held_back(by_style):
    tokenizer = by_style["byte_level"]
    ids = [tokenizer.encode(character, False)[0] for character in "1 7 6 7"]
    assert stream(tokenizer, ids, stop=" 7 8") == (["1", "", "", "", " 7 6", "", "", " 7"], None)


def test_match_that_ends_while_unchecked_is_kept_as_text(by_style):
    tokenizer = by_style["byte_level"]
    ids = [tokenizer.encode(character, False)[0] for character in "1231234"]
    pieces, stop = stream(tokenizer, ids, unchecked=4, stop="12")
    assert ("".join(pieces), stop) == ("123", "12")


@pytest.mark.parametrize("style", ["byte_level", "byte_fallback"])
def test_characters_come_whole_or_not_at_all(by_style, style):
    tokenizer = by_style[style]
    pieces, _ = stream(tokenizer, tokenizer.encode("龘🦜鬱", False)[:-1])
    assert [piece for piece in pieces if piece] == ["龘", "🦜"]


def test_a_run_of_invalid_bytes_does_not_pile_up(by_style):
    tokenizer = by_style["byte_level"]
    lead_byte = tokenizer.encode("🦜", False)[0]
    assert stream(tokenizer, [lead_byte] * 1000)[0] == ["", *["\ufffd"] * 999, ""]


@pytest.mark.parametrize(("is_spaced", "expected"), [(True, " a <x> <y> a"), (False, " a <x><y> a")])
def test_spaces_between_special_tokens(is_spaced, expected):
    # With no decoder, the library joins tokens with spaces.
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    backend.add_special_tokens(["<x>", "<y>"])
    options = {"skip_special_tokens": False, "spaces_between_special_tokens": is_spaced}
    assert "".join(stream(Tokenizer(backend, {}), [0, 1, 2, 0], [0], **options)[0]) == expected
