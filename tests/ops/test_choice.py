import enum
from dataclasses import replace

import pytest
import torch

from octavo import EngineArgs
from octavo.errors import ConfigurationError
from octavo.executor.loading.plan import model_needs, plan_model
from octavo.ops.choice import ModelNeeds, choose
from octavo.ops.hardware import Gpu
from octavo.ops.interface import AttentionSpec
from tests.support import machines
from tests.support.machines import A100, H100, RTX_2080_TI, RTX_4090, T4, machine

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
MACHINES = {
    "T4": machine(T4),
    "2080 Ti": machine(RTX_2080_TI),
    "A100": machine(A100),
    "RTX 4090": machine(RTX_4090),
    "H100": machine(H100),
    "Windows without Triton": machine(RTX_4090, platform="win32", triton_version=None),
    "no GPU": machine(),
}
FLASHINFER = {"present": "0.7.8", "absent": None, "out of range": "0.8.0"}
MODELS = {
    "Gemma-2": (machines.GEMMA_2_9B, {}),
    "Qwen2-VL FP8": (machines.QWEN2_VL_7B_FP8, {}),
    "Qwen2.5-VL NF4": (machines.QWEN2_5_VL_7B_NF4, {}),
    "Qwen2.5 AWQ, FP8 cache": (machines.QWEN2_5_7B_AWQ, {"kv_cache_dtype": "fp8"}),
}
# For each of MODELS: the type of activations, and the candidates for attention with a usable FlashInfer and without.
_TURING = [(F16, "flashinfer nvrtc torch", "nvrtc torch")] * 4
_AMPERE = [(dtype, "triton flashinfer nvrtc torch", "triton nvrtc torch") for dtype in (BF16, BF16, BF16, F16)]
_WINDOWS = [(dtype, "flashinfer nvrtc torch", "nvrtc torch") for dtype in (BF16, BF16, BF16, F16)]
# Then the candidates for products and norms, and those that go ahead for many tokens.
ANSWERS = {
    "T4": (_TURING, "nvrtc torch", ""),
    "2080 Ti": (_TURING, "nvrtc torch", ""),
    "A100": (_AMPERE, "triton nvrtc torch", "nvrtc"),
    "RTX 4090": (_AMPERE, "triton nvrtc torch", "float8 nvrtc"),
    "H100": (_AMPERE, "triton nvrtc torch", "float8 nvrtc"),
    "Windows without Triton": (_WINDOWS, "nvrtc torch", ""),
    "no GPU": ([(F32, "native", "native")] * 4, "native", ""),
}
LAYER = AttentionSpec(32, 8, 128, 1.0)
PLAIN = ModelNeeds([LAYER], [], BF16, False, False)
WITH_FLASHINFER = machine(A100, flashinfer_version="0.7.8", bindings_version=None)


@pytest.fixture(scope="module")
def needs(tmp_path_factory):
    def read(config):
        plan = plan_model(EngineArgs(machines.save_headers(tmp_path_factory.mktemp("model"), config, 1)))
        return model_needs(plan.spec, plan.conversion, plan.source.config)

    return {name: read(config) for name, (config, _) in MODELS.items()}


def decide(environment, needs=PLAIN, **arguments):
    return choose(EngineArgs("m", **arguments), environment, needs)


def said(choice, is_warning=None):
    return "\n".join(note.text for note in choice.notes if is_warning in (None, note.is_warning))


def test_the_models_have_their_real_shapes(needs):
    gemma, qwen2_vl, qwen2_5_vl, awq = needs.values()
    kinds = {(layer.head_size, layer.window, layer.soft_cap) for layer in gemma.attention}
    assert kinds == {(256, 4096, 50), (256, None, 50)}
    assert [layer.head_size for layer in (*qwen2_vl.tower_attention, *qwen2_5_vl.tower_attention)] == [80, 80]
    assert {(layer.query_heads, layer.kv_heads, layer.head_size) for layer in awq.attention} == {(28, 4, 128)}
    assert [model.is_quantized for model in needs.values()] == [False, True, True, True]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("flashinfer", FLASHINFER)
