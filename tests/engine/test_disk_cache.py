"""The prefix cache on disk, through the whole engine. Every answer is compared bitwise with a computed one."""

import dataclasses
import errno
import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

from octavo import LLM, EngineArgs, SamplingParams
from octavo.engine.startup import start_engine
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor import cache_identity
from octavo.executor.cache_memory import HostCacheMemory
from octavo.executor.loading.plan import plan_model
from octavo.executor.speculation.head_cache import HeadCache
from octavo.executor.worker import Worker
from octavo.lora.request import LoRARequest
from octavo.scheduler.disk import folder as folder_module
from octavo.scheduler.disk import restorer
from octavo.scheduler.disk.entry_files import EntryFiles
from octavo.scheduler.disk.folder import SUBFOLDER
from tests.support.checkpoint_files import edit_tensors
from tests.support.image_prompts import image_prompt, noise
from tests.support.logits import random_token_ids
from tests.support.same_answer import drafts_of_random_lengths
from tests.support.tiny_models import edit_json, save_family
from tests.support.waiting import PATIENCE_SECONDS

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)
PROMPT, OTHER = random_token_ids(140), random_token_ids(140, seed=1)
SETTINGS = {"backend": "cpu", "num_threads": 1}


def start(model, folder=None, **settings):
    return LLM(model, prefix_cache_dir=folder, **{**SETTINGS, **settings})


def ask(llm, prompt=PROMPT, params=GREEDY, **options):
    """The cached tokens, and the answer."""
    [result] = llm.generate([prompt], params, use_tqdm=False, **options)
    return result.num_cached_tokens, (result.outputs[0].token_ids, result.outputs[0].logprobs, result.prompt_logprobs)


def ask_once(model, folder=None, prompt=PROMPT, params=GREEDY, **settings):
    with start(model, folder, **settings) as llm:
        return ask(llm, prompt, params)


def entries(folder):
    """The newest first, which for one prompt is from its first block to its last. Digests of weights are left out."""
    paths = [path for path in (folder / SUBFOLDER).glob("*.kv") if path.stat().st_size != 72]
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return ask_once(tiny_llama)[1]


@pytest.fixture
def filled(tiny_llama, tmp_path, expected):
    assert ask_once(tiny_llama, tmp_path / "cache") == (0, expected)
    return tmp_path / "cache"


def test_a_restart_finds_the_prefix_under_other_limits_and_at_another_path(tiny_llama, filled, expected, tmp_path):
    copy = str(shutil.copytree(tiny_llama, tmp_path / "copy"))
    assert ask_once(copy, filled, num_gpu_blocks_override=10, num_threads=2, speculation=False) == (128, expected)
    branch = PROMPT[:70] + OTHER
    assert ask_once(tiny_llama, filled, branch) == (64, ask_once(tiny_llama, None, branch)[1])


