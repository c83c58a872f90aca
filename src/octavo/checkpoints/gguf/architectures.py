"""For each GGUF architecture, what its tensors and its keys are called in Transformers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo.checkpoints.gguf.header import Metadata
from octavo.errors import CheckpointError

# Transformers' name -> GGUF's. `{}` is a layer's number.
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Architecture:
    model_type: str
    modules: Mapping[str, str] = field(default_factory=_MODULES.copy)
    # Config keys beyond those that all share -> the file's key after the architecture's name, and its type.
    keys: Mapping[str, tuple[str, type]] = field(default_factory=dict)
    # Config keys that are true if the file has a certain tensor.
    tensor_flags: Mapping[str, str] = field(default_factory=dict)
    # llama.cpp rotates neighbouring dimensions of these models, so their query and key rows are stored reordered.
    interleaves_rotary_pairs: bool = False

    def stored_name(self, name: str) -> str | None:
        """GGUF's name for a weight or a bias."""
        module, _, kind = name.rpartition(".")
        pattern = self.modules.get(_LAYER_NUMBER.sub("{}", module))
        return pattern and f"{pattern.format(*_LAYER_NUMBER.findall(module))}.{kind}"

    def knows(self, stored_name: str) -> bool:
        return _LAYER_NUMBER.sub("{}", stored_name).rpartition(".")[0] in self.modules.values()


ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        tensor_flags={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"},
        interleaves_rotary_pairs=True,
    ),
    "qwen2": Architecture("qwen2"),
}


def find_architecture(metadata: Metadata) -> Architecture:
    if metadata.find("general.type", str) in ("adapter", "imatrix", "mmproj"):
        kind = metadata.get("general.type", str)
        raise CheckpointError(f"{metadata.file} holds an {kind}, and not a model. Give the model's own file.")
    name = metadata.get("general.architecture", str)
    architecture = ARCHITECTURES.get(name)
    has_experts = architecture is not None and metadata.get(f"{name}.expert_count", int, 0) > 1
    if architecture is None or has_experts:
        raise CheckpointError(
            f"{metadata.file} has the architecture {name!r}{' with experts' if has_experts else ''}, which Octavo "
            f"cannot run from GGUF. It runs {', '.join(ARCHITECTURES)}."
        )
    return architecture
