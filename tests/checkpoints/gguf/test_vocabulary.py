import io
import json
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import (
    AutoTokenizer,
    BertTokenizer,
    GemmaTokenizer,
    LlamaTokenizer,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
    XLMRobertaTokenizer,
)

from octavo import LLM, SamplingParams
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.tokens import Tokens
from octavo.checkpoints.gguf.vocabulary import read_tokenizer
from octavo.checkpoints.repository import Folder
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer
from tests.support.gguf_models import save_gguf, tiny_model, tokenizer_keys, wordpiece_keys, write_file
from tests.support.tiny_models import tiny_tokenizer

TEXTS = [
    "",
    " ",
    "  two spaces, and WE'LL  see 1234567  8 \t\n\n  x \r\n",
    "naïve cafe\u0301 日本語 🦜 camelCase/path\n",
    topics["types"][:5000],
]


PIECES = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a", "\n", "<|user|>"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 3],
}


def metadata_of(folder, keys, architecture="llama"):
    write_file(folder / "vocabulary.gguf", architecture, keys, {})
    return GgufFiles.open(Folder(folder), ["vocabulary.gguf"])[1]


def load(folder, keys, architecture="llama"):
    return Tokenizer.load(read_tokenizer(metadata_of(folder, keys, architecture)))


def test_smollm2(smollm2, tmp_path):
    original = AutoTokenizer.from_pretrained(smollm2)
    expected = tokenizers.Tokenizer.from_file(hf_hub_download(smollm2, "tokenizer.json"))
    tokenizer = load(tmp_path, tokenizer_keys(original, "smollm"))
    for text in [*TEXTS, "<|im_start|>user\nHi<|im_end|>"]:
        assert tokenizer.encode(text) == expected.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.special_token_ids == set(expected.get_added_tokens_decoder())


