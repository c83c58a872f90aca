"""LFM's mixer: a short causal convolution between two gates."""

from __future__ import annotations

from dataclasses import dataclass, replace

from octavo.models.mixer import BuildContext, ForwardContext, RecurrentSpec
from octavo.models.shards import cut, length
from octavo.ops.interface import ConvolutionSpec, Value
from octavo.weights.codes import UNIT


@dataclass(frozen=True)
class ShortConvolution(RecurrentSpec):
    convolution: ConvolutionSpec
    bias: bool

    @property
    def states(self) -> tuple[ConvolutionSpec]:
        return (self.convolution,)

    def adaptable_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        channels = self.convolution.channels
        return {"conv.in_proj": (3 * channels, hidden_size), "conv.out_proj": (hidden_size, channels)}

    def build(self, context: BuildContext) -> ShortConvolutionMixer:
        return ShortConvolutionMixer(self, context)


class ShortConvolutionMixer:
    def __init__(self, spec: ShortConvolution, context: BuildContext) -> None:
        builder, module, hidden = context.builder, f"{context.path}.conv", context.hidden_size
        ops, read, channels = builder.ops, builder.projections, spec.convolution.channels
        own = cut(channels, builder.parallel_rank.tensor_size, UNIT)[builder.parallel_rank.tensor_rank]
        before, after, values = read.parts([f"{module}.in_proj"], [(channels, own)] * 3, hidden, spec.bias)
        self._inputs, self._gates = ops.gated_linear(before, values, "identity"), ops.linear([after])
        kernel = builder.checkpoint.tensor(f"{module}.conv.weight", channels, 1, spec.convolution.width)
        bias = read.bias(f"{module}.conv", channels, spec.bias)
        self._convolve = builder.convolution(
            replace(spec.convolution, channels=length(own)),
            kernel[own, 0].float(),
            None if bias is None else bias[own].float(),
        )
        self._multiply = ops.multiply()
        output = context.output_builder.projections.columns(f"{module}.out_proj", hidden, channels, spec.bias, own)
        self._output = builder.summed(ops.linear([output]))

    def mix(self, x: Value, context: ForwardContext) -> Value:
        return self._multiply(self._gates(x), self._convolve(self._inputs(x), batch=context.batch))

    def project(self, mixed: Value) -> Value:
        return self._output(mixed)
