import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import octavo
from octavo import LLM, SamplingParams
from octavo.ops.choice import FLASHINFER_RANGE
from octavo.ops.cuda import flashinfer_attention, graphs
from octavo.ops.cuda.flashinfer_attention import FlashInferSteps
from octavo.ops.cuda.flashinfer_calls import workspace_bytes
from octavo.ops.cuda.graph_recording import CudaGraphRecorder
from octavo.ops.cuda.sampler import DeviceSampler
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm
from octavo.ops.reference.backend import ReferenceOps
from octavo.ops.sample_request import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, Bias, SampleRequest
from tests.support.cuda import HAS_GPU, make_target
from tests.support.fake_flashinfer import fake_flashinfer
from tests.support.logits import random_token_ids
from tests.support.paged_steps import MIXED_STEPS, ComparedLayer, Sequences, on_device, padded
from tests.support.tiny_models import save_tiny_model

QWEN = AttentionSpec(7, 1, 128, 0.1)
GEMMA = AttentionSpec(4, 2, 256, 0.1, window=20, soft_cap=2.0)
SMALL = AttentionSpec(2, 2, 64, 0.2)
HALF_CACHE = CacheSpec(torch.float16, 16)


@pytest.fixture
def target():
    torch.manual_seed(0)
    return make_target(torch.float16)


@pytest.fixture
def calls():
    with fake_flashinfer() as calls:
        yield calls


def compared(steps, target, spec, cache=HALF_CACHE, head_norms=(), *, rope="torch", tolerance=1e-2):
    layer = steps.attention(spec, cache, head_norms, rope=rope)
    return ComparedLayer(layer, target, spec, cache, head_norms, tolerance=tolerance)


def check_steps(steps, layers, sequences, all_spans=MIXED_STEPS):
    for spans in all_spans:
        host = sequences.batch(spans)
        steps.plan(host)
        for layer in layers:
            layer.check(host)


@pytest.mark.parametrize(
    ("spec", "dtype", "cache", "tolerance"),
    [
        (QWEN, torch.float16, HALF_CACHE, 1e-2),
        (GEMMA, torch.float16, CacheSpec(torch.float16, 48), 1e-2),
        (GEMMA, torch.bfloat16, CacheSpec(torch.bfloat16, 16), 5e-2),
        (GEMMA, torch.float16, CacheSpec(torch.float8_e4m3fn, 16, key_scale=2**-6, value_scale=0.25), 1e-2),
        (QWEN, torch.float16, CacheSpec(torch.float8_e5m2, 32, key_scale=2.0), 1e-2),
        (replace(SMALL, window=1), torch.float16, HALF_CACHE, 1e-2),
    ],
    ids=["ratio 7", "window and cap", "bfloat16", "e4m3", "e5m2", "window of 1"],
)
@pytest.mark.slow
def test_prefill_decode_and_mixed_steps(target, calls, spec, dtype, cache, tolerance):
    if dtype == torch.bfloat16 and target.capability < 80:
        pytest.skip("the GPU has no bfloat16")
    target = replace(target, dtype=dtype)
    steps = FlashInferSteps(target)
    check_steps(steps, [compared(steps, target, spec, cache, tolerance=tolerance)], Sequences(cache.block_size))
    assert calls == {"prefill": 3, "decode": 3}


@pytest.mark.parametrize("rope", ["torch", "triton", "nvrtc"])
def test_layers_share_plans_but_keep_their_own_scales_and_norms(target, calls, nvrtc, rope):
    steps, norms = FlashInferSteps(target), [Norm(torch.rand(64) + 0.5, 1e-6) for _ in range(2)]
    layers = [
        compared(steps, target, SMALL, head_norms=norms, rope=rope),
        compared(steps, target, replace(SMALL, window=8), rope=rope),
        compared(steps, target, SMALL, CacheSpec(torch.float16, 16, 0.5, 4.0), rope=rope),
    ]
    assert len(steps._plans) == 2
    check_steps(steps, layers, Sequences(16), [{0: (0, 18), 1: (0, 2)}, {}, {1: (2, 3), 0: (18, 20)}])
    for layer in layers:
        layer.allocate()
    check_steps(steps, layers, Sequences(16), [{0: (0, 1)}])


def test_graphs_follow_new_plans(target, calls):
    steps, sequences = FlashInferSteps(target), Sequences(16)
    layers = [compared(steps, target, GEMMA), compared(steps, target, QWEN, CacheSpec(torch.float8_e4m3fn, 16))]
    lengths = {0: 14, 1: 47, 2: 1, 3: 30}
    check_steps(steps, layers, sequences, [{index: (0, length) for index, length in lengths.items()}])
    recorder, recorded = CudaGraphRecorder(target.device) if HAS_GPU else None, {}

    def record(host):
        # Room for later batches, which have more pages than the first.
        batch = on_device(host._replace(block_ids=np.resize(host.block_ids, 6 * len(host.slots))), target.device)
        inputs = [layer.inputs(len(host.slots)) for layer in layers]

        def run():
            return torch.cat([layer.layer(*own, batch) for layer, own in zip(layers, inputs, strict=True)], dim=1)

        result = run()
        return batch, inputs, *(recorder.record(run) if HAS_GPU else (lambda: result.copy_(run()), result))

    for size, indices in [(2, [2]), (4, [2]), (4, [0, 1, 2, 3]), (2, [1, 0]), (None, [0, 3]), (4, [3, 1, 0])]:
        spans = {index: (lengths[index], lengths[index] + 1) for index in indices}
        lengths |= {index: end for index, (_, end) in spans.items()}
        if size is None:
            check_steps(steps, layers, sequences, [spans])
            continue
        host = sequences.batch(spans)
        steps.plan(padded(host, size), size)
        recorded[size] = batch, inputs, replay, result = recorded.get(size) or record(padded(host, size))
        batch.slots.copy_(torch.from_numpy(padded(host, size).slots))
        for qkv, _ in inputs:
            qkv.normal_()
        replay()
        for layer, own, output in zip(layers, inputs, result.split([4 * 256, 7 * 128], dim=1), strict=True):
            layer.compare(output, *own, host)
    assert calls["graph"] and calls["decode"] == len(layers)