@pytest.mark.parametrize(("pre", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwen(smollm2, tmp_path, pre, kind):
    model = json.loads(AutoTokenizer.from_pretrained(smollm2).backend_tokenizer.to_str())["model"]
    expected = kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    expected.add_tokens(["<tool call>"])
    tokenizer = load(tmp_path, tokenizer_keys(expected, pre))
    cut = expected.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert tokenizer.backend.pre_tokenizer.pre_tokenize_str("हिन्दी !\u0301a") == cut("हिन्दी !\u0301a")
    for text in [*TEXTS, "a<tool call>b<|endoftext|>"]:
        assert tokenizer.encode(text) == expected.encode(text)
    assert tokenizer.decode(tokenizer.encode("<tool call><|endoftext|>"), skip_special_tokens=True) == "<tool call>"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["getURL", "'", "S", "Ġ12345"]),
        ("llama-bpe", ["getURL", "'S", "Ġ", "123", "45"]),
        ("tekken", ["get", "URL", "'S", "Ġ", *"12345"]),
        ("tekken-num3", ["get", "URL", "'S", "Ġ", "12", "345"]),
        *((pre, ["getURL", "'S", "Ġ", "123", "45"]) for pre in ("glm4", "lfm2")),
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


@pytest.mark.parametrize(("architecture", "whole"), [("llama", False), ("smollm3", True)])
def test_smollm3_prefers_whole_words_though_its_kind_does_not(tmp_path, architecture, whole):
    keys = tokenizer_keys(tiny_tokenizer(), "smaug-bpe")
    keys["tokenizer.ggml.tokens"] += ["zqzq"]
    keys["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)]
    assert (load(tmp_path, keys, architecture).encode("zqzq") == [509]) is whole


def test_gemma4_follows_its_merges_and_keeps_its_markers_special(tmp_path):
    markers = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>']
    control = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>"]
    # The merges are not in the order of the tokens, and every score is the same.
    plain = ["▁", "a", "b", "\n", "</s>", "▁a", "ab", "\n\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges, tokens = [("a", "b"), ("▁", "a"), ("\n", "\n")], [*control, *markers, *plain]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    expected = GemmaTokenizer(vocabulary, merges, extra_special_tokens=["<turn|>", *markers])
    keys = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [3] * len(control) + [4] * len(markers) + [1] * 8 + [6] * 256,
        "merges": [" ".join(merge) for merge in merges],
        "bos_token_id": 2,
        "add_bos_token": False,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = load(tmp_path, keys, "gemma4")
    for text in [" ab a\n\n\n🦜", 'a<|tool_call>b<|"|> a</s><turn|>']:
        assert tokenizer.encode(text) == [2, *expected.encode(text, add_special_tokens=False)]
        assert tokenizer.decode(tokenizer.encode(text, False)) == text
    assert tokenizer.special_token_ids == set(expected.all_special_ids)
    ends = Tokens(metadata_of(tmp_path, keys)).end_ids
    assert [tokens[token_id] for token_id in ends] == ["<eos>", "<turn|>", "<|tool_response>"]


@pytest.mark.parametrize(("lowercase", "first"), [(None, "cls"), (False, "bos")])
def test_wordpiece(tmp_path, lowercase, first):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "un", "##able", "able", "Able", "cafe", "日", ",", "["]
    expected = BertTokenizer({piece: index for index, piece in enumerate(pieces)}, do_lower_case=lowercase is None)
    keys = wordpiece_keys(expected) | {"tokenizer.ggml.normalizer.lowercase": lowercase}
    keys[f"tokenizer.ggml.{first}_token_id"] = keys.pop("tokenizer.ggml.bos_token_id")
    tokenizer = load(tmp_path, keys, "bert")
    for text in ["", "Able, unable ableun Café 日本 [MASK] [able"]:
        assert tokenizer.encode(text) == expected.encode(text)


def test_unigram(tmp_path):
    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [("▁", -2.0), ("a", -3.0), ("b", -3.0), ("▁a", -4.5), ("ab", -1.0), ("<mask>", 0.0)]
    expected, (tokens, scores) = XLMRobertaTokenizer(pieces), map(list, zip(*pieces, strict=True))
    keys = {"model": "t5", "tokens": tokens, "scores": scores, "token_type": [3, 3, 3, 2, 1, 1, 1, 1, 1, 3]}
    keys |= {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3, "add_space_prefix": True}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"bert.attention.causal": False}
    tokenizer = load(tmp_path, keys, "bert")
    for text in ["", " ab  a\nba c"]:
        assert tokenizer.encode(text) == expected.encode(text)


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


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [("phi3", None, [1, 6, 3, 4]), ("llama", "Phi-3 mini", [1, 6, 3, 4]), ("llama", None, [1, 6, 3, 5, 4])],
)
def test_only_phi3_markers_swallow_white_space(tmp_path, architecture, name, expected):
    assert load(tmp_path, {**PIECES, "general.name": name}, architecture).encode("<|user|>\na") == expected


def test_gemma_has_no_space_prefix_where_its_file_does_not_say(tmp_path):
    assert load(tmp_path, PIECES, "gemma3").encode("a<|user|>a") == [1, 4, 6, 4]


@pytest.mark.parametrize(
    ("scheme", "options"), [("first", {}), ("always", {"legacy": True}), ("never", {"add_prefix_space": False})]
)
def test_where_the_space_prefix_goes(tmp_path, scheme, options):
    vocabulary = {token: index for index, token in enumerate(PIECES["tokenizer.ggml.tokens"])}
    expected = LlamaTokenizer(vocabulary, [], extra_special_tokens=["<|user|>"], **options)
    assert expected.backend_tokenizer.pre_tokenizer.prepend_scheme == scheme
    tokenizer = load(tmp_path, {**PIECES, "tokenizer.ggml.metaspace.prepend_scheme": scheme})
    for text in ("a<|user|>a a", "<|user|>a", " a"):
        assert tokenizer.encode(text, add_special_tokens=False) == expected.encode(text, add_special_tokens=False)


def test_a_file_that_asks_for_composed_characters(tmp_path):
    tokenizer = load(tmp_path, {**tokenizer_keys(tiny_tokenizer()), "tokenizer.ggml.normalizer.nfc": True})
    assert tokenizer.encode("cafe\u0301") == tiny_tokenizer().encode("caf\xe9")


