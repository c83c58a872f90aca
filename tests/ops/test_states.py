import platform
import random
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.interface import Batch, ConvolutionSpec, DeltaRuleSpec, StateUse
from octavo.ops.reference.backend import ReferenceOps

MAX_DRAFTS, SLOTS = 4, 8
SPECS = [
    ConvolutionSpec(531, 4, "silu"),
    ConvolutionSpec(7, 3),
    ConvolutionSpec(16, 1, "silu"),
    DeltaRuleSpec(2, 4, 7, 5),
    DeltaRuleSpec(2, 6, 20, 75, cycles_key_heads=True),
    DeltaRuleSpec(1, 1, 128, 128),
]
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: "-".join(map(str, vars(spec).values())))


def weights(spec):
    generator = torch.Generator().manual_seed(1)
    if isinstance(spec, ConvolutionSpec):
        weight = torch.randn(spec.channels, spec.width, generator=generator)
        return weight, None if spec.activation == "silu" else torch.randn(spec.channels, generator=generator)
    return torch.logspace(-2, 1, spec.value_heads), torch.randn(spec.value_heads, generator=generator)


def widths(spec):
    return [spec.channels] if isinstance(spec, ConvolutionSpec) else [spec.qkv_width, 2 * spec.value_heads]


def tokens(spec, count):
    """A layer's input tables, side by side."""
    return torch.randn(count, sum(widths(spec))) * 2


class Layer:
    def __init__(self, ops, spec):
        self.ops, self.spec = ops, spec
        make = ops.convolution if isinstance(spec, ConvolutionSpec) else ops.delta_rule
        layer = make(spec, *weights(spec), MAX_DRAFTS)
        layer.allocate(SLOTS)

        def forward(query_starts, state_uses, *tables):
            return layer(*tables, batch=Batch(*[None] * 8)._replace(query_starts=query_starts, state_uses=state_uses))

        self.program = ops.program(forward, 2 + len(widths(spec)))
        # A slot may have any content.
        stale = torch.full_like(tokens(spec, spec.width + MAX_DRAFTS if len(widths(spec)) == 1 else 5), torch.nan)
        self.step(*[(stale, StateUse(-1, slot, 0, MAX_DRAFTS)) for slot in range(SLOTS)])

    def step(self, *chunks):
        """Each chunk is its tokens and its `StateUse`. Gives the outputs of each."""
        if isinstance(self.ops, CpuOps):
            self.ops.context.poison()
            self.program.tape.poison()
        counts = [len(rows) for rows, _ in chunks]
        lists = [list(accumulate(counts, initial=0)), [field for _, use in chunks for field in use]]
        tables = torch.cat([tokens(self.spec, 0), *(rows for rows, _ in chunks)]).split(widths(self.spec), dim=1)
        output = self.program(*(np.array(x, np.int32) for x in lists), *map(self.ops.from_tensor, tables))
        return self.ops.to_tensor(output).split(counts)

    def whole(self, rows):
        return self.step((rows, StateUse(-1, 0)))[0]


def by_transformers(spec, rows):
    if isinstance(spec, ConvolutionSpec):
        activation = None if spec.activation == "identity" else spec.activation
        return qwen.causal_conv1d_fn(rows.T[None], *weights(spec), activation=activation)[0].T
    (rates, step_bias), heads, key_width = weights(spec), spec.value_heads, spec.key_heads * spec.key_size
    q, k, v, b, a = rows[None].split([key_width, key_width, heads * spec.value_size, heads, heads], dim=2)
    repeats = heads // spec.key_heads if spec.cycles_key_heads else 1
    q, k = (x.unflatten(2, (-1, spec.key_size)).repeat(1, 1, repeats, 1) for x in (q, k))
    decays = -rates * functional.softplus(a + step_bias)
    output, _ = qwen.torch_recurrent_gated_delta_rule(
        q, k, v.unflatten(2, (heads, -1)), decays, b.sigmoid(), use_qk_l2norm_in_kernel=True
    )
    return output[0].flatten(1)


def speculate(layer, sequences, rng):
    """Each sequence's outputs, from steps that mix chunks, partly wrong drafts, and moves between slots."""
    outputs = [[] for _ in sequences]
    done, slots, accepted = [0] * len(sequences), [-1] * len(sequences), [0] * len(sequences)
    while left := [index for index, rows in enumerate(sequences) if done[index] < len(rows)]:
        chosen, chunks, counts = rng.sample(left, rng.randint(1, len(left))), [], []
        for index in chosen:
            rest = sequences[index][done[index] :]
            sure = min(len(rest), rng.choice([0, 1, 1, 2, 37]))
            drafts = rng.randint(0, MAX_DRAFTS)
            right = min(len(rest) - sure, rng.randint(0, drafts))
            rows = torch.cat([rest[: sure + right], tokens(layer.spec, drafts - right)])
            destination = 2 * index + rng.randint(0, 1)
            chunks.append((rows, StateUse(slots[index], destination, accepted[index], drafts)))
            counts.append(sure + right)
            done[index], slots[index], accepted[index] = done[index] + sure + right, destination, right
        for index, count, output in zip(chosen, counts, layer.step(*chunks), strict=True):
            outputs[index].append(output[:count])
    return [torch.cat(pieces) for pieces in outputs]


