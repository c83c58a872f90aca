import pytest
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from octavo.sampling_params import SamplingParams
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.detokenizer import OutputText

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
@pytest.mark.slow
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


@pytest.fixture(scope="module")
def theirs(by_style):
    return {style: AutoTokenizer.from_pretrained(tokenizer.folder) for style, tokenizer in by_style.items()}


@pytest.mark.parametrize("style", ["byte_level", "byte_fallback", "metaspace"])
@settings(seeded, max_examples=100)
@given(parts=st.lists(st.text(max_size=4) | st.integers(0, 599), max_size=12), skip=st.booleans())
def test_any_characters_among_any_tokens_decode_as_in_transformers(by_style, theirs, style, parts, skip):
    tokenizer = by_style[style]
    prompt = tokenizer.encode("a")
    ids = [n for part in [*parts, "."] for n in (tokenizer.encode(part, False) if isinstance(part, str) else [part])]
    # A vocabulary's own byte tokens could form invalid runs, of which Transformers loses the valid bytes too.
    assume(not any(isinstance(part, int) and "<0x" in (tokenizer.backend.id_to_token(part) or "") for part in parts))
    text = tokenizer.decode(prompt, skip) + "".join(stream(tokenizer, ids, prompt, skip_special_tokens=skip)[0])
    assert text == theirs[style].decode(prompt + ids, skip_special_tokens=skip)


@seeded
@given(content=st.binary(max_size=12))
def test_any_byte_tokens_read_as_python_reads_the_bytes(by_style, content):
    tokenizer = by_style["byte_fallback"]
    ids = [tokenizer.backend.token_to_id(f"<0x{byte:02X}>") for byte in content + b"."]
    assert "".join(stream(tokenizer, ids, tokenizer.encode("a"))[0]) == (content + b".").decode(errors="replace")


@settings(seeded, max_examples=400)
@given(
    text=st.text("xz", max_size=16),
    stops=st.lists(st.text("xz", min_size=2, max_size=7), min_size=1, max_size=8),
    unchecked=st.integers(0, 16),
)
def test_stops_that_overlap_hold_back_exactly_what_could_still_match(by_style, text, stops, unchecked):
    tokenizer = by_style["byte_level"]
    ids = [tokenizer.encode(character, False)[0] for character in text]
    pieces, stop = stream(tokenizer, ids, unchecked=unchecked, stop=stops)
    for end in range(1, len(text) + 1):
        so_far, shown = text[:end], "".join(pieces[:end])
        if end > unchecked and (matches := [own for own in stops if so_far.endswith(own)]):
            assert stop == max(matches, key=len)
            assert "".join(pieces) == so_far.removesuffix(stop)
            return
        held = max(size for own in stops for size in range(len(own)) if so_far.endswith(own[:size]))
        assert shown == so_far[: end - held]
    assert ("".join(pieces), stop) == (text, None)


@pytest.mark.parametrize("token", ["🦜", "</s>", "x"])
def test_nothing_that_is_kept_grows_with_the_output(by_style, token):
    tokenizer = by_style["byte_level"]
    output = OutputText(tokenizer, [1], SamplingParams(stop=["x" * 9 + "z", "\ufffd" * 9 + "z"]))
    token_id = tokenizer.encode(token, False)[0]
    for _ in range(2000):
        output.append(token_id, check_stop=True)
        output.take()
    assert sum(len(value) for value in vars(output).values() if isinstance(value, str | bytes | list)) <= 10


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
