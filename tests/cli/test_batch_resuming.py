"""What a run of `run-batch` makes of the output of another."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.cli.main import main
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.peft_adapters import load_base, save_adapter
from tests.support.pooling_models import save_pooling_model, write_modules
from tests.support.tiny_models import edit_json, save_tiny_model
from tests.support.waiting import wait_until

FIXTURES = Path(__file__).parent / "fixtures"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class Batch:
    def __init__(self, folder, model):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.model = Path(shutil.copytree(model, folder / "model"))

    def write(self, *bodies):
        lines = [
            {
                "custom_id": str(number),
                "url": "/v1/chat/completions" if "messages" in body else "/v1/completions",
                "body": {"max_tokens": 8, **body},
            }
            for number, body in enumerate(bodies)
        ]
        self.source.write_text("\n".join(map(json.dumps, lines)))

    def arguments(self, *flags):
        files = ["-i", str(self.source), "-o", str(self.target)]
        return ["run-batch", str(self.model), *files, "--served-model-name=tiny", "--num-threads=1", *flags]

    def run(self, *flags):
        return main(self.arguments(*flags))

    def lines(self):
        return self.target.read_bytes().splitlines(keepends=True)

    def texts(self):
        return [choice["text"] for line in self.lines() for choice in json.loads(line)["response"]["body"]["choices"]]


@pytest.fixture
def batch(tmp_path, tiny_llama):
    return Batch(tmp_path, tiny_llama)


def test_a_resumed_run_samples_what_an_unbroken_one_does(batch):
    plain = {"prompt": "a", "temperature": 1, "ignore_eos": True}
    batch.write(*[plain] * 12, {**plain, "prompt": ["a", "a"], "n": 2}, {**plain, "seed": -1}, {**plain, "seed": 7})
    assert batch.run() == 0
    unbroken = batch.texts()
    assert len(set(unbroken)) == 18
    batch.target.write_bytes(b"".join(batch.lines()[:6]) + batch.lines()[6][:50])
    assert batch.run("--max-num-seqs=3") == 0
    assert batch.texts() == unbroken
    batch.target.unlink()
    assert batch.run("--seed=1") == 0
    assert set(batch.texts()) & set(unbroken) == {unbroken[-1]}


@pytest.mark.slow
def test_a_second_run_is_refused_until_the_first_is_killed(batch, tmp_path, capsys):
    batch.write({"prompt": "a"})
    (tmp_path / "steps").touch()
    command = [sys.executable, "-m", "tests.support.held_server", tmp_path, *batch.arguments()]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL) as first:
        try:
            wait_until((tmp_path / "steps.reached").exists)
            # By another spelling of its name.
            batch.target = tmp_path / "model" / ".." / "out.jsonl"
            assert batch.run() == 1
            assert "Another run is writing" in capsys.readouterr().err
            assert batch.lines() == []
        finally:
            first.kill()
    assert batch.run() == 0
    assert len(batch.lines()) == 1


def change_one_weight(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][50, 30] += 0.01
    save_file(tensors, model / "model.safetensors")


def drop_a_merge(model):
    stored = json.loads((model / "tokenizer.json").read_bytes())["model"]
    edit_json(model / "tokenizer.json", model={**stored, "merges": stored["merges"][:-1]})


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_llama):
    batch = Batch(tmp_path_factory.mktemp("finished"), tiny_llama)
    batch.write({"prompt": "a"}, HELLO)
    assert batch.run() == 0
    return batch


@pytest.fixture
def copy(batch, finished):
    """A finished batch, with its model and its files in another place."""
    shutil.copy(finished.source, batch.source)
    shutil.copy(finished.target, batch.target)
    return batch


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (change_one_weight, "weights"),
        (drop_a_merge, "tokenizer"),
        (lambda model: edit_json(model / "config.json", rms_norm_eps=0.1), "config"),
        (lambda model: edit_json(model / "generation_config.json", top_k=2), "config"),
        (lambda model: (model / "chat_template.jinja").write_text("{{ messages[0].content }}"), "template"),
        ("--chat-template={{ messages[0].content }}", "template"),
        ("--default-chat-template-kwargs.enable_thinking=false", "template"),
        ("--hf-overrides.rms_norm_eps=0.1", "config"),
        ("--override-generation-config.temperature=0", "config"),
        ("--quantization=int8", "flags"),
        ("--seed=1", "flags"),
    ],
)
def test_another_model_behind_the_name_is_refused(copy, finished, capsys, change, part):
    if callable(change):
        change(copy.model)
    assert copy.run(*([] if callable(change) else [change])) == 1
    assert f"the {part} changed" in capsys.readouterr().err
    assert copy.lines() == finished.lines()


def test_the_same_model_resumes_when_it_is_copied_or_split_anew(copy, finished):
    shutil.rmtree(copy.model)
    save_tiny_model(copy.model, shard_size="200KB")
    assert not (copy.model / "model.safetensors").exists()
    (copy.model / "README.md").write_text("New")
    os.utime(copy.model / "config.json", (0, 0))
    copy.target.write_bytes(finished.lines()[1])
    assert copy.run("--max-model-len=64", "--enforce-eager") == 0
    assert copy.lines()[1:] == finished.lines()[1:]


def test_another_gguf_file_behind_the_name_is_refused(batch, capsys):
    batch.model, model = batch.model / "model.gguf", tiny_model()
    batch.write({"prompt": "a"})
    for name in ("first", "renamed"):
        save_gguf(batch.model, model, keys={"general.name": name})
        assert batch.run() == 0
    model.model.norm.weight.data[40] += 0.1
    save_gguf(batch.model, model)
    assert batch.run() == 1
    assert "the weights changed" in capsys.readouterr().err


def test_only_the_adapter_that_a_line_used_must_stay(batch, tmp_path, capsys):
    def run(*names):
        return batch.run("--enable-lora", "--lora-modules", *(f"{name}={tmp_path / name}" for name in names))

    for name in ("used", "other"):
        save_adapter(tmp_path / name, load_base(batch.model))
    batch.write({"prompt": "a", "model": "used"})
    assert run("used") == run("other", "used") == 0
    save_adapter(tmp_path / "used", load_base(batch.model), seed=1)
    assert run("used") == 1
    assert "the adapter changed" in capsys.readouterr().err


def test_an_adapter_in_the_models_folder_is_part_of_its_weights(batch, tiny_llama, capsys):
    batch.write({"prompt": "a"})
    save_adapter(batch.model, tiny_llama)
    assert batch.run() == batch.run() == 0
    save_adapter(batch.model, tiny_llama, seed=1)
    assert batch.run() == 1
    assert "the weights changed" in capsys.readouterr().err


def test_an_embedders_later_modules_must_stay(batch, tmp_path, capsys):
    batch.model = tmp_path / "embedder"
    save_pooling_model(batch.model)
    dense = {"in_features": 72, "out_features": 4, "bias": False}
    write_modules(batch.model, ("Pooling", {"pooling_mode_mean_tokens": True}), ("Dense", dense))
    save_file({"linear.weight": torch.ones(4, 72)}, batch.model / "2_Dense/model.safetensors")
    batch.source.write_text(json.dumps({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}))
    assert batch.run() == batch.run() == 0
    edit_json(batch.model / "1_Pooling/config.json", pooling_mode_mean_tokens=False, pooling_mode_cls_token=True)
    save_file({"linear.weight": torch.eye(4, 72)}, batch.model / "2_Dense/model.safetensors")
    assert batch.run() == 1
    assert "the config and the weights changed" in capsys.readouterr().err


def test_a_file_of_version_1_resumes_and_is_guarded_from_then_on(batch, capsys):
    shutil.copy(FIXTURES / "requests.jsonl", batch.source)
    shutil.copy(FIXTURES / "results-version-1.jsonl", batch.target)
    old = batch.lines()
    assert [json.loads(line)["error"] is None for line in old] == [True, True, False]
    assert batch.run() == 0
    *kept, new = batch.lines()
    assert (kept, json.loads(new)["error"]) == (old[:2], None)
    change_one_weight(batch.model)
    assert batch.run() == 1
    assert "the weights changed" in capsys.readouterr().err


def test_a_file_of_a_later_version_is_left_alone(copy, capsys):
    later = json.dumps({**json.loads(copy.lines()[0]), "version": 3, "fingerprint": "new"})
    copy.target.write_text(later)
    assert copy.run() == 1
    assert "is of version 3" in capsys.readouterr().err
    assert copy.target.read_text() == later


def test_the_status_is_1_only_while_no_line_has_a_result(batch, capsys):
    bad = {"prompt": "a", "temperature": -1}
    batch.write(bad, {"prompt": "a", "model": "absent"})
    assert batch.run() == 1
    assert "2 of the 2 requests failed" in capsys.readouterr().err
    assert len(batch.lines()) == 2
    batch.write(bad, {"prompt": "a"})
    # All that the second of these tries fails again.
    assert batch.run() == batch.run() == 0