@pytest.mark.parametrize("name", MACHINES)
def test_every_cell_has_a_working_answer(needs, name, flashinfer, model):
    environment = replace(MACHINES[name], flashinfer_version=FLASHINFER[flashinfer])
    rows, others, large = ANSWERS[name]
    dtype, with_flashinfer, without = rows[list(MODELS).index(model)]
    attention, others = tuple((with_flashinfer if flashinfer == "present" else without).split()), tuple(others.split())
    arguments = MODELS[model][1]

    choice = decide(environment, needs[model], **arguments)
    assert (choice.backend, choice.gpus) == ("cuda" if environment.gpus else "cpu", environment.gpus)
    assert choice.dtype == dtype
    assert choice.cache_dtype == (FP8 if arguments else dtype if environment.gpus else torch.int16)
    assert choice.attention == dict.fromkeys(needs[model].attention, attention)
    assert choice.tower_attention == dict.fromkeys(needs[model].tower_attention, choice.experts)
    assert choice.experts == tuple(kernel for kernel in others if kernel != "nvrtc")
    assert choice.large_products == tuple(large.split())
    assert choice.has_wide_residual == (dtype == F16 and model in ("Gemma-2", "Qwen2.5-VL NF4"))
    assert choice.products == choice.rowwise == others
    assert bool(choice.notes) == (others[0] == "nvrtc")

    # The same cell under the variables with which vLLM fails.
    environment = replace(environment, asked_attention="FLASHINFER", asked_flashinfer_sampler="1")
    asked = decide(environment, needs[model], **arguments)
    first = "flashinfer" if "flashinfer" in attention else attention[0]
    assert {(kernels[0], frozenset(kernels)) for kernels in asked.attention.values()} == {(first, frozenset(attention))}
    assert (asked.tower_attention, asked.dtype) == (choice.tower_attention, dtype)
    assert (asked.sampler[0] == "flashinfer") == (flashinfer == "present" and name != "no GPU")
    reasons = [note for note in asked.notes if "VLLM_ATTENTION_BACKEND=FLASHINFER" in note.text]
    expected = (first != "flashinfer") + len(asked.tower_attention) if environment.gpus else 1
    assert len(reasons) == expected


def test_a_note_gives_the_layer_the_replacement_and_the_reason(needs):
    assert said(decide(WITH_FLASHINFER, needs["Qwen2-VL FP8"], attention_backend="FLASHINFER")) == (
        "the vision tower's attention uses Triton despite attention_backend=FLASHINFER, "
        "because FlashInfer serves only layers with a cache"
    )
    unguarded = replace(needs["Gemma-2"], overflows_only_in_residual=False)
    text = said(decide(machine(T4, flashinfer_version="0.7.8"), unguarded, attention_backend="FLASHINFER"))
    assert "using float32, because Tesla T4 has no bfloat16, and this model can overflow in float16" in text
    assert "because FlashInfer does not take float32, and Triton needs sm_80, and Tesla T4 is sm_75" in text
    assert "use NVRTC, and any experts PyTorch" in said(decide(MACHINES["Windows without Triton"]), is_warning=False)
    for changes, reason in (
        ({"bindings_version": None}, "pip install cuda-bindings"),
        ({"cuda_version": "11.8"}, "12 or"),
    ):
        text = said(decide(machine(T4, **changes), needs["Qwen2.5-VL NF4"]), is_warning=True)
        assert "weights stay packed" in text and reason in text


def test_ranks_take_the_types_of_the_oldest_gpu_in_use(needs):
    environment = machine(A100, A100, T4)
    assert [decide(environment, data_parallel_size=size).dtype for size in (2, 3)] == [BF16, F16]
    choice = choose(EngineArgs("m"), machine(A100), needs["Gemma-2"], T4)
    assert (choice.dtype, choice.residual_dtype, choice.products[0]) == (F16, F32, "triton")


@pytest.mark.parametrize(("free", "size", "warns"), [(64 << 20, 2, True), (64 << 20, 1, False), (1 << 30, 2, False)])
def test_a_containers_small_shm_is_named(free, size, warns):
    choice = decide(machine(A100, A100, free_shm=free), pipeline_parallel_size=size)
    assert ("--ipc=host" in said(choice, is_warning=True)) == warns


