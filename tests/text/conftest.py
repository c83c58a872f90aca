"""Small tokenizers of each style, trained on Python's own documentation."""

import json
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [topics["specialnames"][:20_000], "naïve café 日本語 1234  5 " * 40]
SPECIAL = ["<unk>", "<s>", "</s>"]


def train(model, pre_tokenizer, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def bpe_trainer(**options):
    return trainers.BpeTrainer(vocab_size=600, special_tokens=SPECIAL, show_progress=False, **options)


def byte_level():
    stages = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    tokenizer = train(models.BPE(), stages, bpe_trainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback():
    """In the form of Llama 2's tokenizer.json."""
    file = json.loads(train(models.BPE(), pre_tokenizers.Metaspace(), bpe_trainer()).to_str())
    vocabulary = file["model"]["vocab"]
    for byte in range(256):
        vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    file["model"]["byte_fallback"] = True
    file["pre_tokenizer"] = None
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def metaspace():
    tokenizer = train(models.BPE(unk_token="<unk>"), pre_tokenizers.Metaspace(), bpe_trainer())
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


@pytest.fixture
def tokenized_chars(monkeypatch):
    """The characters in each call of the library."""
    from octavo.text.tokenizer import Tokenizer as OurTokenizer

    sizes, encode_all = [], OurTokenizer.encode_all

    def counting(self, texts, add_special_tokens):
        sizes.append(sum(len("".join(text) if isinstance(text, tuple) else text) for text in texts))
        return encode_all(self, texts, add_special_tokens)

    monkeypatch.setattr(OurTokenizer, "encode_all", counting)
    return sizes


@pytest.fixture(scope="session")
def tokenizer_files():
    return {make.__name__: make().to_str() for make in (byte_level, byte_fallback, metaspace)}


@pytest.fixture(scope="session")
def make_folder(tokenizer_files, tmp_path_factory):
    def make(style="byte_level", model_type="llama", **settings):
        folder = tmp_path_factory.mktemp(style)
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            **settings,
        }
        (folder / "tokenizer.json").write_text(tokenizer_files[style], encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        return folder

    return make
