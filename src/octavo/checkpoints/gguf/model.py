"""A GGUF model, as the rest of Octavo sees it."""

from __future__ import annotations

from typing import Any

import torch

from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.gguf.architectures import Architecture, find_architecture
from octavo.checkpoints.gguf.blocks import FloatType
from octavo.checkpoints.gguf.config import ROPE_TENSORS, read_config, read_generation_config
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.checkpoints.gguf.naming import all_parts
from octavo.checkpoints.gguf.ollama import restate_keys
from octavo.checkpoints.gguf.refusals import require_values
from octavo.checkpoints.gguf.vocabulary import read_end_token_ids, read_tokenizer
from octavo.checkpoints.part import ALL, Part, shifted, widened
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.source import choose_generation_config, fetch_other_tokenizer
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource
from octavo.weights.forms import Weight

_UNEXPECTED = "is not part of the model that the config describes"
# Of `pooling_type`. llama.cpp saves a type that is not set as -1, without the sign.
_LAST_TOKEN, _NO_POOLING = 3, (0, 2**32 - 1)
_ROTATED = ("self_attn.q_proj", "self_attn.k_proj")


def find_gguf_model(arguments: EngineArgs, repository: Repository, file_name: str) -> FoundModel:
    files, metadata = GgufFiles.open(repository, all_parts(file_name))
    metadata = restate_keys(metadata)
    architecture = find_architecture(metadata, files.tensors)
    files.leave_out(architecture.ignored)
    files.check_types()
    for name in files.tensors:
        if name not in ROPE_TENSORS and architecture.original_name(name) is None:
            raise files.fault(name, _UNEXPECTED)
    config = read_config(metadata, architecture, files)

    types = files.matrix_types()
    dtypes = [kind.dtype for kind in types if isinstance(kind, FloatType)]
    is_quantized = len(dtypes) < len(types)
    # A quantised file does not say what it was made from, and a GPU's float16 might not hold its activations.
    config["dtype"] = str(dtypes[0]).removeprefix("torch.") if dtypes and not is_quantized else "bfloat16"
    config["eos_token_id"] = read_end_token_ids(metadata)
    if arguments.runner != "generate" and _is_embedder(metadata):
        # The name of a checkpoint that has no output layer.
        config["architectures"] = [f"{config['model_type'].title()}Model"]
    source = ModelSource(
        name=arguments.model,
        folder=repository.folder,
        tokenizer=fetch_other_tokenizer(arguments) or read_tokenizer(metadata),
        config=config,
        generation_config=choose_generation_config(arguments, read_generation_config(metadata)),
    )

    def open_checkpoint() -> Checkpoint:
        return GgufCheckpoint(files.download(), architecture, config)

    scheme = f"GGUF {' + '.join(kind.name for kind in types)}" if is_quantized else None
    return FoundModel(source, scheme, frozenset({"gguf"}), open_checkpoint, lambda _: files.stored_bytes)


def _is_embedder(metadata: Metadata) -> bool:
    key = f"{metadata.get('general.architecture', str)}.pooling_type"
    remedy = "That pools a decoder by its last token. To generate text, pass --runner generate."
    require_values(metadata, {key: [_LAST_TOKEN, *_NO_POOLING]}, remedy)
    return metadata.values.get(key) == _LAST_TOKEN


class GgufCheckpoint:
    def __init__(self, files: GgufFiles, architecture: Architecture, config: dict[str, Any]) -> None:
        """`config` is the file's own, since the order of its rows follows no override."""
        self.files, self._architecture = files, architecture
        self._head_size: int = config["head_dim"]
        self._expert_count: int = config.get("num_local_experts", config.get("num_experts", 0))
        # Each is a tensor's name, and an index in it if it is a stack.
        self._unread: set[tuple[str, int | None]] = set()
        for name in files.tensors.keys() - ROPE_TENSORS:
            shape = files.tensors[name].shape
            self._unread.update((name, expert) for expert in (range(shape[0]) if len(shape) == 3 else [None]))
        self.stored_bytes = files.stored_bytes

    def has_matrix(self, module: str) -> bool:
        return self.has_tensor(f"{module}.weight")

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        *,
        transposed: bool = False,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Weight:
        """The converter has already turned the matrices that Transformers stores `transposed`."""
        name, shape = f"{module}.weight", (outputs, inputs)
        if not self._is_interleaved(module):
            return self._read(name, shape, rows, columns)
        rows = Part.of(outputs, inputs, rows).rows
        heads = widened(rows, self._head_size)
        weight = self._read(name, shape, slice(heads.start, min(heads.stop, outputs)), columns)
        weight = weight.map_tensors(lambda tensor: self._restore_rows(tensor) if tensor.ndim == 2 else tensor)
        return weight.select_rows(shifted(rows, -heads.start))

    def has_tensor(self, name: str) -> bool:
        return self._architecture.locate(name)[0] in self.files.tensors

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        values = self._read(name, shape).dequantize().view(shape)
        if name.endswith("norm.weight"):
            return values - self._architecture.norm_offset
        return self._restore_rows(values) if self._is_interleaved(name.rpartition(".")[0]) else values

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def ignore(self, prefix: str) -> None:
        original_name = self._architecture.original_name
        self._unread = {entry for entry in self._unread if not (original_name(*entry) or "").startswith(prefix)}

    def finish(self) -> None:
        if self._unread:
            name, expert = min(self._unread)
            raise self.files.fault(name, _UNEXPECTED if expert is None else f"has an expert that {_UNEXPECTED}")

    def _read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        name, expert = self._architecture.locate(name)
        stored = self.files.tensors.get(name)
        if stored is None:
            raise self.files.fault(name, "is missing")
        if expert is not None:
            shape = (max(self._expert_count, expert + 1), *shape)
        if stored.shape != shape:
            raise self.files.fault(name, f"has the shape {list(stored.shape)}, but the config implies {list(shape)}")
        self._unread.discard((name, expert))
        return self.files.read(name, expert, rows, columns)

    def _is_interleaved(self, module: str) -> bool:
        return self._architecture.interleaves_rotary_pairs and module.endswith(_ROTATED)

    def _restore_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """In each head, the file has the two rows of a rotary pair side by side. Ours are half a head apart."""
        size = self._head_size
        if len(rows) % size:
            raise damaged(self.files.label, f"its heads of {size} do not divide a tensor's {len(rows)} rows")
        order = torch.tensor([*range(0, size, 2), *range(1, size, 2)])
        return rows.index_select(0, (torch.arange(0, len(rows), size)[:, None] + order).flatten())