@each_spec
def test_reference_matches_transformers_through_chunks_and_drafts(spec):
    torch.manual_seed(0)
    sequences = [tokens(spec, count) for count in (45, 9)]
    outputs = speculate(Layer(ReferenceOps(), spec), sequences, random.Random(0))
    for rows, output in zip(sequences, outputs, strict=True):
        torch.testing.assert_close(output, by_transformers(spec, rows), atol=2e-6, rtol=2e-6)


@each_spec
def test_cpu_matches_reference(cpu, spec):
    rows = tokens(spec, 70)
    # Zero keys, and gates far out on both sides.
    rows[5], rows[20], rows[40] = 0, rows[20] * 60, rows[40] * 1e-4
    expected = Layer(ReferenceOps(), spec).whole(rows)
    scales = expected.abs().amax(1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(Layer(cpu, spec).whole(rows) / scales, expected / scales, atol=3e-6, rtol=0)


@each_spec
@pytest.mark.parametrize("instruction_set", _native.usable_instruction_sets())
def test_chunks_batches_threads_and_drafts_change_no_bit(instruction_set, spec):
    torch.manual_seed(0)
    sequences = [tokens(spec, count) for count in (150, 40, 1, 66)]
    alone = Layer(CpuOps(instruction_set, 1), spec)
    mixed = speculate(Layer(CpuOps(instruction_set, 3), spec), sequences, random.Random(0))
    for rows, output in zip(sequences, mixed, strict=True):
        assert torch.equal(output, alone.whole(rows))


@pytest.mark.parametrize("spec", [SPECS[1], SPECS[4]], ids=type)
def test_a_snapshot_serves_several_sequences_and_padding_touches_nothing(cpu, spec):
    rows = tokens(spec, 9)
    for layer in (Layer(cpu, spec), Layer(ReferenceOps(), spec)):
        expected = layer.whole(rows)[5:]
        layer.step((rows[:5], StateUse(-1, 3)))
        assert layer.step() == ()
        for _ in range(2):
            first, padding, second = layer.step(
                (rows[5:], StateUse(3, 1)), (rows[:2], StateUse(-1, -1)), (rows[5:], StateUse(3, 2))
            )
            torch.testing.assert_close(torch.stack([first, second]), expected.expand(2, -1, -1))
            assert not padding.any()


def test_a_decaying_state_skips_the_denormal_numbers_on_any_thread(cpu):
    spec = DeltaRuleSpec(2, 8, 8, 40)
    rows = tokens(spec, 200)
    # With a beta of almost 0 nothing is added, and the faster heads' states pass through the denormal numbers.
    rows[3:, -16:-8] = -200
    layer = Layer(cpu, spec)
    whole = layer.whole(rows)
    pieces = [layer.step((rows[a:b], StateUse(1 if a else -1, 1)))[0] for a, b in pairwise([0, 50, 51, 120, 200])]
    assert torch.equal(torch.cat(pieces), whole)
    assert whole[-1, :40].all()
    assert not whole[-1, -40:].any()
    if platform.machine() in ("x86_64", "AMD64"):
        assert whole[whole != 0].abs().min() >= torch.finfo().tiny
    assert np.float32(1e-38) / np.float32(4) > 0, "the calling thread has its denormal numbers back"


@pytest.mark.parametrize("spec", [SPECS[1], SPECS[3]], ids=type)
def test_a_bad_use_raises_and_changes_nothing(spec):
    layer, rows = Layer(CpuOps("portable", 1), spec), tokens(spec, 9)
    expected = layer.whole(rows)
    layer.step((rows[:3], StateUse(-1, 0, 0, 2)))
    for count, uses, words in [
        (1, [(0, SLOTS, 0, 0)], "destination is outside"),
        (1, [(0, -2, 0, 0)], "destination is outside"),
        (1, [(SLOTS, 0, 0, 0)], "source is outside"),
        (1, [(0, 0, 3, 0)], "accepts more drafts"),
        (1, [(0, 0, -1, 0)], "accepts more drafts"),
        (1, [(-1, 0, 1, 0)], "accepts more drafts"),
        (1, [(0, 0, 0, 2)], "more drafts than it has tokens"),
        (9, [(0, 0, 0, MAX_DRAFTS + 1)], "than a slot can keep"),
        (1, [(-1, 0, 0, 0), (1, 0, 0, 0)], "one destination"),
        (1, [(0, 0, 0, 0), (0, 1, 0, 0)], "another's destination"),
        (1, [()], "each sequence needs a state use"),
    ]:
        with pytest.raises(ValueError, match=words):
            layer.step(*[(rows[:count], use) for use in uses])
    assert torch.equal(layer.step((rows[3:], StateUse(0, 0, 2)))[0], expected[3:])
