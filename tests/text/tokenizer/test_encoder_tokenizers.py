"""The tokenizers of BERT and XLM-RoBERTa, with pairs and truncation, against Transformers."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from octavo import EngineArgs, PoolingParams
from octavo.config.pooling import TextSettings
from octavo.engine.pooling_requests import PoolingInput, PoolingOptions, PoolingRequests
from octavo.errors import InvalidRequestError
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.long_text import LongTexts
from tests.support.text import english_text

# These download real models.
pytestmark = pytest.mark.slow

BERT = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "",
    "Héllo  WÖRLD,\n\t你好! ",
    " a <mask> [MASK] b</s>[SEP]",
    "ﬁne 🦜 \x00",
    "x" * 120,
    "unbelievably long " * 90,
]


def download(model):
    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "special_tokens_map.json"]))


def load_without_transformers(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        return Tokenizer.load(folder)


def requests_for(folder, **settings):
    config = SimpleNamespace(
        source=SimpleNamespace(folder=folder), arguments=EngineArgs("m"), max_model_len=1024, vocabulary_size=10**6
    )
    config.texts = TextSettings(**settings)
    requests = PoolingRequests(SimpleNamespace(config=config, tokenizer=load_without_transformers(folder)))

    def build(contents, length=None, **options):
        params = PoolingParams(truncate_prompt_tokens=length)
        return requests.build([PoolingInput(own, params, "input", 0) for own in contents], PoolingOptions(**options))

    return build


@pytest.fixture(scope="module", params=[BERT, "cross-encoder/ms-marco-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"])
def both(request):
    folder = download(request.param)
    return requests_for(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_texts_and_pairs_are_truncated_as_if_read_whole(both, side, monkeypatch):
    build, _ = both
    long, longer = english_text()[:8000], english_text()[::-1] * 2
    contents = [longer, ("why?", longer), (longer, "why?"), (long, longer), (longer, long)]

    def truncated():
        return [own.prompt_token_ids for size in (64, 65) for own in build(contents, size, truncation_side=side)]

    found = truncated()
    # Transformers takes seconds for two long texts. The truncation of whole texts is compared with it below.
    monkeypatch.setattr(LongTexts, "shortened", lambda self, text, count, side: text)
    assert found == truncated()


def test_a_huge_input_is_refused_or_truncated_from_a_small_part(both, tokenized_chars):
    build, _ = both
    huge = english_text() * 1000
    for content in (huge, ("why?", huge), (huge, "why?")):
        with pytest.raises(InvalidRequestError, match=r"index 0 of `input`.*maximum context length is 1024"):
            build([content])
        assert len(build([content], 100)[0].prompt_token_ids) == 100
    assert sum(tokenized_chars) < 200_000


@pytest.mark.parametrize("filler", ["x", " ", "\x00", "\u0301", "龥"], ids=ascii)
def test_a_long_input_that_fits_is_not_refused(both, filler):
    build, theirs = both
    text = f"a {filler * 140_000} b"
    if len(expected := theirs(text).input_ids) <= 1024:
        assert build([text])[0].prompt_token_ids == expected
    else:
        with pytest.raises(InvalidRequestError, match="maximum context length"):
            build([text])


def test_texts_are_neither_padded_nor_cut(both):
    build, theirs = both
    assert [request.prompt_token_ids for request in build(TEXTS)] == theirs(TEXTS).input_ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [None, 6, 7, 12, 13])
def test_pairs_and_truncation(both, side, length):
    build, theirs = both
    theirs.truncation_side = side
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
    texts = [" ".join(words[:count]) for count in (0, 1, 4, 5, 10, 11)]
    cut = {"truncation": length is not None, "max_length": length}
    singles = build(texts, length, truncation_side=side)
    assert [request.prompt_token_ids for request in singles] == theirs(texts, **cut).input_ids

    pairs = [(first, second) for first in texts for second in texts]
    expected = theirs(*map(list, zip(*pairs, strict=True)), return_token_type_ids=True, **cut)
    for at, request in enumerate(build(pairs, length, truncation_side=side)):
        count = len(request.prompt_token_ids)
        start = request.second_text_start or count
        assert request.prompt_token_ids == expected.input_ids[at], pairs[at]
        assert [0] * start + [1] * (count - start) == expected.token_type_ids[at]


def test_a_cut_that_leaves_only_special_tokens_is_refused(both):
    with pytest.raises(InvalidRequestError, match="no room for text"):
        both[0](["some text"], 2)


@pytest.mark.parametrize(
    "settings", [{}, {"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}]
)
def test_berts_settings_are_followed(tmp_path, settings):
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(download(BERT) / name, tmp_path / name)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ours = load_without_transformers(tmp_path)
    assert ours.special_tokens == theirs.special_tokens_map
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
    assert ours.decode(ours.encode(TEXTS[1])) == theirs.decode(theirs.encode(TEXTS[1]))

    assert requests_for(tmp_path, lowers_case=True)(["Hello"])[0].prompt_token_ids == theirs.encode("hello")
