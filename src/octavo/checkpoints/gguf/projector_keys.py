"""What an mmproj file says of a vision tower, in the terms of Transformers: its config, and its tensors' names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.header import Metadata, damaged

# By `tower_family`: the projectors that such a model may have.
PROJECTOR_TYPES = {
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4v", "gemma4uv"),
    "gemma4_unified": ("gemma4uv",),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("qwen3vl_merger",)),
}
# The file does not say. These are the published models'.
_QWEN_PIXELS = {"min_pixels": 256 * 256, "max_pixels": 4096 * 4096}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")

# Reads a stored tensor by its name and shape.
Read = Callable[..., torch.Tensor]


@dataclass
class Projector:
    """The converter leaves out what is the same in all published models, so the config's defaults hold for that."""

    # Keys for the top of the model's config.
    config: dict[str, Any]
    processor: dict[str, Any]
    # Transformers' name of a module or a tensor -> the stored one.
    names: dict[str, str]
    # For the tensors that are not stored as Transformers has them: what makes each from the file, and its shape.
    restorers: dict[str, Callable[[Read, tuple[int, ...]], torch.Tensor]] = field(default_factory=dict)
    # Where it is not the text model's.
    model_type: str | None = None


class _Keys:
    def __init__(self, metadata: Metadata, files: GgufFiles) -> None:
        self.metadata, self._files = metadata, files
        self.tensors = files.tensors

    def size(self, key: str, default: int | None = None) -> int:
        value = self.metadata.get(f"clip.vision.{key}", int, default)
        if value < 1:
            raise damaged(self.metadata.file, f"clip.vision.{key} is {value}")
        return value

    def shape(self, name: str, count: int) -> tuple[int, ...]:
        if name not in self.tensors or len(self.tensors[name].shape) != count:
            raise self._files.fault(name, f"is missing, or does not have {count} dimensions")
        return self.tensors[name].shape

    @property
    def epsilon(self) -> float:
        return self.metadata.get("clip.vision.attention.layer_norm_epsilon", float, 1e-6)

    def layers(self) -> dict[str, Any]:
        return {
            "hidden_size": self.size("embedding_length"),
            "intermediate_size": self.size("feed_forward_length"),
            "num_attention_heads": self.size("attention.head_count"),
            "patch_size": self.size("patch_size"),
        }

    def block_names(self, blocks: str, parts: Mapping[str, str]) -> dict[str, str]:
        count = min(self.size("block_count"), len(self.tensors))
        return {f"{blocks}.{i}.{own}": f"v.blk.{i}.{stored}" for i in range(count) for own, stored in parts.items()}


def read_projector_type(metadata: Metadata) -> str:
    """The first key is that of a file that also holds an audio tower."""
    return metadata.find("clip.vision.projector_type", str) or metadata.get("clip.projector_type", str, "unknown")


def read_projector(metadata: Metadata, files: GgufFiles, text: Mapping[str, Any]) -> Projector:
    """`text` is the config of the model."""
    projector = _READERS[read_projector_type(metadata)](_Keys(metadata, files), text)
    colours = {key: metadata.get_list(f"clip.vision.{key}", float) for key in ("image_mean", "image_std")}
    projector.processor |= {"do_normalize": True, **colours}
    return projector