@pytest.mark.parametrize(
    ("changes", "head_size", "arguments", "kernels", "reason"),
    [
        ({"flashinfer_version": "0.6.9"}, 128, {}, "triton torch", "0.6.9 is not a supported version"),
        ({"flashinfer_version": "0.8.0rc1"}, 128, {}, "triton torch", "pip install"),
        ({"flashinfer_version": "unknown"}, 128, {}, "triton torch", "pip install"),
        ({"flashinfer_version": "0.7.10.post1+cu128"}, 128, {}, "flashinfer triton torch", ""),
        ({"has_nvcc": False}, 128, {}, "triton torch", "CUDA toolkit"),
        ({"has_ninja": False}, 128, {}, "triton torch", "ninja on PATH"),
        ({"has_nvcc": False, "has_flashinfer_kernels": True}, 128, {}, "flashinfer triton torch", ""),
        ({"has_python_headers": False}, 128, {}, "flashinfer torch", "Python.h"),
        ({"bindings_version": "13.0.3"}, 576, {}, "torch", "NVRTC kernel takes head sizes from 8 to 512"),
        ({}, 96, {}, "triton torch", "not 96"),
        ({}, 512, {}, "flashinfer triton torch", ""),
        ({}, 576, {}, "torch", "from 8 to 512, not 576"),
        ({}, 128, {"kv_cache_dtype": "float16"}, "triton torch", "no float16 cache beside bfloat16"),
        ({}, 128, {"kv_cache_dtype": "fp8_e5m2"}, "flashinfer triton torch", ""),
        ({"triton_version": "3.0.0"}, 128, {}, "flashinfer torch", "too old"),
        ({"triton_version": "unknown"}, 128, {}, "flashinfer triton torch", ""),
        ({"has_c_compiler": False}, 128, {}, "flashinfer torch", "C compiler"),
        ({"interprets_triton": True}, 128, {}, "flashinfer torch", "TRITON_INTERPRET"),
        ({"gpus": (replace(A100, capability=70),)}, 128, {}, "torch", "FlashInfer needs sm_75"),
    ],
)
def test_each_limit_of_a_kernel(changes, head_size, arguments, kernels, reason):
    layer = replace(LAYER, head_size=head_size)
    environment = replace(WITH_FLASHINFER, **changes)
    choice = decide(environment, replace(PLAIN, attention=[layer]), attention_backend="FLASHINFER", **arguments)
    assert choice.attention[layer] == tuple(kernels.split())
    assert reason in said(choice) if reason else not choice.notes


@pytest.mark.parametrize(("field", "reason"), [("has_sinks", "sinks"), ("sees_whole_images", "an image's tokens")])
def test_what_flashinfer_cannot_do_goes_to_another_kernel(field, reason):
    layer = replace(LAYER, **{field: True})
    choice = decide(WITH_FLASHINFER, replace(PLAIN, attention=[layer]), attention_backend="FLASHINFER")
    assert choice.attention[layer] == ("triton", "torch")
    assert reason in said(choice)


@pytest.mark.parametrize(
    ("names", "first", "note"),
    [
        ("FLASHINFER FLASHINFER_VLLM_V1 flashinfer FLASHINFER_MLA", "flashinfer", ""),
        ("TRITON_ATTN TRITON_ATTN_VLLM_V1 TRITON_MLA auto", "triton", ""),
        ("TORCH_SDPA TORCH_SDPA_VLLM_V1", "torch", ""),
        ("FLASH_ATTN FLASH_ATTN_VLLM_V1 XFORMERS FLEX_ATTENTION ROCM_FLASH FLASHMLA CPU_ATTN", "triton", "no such"),
        ("FLASHINFRE", "triton", "Did you mean flashinfer?"),
        ("triton_\x1b[2J", "triton", r"'triton_\x1b[2J' is no known back end"),
    ],
)
def test_vllms_values_are_preferences(names, first, note):
    for name in names.split():
        for choice in (
            decide(replace(WITH_FLASHINFER, asked_attention=name)),
            decide(replace(WITH_FLASHINFER, asked_attention="TORCH_SDPA"), attention_backend=name),
            decide(WITH_FLASHINFER, attention_config={"backend": name}),
        ):
            assert choice.attention[LAYER][0] == first
            assert len(choice.notes) == bool(note) and note in said(choice)
        assert len(decide(machine(), attention_backend=name).notes) == (name != "auto")


