from types import SimpleNamespace

import pytest
import torch
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssTopKRouter
from transformers.models.lfm2_moe.modeling_lfm2_moe import Lfm2MoeTopKRouter

from octavo.ops.interface import ClampedSwiglu, Projection, RouterSpec
from octavo.ops.reference.backend import ReferenceOps
from octavo.weights.forms import FloatWeight
from tests.support.ops import assert_matches_reference, run


def weight(outputs, inputs):
    return FloatWeight(torch.randn(outputs, inputs) / inputs**0.5)


def by_expert(indices, weights, count):
    """[tokens, experts], with zeros for those that a token did not choose."""
    return torch.zeros(len(weights), count).scatter(1, indices.view(weights.shape), weights)


def route(ops, logits, spec, bias=None, scales=None):
    indices, weights = ops.program(ops.router(spec, bias, scales), 1)(ops.from_tensor(logits))
    return by_expert(ops.to_indices(indices), ops.to_tensor(weights), spec.expert_count)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 50])
def test_experts(cpu, normalizes, rows):
    weights = [(weight(45, 37), weight(45, 37), weight(37, 45)) for _ in range(7)]

    def build(ops):
        mix = ops.experts([tuple(Projection(ops.matrix(w)) for w in expert) for expert in weights], "silu")
        route = ops.router(RouterSpec(7, 3, normalizes))
        return lambda x, logits: mix(x, *route(logits))

    inputs, logits = torch.randn(rows, 37), torch.randn(rows, 7)
    assert_matches_reference(cpu, build, inputs, logits)
    logits[:1, 2] = torch.nan
    assert run(cpu, build, inputs, logits).isnan().all(1).tolist() == [row == 0 for row in range(rows)]


def test_experts_take_routes_from_sigmoid_scores_with_a_bias_and_a_shared_expert(cpu):
    weights = [(weight(45, 37), weight(45, 37), weight(37, 45)) for _ in range(5)]
    inputs, scores = torch.randn(9, 37), torch.randn(9, 4).sigmoid()
    chosen = (scores + torch.randn(4)).topk(2).indices
    # Every token also takes the last expert.
    indices = torch.cat([chosen, torch.full((9, 1), 4)], dim=1)
    factors = torch.cat([2.5 * scores.gather(1, chosen), torch.ones(9, 1)], dim=1)

    def build(ops):
        return ops.experts([tuple(Projection(ops.matrix(w)) for w in expert) for expert in weights], "silu")

    silu = torch.nn.functional.silu
    outputs = [(silu(inputs @ gate.values.T) * (inputs @ up.values.T)) @ down.values.T for gate, up, down in weights]
    expected = (torch.stack(outputs)[indices, torch.arange(9)[:, None]] * factors[..., None]).sum(1)
    torch.testing.assert_close(run(cpu, build, inputs, indices.flatten().tolist(), factors), expected)
    assert_matches_reference(cpu, build, inputs, indices.flatten().tolist(), factors)
    for wrong, words in [([0, 1, 5], "out of range"), ([0, 1, 0], "twice"), ([0, 1], "an expert for each weight")]:
        with pytest.raises(ValueError, match=words):
            run(cpu, build, inputs[:1], wrong, factors[:1])


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("groups", [(1, 1), (4, 2), (12, 3)], ids=str)
def test_sigmoid_routers_match_glm_and_lfm2(cpu, normalizes, groups):
    config = SimpleNamespace(
        num_experts_per_tok=5,
        num_local_experts=24,
        num_experts=24,
        hidden_size=24,
        routed_scaling_factor=2.5,
        n_group=groups[0],
        topk_group=groups[1],
        norm_topk_prob=normalizes,
        use_expert_bias=True,
    )
    glm, lfm2, bias = Glm4MoeTopkRouter(config), Lfm2MoeTopKRouter(config), torch.randn(24) * 0.3 - 0.5
    glm.weight.data, lfm2.weight.data, glm.e_score_correction_bias = torch.eye(24), torch.eye(24), bias
    # The last rows' scores are so small that the epsilon counts.
    logits = torch.randn(40, 24) * 2 - 14 * (torch.arange(40)[:, None] > 35)
    for (_, weights, indices), spec in [
        (glm(logits), RouterSpec(24, 5, normalizes, "sigmoid", 1e-20, *groups)),
        (lfm2(logits, bias), RouterSpec(24, 5, normalizes, "sigmoid", 1e-6)),
    ]:
        for ops in (cpu, ReferenceOps()):
            ours = route(ops, logits, spec, bias, torch.full([24], 2.5))
            torch.testing.assert_close(ours, by_expert(indices, weights, 24), atol=0, rtol=2e-6)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("top_group_count", [1, 3])
