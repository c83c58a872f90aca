"""The benchmarks' prompts, and the two benchmarks that run an engine."""

import itertools
import json

import pytest
from transformers import AutoTokenizer

from octavo.cli.bench import offline
from octavo.cli.bench.datasets import make_samples
from octavo.cli.bench.options import DatasetOptions
from octavo.cli.bench.tokenizer import load_tokenizer
from octavo.cli.main import main
from octavo.entrypoints.llm import LLM
from octavo.errors import CheckpointError, ConfigurationError
from tests.support.gguf_models import save_gguf, tiny_model


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def samples(tiny_llama):
    tokenizer = load_tokenizer(tiny_llama)
    return lambda form="ids", seed=0, **options: make_samples(DatasetOptions(**options), tokenizer, form, seed)[1]


def test_random_lengths_cover_their_ranges_and_the_seed_decides(samples, oracle):
    load = {"input_len": 32, "output_len": 32, "random_range_ratio": '{"input": 0.5, "output": 0.25}'}
    made = samples(**load, random_prefix_len=100)
    assert {len(sample.prompt) - 100 for sample in made} == set(range(16, 49))
    assert {sample.output_len for sample in made} == set(range(24, 41))
    assert {token for sample in made for token in sample.prompt} == set(range(3, len(oracle)))
    assert made == samples(**load, random_prefix_len=100, num_warmups=2)
    assert made != samples(**load, random_prefix_len=100, seed=1)
    [short], [long] = samples(input_len=8, num_prompts=1), samples(input_len=9, num_prompts=1)
    assert short.prompt != long.prompt[:8]


def test_random_text_has_about_the_length_that_was_asked(samples, oracle):
    lengths = [len(oracle.encode(sample.prompt)) for sample in samples("text", input_len=64, num_prompts=20)]
    assert all(abs(length - 64) <= 2 for length in lengths), lengths


def test_sharegpt_gives_first_turns_of_a_usable_length(samples, oracle, tmp_path, caplog):
    question, answer = "Name three rivers, please.", "The Nile, the Rhine and the Yukon."
    talks = [[question, answer, "More?"], ["a", answer], [question, "a"], [question], [], ["🦜" * 300, answer]]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": [{"value": turn} for turn in talk]} for talk in talks]))
    made = samples(dataset_path=str(path), num_prompts=3)
    assert [(sample.prompt, sample.output_len) for sample in made] == [(question, len(oracle.encode(answer)))] * 3
    assert "1 usable prompts for 3 requests" in caplog.text
    assert samples(dataset_path=str(path), num_prompts=1, sharegpt_output_len=2)[0].output_len == 2


def test_custom_prompts_get_the_chat_template_once(samples, oracle, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('\n{"prompt": "Hi\u2028you", "output_tokens": 7}\n', "utf-16")
    load = {"dataset_name": "custom", "dataset_path": str(path), "num_prompts": 1}
    [sample] = samples(**load)
    expected = oracle.apply_chat_template([{"role": "user", "content": "Hi\u2028you"}], add_generation_prompt=True)
    assert (sample.prompt, sample.output_len) == (expected["input_ids"], 7)
    assert samples("message", **load)[0].prompt == samples(**load, skip_chat_template=True)[0].prompt == "Hi\u2028you"
    assert samples(**load, output_len=3)[0].output_len == 3


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("custom", None, "Cannot read"),
        ("custom", "", "no usable"),
        ("custom", '{"prompt": "a"}\n{', "Line 2 of .* is not JSON"),
        ("custom", '{"text": "a"}', "no `prompt`"),
        ("custom", '{"prompt": "a", "output_tokens": 0}', "above 0"),
        ("sharegpt", '{"prompt": "a"}\n{"prompt": "b"}', "--dataset-name custom"),
        ("sharegpt", "[1]", "ShareGPT's format"),
    ],
)
def test_a_bad_dataset_is_explained(samples, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / "data").write_text(content)
    with pytest.raises(ConfigurationError, match=words):
        samples(dataset_name=name, dataset_path=str(tmp_path / "data"))


def test_a_tokenizer_comes_from_a_gguf_file_too(oracle, tmp_path):
    with pytest.raises(CheckpointError, match=r"--tokenizer.*no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    save_gguf(tmp_path / "model.gguf", tiny_model())
    words = "Name three rivers."
    assert load_tokenizer(str(tmp_path / "model.gguf")).encode(words, False) == oracle.encode(words)


@pytest.fixture
def bench(tiny_llama, tmp_path, monkeypatch):
    """The nth call of the engine takes n seconds."""
    times = itertools.chain.from_iterable((0.0, float(number)) for number in itertools.count(1))
    monkeypatch.setattr(offline, "perf_counter", lambda: next(times))

    def run(name, flags):
        path = tmp_path / "result.json"
        status = main(["bench", name, tiny_llama, "--num-threads=1", f"--output-json={path}", *flags.split()])
        return json.loads(path.read_text()) if status == 0 else status

    return run


def test_latency_times_new_prompts_after_the_warm_up(bench, monkeypatch, capsys):
    prompts, generate = [], LLM.generate

    def recording(llm, batch, *more, **options):
        prompts.extend(map(tuple, batch))
        return generate(llm, batch, *more, **options)

    monkeypatch.setattr(LLM, "generate", recording)
    result = bench("latency", "--input-len 20 --output-len 6 --batch-size 2 --n 2 --num-iters-warmup 1 --num-iters 3")
    assert (result["latencies"], result["avg_latency"], result["output_throughput"]) == ([2, 3, 4], 3, 2 * 2 * 6 / 3)
    assert result["percentiles"] == pytest.approx({"10": 2.2, "25": 2.5, "50": 3, "75": 3.5, "90": 3.8, "99": 3.98})
    assert [len(prompt) for prompt in set(prompts)] == [20] * 8
    assert "P50 latency (ms) 3000.00" in " ".join(capsys.readouterr().out.split())


def test_throughput_counts_the_timed_tokens(bench, capsys):
    result = bench("throughput", "--input-len 10 --prefix-len 4 --output-len 6 --num-prompts 5 --num-warmups 1")
    assert result == {
        "elapsed_time": 2,
        "num_requests": 5,
        "requests_per_second": 2.5,
        "tokens_per_second": 50,
        "total_num_tokens": 100,
        "total_input_tokens": 70,
        "total_output_tokens": 30,
        "output_throughput": 15,
    }
    assert "Total token throughput (tok/s) 50.00" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", ["latency", "throughput"])
def test_a_load_that_the_context_would_cut_is_refused(bench, tmp_path, capsys, name):
    assert bench(name, "--input-len 30 --output-len 3 --max-model-len 32") == 1
    assert "does not fit the context of 32" in capsys.readouterr().err
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize(
    ("words", "status", "shown"),
    [("", 0, "throughput"), ("serve -h", 0, "--burstiness"), ("latency -h", 0, "--dtype"), ("sweep", 2, "invalid")],
)
def test_help_lists_the_benchmarks_and_their_flags(capsys, words, status, shown):
    with pytest.raises(SystemExit) as leaving:
        main(["bench", *words.split()])
    assert leaving.value.code == status
    assert shown in "".join(capsys.readouterr())