@pytest.mark.parametrize(
    "model_type",
    ["qwen3_5_text", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lfm3", "gemma4_text", "gpt_oss"))],
)
def test_states_and_windows_go_on_from_a_prompt_and_from_a_reply_with_drafts(tmp_path, model_type):
    model = save_family(tmp_path / "model", model_type)
    params = SamplingParams(temperature=2, seed=3, allowed_token_ids=[70, 71], max_tokens=110, logprobs=2)
    with drafts_of_random_lengths():
        _, first = ask_once(model, tmp_path, params=params, speculation=True)
        follow_up = [*PROMPT, *first[0], 5, 6]
        with start(model, tmp_path, speculation=True) as llm:
            cached_count, second = ask(llm, follow_up)
        assert ask_once(model, tmp_path, params=params, speculation=True) == (128, first)
    assert cached_count >= 224 and second == ask_once(model, None, follow_up, speculation=False)[1]


def test_a_snapshot_keeps_the_accepted_drafts_beside_its_state(tmp_path, monkeypatch):
    model, counts, mark = save_family(tmp_path / "model", "qwen3_5_text"), [], HostCacheMemory.mark_replaced
    monkeypatch.setattr(HostCacheMemory, "mark_replaced", lambda *given: (counts.append(given[-1]), mark(*given)))
    prompts = [random_token_ids(length, seed=length) for length in range(152, 156)]
    with drafts_of_random_lengths(), start(model, tmp_path, speculation=True) as llm:
        for prompt in prompts:
            ask(llm, prompt, SamplingParams(allowed_token_ids=[70], max_tokens=50))
    with start(model, tmp_path, speculation=True) as restored, start(model, speculation=False) as plain:
        for prompt in prompts:
            assert ask(restored, prompt + [70] * 50) == (192, ask(plain, prompt + [70] * 50)[1])
    assert any(counts)


def test_what_memory_has_evicted_comes_back_in_slices_between_a_streams_steps(
    tiny_llama, filled, expected, monkeypatch
):
    monkeypatch.setattr(restorer, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(restorer, "_READING_PER_LOOKUP", 0)
    arguments = EngineArgs(tiny_llama, prefix_cache_dir=filled, num_gpu_blocks_override=12, **SETTINGS)
    inputs, engine = start_engine(dataclasses.replace(arguments, speculation=False))
    stream = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)

    def run(**prompts):
        for name, prompt in prompts.items():
            engine.add_request(inputs.from_prompt(prompt, stream if name == "stream" else GREEDY, name))
        return [output for _ in iter(lambda: engine.has_work, False) for output in engine.step()]

    with closing(engine):
        # An abort in the middle of the reading leaves nothing held.
        engine.add_request(inputs.from_prompt(PROMPT, GREEDY, "aborted"))
        assert [engine.step() for _ in range(3)] == [[]] * 3
        engine.abort_request("aborted")
        assert engine.stats().cache_usage == 0
        run(evicting=random_token_ids(185, seed=2))
        outputs = run(stream=[5, 6], restored=PROMPT)
    first = [output.request_id for output in outputs].index("restored")
    last = [output for output in outputs if output.request_id == "restored"][-1]
    assert first >= 8 and last.num_cached_tokens == 128 and last.outputs[0].logprobs == expected[1]


def test_salts_are_apart_and_prompt_logprobs_are_whole(tiny_llama, filled, expected):
    salted = {"prompt_token_ids": PROMPT, "cache_salt": "a"}
    scoring = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1)
    assert ask_once(tiny_llama, filled, salted) == (0, expected)
    with start(tiny_llama, filled) as llm:
        assert ask(llm, salted) == (128, expected)
        assert ask(llm, {**salted, "cache_salt": "b"}) == (0, expected)
        assert ask(llm, params=scoring) == ask_once(tiny_llama, params=scoring)


def test_a_reset_removes_this_models_entries_and_no_others(tiny_llama, filled, expected):
    ask_once(tiny_llama, filled, kv_cache_dtype="float16")
    with start(tiny_llama, filled) as llm:
        ask(llm, OTHER)
        llm.reset_prefix_cache()
        assert ask(llm) == (0, expected)
    with start(tiny_llama, filled) as llm:
        assert (ask(llm)[0], ask(llm, OTHER)[0]) == (128, 0)
    assert ask_once(tiny_llama, filled, kv_cache_dtype="float16")[0] == 128