def test_a_tower_has_a_preference_of_its_own(needs):
    choice = decide(machine(A100), needs["Qwen2-VL FP8"], mm_encoder_attn_backend="TORCH_SDPA")
    assert [*choice.attention.values(), *choice.tower_attention.values()] == [("triton", "nvrtc", "torch"), ("torch",)]
    assert "no vision tower" in said(decide(machine(A100), mm_encoder_attn_backend="TORCH_SDPA"))


def test_the_sampler_is_flashinfers_only_if_asked():
    for value, kernels in ((None, "torch"), ("0", "torch"), ("1", "flashinfer torch"), ("maybe", "torch")):
        choice = decide(replace(WITH_FLASHINFER, asked_flashinfer_sampler=value))
        assert (choice.sampler, bool(choice.notes)) == (tuple(kernels.split()), value == "maybe")


@pytest.mark.parametrize(
    ("gpu", "stored", "is_quantized", "is_unsafe", "asked", "dtype", "warns"),
    [
        (T4, BF16, False, False, "bfloat16", F16, True),
        (T4, BF16, False, True, "bfloat16", F32, True),
        (T4, BF16, False, True, "half", F16, True),
        (T4, F16, True, True, "auto", F32, False),
        (T4, F32, True, True, "auto", F32, False),
        (T4, F32, True, False, "auto", F16, False),
        (A100, F16, True, True, "auto", BF16, False),
        (A100, F32, True, False, "auto", BF16, False),
        (A100, F32, False, False, "auto", F32, False),
        (A100, BF16, True, False, "float32", F32, False),
    ],
)
def test_the_type_of_activations(gpu, stored, is_quantized, is_unsafe, asked, dtype, warns):
    choice = decide(machine(gpu), ModelNeeds([LAYER], [], stored, is_quantized, is_unsafe), dtype=asked)
    assert (choice.dtype, choice.cache_dtype, bool(said(choice, is_warning=True))) == (dtype, dtype, warns)


def test_unusable_gpus_are_passed_over_with_a_reason():
    k80, gtx_1080 = Gpu(0, "Tesla K80", 37, 1, 1, 1), Gpu(0, "GTX 1080", 61, 1, 1, 1)
    environment = machine(k80, gtx_1080, T4, A100)
    choice = decide(environment)
    assert [gpu.index for gpu in choice.gpus] == [2, 3]
    assert "cuda:0 (Tesla K80, sm_37) is passed over: it is too old" in said(choice, is_warning=True)
    assert "(GTX 1080, sm_61) is passed over: torch 2.9.0+cu128 has no kernels" in said(choice, is_warning=True)
    choice = decide(environment, device="cuda:3")
    assert ([gpu.index for gpu in choice.gpus], choice.dtype, choice.notes) == ([3, 2], BF16, ())
    assert decide(machine(k80)).backend == "cpu"
    for device, reason in (("cuda:1", "no kernels"), ("cuda:4", r"no cuda:4.*cuda:3 \(NVIDIA A100")):
        with pytest.raises(ConfigurationError, match=reason):
            decide(environment, device=device)
    with pytest.raises(ConfigurationError, match=r"No GPU can be used.*too old"):
        decide(machine(k80), device="cuda")


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_86", 89, True),
        ("sm_86", 80, False),
        ("sm_90", 120, False),
        ("compute_90", 120, True),
        ("compute_90", 89, False),
        ("sm_100a", 103, False),
        ("sm_100f", 103, True),
    ],
)
def test_which_code_a_gpu_runs(built, capability, runs):
    assert bool(decide(machine(replace(H100, capability=capability), torch_architectures=(built,))).gpus) == runs


