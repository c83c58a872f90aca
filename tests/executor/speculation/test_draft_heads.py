"""A model's own draft head, against one made of Transformers' layers. No test depends on a clock."""

import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM, SamplingParams
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.config.arguments import EngineArgs
from octavo.config.speculation import read_speculation
from octavo.engine import startup
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor.draft_head_runner import DraftHeadRunner
from octavo.executor.loading.memory import HostBudget
from octavo.executor.loading.plan import plan_model
from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.fitting import fit_speculation
from octavo.executor.speculation.head_proposer import HeadProposer
from octavo.lora.request import LoRARequest
from octavo.ops.reference.attention import block_bytes
from tests.support.checkpoint_files import edit_tensors
from tests.support.draft_heads import Head, expected_hidden, recorded_drafts
from tests.support.gguf_families import family_model
from tests.support.hub import running_hub
from tests.support.image_prompts import image_prompt, load_reference, reference_inputs, two_images
from tests.support.logits import random_token_ids
from tests.support.peft_adapters import ATTENTION, load_base, peft_model, save_adapter
from tests.support.quantized_models import save_quantized
from tests.support.same_answer import answers, drafts_of_random_lengths
from tests.support.tiny_models import edit_json, save_family, tiny_tokenizer
from tests.support.vision_models import save_tiny_vision_model

MTP = {"method": "mtp"}
EXACT = {"backend": "cpu", "num_threads": 1, "kv_cache_dtype": "float32"}
PROMPT = random_token_ids(70)
# A model with states keeps no snapshot of a short prompt.
LONG_PROMPT = random_token_ids(140)
TOLERANCE = 1e-5


def greedy(max_tokens=10, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=1, **settings)


def save_with_head(folder, model_type="qwen3_5_text", **changes):
    model = load_base(save_family(folder, model_type, **changes))
    return str(folder), model, Head(model.config).add_to(folder)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_with_head(tmp_path_factory.mktemp("dense"))


@pytest.fixture
def drafts():
    with drafts_of_random_lengths(), recorded_drafts() as seen:
        yield seen


@pytest.fixture
def fixed_costs(monkeypatch):
    """Like a small model's on a CPU, whose output layer is a third of its weights."""
    monkeypatch.setattr(StepCosts, "estimate", lambda self, count: 0.95 + 0.05 * count)
    monkeypatch.setattr(StepCosts, "least_slope", lambda *_: 0.05)
    original = HeadProposer.__init__

    def start(self, *arguments):
        original(self, *arguments)
        self._costs.estimate = lambda count: 0.33 + 0.02 * count

    monkeypatch.setattr(HeadProposer, "__init__", start)


def check(model, head, drafts, tolerance=TOLERANCE, *, is_greedy=True, **options):
    assert any(len(draft.token_ids) > 1 for draft in drafts)
    for draft in drafts:
        expected = expected_hidden(model, head, draft, **options)
        assert (torch.stack(draft.hidden) - expected).abs().mean() < tolerance
        assert not is_greedy or draft.token_ids == model.lm_head(expected).argmax(1).tolist()


def generate(path, prompts=(PROMPT,), params=None, **settings):
    with LLM(path, **EXACT | settings) as llm:
        return answers(llm, list(prompts), params or greedy())[1]


def plan_of(path, **settings):
    return fit_speculation(plan_model(EngineArgs(path, **{"backend": "cpu", **settings})))


@pytest.mark.parametrize("settings", [{}, {"backend": "reference"}, {"enforce_eager": True, "block_size": 32}])
def test_drafts_match_transformers_layers(dense, drafts, settings):
    generate(dense[0], speculative_config=MTP, **settings)
    check(*dense[1:], drafts)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen35", "qwen35moe", "qwen3next", "glm4moe"])
def test_each_family_in_both_formats(tmp_path, drafts, case):
    model = family_model(case).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    head = Head(model.config).add_to(tmp_path)
    for path in (str(tmp_path), None):
        drafts.clear()
        generate(path or head.save_gguf(tmp_path / "m.gguf", model), params=greedy(8), speculative_config=MTP)
        check(model, head, drafts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "int8", "w8a16", "float head"])
def test_quantised_checkpoints(tmp_path, drafts, kind):
    model, path = family_model("qwen35").eval(), tmp_path / "floats"
    model.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    head = Head(model.config).add_to(path)
    if kind == "Q8_0":
        path = head.save_gguf(tmp_path / "m.gguf", model, kind)
    elif kind != "int8":
        save_quantized(
            path, path := tmp_path / "codes", "w8a16", keep="mtp" if " " in kind else None, dequantized=False
        )
    generate(str(path), speculative_config=MTP, quantization="int8" if kind == "int8" else None)
    # The oracle has the weights from before the rounding. Another position's results are about 1 away.
    check(model, head, drafts, 0.25, is_greedy=False)


