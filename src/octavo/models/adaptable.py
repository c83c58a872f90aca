"""The matrices of a model that a LoRA adapter may change, and the check of an adapter against them."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from octavo.checkpoints.adapter_config import MERGE, AdapterConfig
from octavo.errors import CheckpointError, ConfigurationError
from octavo.lora.adapter import Adapter, LowRank
from octavo.models.adapters import adapter_key
from octavo.models.attention import Attention
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.experts import MixtureOfExperts
from octavo.models.feed_forward import FeedForward, GatedMlp, PlainMlp
from octavo.models.vision.model import VisionModelSpec

_PEFT_PREFIX = "base_model.model."
# A file that was written from a live state dict also has the adapter's name, such as "default".
_HALF = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_TOWERS = {"visual", "vision_model", "vision_tower", "connector", "multi_modal_projector", "embed_vision"}


class AdaptableModel:
    def __init__(self, spec: object, max_rank: int) -> None:
        decoder = spec.decoder if isinstance(spec, VisionModelSpec) else spec
        if not isinstance(decoder, DecoderSpec):
            raise ConfigurationError(
                "Adapters need a model that Octavo runs itself, and this one runs through its Transformers module. "
                f"Drop --enable-lora. {MERGE}"
            )
        self._decoder = decoder
        self._max_rank = max_rank
        self._tower = spec.tower.prefixes if isinstance(spec, VisionModelSpec) and spec.is_tower_optional else ()
        # An adapter may have been trained on a whole model, of which a GGUF file holds only the decoder.
        self._prefixes = [f"{prefix}{decoder.names.layers}." for prefix in decoder.names.beside().prefixes]
        # Under the keys of `Adapter.updates`: outputs and inputs.
        self._shapes = {
            f"{index}.{module}": shape
            for index, block in enumerate(decoder.blocks)
            for module, shape in _block_shapes(decoder, block).items()
        }
        self._unused = {
            f"{index}.{module}"
            for index, block in enumerate(decoder.blocks)
            if isinstance(block.mixer, Attention)
            for module in block.mixer.unused_modules
        }

    @property
    def most_values(self) -> int:
        """In an adapter that changes every matrix, at the highest rank."""
        return self._max_rank * sum(map(sum, self._shapes.values()))

    def fit(self, config: AdapterConfig, tensors: Mapping[str, torch.Tensor]) -> Adapter:
        """Uses every tensor, or raises `CheckpointError`."""
        modules: dict[str, dict[str, torch.Tensor]] = {}
        changes_tower = False
        # Sorted, so that a faulty file gets the same refusal each time.
        for stored_name, tensor in sorted(tensors.items()):
            name = stored_name.removeprefix(_PEFT_PREFIX)
            if name.startswith(self._tower):
                # Training on text alone leaves the second halves at zero.
                changes_tower |= ".lora_A" not in name and bool(tensor.any())
                continue
            # A part of the checkpoint that never runs, such as an audio tower.
            if name.startswith(self._decoder.names.ignored):
                continue
            half = _HALF.fullmatch(name)
            if half is not None and self.key(half[1]) in self._unused:
                continue
            if half is None or self.key(half[1]) not in self._shapes:
                raise self._explain(name, config, is_half=half is not None)
            modules.setdefault(half[1], {})[half[2]] = tensor
        updates = {self.key(module): self._update(module, halves, config) for module, halves in modules.items()}
        if not updates:
            raise CheckpointError("It holds no LoRA weights for the decoder. Save the adapter again.")
        if len(updates) < len(modules):
            raise CheckpointError("It holds one module under two names. Save the adapter again.")
        self._check_depth(config, updates)
        return Adapter(_digest(updates), updates, changes_tower)

    def key(self, module: str) -> str:
        """Its name in `Adapter.updates`."""
        keys = (module.removeprefix(prefix) for prefix in self._prefixes if module.startswith(prefix))
        return adapter_key(next(keys, ""))

    def _update(self, module: str, halves: Mapping[str, torch.Tensor], config: AdapterConfig) -> LowRank:
        if len(halves) != 2 or any(half.ndim != 2 or not half.is_floating_point() for half in halves.values()):
            raise CheckpointError(f"{module!r} needs two matrices of floats, lora_A and lora_B. Save it again.")
        down, up = halves["A"].detach().float(), halves["B"].detach().float()
        (outputs, inputs), rank = self._shapes[self.key(module)], int(config.ranks.of(module))
        if (up.shape[0], down.shape[1]) != (outputs, inputs):
            raise _another_base(
                config, f"its {module!r} is {up.shape[0]} by {down.shape[1]}, and the model's {outputs} by {inputs}"
            )
        if (up.shape[1], down.shape[0]) != (rank, rank):
            raise CheckpointError(
                f"Its config gives {module!r} the rank {rank}, but lora_A has {down.shape[0]} and lora_B "
                f"{up.shape[1]}. Use the config that was saved with these weights."
            )
        if rank > self._max_rank:
            raise CheckpointError(
                f"Its {module!r} has the rank {rank}, and max_lora_rank is {self._max_rank}. Raise --max-lora-rank."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            update = LowRank(np.ascontiguousarray(down.numpy()), up.contiguous().numpy() * config.scale(module))
        if not all(np.isfinite(half).all() for half in update):
            raise CheckpointError(f"Its {module!r} holds NaN or infinity. Use a checkpoint from before they arose.")
        return update

    def _check_depth(self, config: AdapterConfig, updates: Mapping[str, LowRank]) -> None:
        """The adapter of a base with fewer layers may have all the right shapes."""
        depth, own_depth = 1 + max(int(key.partition(".")[0]) for key in updates), len(self._decoder.blocks)
        # A target with a number in it picks one layer.
        endings = tuple(f".{target}" for target in config.targets if not re.search(r"\b\d+\b", target))
        beyond = (key for key in self._shapes if int(key.partition(".")[0]) >= depth)
        if any(key.endswith(endings) for key in beyond):
            raise _another_base(config, f"it has {depth} layers, and the model {own_depth}")

    def _explain(self, name: str, config: AdapterConfig, *, is_half: bool) -> CheckpointError:
        names, parts = self._decoder.names, set(name.split("."))
        has_experts = any(isinstance(block.mlp, MixtureOfExperts) or block.beside_mlp for block in self._decoder.blocks)
        features = {
            "a vision tower": bool(parts & _TOWERS),
            "embeddings": bool(parts & {names.embedding, names.position_embedding}),
            "the output layer, lm_head": "lm_head" in parts,
            "experts or their router": has_experts and bool(parts & {"experts", "gate", "router"}),
            "per-layer embeddings": bool(parts & {"embed_tokens_per_layer", "per_layer_model_projection"}),
            "a convolution's kernel": "conv1d" in parts or ".conv.conv." in name,
            "DoRA's magnitudes": "lora_magnitude_vector" in parts,
            "biases": "bias" in parts,
            "anything but lora_A and lora_B": not is_half,
        }
        for feature, applies in features.items():
            if applies:
                return CheckpointError(
                    f"It holds {name[:200]!r}, and Octavo does not support adapters that train {feature}. {MERGE}"
                )
        return _another_base(config, f"the model has no {name.rpartition('.lora_')[0][:200]!r}")


def _block_shapes(decoder: DecoderSpec, block: BlockSpec) -> dict[str, tuple[int, int]]:
    hidden = decoder.hidden_size
    shapes = block.mixer.adaptable_shapes(hidden) | _mlp_shapes(block.mlp, decoder.names.mlp, hidden)
    return shapes | (decoder.layer_inputs.adaptable_shapes(hidden) if decoder.layer_inputs else {})


def _mlp_shapes(mlp: FeedForward, module: str, hidden: int) -> dict[str, tuple[int, int]]:
    if isinstance(mlp, MixtureOfExperts) and (shared := mlp.shared):
        gate = {f"{module}.{shared.gate}": (1, hidden)} if shared.gate else {}
        return _mlp_shapes(shared.mlp, f"{module}.{shared.module}", hidden) | gate
    if not isinstance(mlp, GatedMlp | PlainMlp):
        return {}
    # A fused module is named for several parts, and has the outputs of them all.
    shapes = {f"{module}.{name}": (count * mlp.width, hidden) for name, count in Counter(mlp.names[:-1]).items()}
    return shapes | {f"{module}.{mlp.names[-1]}": (hidden, mlp.width)}


def _another_base(config: AdapterConfig, evidence: str) -> CheckpointError:
    base = "" if config.base_name is None else f", {config.base_name[:200]!r}"
    return CheckpointError(f"It was made for another base model{base}: {evidence}. Use it with that model.")


def _digest(updates: Mapping[str, LowRank]) -> bytes:
    digest = hashlib.sha256()
    for key, update in sorted(updates.items()):
        digest.update(f"{key} {update.down.shape} {update.up.shape}\n".encode())
        digest.update(update.down.data)
        digest.update(update.up.data)
    return digest.digest()