@pytest.mark.parametrize(
    ("changes", "reason", "warns"),
    [
        ({"cuda_version": None}, "(Tesla T4), but torch 2.9.0+cu128 is built without CUDA", True),
        ({"cuda_error": "The driver is too old"}, "cannot reach Tesla T4 (The driver is too old)", True),
        ({"visible_devices": "7"}, "CUDA_VISIBLE_DEVICES, which is '7'", True),
        ({"visible_devices": ""}, "hides every GPU", False),
    ],
)
def test_a_gpu_that_torch_cannot_reach(changes, reason, warns):
    environment = machine(unreachable_gpus=("Tesla T4",), **changes)
    choice = decide(environment)
    assert choice.backend == "cpu" and reason in said(choice, is_warning=warns)
    assert decide(environment, device="cpu").notes == ()
    for arguments in ({"device": "cuda"}, {"device": "cuda:0"}, {"backend": "cuda"}):
        with pytest.raises(ConfigurationError) as refusal:
            decide(environment, **arguments)
        assert reason in str(refusal.value)


def test_the_cpu_can_be_asked_for_beside_a_gpu():
    assert decide(machine(A100), device="cpu").backend == decide(machine(A100), backend="cpu").backend == "cpu"
    assert decide(machine(A100), backend="reference").gpus == ()
    for backend, device in (("cpu", "cuda"), ("reference", "cuda:0"), ("cuda", "cpu")):
        with pytest.raises(ConfigurationError, match="does not run on"):
            decide(machine(A100), backend=backend, device=device)


def test_the_interpreter_runs_only_when_asked_for():
    environment = machine(interprets_triton=True, flashinfer_version="0.7.8")
    assert decide(environment).backend == "cpu"
    choice = decide(environment, backend="cuda", dtype="half", attention_backend="FLASHINFER")
    assert (choice.is_interpreted, choice.dtype, choice.attention[LAYER]) == (True, F16, ("triton", "torch"))
    assert decide(environment, backend="cuda").dtype == F32
    with pytest.raises(ConfigurationError, match="No GPU"):
        decide(replace(environment, triton_version=None), backend="cuda")


def test_the_instruction_set_can_be_forced():
    assert decide(machine()).instruction_set == "avx2"
    assert decide(machine(asked_instruction_set="Portable")).instruction_set == "portable"
    with pytest.raises(ConfigurationError, match="runs only: avx2, portable"):
        decide(machine(asked_instruction_set="avx512"))


@pytest.mark.parametrize(
    ("environment", "needs", "reason"),
    [
        (machine(), replace(PLAIN, attention=[replace(LAYER, head_size=1024)]), "head sizes up to 512"),
        (machine(), replace(PLAIN, tower_attention=[replace(LAYER, head_size=1024)]), "head sizes up to 512"),
        (machine(instruction_sets=(), native_error="no module"), PLAIN, "compiler"),
    ],
)
def test_what_the_native_kernels_lack_falls_back_or_is_refused(environment, needs, reason):
    choice = decide(environment, needs)
    assert choice.backend == "reference" and reason in said(choice, is_warning=True)
    with pytest.raises(ConfigurationError, match=reason):
        decide(environment, needs, backend="cpu")


def test_the_forms_that_the_arguments_take(caplog):
    backends = enum.Enum("AttentionBackendEnum", ["FLASHINFER"])
    config = {"backend": backends.FLASHINFER, "flash_attn_version": 2}
    arguments = EngineArgs("m", device=torch.device("cuda", 1), attention_config=config)
    assert (arguments.device, arguments.attention_backend) == ("cuda:1", "FLASHINFER")
    assert "flash_attn_version" in caplog.text
    for device in ("tpu", "cuda:", "cuda:-1", "cuda:0,1", 0):
        with pytest.raises(ConfigurationError, match="device must be"):
            EngineArgs("m", device=device)
    with pytest.raises(ConfigurationError, match="disagree"):
        EngineArgs("m", attention_backend="TRITON_ATTN", attention_config={"backend": "FLASHINFER"})
