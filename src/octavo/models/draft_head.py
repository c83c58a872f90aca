"""A model's own head that drafts tokens, from training with multi-token prediction (MTP).

It is one more block, with a KV cache of its own. Its row at a position joins that token's embedding with the final
hidden state of the position before, and its result goes through the model's output layer to give the next token. For a
deeper draft, that result stands in for the model's hidden state.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from octavo.models.attention import Attention, AttentionMixer
from octavo.models.builder import LayerBuilder
from octavo.models.decoder import Block, DecoderSpec
from octavo.models.mixer import ForwardContext
from octavo.models.names import DraftHeadNames
from octavo.ops.interface import AttentionSpec, Batch, Value


@dataclass(frozen=True)
class DraftHeadSpec:
    # With the head's block as its only one.
    decoder: DecoderSpec
    attention: AttentionSpec
    names: DraftHeadNames


def describe_draft_head(decoder: DecoderSpec, names: DraftHeadNames) -> DraftHeadSpec | None:
    """The block has the model's attention, and the feed-forward network of its last layer."""
    mixer = next((block.mixer for block in decoder.blocks if isinstance(block.mixer, Attention)), None)
    if mixer is None:
        return None
    return DraftHeadSpec(replace(decoder, blocks=(replace(decoder.blocks[-1], mixer=mixer),)), mixer.heads, names)


class DraftHead:
    def __init__(self, builder: LayerBuilder, spec: DraftHeadSpec) -> None:
        decoder, names, ops = spec.decoder, spec.names, builder.ops
        width, norm = decoder.hidden_size, decoder.norm
        self._ops = ops
        self._input_norms = [builder.norm(name, width, norm) for name in (names.embedding_norm, names.hidden_norm)]
        # One matrix takes both inputs side by side, so its halves take one each.
        self._halves = [
            ops.linear([builder.projections.columns(names.projection, width, 2 * width, False, columns)])
            for columns in (slice(0, width), slice(width, 2 * width))
        ]
        self._mixer_norm = builder.norm(f"{names.layer}.{decoder.names.mixer_norm}", width, norm)
        self._block = Block(builder, decoder, 0, names.layer, {}, 0)
        assert isinstance(self._block.mixer, AttentionMixer)
        self._attention = self._block.mixer
        self.cache = self._attention.cache
        self._final_norm = builder.add_norm(names.final_norm, width, norm)

    def write(self, embedded: Value, hidden: Value, batch: Batch) -> Value:
        """Only fills the cache, which is all that later rows need of these. The result has no use."""
        return self._attention.write(self._mixer_norm(self._join(embedded, hidden)), ForwardContext(batch))

    def forward(self, embedded: Value, hidden: Value, batch: Batch) -> Value:
        """Fills the cache too, and gives the hidden states of `batch.output_rows`."""
        residual = self._join(embedded, hidden)
        mixed = self._attention.mix(self._mixer_norm(residual), ForwardContext(batch))
        mixed, residual = (self._ops.select_rows(table, batch.output_rows) for table in (mixed, residual))
        return self._final_norm(*self._block.feed_forward(mixed, residual, None))[0]

    def _join(self, *inputs: Value) -> Value:
        parts = zip(self._halves, self._input_norms, inputs, strict=True)
        return self._ops.add(*(half(norm(x)) for half, norm, x in parts))