def test_the_workspace_holds_a_tile_for_each_head_of_a_large_model():
    llama_70b = AttentionSpec(64, 8, 128, 0.1)
    # On an H100, 33 tiles of prefill, or a graph of 512 sequences.
    assert workspace_bytes(llama_70b, 132, 1) > 64 * 33 * 128 * 129 * 4
    assert workspace_bytes(llama_70b, 132, 512) > 64 * 512 * 16 * 129 * 4
    assert workspace_bytes(SMALL, 132, 512) == 128 << 20
    assert flashinfer_attention._LARGEST_GRAPH >= graphs.LARGEST_GRAPH


def test_a_step_must_match_its_plan(target, calls):
    steps, host = FlashInferSteps(target), Sequences(16).batch({0: (0, 3)})
    layer = compared(steps, target, SMALL)
    with pytest.raises(RuntimeError, match="Call `plan` first"):
        layer.check(host)
    with pytest.raises(ValueError, match="A graph for 1 sequences"):
        steps.plan(host, 1)


@pytest.mark.parametrize("settings", [{"top_k": 5}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8, "min_p": 0.2}], ids=str)
def test_the_samplers_distribution_is_that_of_transformers(target, calls, settings):
    logits, count = torch.randn(1, 50), 3000
    scores = logits / 0.8
    for name, warper in (("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper)):
        scores = warper(settings[name])(None, scores) if name in settings else scores
    sample_requests = [SampleRequest(0, 0.8, uniform=0.3, **settings)] * count
    tokens = DeviceSampler(target, uses_flashinfer=True).sample(logits.to(target.device), sample_requests)
    sampled, expected = torch.bincount(torch.tensor(tokens), minlength=50), scores.softmax(1)[0] * count
    # Five standard deviations, and so none at all of a token that is ruled out.
    assert ((sampled - expected).abs() <= 5 * expected.sqrt()).all()
    assert calls["sample"] == 1


def test_seeds_greed_and_failures_beside_flashinfers_rows(target, calls):
    logits = torch.cat([torch.randn(1, 50), torch.full((1, 50), torch.nan)])
    ban_all = Bias(np.arange(50, dtype=np.int32), np.full(50, -np.inf, np.float32))
    exact = [SampleRequest(0, 1.0, top_p=0.9, uniform=point / 20, is_seeded=True) for point in range(20)]
    exact += [SampleRequest(0, top_k=5), SampleRequest(0, 1.0, top_k=1), SampleRequest(0, 1.0, top_p=1e-60)]
    sample_requests = [*exact, SampleRequest(1, 1.0, top_p=0.5), SampleRequest(0, 1.0, top_p=0.5, bias=ban_all)]
    tokens = DeviceSampler(target, uses_flashinfer=True).sample(logits.to(target.device), sample_requests)
    assert tokens == [*ReferenceOps().sample(logits, exact), LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED]
    assert calls["sample"] == 1


@pytest.mark.slow
def test_gemma2_generates_in_float16_with_flashinfers_attention_and_sampler(tmp_path, monkeypatch, caplog):
    settings = {"head_dim": 64, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    model, prompt = save_tiny_model(tmp_path, "gemma2", **settings), random_token_ids(13)
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    arguments = {"backend": "cuda", "dtype": "float16", "attention_backend": "FLASHINFER", "max_model_len": 32}
    with fake_flashinfer(75) as calls, LLM(model, max_num_seqs=2, num_gpu_blocks_override=8, **arguments) as llm:

        def generate(**params):
            params = SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0, top_k=20, **params)
            before = calls["sample"]
            [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
            return result.outputs[0], calls["sample"] - before

        output, sample_count = generate()
        assert sample_count >= 3
        assert generate(seed=1)[1] == 0
    assert "attention: flashinfer" in caplog.text
    assert "replaces" not in caplog.text
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logprobs = oracle(torch.tensor([prompt + list(output.token_ids)])).logits[0, -4:-1].log_softmax(1)
    assert output.cumulative_logprob == pytest.approx(float(logprobs[range(3), output.token_ids].sum()), abs=0.05)


def test_one_module_imports_flashinfer_and_the_extra_has_its_range():
    source = Path(octavo.__file__).parent
    pattern = re.compile(r"""^\s*(import|from) flashinfer|import_module\(["']flashinfer""", re.MULTILINE)
    importers = [path.name for path in source.rglob("*.py") if pattern.search(path.read_text(encoding="utf-8"))]
    assert importers == ["flashinfer_calls.py"]
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text(encoding="utf-8")
    assert f'"flashinfer-python{FLASHINFER_RANGE};' in project