def test_a_prefix_is_evicted_from_its_end_and_a_hit_in_memory_keeps_it(tiny_llama, filled, expected):
    entry_gb = -(-entries(filled)[0].stat().st_size // 4096) * 4096 / 2**30
    with start(tiny_llama, filled, prefix_cache_dir_gb=20 * entry_gb) as llm:
        for prompt in (PROMPT, OTHER, PROMPT, random_token_ids(100, seed=2)):
            ask(llm, prompt)
    assert len(entries(filled)) <= 20
    with start(tiny_llama, filled) as llm:
        assert ask(llm) == (128, expected)
        assert 0 < ask(llm, OTHER)[0] < 128


@pytest.mark.parametrize("change", ["weight", "config", "setting", "build", "instruction set"])
def test_whatever_changes_the_bits_changes_the_key(tiny_llama, tmp_path, monkeypatch, change):
    # The digest of the weights is kept, as it is for files that were not written just now.
    monkeypatch.setattr(cache_identity, "_TICK_NANOSECONDS", 0)
    model, settings = shutil.copytree(tiny_llama, tmp_path / "model"), {}
    ask_once(model, tmp_path)
    if change == "weight":
        name, before = "model.layers.0.self_attn.k_proj.weight", (model / "model.safetensors").stat()
        weight = load_file(model / "model.safetensors")[name].clone()
        weight[7, 9] += 0.5
        edit_tensors(model, {name: weight})
        os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":
        edit_json(model / "config.json", rms_norm_eps=0.01)
    elif change == "setting":
        settings = {"quantization": "int8"}
    elif change == "build":
        monkeypatch.setattr(cache_identity, "digest_build", lambda: "another")
    else:
        identify = cache_identity.identify_cache

        def on_another(plan, *rest):
            choice = dataclasses.replace(plan.choice, instruction_set="another")
            return identify(dataclasses.replace(plan, choice=choice), *rest)

        monkeypatch.setattr("octavo.executor.startup.identify_cache", on_another)
    assert [ask_once(model, tmp_path, **settings)[0] for _ in range(2)] == [0, 128]


def test_weights_that_change_while_they_load_are_refused(tiny_llama, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    monkeypatch.setattr("octavo.executor.worker.release_free_memory", lambda: os.utime(model / "model.safetensors"))
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        start(model, tmp_path)


@pytest.mark.parametrize("fault", ["changed", "cut", "foreign", "another entry", "all"])
def test_a_damaged_or_foreign_file_costs_a_recomputation(tiny_llama, filled, expected, fault):
    paths = entries(filled)
    whole = paths[3].read_bytes()
    contents = {
        "changed": whole[:999] + bytes([whole[999] ^ 64]) + whole[1000:],
        "cut": whole[:999],
        "foreign": b"\xff" * len(whole),
        "another entry": paths[4].read_bytes(),
    }
    for path in paths if fault == "all" else paths[3:4]:
        path.write_bytes(contents.get(fault, b""))
    assert ask_once(tiny_llama, filled) == (0 if fault == "all" else 48, expected)
    assert ask_once(tiny_llama, filled) == (128, expected)


_KILLED_WRITER = """
import sys
from octavo.scheduler.disk.folder import open_folder
with open_folder(sys.argv[1], 2**30).create(sys.argv[2], 9000, 0) as file:
    file.write(bytes(5000))
    file.flush()
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_a_kill_in_the_middle_of_a_write(tiny_llama, filled, expected):
    lost = entries(filled)[5]
    lost.unlink()
    command = [sys.executable, "-c", _KILLED_WRITER, str(filled), lost.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline().strip() == b"writing"
        writer.kill()
    assert (filled / SUBFOLDER / "unfinished").exists() and not lost.exists()
    assert ask_once(tiny_llama, filled) == (80, expected)
    assert lost.exists() and not (filled / SUBFOLDER / "unfinished").exists()


def test_a_full_disk_at_the_start_and_later(tiny_llama, tmp_path, expected, monkeypatch):
    @contextmanager
    def open_on_full_disk(path, *arguments, **options):
        with open(path, *arguments, **options) as file:
            yield file
            if Path(path).name in failing:
                file.truncate(10)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folder_module, "open", open_on_full_disk, raising=False)
    for name in ("secret", "usage", "unfinished"):
        failing = [name]
        assert ask_once(tiny_llama, tmp_path) == (0, expected)
        assert not entries(tmp_path) and not (tmp_path / SUBFOLDER / "unfinished").exists()
    with start(tiny_llama, tmp_path) as llm:
        ask(llm)
        failing = []
        ask(llm)
    assert ask_once(tiny_llama, tmp_path) == (128, expected)


@pytest.mark.slow
def test_two_processes_on_one_folder(tiny_llama, tmp_path):
    prompts = [PROMPT[:50] + random_token_ids(60, seed=seed) for seed in range(6)]
    with start(tiny_llama) as llm:
        answers = [ask(llm, prompt)[1] for prompt in prompts]
    script = f"""
import sys
from octavo import LLM, SamplingParams
with LLM({tiny_llama!r}, prefix_cache_dir={str(tmp_path)!r}, prefix_cache_dir_gb=2e-4, num_gpu_blocks_override=8,
         **{SETTINGS}) as llm:
    print("ready", flush=True)
    for prompt in {prompts} * 3:
        [result] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3))
        print("answer", result.outputs[0].logprobs)