def test_any_router_matches_reference(cpu, scoring, has_bias, top_group_count):
    spec = RouterSpec(21, 4, has_bias, scoring, 0.1, 3, top_group_count)
    bias, scales = torch.randn(21) * 0.1 if has_bias else None, torch.randn(21)
    for logits in (torch.randn(0, 21), torch.randn(37, 21)):
        expected = route(ReferenceOps(), logits, spec, bias, scales)
        torch.testing.assert_close(route(cpu, logits, spec, bias, scales), expected, atol=0, rtol=2e-6)


def test_a_router_takes_the_first_of_equal_experts_and_groups(cpu):
    for spec in (RouterSpec(8, 3, True), RouterSpec(8, 3, True, group_count=4, top_group_count=2)):
        assert route(cpu, torch.zeros(1, 8), spec).nonzero()[:, 1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("spec", "bias", "words"),
    [
        (RouterSpec(8, 2, True, group_count=3), None, "equal groups"),
        (RouterSpec(8, 2, True, group_count=2, top_group_count=3), None, "equal groups"),
        (RouterSpec(8, 1, True, group_count=8), None, "two experts"),
        (RouterSpec(8, 5, True, group_count=2), None, "that many"),
        (RouterSpec(8, 2, True), torch.zeros(7), "each expert"),
        (RouterSpec(8, 2, True), torch.full([8], torch.nan), "finite"),
    ],
)
def test_an_impossible_router_raises(cpu, spec, bias, words):
    with pytest.raises(ValueError, match=words):
        cpu.router(spec, bias)


@pytest.mark.parametrize("rows", [0, 1, 30])
@torch.no_grad()
def test_clamped_experts_with_biases_match_gpt_oss(cpu, rows):
    config = SimpleNamespace(
        num_experts_per_tok=2,
        num_local_experts=5,
        hidden_size=37,
        intermediate_size=45,
        swiglu_alpha=1.702,
        swiglu_limit=1.5,
        _experts_implementation="eager",
    )
    router, theirs, x = GptOssTopKRouter(config), GptOssExperts(config), torch.randn(rows, 37)
    for parameter in (*router.parameters(), *theirs.parameters()):
        parameter.normal_(std=0.2)
    logits, weights, indices = router(x)

    def build(ops):
        def project(matrix, bias):
            return Projection(ops.matrix(FloatWeight(matrix.T.contiguous())), bias)

        parts = zip(theirs.gate_up_proj, theirs.gate_up_proj_bias, theirs.down_proj, theirs.down_proj_bias, strict=True)
        experts = [(project(w[:, ::2], b[::2]), project(w[:, 1::2], b[1::2]), project(*down)) for w, b, *down in parts]
        mix, choose = ops.experts(experts, ClampedSwiglu(1.702, 1.5)), ops.router(RouterSpec(5, 2, True))
        return lambda x, logits: mix(x, *choose(logits))

    for ops in (cpu, ReferenceOps()):
        torch.testing.assert_close(run(ops, build, x, logits), theirs(x, indices, weights), atol=4e-6, rtol=0)
