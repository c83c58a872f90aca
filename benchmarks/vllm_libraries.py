"""Runs libraries that `import vllm` under `octavo exec`, and compares lm-eval's scores with those of `--model hf`.

python -m benchmarks.vllm_libraries PYTHON [CHECK ...]

PYTHON is the interpreter of an environment that has Octavo, accelerate, lm_eval, outlines, langchain-community and
llama-index-llms-vllm. The checks are `scores` and `calls`, and both run by default. The tasks are made here, so only
the model is downloaded.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Canada": "Ottawa",
    "Turkey": "Ankara", "Norway": "Oslo", "Morocco": "Rabat", "Vietnam": "Hanoi", "Australia": "Canberra",
    "Nigeria": "Abuja", "Bhutan": "Thimphu",
}  # fmt: skip
# Both sides compute in float32, and differ in the order of their sums.
TOLERANCE = 1e-3
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "LANGSMITH_TRACING": "false"}


def write_tasks(folder: Path) -> list[str]:
    countries = list(CAPITALS)
    items = []
    for index, (country, capital) in enumerate(CAPITALS.items()):
        sums = [str(3 * index + 7 + offset) for offset in range(3)]
        question = f"{index + 3} + {2 * index + 4 + index % 3} ="
        others = [CAPITALS[countries[index - offset]] for offset in (1, 2)]
        items.append({"text": f"The capital of {country} is", "choices": [*others, capital], "label": 2})
        items.append({"text": question, "choices": sums, "label": index % 3})
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)), "utf-8")
    answer = "{{choices[label]}}"
    tasks: dict[str, dict[str, Any]] = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": answer,
            "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 6, "do_sample": False},
            "filter_list": [
                {"name": "trim", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
            ],
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        },
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}} " + answer},
    }
    data = {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}), "utf-8")
    return list(tasks)


def evaluate(python: list[str], back_end: str, folder: Path, tasks: list[str]) -> tuple[dict[str, float], list[Any]]:
    """The scores, and the model's response to each request."""
    output = folder / back_end
    flags = ["--model", back_end, "--model_args", f"pretrained={MODEL},dtype=float32", "--device", "cpu"]
    flags += ["--tasks", ",".join(str(folder / f"{task}.yaml") for task in tasks), "--batch_size", "24"]
    command = [*python, "-m", "lm_eval", *flags, "--log_samples", "--output_path", str(output)]
    subprocess.run(command, check=True, env=os.environ | QUIET, stdout=sys.stderr)
    results = json.loads(next(output.rglob("results_*.json")).read_text("utf-8"))["results"]
    scores = {
        f"{task} {metric.partition(',')[0]}": value
        for task in tasks
        for metric, value in results[task].items()
        if "," in metric and "stderr" not in metric
    }
    responses = []
    for task in tasks:
        for line in next(output.rglob(f"samples_{task}_*.jsonl")).read_text("utf-8").splitlines():
            responses += [(task, response) for (response,) in json.loads(line)["resps"]]
    return scores, responses


def compare_scores(python: str, under_octavo: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as name:
        tasks = write_tasks(Path(name))
        scores, responses = evaluate(under_octavo, "vllm", Path(name), tasks)
        expected_scores, expected = evaluate([python], "hf", Path(name), tasks)
    print(f"{'':24}{'hf':>12}{'Octavo':>12}")
    for metric, value in expected_scores.items():
        print(f"{metric:24}{value:12.4f}{scores[metric]:12.4f}")
    gaps, matches = [], []
    for (task, ours), (_, theirs) in zip(responses, expected, strict=True):
        if task == "write":
            matches.append(ours == theirs)
        elif task == "read":
            gaps.append(abs(float(ours) - float(theirs)))
        else:
            gaps.append(abs(float(ours[0]) - float(theirs[0])))
            matches.append(ours[1] == theirs[1])
    print(f"{len(gaps)} log-likelihoods differ by at most {max(gaps):.1e}")
    print(f"{sum(matches)} of {len(matches)} texts and is_greedy flags are equal")
    return all(matches) and max(gaps) < TOLERANCE


def call_libraries() -> None:
    """Runs under `octavo exec`."""
    from typing import Literal

    import outlines
    import vllm
    from langchain_community.llms import VLLM
    from llama_index.llms.vllm import Vllm
    from lm_eval.models.vllm_causallms import VLLM as Harness
    from outlines.types import CFG, Regex
    from pydantic import BaseModel

    class Place(BaseModel):
        city: Literal["Paris", "Lima"]
        is_capital: bool

    assert vllm.__name__ == "octavo"
    prompt, greedy = "The capital of France is", vllm.SamplingParams(temperature=0, max_tokens=40)
    harness = Harness(MODEL)
    messages = [{"role": "user", "content": prompt}]
    assert (
        harness.apply_chat_template(messages)
        == harness.model.chat(messages, vllm.SamplingParams(max_tokens=1))[0].prompt
    )
    expected = harness.model.generate(prompt, vllm.SamplingParams(temperature=0, max_tokens=6))[0].outputs[0].text

    model = outlines.from_vllm_offline(harness.model)
    print("outlines:", repr(Place.model_validate_json(model(prompt, Place, sampling_params=greedy))))
    assert model(prompt, Literal["Paris", "Lima"], sampling_params=greedy) in ("Paris", "Lima")
    assert model(prompt, CFG('start: "yes" | "no"'), sampling_params=greedy) in ("yes", "no")
    int(model("What is 2 + 2?", int))
    assert all(len(text) == 3 for (text,) in model.batch([prompt, "Hello"], Regex("[0-9]{3}")))

    texts = {
        "LangChain": VLLM(model=MODEL, temperature=0, max_new_tokens=6).invoke(prompt),
        "LlamaIndex": Vllm(model=MODEL, temperature=0, max_new_tokens=6).complete(prompt).text,
    }
    print(texts)
    assert set(texts.values()) == {expected}


def main(python: str, *checks: str) -> None:
    if unknown := set(checks) - {"scores", "calls"}:
        sys.exit(f"There is no check {unknown.pop()}.\n\n{__doc__}")
    under_octavo = [python, "-m", "octavo", "exec", python]
    if (not checks or "scores" in checks) and not compare_scores(python, under_octavo):
        sys.exit("The responses differ.")
    if not checks or "calls" in checks:
        program = "from benchmarks.vllm_libraries import call_libraries; call_libraries()"
        sys.exit(subprocess.call([*under_octavo, "-c", program], env=os.environ | QUIET))


if __name__ == "__main__":
    main(*(sys.argv[1:] or sys.exit(__doc__)))
