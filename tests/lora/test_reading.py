import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file

from octavo import LLM, EngineArgs
from octavo.checkpoints.adapter_files import AdapterFiles
from octavo.engine import lora_store as adapter_store
from octavo.engine.lora_store import AdapterStore
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.executor.loading.plan import plan_model
from octavo.lora.request import LoRARequest
from octavo.models.adaptable import AdaptableModel
from tests.support.peft_adapters import ATTENTION, load_base, save_adapter
from tests.support.tiny_models import edit_json, save_tiny_model

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def make_store(model, **settings):
    arguments = EngineArgs(model, enable_lora=True, **settings)
    plan = plan_model(arguments)
    return AdapterStore(arguments, AdaptableModel(plan.spec, 16), plan.model.open_checkpoint)


@pytest.fixture
def store(tiny_llama):
    return make_store(tiny_llama)


@pytest.fixture
def folder(adapters, tmp_path):
    return Path(shutil.copytree(adapters["plain"].path, tmp_path / "adapter"))


def digest(store, path, **settings):
    return store.load(LoRARequest("mine", 1, path, **settings)).adapter.digest


def assert_refused(store, path, message):
    with pytest.raises(InvalidRequestError, match=f"the adapter 'mine'.*{message}"):
        digest(store, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"bias": "all"}, "biases"),
        ({"lora_bias": True}, "biases"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "embeddings"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"rank_pattern": {"v_proj": 17}}, "v_proj' has the rank 17.*--max-lora-rank"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(store, tiny_llama, tmp_path, settings, message):
    assert_refused(store, save_adapter(tmp_path, tiny_llama, **settings), message)


def test_another_kind_of_adapter(store, tiny_llama, tmp_path):
    get_peft_model(load_base(tiny_llama), IA3Config()).save_pretrained(tmp_path)
    assert_refused(store, tmp_path, "IA3")


def test_experts(tmp_path, folder):
    base = save_tiny_model(tmp_path / "base", "mixtral", num_local_experts=3)
    store, settings = make_store(base), {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    assert_refused(store, save_adapter(tmp_path / "stacked", base, **settings), "experts")
    # As they were named while each expert was a module.
    name = "base_model.model.model.layers.0.block_sparse_moe.experts.1.w1.lora_A.weight"
    save_file({name: torch.ones(4, 72)}, folder / "adapter_model.safetensors")
    assert_refused(store, folder, "experts")


@pytest.mark.parametrize(
    ("family", "sizes", "targets", "evidence"),
    [
        ("llama", {"num_key_value_heads": 3}, ATTENTION, "k_proj' is 36 by 72, and the model's 24 by 72"),
        ("llama", {"num_hidden_layers": 3}, ATTENTION, "has no 'model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, ATTENTION, "it has 1 layers, and the model 2"),
        ("phi3", {}, ["qkv_proj"], "has no .*qkv_proj"),
    ],
)
def test_an_adapter_for_another_base(store, tmp_path, family, sizes, targets, evidence):
    base = save_tiny_model(tmp_path / "the-other", family, **sizes)
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=targets)
    assert_refused(store, adapter, f"another base model, '.*the-other': .*{evidence}")


def test_a_base_of_another_name_and_an_unknown_setting_are_logged(store, tiny_llama, folder, monkeypatch):
    lines = []
    monkeypatch.setattr(adapter_store.logger, "warning", lambda line, *values: lines.append(line % values))
    digest(store, folder)
    assert not lines
    edit_json(folder / "adapter_config.json", base_model_name_or_path="org/sibling", trained_by="us")
    digest(make_store(tiny_llama), folder)
    assert "trained_by" in lines[0]
    assert "org/sibling" in lines[1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"use_novelty": True}, "use_novelty, a variant"),
        ({"r": 8}, "rank 8, but lora_A has 4"),
        ({"r": 0}, "r must be a positive integer"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 4}}, "regular expression"),
        ({"alpha_pattern": [1]}, "alpha_pattern must be an object"),
    ],
)
def test_a_faulty_config(store, folder, values, message):
    edit_json(folder / "adapter_config.json", **values)
    assert_refused(store, folder, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight"), "needs two matrices"),
        (lambda tensors: tensors[f"{QUERY}.lora_B.weight"].fill_(torch.nan), "NaN"),
        (lambda tensors: tensors.update({f"{QUERY}.weight": torch.ones(1)}), "anything but lora_A and lora_B"),
        (lambda tensors: tensors.clear(), "no LoRA weights"),
    ],
)
def test_faulty_tensors(store, folder, adapters, change, message):
    tensors = load_file(Path(adapters["plain"].path, "adapter_model.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    assert_refused(store, folder, message)


def test_missing_and_damaged_files(store, folder):
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(store, folder, "damaged")
    weights.unlink()
    assert_refused(store, folder, "no adapter_model.safetensors")
    assert_refused(store, folder.parent, "no adapter_config.json")
    for name in ("absent", "a\0b", "x" * 300):
        assert_refused(store, folder / name, "no such folder")


def test_a_pickle_runs_no_code(store, folder):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (folder / "touched",)

    (folder / "adapter_model.safetensors").unlink()
    torch.save({f"{QUERY}.lora_A.weight": Toucher()}, folder / "adapter_model.bin")
    assert_refused(store, folder, "safetensors")
    assert not (folder / "touched").exists()


def test_a_name_on_the_hub(tiny_llama, store, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "cache" / "models--org--adapter"
    shutil.copytree(folder, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    with_cache = make_store(tiny_llama, download_dir=str(cached.parent))
    assert digest(with_cache, "org/adapter") == digest(store, folder)
    assert_refused(with_cache, "org/absent", "Cannot get")
    assert_refused(with_cache, "org/" + "x" * 300, "")


def test_adapters_are_kept_up_to_a_count_and_outlive_their_files(tiny_llama, adapters, folder, monkeypatch):
    store, reads, read = make_store(tiny_llama, max_cpu_loras=2), [], AdapterFiles.read_tensors
    monkeypatch.setattr(adapter_store, "_TICK_NANOSECONDS", 0)
    monkeypatch.setattr(AdapterFiles, "read_tensors", lambda files: reads.append(str(files.folder)) or read(files))
    a, b, c = str(folder), adapters["attention"].path, adapters["patterned"].path
    first, *_ = [digest(store, path) for path in (a, b, a, c, a, b)]
    assert reads == [a, b, c, b]
    digest(store, b, load_inplace=True)
    assert reads[4:] == [b]
    edit_json(folder / "adapter_config.json", lora_alpha=12)
    rescaled = digest(store, a)
    shutil.rmtree(folder)
    assert first != rescaled == digest(store, a)


def test_a_faulty_request(llm, adapters):
    for request, message in (
        ("sql", "must be a LoRARequest"),
        (LoRARequest("a", 1), "lora_path"),
        ([None], "2 prompts"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate(["a", "b"], lora_request=request)
    old = LoRARequest("a", 1, lora_local_path=adapters["plain"].path)
    assert llm.generate("a", lora_request=old, use_tqdm=False)[0].lora_request is old


def test_the_fallback_is_refused_at_start(tiny_llama):
    with pytest.raises(ConfigurationError, match=r"Transformers module.*--enable-lora"):
        LLM(tiny_llama, enable_lora=True, model_impl="transformers")
