import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from octavo import LLM
from octavo.checkpoints.discovery import find_model
from octavo.checkpoints.gguf.naming import choose_file, model_files, projector_files
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, ConfigurationError
from tests.support.gguf_models import save_gguf, tiny_model, write_file
from tests.support.hub import running_hub
from tests.support.logits import assert_matches_transformers

FILES = [
    "README.md",
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m.q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-BF16.gguf",
    "m-f16.gguf",
    "mmproj-m-f16.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-UD-Q4_K_M.gguf",
    "mtp-m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "m-Q8_0-00001-of-00002.gguf",
    "Q6_K/m-Q6_K-00001-of-00002.gguf",
    "Q6_K/m-Q6_K-00002-of-00002.gguf",
    "small-Q5_0.gguf",
    "large-Q5_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K", "m-Q4_K.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("F16", "m-f16.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("ud-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q8_0", "m-Q8_0.gguf"),
        ("Q6_K", "Q6_K/m-Q6_K-00001-of-00002.gguf"),
        ("small-Q5_0.gguf", "small-Q5_0.gguf"),
    ],
)
def test_a_tag_picks_its_file(tag, file):
    assert choose_file("a/b", FILES, tag) == file


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (None, r"(?s)holds several.*a/b:Q4_K_M\n.*a/b:UD-Q4_K_M\n"),
        ("Q2_K", r"(?s)no GGUF model tagged Q2_K.*a/b:Q8_0"),
        ("Q5_0", r"several GGUF models tagged Q5_0.*\n  a/b/large-Q5_0\.gguf\n  a/b/small-Q5_0\.gguf$"),
    ],
)
def test_otherwise_the_choices_are_listed(tag, message):
    with pytest.raises(CheckpointError, match=message):
        choose_file("a/b", FILES, tag)


def test_companions_are_no_models():
    companions = ["imatrix_unsloth.gguf", "m-imatrix.gguf", "m.imatrix.gguf", "mtp-m-Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf"]
    models = ["m-MTP-Q8_0.gguf", "m-Q4_0-imatrix.gguf", "m-imatrix-Q4_0.gguf"]
    assert list(model_files([*companions, "m.mmproj-f16.gguf", *models]).values()) == models


@pytest.mark.parametrize(
    ("model", "projectors"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL.gguf", ["mmproj-Qwen3.5-4B-Q8_0.gguf", "mmproj-BF16.gguf", "mmproj-model-f32.gguf"]),
        ("Qwen3.5-0.8B-Q8_0.gguf", ["mmproj-BF16.gguf", "mmproj-model-f32.gguf"]),
        ("gemma-3-4b-it.Q4_0.gguf", ["gemma-3-4b-it.mmproj-f16.gguf", "mmproj-BF16.gguf", "mmproj-model-f32.gguf"]),
        ("big/m-Q8_0-00001-of-00002.gguf", ["big/mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-model-f32.gguf"]),
    ],
)
def test_a_models_projectors_come_best_first(model, projectors):
    files = ["mmproj-model-f32.gguf", "mmproj-BF16.gguf", "mmproj-Qwen3.5-4B-Q8_0.gguf", "big/mmproj-F32.gguf"]
    assert projector_files([*files, "gemma-3-4b-it.mmproj-f16.gguf", "mmproj.txt", model], model) == projectors


def test_local_names(tmp_path):
    def scheme(name, **arguments):
        return find_model(EngineArgs(name, **arguments)).scheme

    save_gguf(tmp_path / "m-Q8_0.gguf", tiny_model())
    (tmp_path / "config.json").write_text("{}")
    assert scheme(tmp_path) == "GGUF Q8_0"
    save_gguf(tmp_path / "m-Q4_0.gguf", tiny_model(), "Q4_0")
    assert scheme(f"{tmp_path}:Q4_0") == "GGUF Q4_0"
    assert scheme(shutil.copy(tmp_path / "m-Q4_0.gguf", tmp_path / "sha256-0a1b")) == "GGUF Q4_0"
    with pytest.raises(CheckpointError, match="holds several GGUF models"):
        scheme(tmp_path)
    with pytest.raises(CheckpointError, match=r"absent\.gguf' does not exist"):
        scheme(tmp_path / "absent.gguf")
    with pytest.raises(CheckpointError, match="is a file"):
        scheme(tmp_path / "config.json")
    for name in (tmp_path, tmp_path / "m-Q4_0.gguf", f"{tmp_path}:Q4_0"):
        with pytest.raises(ConfigurationError, match="is a GGUF model, but load_format is hf"):
            scheme(name, load_format="hf")


def test_load_format_chooses_where_there_are_both(tiny_llama, tmp_path):
    with pytest.raises(CheckpointError, match="holds no GGUF model"):
        LLM(tiny_llama, load_format="gguf")
    folder = shutil.copytree(tiny_llama, tmp_path / "both")
    save_gguf(folder / "model.gguf", tiny_model())
    formats = ["auto", "safetensors", "hf", "gguf"]
    assert [find_model(EngineArgs(folder, load_format=name)).scheme for name in formats] == [*[None] * 3, "GGUF Q8_0"]
    assert find_model(EngineArgs(folder, quantization="gguf")).scheme == "GGUF Q8_0"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_only_the_chosen_model_is_downloaded_and_then_it_starts_offline(hub, monkeypatch, honours_ranges):
    hub.honours_ranges = honours_ranges
    model = tiny_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 10_000.0})
    # A header that takes several reads, and a tensor that the config needs.
    expected = save_gguf(
        hub.folder / "m-Q4_0.gguf",
        model,
        "Q4_0",
        keys={"general.description": "long " * 250_000},
        edit=lambda tensors: tensors.update({"rope_freqs.weight": (np.full(8, 2, np.float32), "F32")}),
        split_max_tensors=12,
    )
    save_gguf(hub.folder / "m-Q8_0.gguf", model)
    with pytest.raises(CheckpointError, match=r"a/b:Q8_0\n  a/b:Q4_0"):
        LLM("a/b", **hub.arguments)
    assert find_model(EngineArgs("a/b/m-Q8_0.gguf", **hub.arguments)).scheme == "GGUF Q8_0"
    assert hub.downloads == []

    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        exact = {"backend": "reference", "kv_cache_dtype": "float32"}
        assert_matches_transformers("a/b:Q4_0", expected_model=expected, length=40, **exact, **hub.arguments)
        assert sorted(hub.downloads) == ["m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf"]


def test_a_model_on_the_hub_is_refused_from_its_header(hub):
    tensors = {"output.weight": (np.zeros((4, 292), np.uint8), "Q8_K")}
    write_file(hub.folder / "m-Q8_K.gguf", "llama", {"llama.block_count": 1}, tensors)
    write_file(hub.folder / "m-F16.gguf", "mamba", {}, {})
    (hub.folder / "m-Q4_0.gguf").write_bytes(b"GGUF\3\0\0\0")
    for tag, message in [("Q8_K", "has the type Q8_K"), ("F16", "architecture 'mamba'"), ("Q4_0", "cut off")]:
        with pytest.raises(CheckpointError, match=rf"a/b/m-{tag}\.gguf.*{message}"):
            LLM(f"a/b:{tag}", **hub.arguments)
    assert hub.downloads == []
