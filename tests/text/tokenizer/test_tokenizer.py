import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from octavo.errors import CheckpointError, InvalidRequestError
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.files import read_tokenizer

TEXTS = [
    "",
    "The object's  method,\n\n\tcalled   12345 times",
    "  leading space, trailing  1 ",
    "<s>a</s> b <s> c<extra> <tool> d<|endoftext|><pad>",
    "cafe\u0301 龘🦜 日本語 \x00 हिन्दी",
]
DECLARED = {
    "900": {"content": "<tool>", "special": False, "lstrip": True, "normalized": False},
    "1": {"content": "<s>", "special": True, "rstrip": True, "normalized": False},
    "0": {"content": "<unk>", "special": True, "normalized": False},
    "2": {"content": "</s>", "special": True, "normalized": False},
}


def assert_same_as_transformers(folder):
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.eos_token_id == theirs.eos_token_id
    for text in TEXTS:
        for flag in (True, False):
            ids = theirs.encode(text, add_special_tokens=flag)
            assert ours.encode(text, flag) == ids, text
            assert ours.decode(ids, flag) == theirs.decode(ids, skip_special_tokens=flag)


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("byte_level", {}),
        ("byte_level", {"add_bos_token": False, "add_eos_token": True}),
        ("byte_level", {"pad_token": "<pad>", "additional_special_tokens": ["<extra>"]}),
        ("byte_level", {"extra_special_tokens": {"image_token": "<extra>"}}),
        ("byte_level", {"pad_token": {"__type": "AddedToken", "content": "<pad>", "special": True}}),
        ("byte_level", {"added_tokens_decoder": DECLARED}),
        ("byte_level", {"split_special_tokens": True}),
        ("byte_level", {"tokenizer_class": "GPT2Tokenizer"}),
        ("byte_level", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("byte_level", {"tokenizer_class": "Qwen2Tokenizer", "model_type": "qwen2", "bos_token": None}),
        ("byte_level", {"model_type": "qwen2"}),
        ("byte_level", {"tokenizer_class": "Qwen2Tokenizer", "model_type": "qwen3_5"}),
        ("byte_fallback", {}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer"}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": DECLARED}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer", "model_type": "mistral"}),
        ("metaspace", {}),
    ],
)
def test_ids_and_text_equal_transformers(make_folder, style, settings):
    assert_same_as_transformers(make_folder(style, **settings))


NATIVE_TYPES = "llama mistral mixtral phi3 gemma2 gemma3_text gpt2 qwen2 qwen3 qwen3_moe qwen2_vl idefics3 smolvlm"


@pytest.mark.parametrize("model_type", [*NATIVE_TYPES.split(), "qwen2_5_vl", "gemma3", "olmo2", "qwen3_5", "gpt_neox"])
@pytest.mark.slow
def test_each_model_type_with_each_class_equals_transformers(make_folder, model_type):
    for style, classes in {
        "byte_level": [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer"],
        "byte_fallback": ["LlamaTokenizer", "GemmaTokenizerFast"],
    }.items():
        for name in classes:
            assert_same_as_transformers(make_folder(style, model_type, tokenizer_class=name))


@pytest.mark.slow
def test_the_newer_model_types_get_the_class_that_transformers_chooses(make_folder):
    model_types = (
        "qwen3_5_text qwen3_5_moe qwen3_5_moe_text qwen3_next qwen3_vl qwen3_vl_moe qwen2_moe gemma4 gemma4_text "
        "gemma4_unified gemma4_unified_text gpt_oss lfm2 lfm2_moe lfm3 granite granitemoe mistral3 ministral3 "
        "glm4_moe smollm3 modernbert"
    )
    for model_type in model_types.split():
        for name in (None, "GPT2Tokenizer"):
            assert_same_as_transformers(make_folder("byte_level", model_type, tokenizer_class=name))


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct", "openai-community/gpt2"]
)
@pytest.mark.slow
def test_real_tokenizer_equals_transformers(model):
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        path = hf_hub_download(model, name)
    assert_same_as_transformers(Path(path).parent)


def folder_with_code(make_folder, body):
    folder = make_folder(
        model_type="novel", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "tokenization_own.Own"]}
    )
    imports = "import tokenizers\nfrom transformers import TokenizersBackend\n"
    (folder / "tokenization_own.py").write_text(f"{imports}class Own(TokenizersBackend):\n{body}")
    return folder