@pytest.mark.slow
def test_a_gguf_file_that_is_downloaded_at_this_start(tmp_path, drafts, monkeypatch):
    model = family_model("qwen35").eval()
    head, download, opened = Head(model.config), GgufFiles.download, []
    monkeypatch.setattr(GgufFiles, "download", lambda files: opened.append(download(files)) or opened[-1])
    with running_hub(tmp_path, monkeypatch) as hub:
        head.save_gguf(hub.folder / "tiny-F32.gguf", model)
        generate("a/b:F32", params=greedy(8), speculative_config=MTP, **hub.arguments)
    check(model, head, drafts)
    own, of_head = (set(files.tensors) for files in opened)
    assert of_head and not own & of_head


def test_prefix_hits_forks_chunks_and_preemption(dense, drafts):
    prompts = [PROMPT[:30], LONG_PROMPT]
    expected = generate(dense[0], prompts, greedy(22), speculation=False)
    crowded = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 23}
    with LLM(dense[0], speculative_config=MTP, **EXACT, **crowded) as llm:
        # The head is useless, and would soon stop reading prompts.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(HeadProposer, "choose_first_read", lambda *_: 0)
            first, found = answers(llm, prompts, greedy(22))
            assert found == expected
            [second], _ = answers(llm, prompts[1:], SamplingParams(n=2, seed=1, max_tokens=5, logprobs=0))
        assert any(result.metrics.num_preemptions for result in first)
        assert second.num_cached_tokens
    check(*dense[1:], drafts[::2], is_greedy=False)


@pytest.mark.parametrize("config", [None, MTP])
def test_a_crowd_with_late_stop_strings_and_scored_prompts_gets_plain_answers(dense, fixed_costs, monkeypatch, config):
    """The outputs are made on the overlap's thread, which ends sequences while the head drafts for them."""
    monkeypatch.setattr(startup, "count_processors", lambda: 2)
    common = {"temperature": 2, "allowed_token_ids": [70, 71, 72], "max_tokens": 40, "logprobs": 1}
    kinds = [{"prompt_logprobs": 1}, {"n": 2}, {"logits_processors": [lambda _, logits: -logits]}, {"min_tokens": 5}]
    prompts = [{"prompt_token_ids": PROMPT[: 9 * index + 1], "cache_salt": "x"} for index in range(8)]
    with LLM(dense[0], speculation=False, **EXACT) as llm:
        stop = llm.get_tokenizer().decode([70, 71, 71])
        params = [SamplingParams(seed=index, stop=[stop], **kinds[index % 4], **common) for index in range(8)]
        expected = llm.generate(prompts, params, use_tqdm=False)
    assert {result.outputs[0].finish_reason for result in expected} == {"stop", "length"}
    crowded = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 23, "speculative_config": config}
    with (
        drafts_of_random_lengths(),
        recorded_drafts() as seen,
        LLM(dense[0], **EXACT, **crowded) as llm,
    ):
        for _ in ("cold", "warm"):
            for found, plain in zip(llm.generate(prompts, params, use_tqdm=False), expected, strict=True):
                assert (found.outputs, found.prompt_logprobs) == (plain.outputs, plain.prompt_logprobs)
    assert seen


def test_the_head_goes_on_past_blocks_that_it_has_not_read(dense, drafts):
    with LLM(dense[0], speculative_config=MTP, **EXACT) as llm:
        llm.generate([LONG_PROMPT], greedy(1), use_tqdm=False)
        [result] = llm.generate([LONG_PROMPT], greedy(10), use_tqdm=False)
    assert result.num_cached_tokens == 128
    check(*dense[1:], drafts, first=128)


@pytest.mark.slow
def test_images(tmp_path, drafts):
    path, images = save_tiny_vision_model(tmp_path, "qwen3_5"), two_images()
    model = load_reference(path)
    head = Head(model.config.text_config).add_to(path)
    prompts = [image_prompt("qwen3_5", images)]
    found = generate(path, prompts, speculative_config=MTP, max_num_batched_tokens=21)
    check(model, head, drafts, make_inputs=lambda token_ids: reference_inputs(path, model, token_ids, images))
    assert found == generate(path, prompts, speculation=False)


@pytest.mark.slow
def test_adapters_change_the_hidden_states_and_leave_the_head_alone(dense, tmp_path, drafts):
    adapter, found = save_adapter(tmp_path, dense[0], target_modules=[*ATTENTION, "down_proj", "lm_head"]), []
    for settings in ({"speculative_config": MTP}, {"speculation": False}):
        with LLM(dense[0], enable_lora=True, **EXACT, **settings) as llm:
            adapters = [LoRARequest("a", 1, adapter), None]
            results = llm.generate([PROMPT, PROMPT[1:]], greedy(), lora_request=adapters, use_tqdm=False)
        found.append([result.outputs for result in results])
    assert found[0] == found[1]
    adapted = peft_model(dense[0], adapter).base_model.model
    check(adapted, dense[2], [draft for draft in drafts if draft.context[:70] == PROMPT], is_greedy=False)
    check(*dense[1:], [draft for draft in drafts if draft.context[:70] != PROMPT])


