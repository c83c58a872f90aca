import re
import shutil
from pathlib import Path

import pytest

from octavo import LLM, EngineArgs
from octavo.checkpoints.discovery import find_model
from octavo.cli.main import main
from tests.support import machines
from tests.support.machines import GIB, RTX_4090, T4, machine, save_headers
from tests.support.mmproj_files import save_mmproj, save_text_gguf
from tests.support.tiny_models import edit_json


@pytest.fixture
def doctor(capsys, monkeypatch):
    """Gives the exit status, the rows by label, and the errors."""

    def run(*arguments, on=None):
        if on is not None:
            for module in ("octavo.ops.hardware", "octavo.executor.loading.plan"):
                monkeypatch.setattr(f"{module}.read_environment", lambda: on)
        status = main(["doctor", *map(str, arguments)])
        output, errors = capsys.readouterr()
        return status, dict(re.findall(r"^  (.+?)  +(.*)$", output, re.MULTILINE)), errors

    return run


def test_it_predicts_what_the_engine_gets(doctor, tiny_llama):
    status, rows, _ = doctor(tiny_llama, "--device", "cpu", "--max-num-seqs", 3, "--max-model-len", 100)
    with LLM(tiny_llama, device="cpu", max_num_seqs=3, max_model_len=100) as llm:
        tokens = llm.llm_engine.cache_config.num_gpu_blocks * 16
    assert status == 0 and rows["KV cache"].startswith(f"up to {tokens} tokens")
    assert rows["fits"] == "yes, with sequences of up to 100 tokens"
    model = find_model(EngineArgs(tiny_llama))
    assert model.measure_weights(()) == Path(tiny_llama, "model.safetensors").stat().st_size


def test_it_sizes_a_model_on_the_hub_without_its_weights(doctor, smollm2, tmp_path):
    status, rows, _ = doctor(smollm2, "--download-dir", tmp_path, "--device", "cpu")
    # 134.5 million parameters of two bytes.
    assert (status, rows["weights"]) == (0, "256.6 MiB")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_it_says_whether_images_are_read(doctor, tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model("gemma3"), tmp_path / "model")
    path = save_text_gguf(tiny_vision_model("gemma3"), tmp_path / "tiny.gguf")
    assert doctor(path)[1]["images"].startswith("no. For images, put the mmproj file")
    projector = save_mmproj(folder, tmp_path / "mmproj-tiny.gguf")
    assert doctor(path)[1]["images"] == f"yes, with {projector}"
    status, _, errors = doctor(path, "--mm-processor-kwargs", '{"max_pixels": 1}')
    assert status == 1 and "not 'max_pixels'" in errors
    edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True)
    status, rows, _ = doctor(folder)
    assert status == 0 and re.match("no. .*pan-and-scan", rows["images"])


def test_a_shortage_of_memory_names_the_tower(doctor, tiny_vision_model, monkeypatch):
    for measure in ("available_memory", "obtainable_memory"):
        monkeypatch.setattr(f"octavo.config.machine.{measure}", lambda: 1000)
    status, _, errors = doctor(tiny_vision_model("gemma3"), "--device", "cpu")
    assert status == 1 and "--language-model-only leaves the vision tower out." in errors


def test_it_spots_a_torch_without_cuda_beside_a_gpu(doctor):
    environment = machine(torch_version="2.9.0+cpu", cuda_version=None, unreachable_gpus=("Tesla T4",))
    status, rows, _ = doctor(on=environment)
    assert (status, rows["GPU"], rows["back end"]) == (0, "Tesla T4, which torch cannot reach", "cpu, on avx2")
    assert "torch 2.9.0+cpu is built without CUDA. Install a CUDA build" in rows["warning"]
    status, rows, errors = doctor("--device", "cuda", on=environment)
    assert status == 1 and "torch" in rows and "No GPU can be used" in errors


def test_it_takes_the_flags_of_the_engine(doctor):
    _, rows, _ = doctor("-ac.backend", "FLASHINFER", on=machine(RTX_4090, flashinfer_version="0.7.8"))
    assert rows["attention"] == "FlashInfer, or else Triton, or else NVRTC, or else PyTorch"


def test_whether_a_model_fits_a_gpu(doctor, tmp_path):
    gemma = save_headers(tmp_path, machines.GEMMA_2_9B, 17 * GIB)
    status, rows, _ = doctor(gemma, on=machine(RTX_4090))
    assert (status, rows["weights"], rows["fits"]) == (0, "17.0 GiB", "yes, with sequences of up to 8,192 tokens")
    _, rows, _ = doctor(gemma, "--gpu-memory-utilization", 0.8, on=machine(RTX_4090))
    assert rows["fits"].endswith("the model could take 8,192")
    status, _, errors = doctor(gemma, "--kv-cache-memory-bytes", "10G", on=machine(RTX_4090))
    assert status == 1 and "Lower --kv-cache-memory-bytes" in errors
    # A T4 keeps its weights in 16 bits too.
    status, rows, errors = doctor(gemma, on=machine(T4))
    assert (status, rows["weights"]) == (1, "17.0 GiB") and "--quantization" in errors
    assert doctor(gemma, "--quantization", "int4", on=machine(T4))[0] == 0


def test_weights_beyond_the_memory_or_with_a_damaged_header(doctor, tmp_path):
    status, _, errors = doctor(save_headers(tmp_path, machines.GEMMA_2_9B, 1 << 50), on=machine())
    assert status == 1 and "of memory is available" in errors
    for content in (b"", b"version https://git-lfs", b"\2\0\0\0\0\0\0\0[]", b"\x09\0\0\0\0\0\0\0{"):
        (tmp_path / "model.safetensors").write_bytes(content)
        status, _, errors = doctor(tmp_path)
        assert status == 1 and "model.safetensors is damaged" in errors


def test_it_reads_and_checks_the_config_file_of_serve(doctor, tiny_llama, tmp_path):
    config = tmp_path / "server.yaml"
    text = f"model: {tiny_llama}\nmax-model-len: 100\nhost: 0.0.0.0\napi-key: hush\nreasoning-parser: qwen3\n"
    config.write_text(text + "port: 8080\nmax-n: 4")
    status, rows, errors = doctor("--config", config, "--device", "cpu")
    assert (status, rows["fits"]) == (0, "yes, with sequences of up to 100 tokens")
    assert "hush" not in f"{rows}{errors}"
    for line, words in [
        ("prot: 80", "Did you mean --port"),
        ("max-n: 0", "line 6"),
        ("lora-modules: a=b", "--enable-lora"),
    ]:
        config.write_text(text + line)
        status, _, errors = doctor("--config", config)
        assert status == 1 and words in errors
