"""A part of a matrix has the values that the whole has there, and costs only in proportion to its size."""

from contextlib import contextmanager

import gguf
import pytest
import torch

from octavo.checkpoints.repository import Folder
from octavo.errors import CheckpointError
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.weights import rows as row_slicing
from octavo.weights.sharding import select_columns
from tests.support.checkpoint_files import find, open_tensors
from tests.support.cuts import assert_holds, held_bytes
from tests.support.gguf_models import K_TYPES, LEGACY_TYPES, quantize, save_gguf, tiny_model
from tests.support.quantized_models import SCHEMES


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return CpuOps(_native.usable_instruction_sets()[0], 1)


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(row_slicing.row_slices, "__defaults__", (1 << 14,))


def parts(outputs, inputs):
    middle = inputs // 2 // 256 * 256 or inputs // 2
    return [
        (slice(None), slice(None)),
        (slice(outputs // 2 // 8 * 8, outputs), slice(None)),
        (slice(0, 24), slice(0, middle)),
        (slice(outputs - 21, outputs), slice(middle, inputs)),
        (slice(3, 20), slice(0, inputs // 2 + 1)),
        (slice(13, 30), slice(inputs // 2 + 1, inputs)),
        (slice(9, 11), slice(16, 48)),
        (slice(outputs - 1, outputs), slice(inputs - 1, inputs)),
    ]


def assert_parts(cpu, checkpoint, module, expected, **options):
    for rows, columns in parts(*expected.shape):
        weight = checkpoint.matrix(module, *expected.shape, rows=rows, columns=columns, **options)
        assert_holds(cpu, weight, expected[rows, columns])


def open_layer(folder, scheme, tensors, group_size=128):
    named = {f"layer.{suffix}": tensor for suffix, tensor in tensors.items()}
    return open_tensors(folder, SCHEMES[scheme].config(group_size, []), named)


def random_layer(scheme, outputs, inputs, group_size=128):
    values = torch.randn(outputs, inputs) * (0.5 + torch.rand(outputs, 1))
    return SCHEMES[scheme].quantize("layer", values, group_size)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("shape", "group_size"), [((136, 512), 128), ((40, 3420), 128), ((40, 107), 48)], ids=str)
@pytest.mark.slow
def test_schemes(cpu, tmp_path, scheme, shape, group_size):
    tensors, dequantize = random_layer(scheme, *shape, group_size)
    checkpoint = open_layer(tmp_path, scheme, tensors, group_size)
    assert_parts(cpu, checkpoint, "layer", dequantize())
    checkpoint.finish()

    whole, columns = checkpoint.matrix("layer", *shape), slice(shape[1] // 3, shape[1] - 5)
    cut = select_columns(whole, columns)
    assert_holds(cpu, cut, dequantize()[:, columns])
    assert held_bytes(checkpoint.matrix("layer", *shape, columns=columns)) <= held_bytes(cut)


@pytest.mark.parametrize("transposed", [False, True])
def test_floats(cpu, tmp_path, transposed):
    values = torch.randn(40, 107).bfloat16()
    checkpoint = open_tensors(tmp_path, None, {"layer.weight": values.T if transposed else values})
    assert_parts(cpu, checkpoint, "layer", values.float(), transposed=transposed)
    with pytest.raises(ValueError, match="no range"):
        checkpoint.matrix("layer", 40, 107, rows=slice(32, 41))


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [
        ("awq", "scales"),
        ("gptq-int4-desc-act", "scales"),
        ("w4a16", "weight_scale"),
        ("fp8-block", "weight_scale_inv"),
        ("nf4", "weight.absmax"),
    ],
)
def test_damage_is_met_only_by_the_part_that_holds_it(tmp_path, scheme, suffix):
    tensors, dequantize = random_layer(scheme, 256, 256)
    expected = dequantize()
    tensors[suffix] = tensors[suffix].contiguous()
    tensors[suffix].view(-1)[-1] = torch.nan
    checkpoint = open_layer(tmp_path, scheme, tensors)
    assert torch.equal(checkpoint.matrix("layer", 256, 256, rows=slice(0, 128)).dequantize(), expected[:128])
    with pytest.raises(CheckpointError, match="not finite"):
        checkpoint.matrix("layer", 256, 256, rows=slice(128, 256), columns=slice(128, 256))


@pytest.mark.parametrize("type_name", ["F16", *LEGACY_TYPES, *K_TYPES])
def test_gguf_types(cpu, tmp_path, type_name):
    data = quantize(torch.randn(40, 768).numpy(), type_name)
    model = tiny_model(num_hidden_layers=1)
    save_gguf(
        tmp_path / "m.gguf", model, edit=lambda tensors: tensors.update({"blk.0.ffn_down.weight": (data, type_name)})
    )
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]))
    assert_parts(cpu, find(tmp_path / "m.gguf").open_checkpoint(), "model.layers.0.mlp.down_proj", expected)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixtral") / "model.gguf"
    model = tiny_model("mixtral", num_local_experts=3, tie_word_embeddings=False)
    return path, save_gguf(path, model, ["Q4_1", "F32", "Q8_0"]).state_dict()


def test_ggufs_rotary_rows_and_stacked_experts(cpu, mixtral):
    path, weights = mixtral
    checkpoint = find(path).open_checkpoint()
    for module in ("model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.k_proj"):
        assert_parts(cpu, checkpoint, module, weights[f"{module}.weight"])
    expert = weights["model.layers.1.mlp.experts.down_proj"][2]
    assert_parts(cpu, checkpoint, "model.layers.1.block_sparse_moe.experts.2.w2", expert)


def test_gguf_reads_no_other_rows(mixtral, monkeypatch):
    path, weights = mixtral
    checkpoint, read, open_file = find(path).open_checkpoint(), [], Folder.open

    @contextmanager
    def counting(folder, file, start, size):
        with open_file(folder, file, start, size) as stream:
            yield stream
            read.append(stream.tell() - start)

    monkeypatch.setattr(Folder, "open", counting)
    outputs, inputs = weights["model.layers.0.self_attn.o_proj.weight"].shape
    for rows in (slice(None), slice(outputs // 4, outputs // 2)):
        checkpoint.matrix("model.layers.0.self_attn.o_proj", outputs, inputs, rows=rows).dequantize()
    assert read[0] == 4 * read[1] > 0


def test_gguf_ignores_by_transformers_names(mixtral):
    prefixes = ["model.layers.0.", "model.layers.1.", "model.embed_tokens", "lm_head", "model.norm"]
    stored = ["blk.0.", "blk.1.", "token_embd", "output.weight", "output_norm"]
    found = find(mixtral[0])
    for left, name in zip(prefixes, stored, strict=True):
        checkpoint = found.open_checkpoint()
        for prefix in set(prefixes) - {left}:
            checkpoint.ignore(prefix)
        with pytest.raises(CheckpointError, match=f"the tensor {name}"):
            checkpoint.finish()
        checkpoint.ignore(left)
        checkpoint.finish()
