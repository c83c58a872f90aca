import dataclasses

import pytest
import torch

from octavo.ops.cuda.triton_experts import TritonExperts
from octavo.ops.cuda.triton_router import triton_router
from octavo.ops.interface import ClampedSwiglu, Projection, RouterSpec
from octavo.ops.reference.backend import ReferenceOps
from tests.support.cuda import make_target
from tests.support.cuda_products import assert_close, each_dtype, on_device, random_table
from tests.support.weight_forms import random_weight

pytestmark = pytest.mark.usefixtures("target")


def random_experts(target, count, form="float", hidden=24, width=20, has_bias=False, columns=None):
    def projection(outputs, inputs):
        weight = random_weight(form, outputs, inputs, target.dtype, columns)
        return Projection(weight, torch.randn(outputs) if has_bias else None)

    return [(projection(width, hidden), projection(width, hidden), projection(hidden, width)) for _ in range(count)]


def build(target, experts, activation, top_count, normalizes):
    route = triton_router(target, RouterSpec(len(experts), top_count, normalizes))
    mix = TritonExperts(target, [tuple(on_device(target, part) for part in expert) for expert in experts], activation)
    return lambda x, logits: mix(x, *route(logits))


def reference(experts, activation, top_count, normalizes):
    ops = ReferenceOps()
    return lambda x, logits: ops.experts(experts, activation)(
        x, *ops.router(RouterSpec(len(experts), top_count, normalizes))(logits)
    )


def check(target, experts, logits, top_count=2, normalizes=True, activation="silu"):
    x = random_table(target, len(logits), experts[0][0].matrix.shape[1])
    result = build(target, experts, activation, top_count, normalizes)(x, logits.to(target.device))
    expected = reference(experts, activation, top_count, normalizes)(x.float().cpu(), logits)
    assert_close(target, result, expected, layers=2)


@each_dtype
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.slow
def test_float_experts(dtype, normalizes):
    target = make_target(dtype)
    # No ties, which PyTorch may break either way.
    logits = (torch.rand(7, 3).argsort(1) / 2).to(dtype)
    check(target, random_experts(target, 3), logits, normalizes=normalizes, activation="gelu_tanh")


@pytest.mark.parametrize(
    ("form", "columns"),
    [("int8, every level", None), ("int4, zero points", 150), ("nf4", 40), ("float8, by row", None)],
)
@pytest.mark.slow
def test_quantized_experts_read_their_own_tensors(form, columns):
    target = make_target(torch.float16)
    experts = random_experts(target, 3, form, has_bias=True, columns=columns)
    if form == "nf4":
        experts[1][0].matrix.table.neg_()
    check(target, experts, torch.randn(5, 3))


def test_experts_take_any_routes(target):
    experts, x = random_experts(target, 4), random_table(target, 5, 24)
    indices, weights = torch.rand(5, 4).argsort(1).int()[:, :3], torch.randn(5, 3)
    mix = TritonExperts(target, [tuple(on_device(target, part) for part in expert) for expert in experts], "silu")
    expected = ReferenceOps().experts(experts, "silu")(x.cpu(), indices, weights)
    assert_close(target, mix(x, indices.to(target.device), weights.to(target.device)), expected, layers=2)


def test_biases_and_a_clamped_activation(target):
    check(target, random_experts(target, 2, has_bias=True), torch.randn(3, 2), activation=ClampedSwiglu(1.702, 0.7))


@pytest.mark.parametrize(
    "spec",
    [
        RouterSpec(12, 3, True, "sigmoid", epsilon=0.5, group_count=4, top_group_count=2),
        RouterSpec(6, 2, False, group_count=2),
        RouterSpec(5, 5, False, "sigmoid"),
        RouterSpec(8, 2, True, group_count=2, top_group_count=2),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_rules(target, spec):
    # The bias makes every key negative.
    logits, bias, scales = torch.randn(40, spec.expert_count), *torch.rand(2, spec.expert_count) - 2
    for parts in [(bias, scales), (None, None)]:
        routes = triton_router(target, spec, *parts)(logits.to(target.device))
        expected = ReferenceOps().router(spec, *parts)(logits)
        torch.testing.assert_close([part.cpu() for part in routes], list(expected), atol=1e-6, rtol=0)
    indices, _ = triton_router(target, spec, bias)(logits.to(target.device) * torch.nan)
    assert all(len(set(row) & set(range(spec.expert_count))) == spec.top_count for row in indices.tolist())


def test_one_token_of_many_experts(target):
    check(target, random_experts(target, 40), torch.randn(1, 40), top_count=3)


def test_long_rows_are_split():
    target = make_target(torch.float16)
    check(target, random_experts(target, 2, "int4", hidden=8, columns=1024), torch.randn(1, 2), top_count=1)


@pytest.mark.slow
def test_uneven_routes_past_one_block_of_the_sort():
    target, logits = make_target(torch.float16), torch.randn(530, 4)
    logits[:, 0], logits[:, 2] = -torch.inf, 9
    check(target, random_experts(target, 4), logits)


def test_the_routes_that_need_the_most_tiles(target):
    chosen = torch.tensor([0] * 17 + [1] * 17 + [2])
    check(target, random_experts(target, 3), torch.eye(3)[chosen], top_count=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_affect_only_their_own_token(target):
    experts, x, logits = random_experts(target, 3), random_table(target, 4, 24), torch.randn(4, 3)
    logits[0], logits[1, 2], logits[2] = torch.nan, torch.inf, -torch.inf
    result = build(target, experts, "silu", 2, True)(x, logits.to(target.device))
    assert result[:3].isnan().all()
    assert_close(target, result[3:], reference(experts, "silu", 2, True)(x[3:].cpu(), logits[3:]), 2)


def test_the_weights_are_not_copied(target):
    experts = [tuple(on_device(target, part) for part in expert) for expert in random_experts(target, 2, "int4")]
    mix = TritonExperts(target, experts, "silu")
    experts[1][2].matrix.codes.fill_(0x88)
    result = mix(
        random_table(target, 2, 24), *triton_router(target, RouterSpec(2, 1, True))(torch.eye(2, device=target.device))
    )
    assert result.any(1).tolist() == [True, False]


def test_no_tokens_and_wrong_arguments(target):
    experts = random_experts(target, 3)
    mix = build(target, experts, "silu", 2, True)
    assert mix(random_table(target, 0, 24), random_table(target, 0, 3)).shape == (0, 24)
    with pytest.raises(ValueError, match="router's logits"):
        mix(random_table(target, 1, 24), random_table(target, 1, 2))
    with pytest.raises(ValueError, match="cannot choose 4 of 3"):
        build(target, experts, "silu", 4, True)


@pytest.mark.parametrize(
    "other",
    [
        lambda weight: Projection(random_weight("int8", 20, 24)),
        lambda weight: Projection(random_weight("int4", 21, 24)),
        lambda weight: Projection(random_weight("int4", 20, 24, columns=24)),
        lambda weight: Projection(dataclasses.replace(weight, zero_points=7)),
        lambda weight: Projection(weight.map_tensors(lambda part: part.float() if part.is_floating_point() else part)),
        lambda weight: Projection(weight, torch.zeros(20)),
    ],
)
def test_mixed_forms_are_refused(target, other):
    first, (gate, up, down) = random_experts(target, 2, "int4")
    with pytest.raises(NotImplementedError, match="different forms"):
        build(target, [first, (gate, other(up.matrix), down)], "silu", 1, True)