def _qwen(keys: _Keys, text: Mapping[str, Any]) -> Projector:
    patch, merge = keys.size("patch_size"), keys.size("spatial_merge_size", 2)
    marks = keys.metadata.get_list("clip.vision.is_deepstack_layers", bool, [])
    tapped = [block for block, is_tapped in enumerate(marks) if is_tapped]
    vision = keys.layers() | {
        "depth": keys.size("block_count"),
        "spatial_merge_size": merge,
        "out_hidden_size": keys.size("projection_dim"),
        "num_position_embeddings": keys.shape("v.position_embd.weight", 2)[0],
        "deepstack_visual_indexes": tapped,
    }
    parts = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
    names = keys.block_names("blocks", parts | {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"})
    names |= {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd", "merger.norm": "v.post_ln"}
    names |= {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for number, block in enumerate(tapped):
        for own, stored in (("norm", "norm"), ("linear_fc1", "fc1"), ("linear_fc2", "fc2")):
            names[f"deepstack_merger_list.{number}.{own}"] = f"v.deepstack.{block}.{stored}"

    def join_frames(read: Read, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.stack([read(f"v.patch_embd.weight{end}", *shape[:2], *shape[3:]) for end in ("", ".1")], dim=2)

    pixels = {key: keys.size(f"image_{key}", usual) for key, usual in _QWEN_PIXELS.items()}
    return Projector(
        {"vision_config": vision},
        {"patch_size": patch, "merge_size": merge, **pixels},
        _under("model.visual.", names),
        {"model.visual.patch_embed.proj.weight": join_frames},
    )


def _gemma3(keys: _Keys, text: Mapping[str, Any]) -> Projector:
    size = keys.size("image_size")
    vision = keys.layers() | {"num_hidden_layers": keys.size("block_count"), "image_size": size}
    up, down = "ffn_up", "ffn_down"
    if keys.shape("v.blk.0.ffn_up.weight", 2)[0] != vision["intermediate_size"]:
        # The first converters exchanged these two names.
        up, down = down, up
    parts = {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": up, "mlp.fc2": down}
    parts |= {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}
    names = keys.block_names("encoder.layers", parts) | {"post_layernorm": "v.post_ln"}
    names |= {"embeddings.patch_embedding": "v.patch_embd", "embeddings.position_embedding": "v.position_embd"}
    connector = {"mm_soft_emb_norm": "mm.soft_emb_norm", "mm_input_projection_weight": "mm.input_projection.weight"}

    def less_one(read: Read, shape: tuple[int, ...]) -> torch.Tensor:
        return read("mm.soft_emb_norm.weight", *shape).float() - 1

    token_side = size // vision["patch_size"] // keys.size("projector.scale_factor", 4)
    return Projector(
        {"vision_config": vision | {"layer_norm_eps": keys.epsilon}, "mm_tokens_per_image": token_side**2},
        {"size": {"height": size, "width": size}},
        _under("vision_tower.vision_model.", names) | _under("multi_modal_projector.", connector),
        {"multi_modal_projector.mm_soft_emb_norm.weight": less_one},
    )


def _gemma4(keys: _Keys, text: Mapping[str, Any]) -> Projector:
    patch, [head_size] = keys.size("patch_size"), keys.shape("v.blk.0.attn_q_norm.weight", 1)
    sizes = {"patch_size": patch, "pooling_kernel_size": keys.size("projector.scale_factor", 3)}
    vision = keys.layers() | {
        **sizes,
        "num_hidden_layers": keys.size("block_count"),
        "head_dim": head_size,
        "num_key_value_heads": keys.shape("v.blk.0.attn_k.weight", 2)[0] // head_size,
        "position_embedding_size": keys.shape("v.position_embd.weight", 3)[1],
        "rms_norm_eps": keys.epsilon,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in keys.tensors,
        "standardize": "v.std_bias" in keys.tensors,
    }
    linears = {f"self_attn.{own}_proj": f"attn_{stored}" for own, stored in zip("qkvo", (*"qkv", "out"), strict=True)}
    linears |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
    parts = {f"{own}.linear": stored for own, stored in linears.items()}
    parts |= {f"{own}.{bound}": f"{stored}.{bound}" for own, stored in linears.items() for bound in _BOUNDS}
    parts |= {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "input_layernorm": "ln1"}
    parts |= {"post_attention_layernorm": "attn_post_norm", "pre_feedforward_layernorm": "ln2"}
    names = keys.block_names("encoder.layers", parts | {"post_feedforward_layernorm": "ffn_post_norm"})
    names |= {"patch_embedder.input_proj": "v.patch_embd", "std_bias": "v.std_bias", "std_scale": "v.std_scale"}
    names |= {"patch_embedder.position_embedding_table": "v.position_embd.weight"}
    return Projector(
        {"vision_config": vision, **_gemma4_attention(text)},
        sizes,
        _under("model.vision_tower.", names) | {"model.embed_vision.embedding_projection": "mm.input_projection"},
        {
            "model.vision_tower.patch_embedder.input_proj.weight": lambda read, shape: _channels_last(
                read("v.patch_embd.weight", shape[0], 3, patch, patch).flatten(1)
            )
        },
    )


def _gemma4_unified(keys: _Keys, text: Mapping[str, Any]) -> Projector:
    width, name = keys.size("embedding_length"), "model.vision_embedder."
    sizes = {"patch_size": keys.size("patch_size"), "pooling_kernel_size": keys.size("projector.scale_factor", 3)}
    vision = sizes | {
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": keys.shape("v.position_embd.weight", 3)[1],
        "rms_norm_eps": keys.epsilon,
    }
    names = {"patch_dense": "v.patch_embd", "patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2"}
    names |= {"pos_norm": "v.patch_norm.3", "pos_embedding": "v.position_embd.weight"}

    def by_pixel(stored: str) -> Callable[[Read, tuple[int, ...]], torch.Tensor]:
        return lambda read, shape: _channels_last(read(stored, *shape))

    return Projector(
        {"vision_config": vision, **_gemma4_attention(text)},
        sizes,
        _under(name, names) | {"model.embed_vision.embedding_projection": "mm.input_projection"},
        {
            f"{name}patch_dense.weight": by_pixel("v.patch_embd.weight"),
            f"{name}patch_ln1.weight": by_pixel("v.patch_norm.1.weight"),
            f"{name}patch_ln1.bias": by_pixel("v.patch_norm.1.bias"),
            f"{name}pos_embedding": lambda read, shape: read("v.position_embd.weight", 2, *shape[::2]).transpose(0, 1),
        },
        "gemma4_unified",
    )


def _gemma4_attention(text: Mapping[str, Any]) -> dict[str, Any]:
    """Neither file says. Of the published models, those with per-layer embeddings are causal within images too."""
    return {"use_bidirectional_attention": None if text.get("hidden_size_per_layer_input") else "vision"}


def _channels_last(values: torch.Tensor) -> torch.Tensor:
    """In the last dimension, the file has a patch channel by channel, and Transformers pixel by pixel."""
    return torch.unflatten(values, -1, (3, -1)).transpose(-1, -2).flatten(-2)


def _under(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {prefix + own: stored for own, stored in names.items()}


_READERS = {"qwen3vl_merger": _qwen, "gemma3": _gemma3, "gemma4v": _gemma4, "gemma4uv": _gemma4_unified}
