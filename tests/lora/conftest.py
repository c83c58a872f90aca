import pytest

from octavo import LLM
from octavo.lora.request import LoRARequest
from tests.support.peft_adapters import ATTENTION, peft_model, save_adapter

KINDS = {
    "plain": {},
    "attention": {"target_modules": ATTENTION, "r": 16},
    "stabilized": {"use_rslora": True, "r": 9, "lora_alpha": 4},
    "patterned": {
        "rank_pattern": {r"^model.layers.1.self_attn.q_proj": 7, "q_proj": 2, "down_proj": 13},
        "alpha_pattern": {r"layers\.0\..*v_proj": 11, "up_proj": 1.5},
    },
    "first-layer": {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": 0, "safe": False},
}


@pytest.fixture(scope="session")
def adapters(tiny_llama, tmp_path_factory):
    return {
        name: LoRARequest(name, seed, save_adapter(tmp_path_factory.mktemp(name), tiny_llama, seed, **settings))
        for seed, (name, settings) in enumerate(KINDS.items(), 1)
    }


@pytest.fixture(scope="session")
def oracles(tiny_llama, adapters):
    """PEFT's model under each adapter's name, and the base under None."""
    models = {name: peft_model(tiny_llama, request.path) for name, request in adapters.items()}
    return {None: peft_model(tiny_llama, None), **models}


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, enable_lora=True, max_loras=3, max_lora_rank=16, num_threads=1, speculation=False) as llm:
        yield llm
