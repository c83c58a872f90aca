import pytest
import torch

pytest.importorskip("triton")

from itertools import accumulate

from octavo.ops.cuda import triton_delta_rule
from octavo.ops.cuda.triton_convolution import TritonConvolution
from octavo.ops.cuda.triton_delta_rule import TritonDeltaRule
from octavo.ops.interface import Batch, ConvolutionSpec, DeltaRuleSpec, StateUse
from octavo.ops.reference.backend import ReferenceOps
from tests.support.cuda import make_target
from tests.support.cuda_products import assert_close, random_table

pytestmark = pytest.mark.usefixtures("target")
SLOTS, PADDING = 3, StateUse(-1, -1)


def steps(prompt_length, drafts):
    """Each maps a sequence's use of the states to its count of tokens."""
    return [
        {StateUse(-1, 2): prompt_length, StateUse(-1, 0, 0, drafts): 1 + drafts},
        # The snapshot in slot 2 must outlive this step.
        {StateUse(2, 1): 1, PADDING: 1, StateUse(0, 0, drafts // 2, drafts): 1 + drafts},
        {StateUse(0, 0, drafts): 1, StateUse(2, 2): 1, StateUse(1, 1): 1},
    ]


def make_batch(target, counts):
    starts, uses = (
        torch.tensor(values, dtype=torch.int32, device=target.device).flatten()
        for values in ([0, *accumulate(counts.values())], list(counts))
    )
    return Batch(*[starts[:0]] * 8)._replace(query_starts=starts, state_uses=uses)


def check(target, spec, layer, reference, widths, prompt_length, drafts):
    layer.allocate(SLOTS)
    reference.allocate(SLOTS)
    stored = [part for part in vars(layer).values() if isinstance(part, torch.Tensor) and part.ndim > 2]
    assert sum(part.fill_(torch.nan).nbytes for part in stored) == SLOTS * spec.state_bytes(drafts)
    for counts in steps(prompt_length, drafts):
        batch = make_batch(target, counts)
        tables = [random_table(target, sum(counts.values()), width) for width in widths]
        assert_close(target, layer(*tables, batch=batch), reference(*(x.float() for x in tables), batch=batch).cpu())


@pytest.mark.parametrize(
    ("spec", "dtype", "drafts"),
    [
        (ConvolutionSpec(130, 4, "silu"), torch.float32, 2),
        (ConvolutionSpec(7, 3), torch.bfloat16, 0),
        (ConvolutionSpec(7, 1), torch.float16, 0),
    ],
)
def test_the_convolution(spec, dtype, drafts):
    target = make_target(dtype)
    arguments = spec, torch.randn(spec.channels, spec.width), torch.randn(spec.channels) if drafts else None, drafts
    reference = ReferenceOps(target.device).convolution(*arguments)
    check(target, spec, TritonConvolution(target, *arguments), reference, [spec.channels], 18, drafts)


@pytest.mark.parametrize(
    ("spec", "dtype", "drafts"),
    [
        pytest.param(DeltaRuleSpec(2, 4, 6, 10), torch.float32, 0, marks=pytest.mark.slow),
        pytest.param(DeltaRuleSpec(2, 4, 8, 4, cycles_key_heads=True), torch.bfloat16, 0, marks=pytest.mark.slow),
        (DeltaRuleSpec(1, 1, 6, 10), torch.float32, 2),
        pytest.param(DeltaRuleSpec(1, 2, 8, 8), torch.float16, 1, marks=pytest.mark.slow),
    ],
)
def test_the_delta_rule(spec, dtype, drafts, monkeypatch):
    monkeypatch.setattr(triton_delta_rule, "_TILE_ELEMENTS", 64)
    target = make_target(dtype)
    arguments = spec, torch.rand(spec.value_heads), torch.randn(spec.value_heads), drafts
    reference, widths = ReferenceOps(target.device).delta_rule(*arguments), [spec.qkv_width, 2 * spec.value_heads]
    check(target, spec, TritonDeltaRule(target, *arguments), reference, widths, 3, drafts)


def test_wrong_shapes_never_reach_a_kernel(target):
    layer, batch = (
        TritonConvolution(target, ConvolutionSpec(8, 2), torch.ones(8, 2), None, 0),
        make_batch(target, {PADDING: 1}),
    )
    with pytest.raises(ValueError, match=r"rows of \[8\]"):
        layer(random_table(target, 1, 7), batch=batch)
    with pytest.raises(ValueError, match="state uses of 1 sequences"):
        layer(random_table(target, 1, 8), batch=batch._replace(state_uses=batch.slots))
