"""Where a decoder's weights are in a checkpoint. The defaults are Llama's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

_INNER_PREFIXES = (
    *("language_model.model.", "model.language_model.", "language_model."),
    # Some fine-tunes of Qwen3.5 were saved so, with their towers under `model.language_model`.
    "model.language_model.language_model.language_model.",
)


@dataclass(frozen=True)
class DraftHeadNames:
    """The modules of a head that drafts tokens."""

    # What all of them start with.
    prefix: str
    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str
    # The prefixes of tensors under `prefix` that are not read.
    unread: tuple[str, ...] = ()

    @classmethod
    def under(cls, module: str) -> DraftHeadNames:
        """Qwen's."""
        return cls(
            f"{module}.",
            f"{module}.layers.0",
            projection=f"{module}.fc",
            embedding_norm=f"{module}.pre_fc_norm_embedding",
            hidden_norm=f"{module}.pre_fc_norm_hidden",
            final_norm=f"{module}.norm",
        )

    @classmethod
    def after_layers(cls, layer_count: int) -> DraftHeadNames:
        """GLM's, and those of every GGUF file. The layer may hold copies of the embeddings and the output layer."""
        layer = f"model.layers.{layer_count}"
        return cls(
            f"{layer}.",
            layer,
            projection=f"{layer}.eh_proj",
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            final_norm=f"{layer}.shared_head.norm",
            unread=(f"{layer}.embed_tokens.", f"{layer}.shared_head.head."),
        )


@dataclass(frozen=True)
class Names:
    # Of each of these two, the first that the checkpoint has is used. A prefix ends with its dot.
    prefixes: tuple[str, ...] = ("model.", "")
    heads: tuple[str, ...] = ("lm_head",)
    # Tensors that start with one of these are not needed, and may be present.
    ignored: tuple[str, ...] = ()
    # Where a draft head may be, among those. The decoder itself does not read it.
    draft_heads: tuple[DraftHeadNames, ...] = ()
    # Whether the layers' float matrices are stored as [inputs, outputs].
    transposed: bool = False

    # After the prefix. None where the model has no such part.
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"

    # In a layer. A mixer's spec has the names of its own parts.
    mixer_norm: str = "input_layernorm"
    norm_after_mixer: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    norm_after_mlp: str | None = None
    # A tensor of one number, which multiplies the residual stream at the layer's end.
    layer_scalar: str | None = None
    ignored_in_layer: tuple[str, ...] = ()

    def locate(self, has: Callable[[str], bool]) -> tuple[str, str]:
        """The prefix and the head of the checkpoint that `has` a module."""
        landmarks = (self.final_norm, self.embedding)
        prefix = next((p for name in landmarks for p in self.prefixes if has(p + name)), self.prefixes[0])
        return prefix, next(filter(has, self.heads), self.heads[0])

    def beside(self, *towers: str) -> Names:
        """For a decoder that is the language model of a larger one, whose other parts are not read."""
        parents = ("", "model.", "model.language_model.")
        return replace(
            self,
            prefixes=(*_INNER_PREFIXES, *self.prefixes),
            heads=("language_model.lm_head", "lm_head"),
            ignored=(*self.ignored, *(f"{parent}{tower}." for parent in parents for tower in towers)),
        )
