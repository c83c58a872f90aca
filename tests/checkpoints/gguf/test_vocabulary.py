import io
import json
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, Qwen2Tokenizer

from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.vocabulary import read_tokenizer
from octavo.checkpoints.repository import Folder
from octavo.text.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer
from tests.support.gguf_models import tokenizer_keys, write_file
from tests.support.tiny_models import tiny_tokenizer

TEXTS = [
    "",
    " ",
    "  two spaces, and WE'LL  see 1234567  8 \t\n\n  x \r\n",
    "naïve cafe\u0301 日本語 🦜 camelCase/path\n",
    topics["types"][:5000],
]


def load(folder, keys, architecture="llama"):
    write_file(folder / "vocabulary.gguf", architecture, keys, {})
    return Tokenizer.load(read_tokenizer(GgufFiles.open(Folder(folder), ["vocabulary.gguf"])[1]))


def test_smollm2(smollm2, tmp_path):
    original = AutoTokenizer.from_pretrained(smollm2)
    expected = tokenizers.Tokenizer.from_file(hf_hub_download(smollm2, "tokenizer.json"))
    tokenizer = load(tmp_path, tokenizer_keys(original, "smollm"))
    for text in [*TEXTS, "<|im_start|>user\nHi<|im_end|>"]:
        assert tokenizer.encode(text) == expected.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.special_token_ids == set(expected.get_added_tokens_decoder())


def test_qwen2(smollm2, tmp_path):
    model = json.loads(AutoTokenizer.from_pretrained(smollm2).backend_tokenizer.to_str())["model"]
    expected = Qwen2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    expected.add_tokens(["<tool call>"])
    tokenizer = load(tmp_path, tokenizer_keys(expected, "qwen2"))
    for text in [*TEXTS, "a<tool call>b<|endoftext|>"]:
        assert tokenizer.encode(text) == expected.encode(text)
    assert tokenizer.decode(tokenizer.encode("<tool call><|endoftext|>"), skip_special_tokens=True) == "<tool call>"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["getURL", "'", "S", "Ġ12345"]),
        ("llama-bpe", ["getURL", "'S", "Ġ", "123", "45"]),
        ("tekken", ["get", "URL", "'S", "Ġ", *"12345"]),
        ("gpt-4o", ["get", "URL'S", "Ġ", "123", "45"]),
    ],
)
def test_where_each_kind_cuts_words(tmp_path, pre, words):
    backend = load(tmp_path, tokenizer_keys(tiny_tokenizer(), pre)).backend
    assert [word for word, _ in backend.pre_tokenizer.pre_tokenize_str("getURL'S 12345")] == words


def test_llama3_adds_bos_and_prefers_whole_words(tmp_path):
    keys = tokenizer_keys(tiny_tokenizer(), "llama-bpe")
    keys["tokenizer.ggml.tokens"] += ["zqzq", "[PAD510]"]
    keys["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL), int(gguf.TokenType.UNUSED)]
    tokenizer = load(tmp_path, keys)
    assert tokenizer.encode("zqzq") == [0, 509]
    assert tokenizer.decode([509, 510]) == "zqzq"


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece(tmp_path, space_prefix):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=1500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(expected))
    types = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [expected.id_to_piece(token_id) for token_id in ids],
        "tokenizer.ggml.scores": [expected.get_score(token_id) for token_id in ids],
        "tokenizer.ggml.token_type": [*map(int, types), *[1] * (len(ids) - len(types))],
        "tokenizer.ggml.add_space_prefix": space_prefix,
    }
    tokenizer = load(tmp_path, keys)
    for text in TEXTS:
        assert tokenizer.encode(text) == expected.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert (tokenizer.eos_token_id, tokenizer.drops_leading_space) == (2, space_prefix)


@pytest.mark.parametrize(("architecture", "expected"), [("phi3", [1, 6, 3, 4]), ("llama", [1, 6, 3, 5, 4])])
def test_only_phi3_markers_swallow_white_space(tmp_path, architecture, expected):
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a", "\n", "<|user|>"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 3],
    }
    assert load(tmp_path, keys, architecture).encode("<|user|>\na") == expected


def test_named_chat_templates(tmp_path):
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools {{ eos_token }}"}
    template = ChatTemplate.load(load(tmp_path, {**tokenizer_keys(tiny_tokenizer()), **named}))
    messages = [{"role": "user", "content": "Hi"}]
    assert template.render(messages).startswith("<s><|im_start|>user")
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert template.render(messages, tools=tools) == "tools <|im_end|>"