"""
    limits = {"prefix_cache_dir_gb": 2e-4, "num_gpu_blocks_override": 8}
    with (
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as other,
        start(tiny_llama, tmp_path, **limits) as llm,
    ):
        assert "ready\n" in other.stdout
        assert [ask(llm, prompt)[1] for prompt in prompts * 3] == answers * 3
        assert other.stdout.read().splitlines() == [f"answer {logprobs}" for _, logprobs, _ in answers * 3]
    assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= 2e-4 * 2**30


def test_engines_of_one_process_share_a_folder_and_leave_no_thread_and_no_memory(tiny_llama, tmp_path, expected):
    with ThreadPoolExecutor(2) as threads:
        engines = [start(tiny_llama, tmp_path) for _ in range(2)]
        assert [answer for _, answer in threads.map(ask, engines)] == [expected] * 2
    tables = [weakref.ref(llm._thread._engine.executors[0].storage.memory._columns[0][0]) for llm in engines]
    gc.disable()
    try:
        for llm in engines:
            llm.close()
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()
    assert not [thread for thread in threading.enumerate() if "prefix-cache" in thread.name]
    assert ask_once(tiny_llama, tmp_path) == (128, expected)


def test_a_block_that_is_reused_while_it_is_being_saved_is_dropped(tiny_llama, tmp_path, expected, monkeypatch):
    may_read, is_waiting, view = threading.Event(), threading.Event(), HostCacheMemory.view

    def view_slowly(*arguments):
        is_waiting.set()
        may_read.wait(PATIENCE_SECONDS)
        return view(*arguments)

    monkeypatch.setattr(HostCacheMemory, "view", view_slowly)
    with start(tiny_llama, tmp_path, num_gpu_blocks_override=9) as llm:
        ask(llm)
        assert is_waiting.wait(PATIENCE_SECONDS)
        _, other = ask(llm, OTHER)
        may_read.set()
    with start(tiny_llama, tmp_path) as llm:
        assert (ask(llm), ask(llm, OTHER)) == ((0, expected), (128, other))


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_step_that_fails_or_is_interrupted_saves_nothing(tiny_llama, tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    inputs, engine = start_engine(EngineArgs(tiny_llama, prefix_cache_dir=tmp_path, **SETTINGS))
    with closing(engine):
        monkeypatch.setattr(Worker, "run", fail)
        engine.add_request(inputs.from_prompt(PROMPT, GREEDY, "a"))
        try:
            assert engine.step()[0].finished
        except KeyboardInterrupt:
            assert fault is KeyboardInterrupt
    assert entries(tmp_path) == []


@pytest.mark.slow
def test_an_adapter_that_is_replaced_under_its_name(tiny_llama, tmp_path):
    from tests.support.peft_adapters import save_adapter

    def ask_adapted(folder):
        with start(tiny_llama, folder, enable_lora=True) as llm:
            return ask(llm, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter")))

    ask_once(tiny_llama, tmp_path, enable_lora=True)
    for seed in range(2):
        save_adapter(tmp_path / "adapter", tiny_llama, seed)
        _, answer = ask_adapted(None)
        assert [ask_adapted(tmp_path), ask_adapted(tmp_path)] == [(0, answer), (128, answer)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
def test_images(tiny_vision_model, tmp_path, kind):
    model = tiny_vision_model(kind)
    first, second = (image_prompt(kind, [noise(168, 140, seed)], after="What is it? " * 8) for seed in range(2))
    _, answer = ask_once(model, tmp_path, first)
    with start(model, tmp_path) as llm:
        cached_count, found = ask(llm, first)
        assert cached_count >= 32 and found == answer
    assert ask_once(model, tmp_path, second) == (0, ask_once(model, None, second)[1])


@pytest.mark.slow
def test_the_image_processors_settings_are_in_the_key(tiny_vision_model, tmp_path):
    model = shutil.copytree(tiny_vision_model("qwen2_vl"), tmp_path / "model")
    prompt = image_prompt("qwen2_vl", [noise(168, 140)])
    ask_once(str(model), tmp_path / "cache", prompt)
    edit_json(model / "preprocessor_config.json", image_mean=[0.5] * 3)
    assert ask_once(str(model), tmp_path / "cache", prompt) == ask_once(str(model), None, prompt)


def test_a_draft_model_and_a_draft_head(tiny_llama, filled, expected, tmp_path, monkeypatch):
    from tests.support.draft_heads import Head
    from tests.support.peft_adapters import load_base

    model = save_family(tmp_path / "model", "qwen3_5_text")
    Head(load_base(model).config).add_to(model)
    forgotten, forget = [], HeadCache.forget_block
    monkeypatch.setattr(HeadCache, "forget_block", lambda cache, block: forgotten.append(forget(cache, block)))
    with drafts_of_random_lengths():
        assert ask_once(tiny_llama, filled, speculative_config={"model": tiny_llama}) == (128, expected)
        cold, warm = (ask_once(model, filled, speculative_config={"method": "mtp"}) for _ in range(2))
    assert warm == (128, cold[1]) and len(forgotten) == 8


@pytest.mark.slow
def test_a_gguf_file_and_an_encoder(tmp_path):
    from tests.support.gguf_models import save_gguf, tiny_model
    from tests.support.pooling_models import save_pooling_model

    save_gguf(tmp_path / "model.gguf", tiny_model())
    cold, warm = (ask_once(tmp_path / "model.gguf", tmp_path) for _ in range(2))
    assert warm == (128, cold[1])
    save_pooling_model(tmp_path / "bert")
    with start(tmp_path / "bert", tmp_path / "unused", backend="reference", num_threads=None) as llm:
        assert llm.embed(["a text"], use_tqdm=False)[0].outputs.embedding
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "runs in ranks"),
        ({"backend": "reference"}, "runs on reference"),
        pytest.param({"model_impl": "transformers"}, "runs through Transformers", marks=pytest.mark.slow),
        ({"enable_prefix_caching": False}, "nothing to save"),
        ({"prefix_cache_dir": ""}, "is empty"),
        ({"prefix_cache_dir_gb": 0}, "above 0"),
        ({"prefix_cache_dir": None, "prefix_cache_dir_gb": 1}, "Name one with --prefix-cache-dir"),
    ],
)
def test_what_cannot_be_saved_is_refused_in_the_plan(tiny_llama, tmp_path, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        plan_model(EngineArgs(tiny_llama, **{"backend": "cpu", "prefix_cache_dir": tmp_path, **settings}))


def test_weights_are_read_for_their_digest_only_once(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_identity, "_TICK_NANOSECONDS", 0)
    written, write = [], EntryFiles.write
    monkeypatch.setattr(EntryFiles, "write", lambda *arguments: written.append(write(*arguments)))
    for _ in range(2):
        start(tiny_llama, tmp_path).close()
    assert len(written) == 1
