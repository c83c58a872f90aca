"""The matrices of a model that a LoRA adapter may change, and the check of an adapter against them."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import torch

from octavo.checkpoints.adapter_config import MERGE, AdapterConfig
from octavo.checkpoints.checkpoint import Checkpoint
from octavo.errors import CheckpointError, ConfigurationError
from octavo.lora.adapter import EMBEDDING, HEAD, Adapter, LowRank
from octavo.models.adapters import adapter_key
from octavo.models.attention import Attention
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.experts import MixtureOfExperts
from octavo.models.feed_forward import FeedForward, GatedMlp, PlainMlp
from octavo.models.vision.model import VisionModelSpec
from octavo.models.vocabulary import stored_vocabulary
from octavo.models.vocabulary_copies import require_same_vocabulary, require_unchanged

_PEFT_PREFIX = "base_model.model."
# A file that was written from a live state dict also has the adapter's name, such as "default".
_HALF = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WHOLE = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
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
        names = decoder.names.beside()
        self._prefixes = [f"{prefix}{names.layers}." for prefix in names.prefixes]
        self._vocabulary_keys = {prefix + names.embedding: EMBEDDING for prefix in names.prefixes}
        self._vocabulary_keys |= dict.fromkeys((*decoder.names.heads, *names.heads), HEAD)
        # Under the keys of `Adapter.updates`: outputs and inputs.
        self._layer_shapes = {
            f"{index}.{module}": shape
            for index, block in enumerate(decoder.blocks)
            for module, shape in _block_shapes(decoder, block).items()
        }
        head = (decoder.vocabulary_size, decoder.hidden_size)
        self._shapes = self._layer_shapes | {EMBEDDING: head[::-1], HEAD: head}
        self._unused = {
            f"{index}.{module}"
            for index, block in enumerate(decoder.blocks)
            if isinstance(block.mixer, Attention)
            for module in block.mixer.unused_modules
        }

    @property
    def most_values(self) -> int:
        """In an adapter that changes every matrix of the layers, at the highest rank."""
        return self._max_rank * sum(map(sum, self._layer_shapes.values()))

    def fit(self, config: AdapterConfig, tensors: Mapping[str, torch.Tensor]) -> Adapter:
        """Uses every tensor but those that are left to `check_copies`, or raises `CheckpointError`."""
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
            if self.copied_key(stored_name):
                self._check_copy_shape(name, tensor, config)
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

    def check_copies(self, tensors: Mapping[str, torch.Tensor], open_checkpoint: Callable[[], Checkpoint]) -> None:
        """Comes after `fit`. It opens the checkpoint only if the adapter holds a copy of one of its matrices."""
        decoder, keys = self._decoder, {name: key for name in sorted(tensors) if (key := self.copied_key(name))}
        if keys:
            checkpoint = open_checkpoint()
            stored = stored_vocabulary(checkpoint, decoder.names, tied=decoder.ties_embedding)
            for name, key in keys.items():
                base = checkpoint.matrix(stored[key], *self._shapes[HEAD])
                require_unchanged(name.removeprefix(_PEFT_PREFIX), tensors[name], base)

    def copied_key(self, stored_name: str) -> str | None:
        """The key of the matrix of which that tensor is a whole copy."""
        name = stored_name.removeprefix(_PEFT_PREFIX)
        whole = None if name.startswith(self._decoder.names.ignored) else _WHOLE.fullmatch(name)
        return None if whole is None else self._vocabulary_keys.get(whole[1])

    def key(self, module: str) -> str:
        """Its name in `Adapter.updates`."""
        keys = (module.removeprefix(prefix) for prefix in self._prefixes if module.startswith(prefix))
        return self._vocabulary_keys.get(module) or adapter_key(next(keys, ""))

    def _update(self, module: str, halves: Mapping[str, torch.Tensor], config: AdapterConfig) -> LowRank:
        if len(halves) != 2 or any(half.ndim != 2 or not half.is_floating_point() for half in halves.values()):
            raise CheckpointError(f"{module!r} needs two matrices of floats, lora_A and lora_B. Save it again.")
        down, up = halves["A"].detach().float(), halves["B"].detach().float()
        key = self.key(module)
        (outputs, inputs), rank = self._shapes[key], int(config.ranks.of(module))
        if key == EMBEDDING and up.shape[0] == outputs:
            require_same_vocabulary(module, down.shape[1], inputs)
        if key == HEAD and down.shape[1] == inputs:
            require_same_vocabulary(module, up.shape[0], outputs)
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

    def _check_copy_shape(self, name: str, copy: torch.Tensor, config: AdapterConfig) -> None:
        shape = self._shapes[HEAD]
        if copy.shape[1:] != shape[1:]:
            raise _another_base(config, f"its {name!r} is {list(copy.shape)}, and the model's {list(shape)}")
        require_same_vocabulary(name, len(copy), shape[0])

    def _check_depth(self, config: AdapterConfig, updates: Mapping[str, LowRank]) -> None:
        """The adapter of a base with fewer layers may have all the right shapes."""
        layers = [int(key.partition(".")[0]) for key in updates if key in self._layer_shapes]
        depth, own_depth = 1 + max(layers, default=-1), len(self._decoder.blocks)
        # A target with a number in it picks one layer.
        endings = tuple(f".{target}" for target in config.targets if not re.search(r"\b\d+\b", target))
        beyond = (key for key in self._layer_shapes if int(key.partition(".")[0]) >= depth)
        if any(key.endswith(endings) for key in beyond):
            raise _another_base(config, f"it has {depth} layers, and the model {own_depth}")

    def _explain(self, name: str, config: AdapterConfig, *, is_half: bool) -> CheckpointError:
        names, parts = self._decoder.names, set(name.split("."))
        has_experts = any(isinstance(block.mlp, MixtureOfExperts) or block.beside_mlp for block in self._decoder.blocks)
        features = {
            "a vision tower": bool(parts & _TOWERS),
            "the embeddings of positions": names.position_embedding in parts,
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
