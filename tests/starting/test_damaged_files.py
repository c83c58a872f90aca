import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.peft_adapters import save_adapter
from tests.support.pooling_models import save_pooling_model, write_modules
from tests.support.tiny_models import save_tiny_model

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
DAMAGES = {
    "empty": (lambda content: b"", "it is empty"),
    "pointer": (lambda content: POINTER, "git lfs pull"),
    "cut early": (lambda content: content[:12], "again"),
    "cut late": (lambda content: content[:-40], "again"),
}
FILES = [
    *(("plain", name) for name in ("model.safetensors", "config.json", "generation_config.json")),
    *(("plain", name) for name in ("tokenizer.json", "tokenizer_config.json")),
    ("sharded", "model.safetensors.index.json"),
    ("sharded", "model-00002-of-*.safetensors"),
    ("gguf", "m-00001-of-00002.gguf"),
    ("gguf", "m-00002-of-00002.gguf"),
    *(("embedder", name) for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors")),
    ("vision", "*processor_config.json"),
    ("adapter", "adapter_config.json"),
    ("adapter", "adapter_model.safetensors"),
    ("pickled adapter", "adapter_model.bin"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_llama, tiny_vision_model):
    root = tmp_path_factory.mktemp("kinds")
    (root / "gguf").mkdir()
    save_gguf(root / "gguf" / "m.gguf", tiny_model(), split_max_tensors=12)
    save_pooling_model(root / "embedder")
    dense = {"in_features": 72, "out_features": 8, "bias": False}
    write_modules(root / "embedder", ("Pooling", {"pooling_mode_mean_tokens": True}), ("Dense", dense))
    save_file({"linear.weight": torch.ones(8, 72)}, root / "embedder" / "2_Dense" / "model.safetensors")
    return {
        "plain": tiny_llama,
        "sharded": save_tiny_model(root / "sharded", shard_size="200KB"),
        "gguf": root / "gguf",
        "embedder": root / "embedder",
        "vision": tiny_vision_model("qwen2_vl"),
        "adapter": save_adapter(root / "adapter", tiny_llama),
        "pickled adapter": save_adapter(root / "pickled", tiny_llama, safe=False),
    }


def flags(kind, folder, base):
    return [base, "--enable-lora", "--lora-modules", f"x={folder}"] if "adapter" in kind else [folder]


@pytest.mark.parametrize(("kind", "name"), FILES)
@pytest.mark.slow
def test_a_file_that_is_not_whole(folders, refusal, tiny_llama, tmp_path, kind, name):
    folder = shutil.copytree(folders[kind], tmp_path / "model")
    path = min(folder.glob(name))
    content = path.read_bytes()
    for damage, words in DAMAGES.values():
        path.write_bytes(damage(content))
        message = refusal(*flags(kind, folder, tiny_llama))
        assert str(path) in message and words in message


def test_a_pointer_is_no_chat_template(model, refusal):
    (model / "chat_template.jinja").write_bytes(POINTER)
    assert "chat_template.jinja is a Git LFS pointer" in refusal(model)


def test_missing_shards_and_an_index_that_names_none(folders, refusal, tmp_path):
    folder = shutil.copytree(folders["sharded"], tmp_path / "model")
    min(folder.glob("model-00002-*")).unlink()
    assert "lacks model-00002" in refusal(folder)
    for content in ({}, {"weight_map": []}, {"weight_map": "x"}):
        (folder / "model.safetensors.index.json").write_text(json.dumps(content))
        assert "no weight_map" in refusal(folder)
    (folder / "config.json").write_text("[" * 100_000)
    assert "config.json: it is damaged" in refusal(folder)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize(
    ("kind", "replaced", "name", "more"),
    [
        ("plain", "model.safetensors", "pytorch_model.bin", []),
        ("plain", "model.safetensors", "pytorch_model.bin", ["--model-impl", "transformers", "--trust-remote-code"]),
        ("plain", "model.safetensors", "model.safetensors", []),
        ("embedder", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", []),
        ("adapter", "adapter_model.safetensors", "adapter_model.bin", []),
        ("adapter", "adapter_model.safetensors", "adapter_model.safetensors", []),
    ],
)
def test_no_pickle_runs(folders, refusal, tiny_llama, tmp_path, monkeypatch, kind, replaced, name, more, is_zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    folder, mark = shutil.copytree(folders[kind], tmp_path / "model"), tmp_path / "touched"
    (folder / replaced).unlink()
    torch.save({"weight": Toucher(mark)}, folder / name, _use_new_zipfile_serialization=is_zipped)
    assert "safetensors" in refusal(*flags(kind, folder, tiny_llama), *more)
    assert not mark.exists()
    with (folder / name).open("rb") as file:
        torch.load(file, weights_only=False)
    assert mark.exists()


def test_a_shard_index_cannot_name_a_pickle(model, refusal, tmp_path):
    names = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    torch.save({"weight": Toucher(tmp_path / "touched")}, model / "shard.bin")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, "shard.bin")}))
    assert "shard.bin is damaged" in refusal(model)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("version", ["2.5.1+cu121", "2.9.1"])
def test_a_pytorch_whose_safe_reader_has_holes_reads_no_pickle(folders, refusal, tiny_llama, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: pytest.fail("It was unpickled."))
    assert "Upgrade it to 2.10" in refusal(*flags("adapter", folders["pickled adapter"], tiny_llama))