@pytest.mark.parametrize(
    ("pre", "stated", "adds"),
    [
        *((pre, None, True) for pre in ("sentencepiece", "llama-bpe", "llama3", "llama-v3", "tekken", "lfm2")),
        *((pre, None, False) for pre in ("gpt-2", "qwen2", "smollm", "command-r", "deepseek-coder", "dbrx")),
        *((pre, None, False) for pre in ("qwen35", "glm4", "gpt-4o", "smaug-bpe", "refact")),
        ("sentencepiece", False, False),
        ("llama-bpe", False, False),
        ("qwen2", True, True),
    ],
)
def test_which_files_ask_for_a_bos(tmp_path, pre, stated, adds):
    keys = PIECES if pre == "sentencepiece" else tokenizer_keys(tiny_tokenizer(), pre)
    assert load(tmp_path, {**keys, "tokenizer.ggml.add_bos_token": stated}).settings["add_bos_token"] is adds


def test_a_bos_outside_the_vocabulary_gives_way_to_the_default(tmp_path):
    assert load(tmp_path, {**PIECES, "tokenizer.ggml.bos_token_id": 99}).encode("") == [1]


@pytest.mark.parametrize("kind", ["NORMAL", "USER_DEFINED", "UNUSED"])
def test_an_end_of_turn_of_another_type_ends_the_reply(tmp_path, kind):
    keys = tokenizer_keys(tiny_tokenizer())
    last = keys["tokenizer.ggml.tokens"].pop()
    keys["tokenizer.ggml.merges"] = [merge for merge in keys["tokenizer.ggml.merges"] if merge.replace(" ", "") != last]
    keys["tokenizer.ggml.tokens"].append("<|end|>")
    keys["tokenizer.ggml.token_type"][508] = int(gguf.TokenType[kind])
    save_gguf(tmp_path / "model.gguf", tiny_model("phi3"), keys=keys)
    with LLM(tmp_path / "model.gguf") as llm:
        [result] = llm.generate("a<|end|>", SamplingParams(allowed_token_ids=[508]), use_tqdm=False)
    [output] = result.outputs
    assert (result.prompt_token_ids[1:], output.finish_reason, output.text) == ([508], "stop", "")


@pytest.mark.parametrize(
    ("types", "keys", "ends"),
    [
        ({"<EOT>": 4, "<｜end▁of▁sentence｜>": 4, "<|file_sep|>": 3, "<think>": 4}, {}, [7, 8, 9]),
        ({"<|end|>": 4, "<|return|>": 4, "<|call|>": 3}, {}, [8, 9]),
        ({"<stop>": 4, "<halt>": 4, "<go>": 4}, {"eos_token_ids": [2, 7], "eot_token_id": 8}, [7, 8]),
    ],
    ids=["by text", "harmony", "declared"],
)
def test_end_tokens_are_special(tmp_path, types, keys, ends):
    keys = {**PIECES, **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    keys["tokenizer.ggml.tokens"] = [*PIECES["tokenizer.ggml.tokens"], *types]
    keys["tokenizer.ggml.token_type"] = [*PIECES["tokenizer.ggml.token_type"], *types.values()]
    assert Tokens(metadata_of(tmp_path, keys)).end_ids == [2, *ends]
    assert load(tmp_path, keys).special_token_ids == {0, 1, 2, 6, *ends}


@pytest.mark.parametrize(("kind", "ends"), [("CONTROL", [2, 6]), ("NORMAL", [6]), ("USER_DEFINED", [6])])
def test_the_html_tag_ends_no_reply(tmp_path, kind, ends):
    types = [2, 3, int(gguf.TokenType[kind]), 1, 1, 1, 3]
    keys = {**PIECES, "tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": 6}
    assert Tokens(metadata_of(tmp_path, keys)).end_ids == ends


def test_named_chat_templates(tmp_path):
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools {{ eos_token }}"}
    template = ChatTemplate.load(load(tmp_path, {**tokenizer_keys(tiny_tokenizer()), **named}))
    messages = [{"role": "user", "content": "Hi"}]
    assert template.render(messages).startswith("<s><|im_start|>user")
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert template.render(messages, tools=tools) == "tools <|im_end|>"
