"""Seeded checkpoints with the sizes of Llama 3.1 8B."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.quantized_models import SCHEMES
from tests.support.tiny_models import tiny_tokenizer

# Each one's scheme.
FORMATS = {"16 bits": None, "FP8": "fp8-dynamic", "4 bits": "gptq-int4"}


@dataclass(frozen=True)
class Sizes:
    layers: int = 32
    hidden: int = 4096
    width: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of one layer."""
        hidden, keys = self.hidden, self.hidden // self.heads * self.kv_heads
        attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
        mlp = {"gate": (self.width, hidden), "up": (self.width, hidden), "down": (hidden, self.width)}
        modules = {"self_attn": attention, "mlp": mlp}
        return {f"{module}.{name}_proj": shape for module, own in modules.items() for name, shape in own.items()}

    @property
    def layer_values(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.matrices.values())

    @property
    def prompt_values(self) -> int:
        """The weights that a prompt's token meets. In the last layer, it goes no further than attention."""
        return (self.layers - 1) * self.layer_values + sum(
            math.prod(self.matrices[f"self_attn.{name}_proj"]) for name in "qkv"
        )


def save_checkpoint(folder: Path, sizes: Sizes, format_name: str) -> int:
    """The bytes of weights that one token reads. All layers have the same values, each in memory of its own."""
    generator, scheme = torch.Generator().manual_seed(0), SCHEMES.get(FORMATS[format_name])

    def matrix(outputs: int, inputs: int) -> torch.Tensor:
        # Drawing every value would take longer than the measurement.
        rows = torch.randn(min(outputs, 1021), inputs, generator=generator) / inputs**0.5
        return rows.bfloat16().repeat(-(-outputs // len(rows)), 1)[:outputs]

    layer = {f"{name}_layernorm.weight": torch.ones(sizes.hidden).bfloat16() for name in ("input", "post_attention")}
    for module, shape in sizes.matrices.items():
        parts = {"weight": matrix(*shape)} if scheme is None else scheme.quantize(module, matrix(*shape), 128)[0]
        layer |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
    ends = {f"{name}.weight": matrix(sizes.vocabulary, sizes.hidden) for name in ("model.embed_tokens", "lm_head")}
    shards = [{f"model.layers.{index}.{name}": part for name, part in layer.items()} for index in range(sizes.layers)]
    shards.append(ends | {"model.norm.weight": torch.ones(sizes.hidden).bfloat16()})
    files = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"vocab_size": sizes.vocabulary, "hidden_size": sizes.hidden, "intermediate_size": sizes.width}
    config |= {"num_hidden_layers": sizes.layers, "num_attention_heads": sizes.heads}
    config |= {"num_key_value_heads": sizes.kv_heads, "max_position_embeddings": 4096, "eos_token_id": 2}
    config |= {} if scheme is None else {"quantization_config": scheme.config(128, ["lm_head"])}
    (folder / "config.json").write_text(json.dumps(config))
    tiny_tokenizer().save_pretrained(folder)
    layer_bytes = sum(part.nbytes for name, part in layer.items() if not name.endswith("g_idx"))
    return sizes.layers * layer_bytes + ends["lm_head.weight"].nbytes
