"""The decoder that the families share."""

from __future__ import annotations

from octavo.models.builder import LayerBuilder
from octavo.models.spec import DecoderSpec
from octavo.ops.interface import AttentionSpec, Batch, Value


class Block:
    def __init__(self, build: LayerBuilder, spec: DecoderSpec, attention: AttentionSpec, name: str) -> None:
        width, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = attention.query_heads * attention.head_size, attention.kv_heads * attention.head_size
        self.qkv = build.linear(
            {
                f"{name}.self_attn.q_proj": queries,
                f"{name}.self_attn.k_proj": keys,
                f"{name}.self_attn.v_proj": keys,
            },
            width,
            bias=spec.qkv_bias,
        )
        self.attention = build.attention(f"{name}.self_attn", attention)
        self.output = build.linear({f"{name}.self_attn.o_proj": width}, queries, bias=spec.output_bias)
        self.mlp_norm = build.add_norm(f"{name}.post_attention_layernorm", width, spec.norm_epsilon)
        self.gate_up = build.gated_linear(
            f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", inner, width, spec.activation, bias=spec.mlp_bias
        )
        self.down = build.linear({f"{name}.mlp.down_proj": width}, inner, bias=spec.mlp_bias)

    def attend(self, x: Value, angles: Value, batch: Batch) -> Value:
        return self.attention(self.qkv(x), angles, batch)  # [tokens, query heads * head size]

    def feed_forward(self, attended: Value, residual: Value) -> tuple[Value, Value]:
        """The rest of the block, in which each token stands alone."""
        x, residual = self.mlp_norm(self.output(attended), residual)
        return self.down(self.gate_up(x)), residual


class Decoder:
    def __init__(self, build: LayerBuilder, spec: DecoderSpec) -> None:
        width, names = spec.hidden_size, [f"model.layers.{index}" for index in range(len(spec.attention))]
        self._select_rows = build.ops.select_rows
        self._embed, self.head = build.embedding_and_head(
            "model.embed_tokens", "lm_head", spec.vocabulary_size, width, tied=spec.ties_embedding
        )
        self._angles = build.ops.rotary_angles(spec.rope.frequencies, spec.rope.scale)
        self._blocks = [Block(build, spec, *pair) for pair in zip(spec.attention, names, strict=True)]
        # Each norm but the first also adds the block before it to the residual.
        first, *later = [*(f"{name}.input_layernorm" for name in names), "model.norm"]
        self._first_norm = build.norm(first, width, spec.norm_epsilon)
        self._norms_after = [build.add_norm(name, width, spec.norm_epsilon) for name in later]

    def forward(self, batch: Batch) -> Value:
        """The final hidden states of `batch.output_rows`. `head` turns them into logits."""
        angles = self._angles(batch.positions)
        residual = self._embed(batch.token_ids)  # [tokens, hidden]
        x = self._first_norm(residual)
        for block, norm_after in zip(self._blocks, self._norms_after, strict=True):
            attended = block.attend(x, angles, batch)
            if block is self._blocks[-1]:
                # The cache is complete, so the other tokens need go no further.
                attended = self._select_rows(attended, batch.output_rows)
                residual = self._select_rows(residual, batch.output_rows)
            x, residual = norm_after(*block.feed_forward(attended, residual))
        return x  # [output rows, hidden]
