import base64
import json
from pathlib import Path

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

from octavo import LLM, SamplingParams
from octavo.errors import CheckpointError, InvalidRequestError
from octavo.text.tokenizer import Tokenizer
from tests.support.text import english_text
from tests.support.tiny_models import CHAT_TEMPLATE, VOCABULARY_SIZE, save_tiny_model, tiny_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[THINK]"]


@pytest.fixture(scope="module")
def tekken():
    """It ranks more tokens than the model has, as the published files do."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    merged = tiny_tokenizer().convert_ids_to_tokens(range(259, VOCABULARY_SIZE))
    pieces = [*(bytes([byte]) for byte in range(256)), b"zqzq", *(bytes(map(byte_of.get, token)) for token in merged)]
    return {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|\s+|.",
            "default_vocab_size": VOCABULARY_SIZE,
            "default_num_special_tokens": 24,
        },
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(SPECIAL)],
    }


def save(folder, content):
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


def test_ids_equal_those_of_transformers_converter(tmp_path, tekken):
    tokenizer = Tokenizer.load(save(tmp_path, tekken))
    expected = MistralConverter(str(tmp_path / "tekken.json")).converted()
    for text in ["", english_text()[:4000], "zqzq[INST]naïve 12 🦜\n[THINK]<SPECIAL_23></s>"]:
        assert tokenizer.encode(text) == [1, *expected.encode(text).ids] == tokenizer.to_transformers().encode(text)
        assert tokenizer.decode(tokenizer.encode(text, False)) == text
    assert (tokenizer.eos_token_id, tokenizer.special_token_ids) == (2, set(range(24)))


def test_the_first_files_list_no_special_tokens(tmp_path, tekken):
    tokenizer = Tokenizer.load(save(tmp_path, {**tekken, "special_tokens": None}))
    assert tokenizer.encode("[TOOL_CALLS]<pad>[TOOL_CONTENT]<SPECIAL_20>") == [1, 9, 11, 19, 20]


def test_a_model_with_no_other_tokenizer(tmp_path, tekken):
    for path in Path(save_tiny_model(tmp_path, "mistral")).iterdir():
        if path.name.startswith(("tokenizer", "chat_template")):
            path.unlink()
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1)
    with LLM(save(tmp_path, tekken)) as llm:
        assert llm.generate("zqzq", params, use_tqdm=False)[0].prompt_token_ids == [1, 24 + 256]
        with pytest.raises(InvalidRequestError, match=r"no default chat template.*--chat-template"):
            llm.chat(messages, params, use_tqdm=False)
    (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    with LLM(tmp_path) as llm:
        assert llm.chat(messages, params, use_tqdm=False)[0].prompt_token_ids.count(1) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: {"config": {}}, "lacks the key 'default_num_special_tokens'"),
        (lambda file: {"vocab": file["vocab"][:300]}, "324 different tokens, and states 509"),
        (lambda file: {"vocab": file["vocab"][::-1]}, "not in the order of their ranks"),
        (lambda file: {"special_tokens": [{"rank": 24, "token_str": "<s>"}]}, "do not fit"),
        (lambda file: {"config": {**file["config"], "pattern": "("}}, "parenthesis"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, tekken, change, message):
    with pytest.raises(CheckpointError, match=rf"tekken\.json: .*{message}"):
        Tokenizer.load(save(tmp_path, tekken | change(tekken)))