def test_a_class_in_the_repository_runs_only_when_trusted(make_folder):
    folder = folder_with_code(
        make_folder,
        "  def __init__(self, **options):\n"
        "    super().__init__(**options)\n"
        "    self._tokenizer.normalizer = tokenizers.normalizers.Lowercase()",
    )
    with pytest.raises(CheckpointError, match="pass --trust-remote-code"):
        Tokenizer.load(folder)
    tokenizer = Tokenizer(*read_tokenizer(folder, trust_remote_code=True))
    assert tokenizer.encode("The OBJECT") == AutoTokenizer.from_pretrained(folder, trust_remote_code=True).encode(
        "the object"
    )


def test_a_class_that_works_in_python_is_refused(make_folder):
    folder = folder_with_code(make_folder, "  def encode(self, text):\n    return super().encode(text.lower())")
    with pytest.raises(CheckpointError, match="changes texts or ids in Python"):
        read_tokenizer(folder, trust_remote_code=True)


def test_special_tokens_map_of_old_checkpoints_is_read(make_folder):
    folder = make_folder()
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<pad>"}}))
    assert_same_as_transformers(folder)


def test_folder_without_tokenizer_json_goes_through_transformers(make_folder):
    folder = make_folder(tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert_same_as_transformers(folder)


def test_truncation_and_padding_in_the_file_are_not_applied(make_folder):
    folder = make_folder()
    expected = Tokenizer.load(folder).encode(TEXTS[1])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=200)
    backend.save(str(folder / "tokenizer.json"))
    assert Tokenizer.load(folder).encode(TEXTS[1]) == expected


def test_settings_frame_a_tokenizer_that_has_no_files(tokenizer_files):
    backend = tokenizers.Tokenizer.from_str(tokenizer_files["byte_level"])
    settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False, "add_eos_token": True}
    tokenizer = Tokenizer(backend, settings)
    assert tokenizer.encode("a b") == [*tokenizer.encode("a b", False), 2]
    assert tokenizer.to_transformers().encode("a b") == tokenizer.encode("a b")


@pytest.mark.parametrize(("style", "opening"), [("byte_level", ""), ("byte_fallback", " ")])
def test_token_bytes_are_exact(make_folder, style, opening):
    tokenizer = Tokenizer.load(make_folder(style))
    text = "".join(map(chr, range(0x250))) + " 龘🦜 the object"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False))) == (opening + text).encode()


@pytest.mark.parametrize("token_id", [5000, -1, 2**40])
def test_ids_that_the_tokenizer_lacks_decode_to_nothing(make_folder, token_id):
    tokenizer = Tokenizer.load(make_folder())
    assert tokenizer.decode([token_id, *tokenizer.encode("a", False)]) == "a"
    assert tokenizer.token_text(token_id) == ""


def test_lone_surrogate_is_a_request_error(make_folder):
    with pytest.raises(InvalidRequestError, match="U\\+D83E") as caught:
        Tokenizer.load(make_folder()).encode("a\ud83e")
    assert caught.value.field == "prompt"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_damaged_file_is_named(make_folder, name):
    folder = make_folder()
    (folder / name).write_text('{"cut')
    with pytest.raises(CheckpointError, match=name):
        Tokenizer.load(folder)


def test_missing_vocabulary_is_an_error(make_folder):
    folder = make_folder(tokenizer_class="LlamaTokenizer")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match="Add a tokenizer"):
        Tokenizer.load(folder)


@pytest.mark.parametrize(
    ("style", "model_type", "name"),
    [("byte_level", "llama", "GPT2Tokenizer"), ("byte_fallback", "gemma2", "GemmaTokenizer")],
)
@pytest.mark.slow
def test_transformers_and_torch_are_not_imported(make_folder, style, model_type, name):
    script = (
        "import pathlib, sys; from octavo.text import tokenizer;"
        "from octavo.text.templates import chat_template;"
        "t = tokenizer.Tokenizer.load(pathlib.Path(sys.argv[1]));"
        "t.encode(chat_template.ChatTemplate.load(t).render([{'role': 'user', 'content': 'a'}]));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    folder = make_folder(style, model_type, tokenizer_class=name, chat_template="{{ messages }}")
    subprocess.run([sys.executable, "-c", script, folder], check=True)