def test_a_head_that_is_right_drafts_by_default_beside_look_up(tmp_path, fixed_costs):
    """No layer adds anything, so the next token depends on the last alone, and the head passes that one on."""
    path = save_with_head(tmp_path)[0]
    tensors = load_file(Path(path, "model.safetensors"))
    zeroed = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "norm_embedding.weight")
    changes = {name: 0 * tensor for name, tensor in tensors.items() if name.endswith(zeroed)}
    edit_tensors(path, changes | {"mtp.fc.weight": torch.eye(72, 144), "mtp.norm.weight": tensors["model.norm.weight"]})
    sampled = SamplingParams(seed=1, max_tokens=80, ignore_eos=True, logprobs=1)
    # This one soon goes round a loop, which look-up proposes at no cost.
    looping = greedy(80, allowed_token_ids=[70, 71, 72])
    counts = []
    with recorded_drafts() as seen, LLM(path, **EXACT) as llm:
        for params in (sampled, looping):
            seen.clear()
            [found] = answers(llm, [PROMPT], params)[1]
            assert [found] == generate(path, params=params, speculation=False)
            reply = PROMPT + found[0]
            assert all(reply[len(draft.context) :][: len(draft.token_ids)] == draft.token_ids for draft in seen)
            counts.append(sum(len(draft.token_ids) for draft in seen))
    assert counts[0] > 30 > 2 * counts[1]


def test_a_useless_head_seldom_drafts_and_stops_reading_prompts(dense, fixed_costs, monkeypatch):
    written, write = [], DraftHeadRunner.write

    def count_and_write(self, batch, *others):
        written.append(len(batch.token_ids))
        write(self, batch, *others)

    monkeypatch.setattr(DraftHeadRunner, "write", count_and_write)
    params = SamplingParams(seed=1, temperature=2, max_tokens=300, ignore_eos=True)
    with recorded_drafts() as seen, LLM(dense[0], **EXACT) as llm:
        llm.generate([random_token_ids(400)], greedy(1), use_tqdm=False)
        assert not written
        llm.generate([random_token_ids(600, seed=1)], greedy(30), use_tqdm=False)
        assert 256 <= sum(written) <= 256 + 16 + 30
        seen.clear(), written.clear()
        llm.generate([random_token_ids(600, seed=2)], params, use_tqdm=False)
    assert sum(written) <= 300 + 16
    # Each costs 0.35 of a step.
    assert 1 <= sum(len(draft.token_ids) for draft in seen) <= 5


def test_weights_and_cache_count_in_the_plan(dense):
    with_head, without = plan_of(dense[0]), plan_of(dense[0], speculative_config={"method": "ngram"})
    size = sum(own.nbytes for name, own in load_file(Path(dense[0], "model.safetensors")).items() if "mtp" in name)
    assert with_head.measure_weights() - without.measure_weights() == size
    costs = [plan.measure_cache(lambda *layer: block_bytes(*layer, is_on_gpu=False)) for plan in (with_head, without)]
    assert costs[0].block_bytes[0] == 2 * costs[1].block_bytes[0] + 4 * 72


@pytest.mark.parametrize("obstacle", ["ranks", "its weights", "longest sequence"])
def test_the_default_goes_on_without_a_head_that_cannot_run(dense, caplog, monkeypatch, obstacle):
    settings = {"ranks": {"pipeline_parallel_size": 2}, "longest sequence": {"kv_cache_memory_bytes": 1_200_000}}
    if obstacle == "its weights":
        available = plan_of(dense[0]).measure_weights()
        monkeypatch.setattr(HostBudget, "measure", lambda *_: HostBudget(available, 10 * available))
    with caplog.at_level(logging.INFO, "octavo"):
        plan = plan_of(dense[0], speculation=True, **settings.get(obstacle, {}))
    assert plan.draft_head is None
    assert plan.speculation is not None
    assert obstacle in caplog.text


def test_a_head_that_is_asked_for_is_refused_in_ranks(dense):
    with pytest.raises(ConfigurationError, match="runs in ranks"):
        plan_of(dense[0], speculative_config=MTP, tensor_parallel_size=2)


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_head_that_is_announced_and_missing(tmp_path, caplog, is_partial):
    path = save_family(tmp_path, "qwen3_5_text")
    edit_json(tmp_path / "config.json", mtp_num_hidden_layers=1)
    edit_tensors(path, {"mtp.fc.weight": torch.ones(72, 144)} if is_partial else {})
    assert len(generate(path)[0][0]) == 10
    assert ("without the model's draft head" in caplog.text) == is_partial
    refusal = (CheckpointError, "mtp.pre_fc_norm_embedding") if is_partial else (ConfigurationError, "no draft head")
    with pytest.raises(refusal[0], match=refusal[1]):
        LLM(path, speculative_config=MTP)


@pytest.mark.parametrize("config", [{"method": "qwen3_next_mtp"}, {"method": "qwen3_5_mtp", "model": "m"}, MTP])
def test_vllms_spellings(config):
    speculation = read_speculation(EngineArgs("m", speculative_config=config))
    assert (speculation.method, speculation.model) == ("mtp", None)
    with pytest.raises(ConfigurationError, match="model does not apply"):
        read_speculation(EngineArgs("m", speculative_config=config | {"model": "other"}))
