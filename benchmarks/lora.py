"""What four rank-16 adapters on all seven projections cost in batch throughput.

python -m benchmarks.lora [MODEL]

The model must name its projections as Llama does. Every request takes one of the adapters, which are random.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from benchmarks.batch_load import compare
from benchmarks.loads import CLIENTS
from octavo import LLM, SamplingParams
from octavo.lora.request import LoRARequest

ADAPTERS = 4
RANK = 16


def save_random_adapter(folder: Path, model: str, strength: float = 0.01) -> str:
    config = AutoConfig.from_pretrained(model)
    hidden, width = config.hidden_size, config.intermediate_size
    head_size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for module, (outputs, inputs) in shapes.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{name}.lora_A.weight"] = torch.randn(RANK, inputs) / inputs**0.5
            tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, RANK) * strength
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.partition(".")[2] for module in shapes]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps({**settings, "base_model_name_or_path": model}))
    return str(folder)


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
    torch.manual_seed(0)
    settings: dict[str, Any] = {"max_num_seqs": CLIENTS, "enable_prefix_caching": False, "speculation": False}
    base = LLM(model, **settings)
    adapted = LLM(model, enable_lora=True, max_loras=ADAPTERS, max_lora_rank=RANK, **settings)
    with tempfile.TemporaryDirectory() as folder:
        adapters = [
            LoRARequest(f"adapter-{number}", number, save_random_adapter(Path(folder, str(number)), model))
            for number in range(1, ADAPTERS + 1)
        ]

        def with_adapters(prompts: list[Any], params: list[SamplingParams]) -> object:
            chosen = [adapters[index % ADAPTERS] for index in range(len(prompts))]
            return adapted.generate(prompts, params, use_tqdm=False, lora_request=chosen)

        compare(
            {
                "base": lambda prompts, params: base.generate(prompts, params, use_tqdm=False),
                "enabled, and unused": lambda prompts, params: adapted.generate(prompts, params, use_tqdm=False),
                "four adapters": with_adapters,
            }
        )


if __name__ == "__main__":
    main()
