"""A model in the Hugging Face layout: config.json beside safetensors files."""

from __future__ import annotations

from functools import cache

import torch

from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.part import ALL, Part
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.schemes.groups import read_floats
from octavo.checkpoints.schemes.registry import find_scheme
from octavo.checkpoints.schemes.scheme import Scheme
from octavo.checkpoints.sentence_files import SentenceFiles
from octavo.checkpoints.source import read_json, read_source
from octavo.checkpoints.stacked_experts import StackedExpert, find_stacked_expert
from octavo.checkpoints.tensor_files import TensorFiles, measure_file, weight_file_names
from octavo.config.arguments import EngineArgs
from octavo.weights.forms import FLOAT_TYPES, FloatWeight, Weight

# Old checkpoints store tables that follow from the config.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
# The kernels scale activations as they run, so those from a calibration have no use.
_ACTIVATION_SUFFIXES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    "input_global_scale",
    *("q_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)
# Quantisers write these even where the model has none, and fill them with zeros.
_NEUTRAL_SUFFIXES = ("bias", "weight_zero_point")
# Below the attention module; {0} is k or v.
_CACHE_SCALE_NAMES = ("{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def find_safetensors_model(arguments: EngineArgs, repository: Repository) -> FoundModel:
    source = read_source(arguments, repository)
    scheme = find_scheme(source, repository)
    names = weight_file_names(source, repository)

    def open_checkpoint() -> Checkpoint:
        folder = repository.fetch(names)
        files = TensorFiles([folder / name for name in names])
        return SafetensorsCheckpoint(files, scheme, interleaves_gates=source.config.get("model_type") == "gpt_oss")

    # The headers may be on the Hub.
    @cache
    def measure_weights(left_out: tuple[str, ...]) -> int:
        return sum(measure_file(repository, name, left_out) for name in names)

    description, scheme_names = (None, frozenset[str]()) if scheme is None else (scheme.description, scheme.names)
    files, stored_config = SentenceFiles(repository), read_json(source.folder / "config.json")
    return FoundModel(source, description, scheme_names, open_checkpoint, measure_weights, files, stored_config)


class SafetensorsCheckpoint:
    def __init__(self, files: TensorFiles, scheme: Scheme | None = None, *, interleaves_gates: bool = False) -> None:
        """With `interleaves_gates`, the rows of a stacked expert's gate and up projections alternate."""
        self._interleaves_gates = interleaves_gates
        self._files = files
        self._scheme = scheme
        # The modules and the stacks of experts that the model has read.
        self._modules: set[str] = set()
        self._stacks: set[str] = set()
        self._ignored_prefixes: tuple[str, ...] = ()
        self.stored_bytes = files.stored_bytes

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._files or self._scheme_of(module) is not None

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
        self._modules.add(module)
        part = Part.of(outputs, inputs, rows, columns)
        if not self.has_matrix(module) and (expert := self._stacked(module)):
            self._stacks.add(expert.stack)
            return expert.matrix(self._scheme, part)
        if scheme := self._scheme_of(module):
            return scheme.read(self._files, module, part)
        if transposed:
            return FloatWeight(self.tensor(f"{module}.weight", inputs, outputs)[part.columns, part.rows].T.contiguous())
        return self._files.float_matrix(f"{module}.weight", part)

    def has_tensor(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files and name.endswith(".bias") and (expert := self._stacked(name.removesuffix(".bias"))):
            return expert.bias(*shape)
        return self._files.read(name, shape, FLOAT_TYPES)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        self._modules.update((attention, f"{attention}.attn"))
        return self._cache_scale(attention, "k"), self._cache_scale(attention, "v")

    def ignore(self, prefix: str) -> None:
        self._ignored_prefixes += (prefix,)

    def finish(self) -> None:
        left = [name for name in sorted(self._files.unread) if not self._is_needless(name)]
        if left:
            others = f", nor are {len(left) - 1} others" if len(left) > 1 else ""
            raise self._files.fault(left[0], f"is not part of the model that the config describes{others}")

    def _scheme_of(self, module: str) -> Scheme | None:
        return self._scheme if self._scheme and self._scheme.is_quantized(self._files, module) else None

    def _stacked(self, module: str) -> StackedExpert | None:
        return find_stacked_expert(self._files, module, interleaves_gates=self._interleaves_gates)

    def _cache_scale(self, attention: str, part: str) -> float:
        names = [f"{attention}.{name.format(part)}" for name in _CACHE_SCALE_NAMES]
        found = [read_floats(self._files, name, None).flatten().tolist() for name in names if name in self._files]
        # Of scales for each head, the largest clips none. One that was never calibrated is 0 or -1.
        scale = max(found[0], default=0.0) if found else 0.0
        return scale if scale > 0 else 1.0

    def _is_needless(self, name: str) -> bool:
        if name.endswith(_DERIVED_SUFFIXES) or name.startswith(self._ignored_prefixes):
            return True
        module, _, suffix = name.rpartition(".")
        if self._scheme is None:
            return False
        if module not in self._modules:
            return any(name.removesuffix(f"_{ending}") in self._stacks for ending in _ACTIVATION_SUFFIXES)
        if suffix in _NEUTRAL_SUFFIXES:
            return not self._files.read(name).float().any()
        return suffix in _ACTIVATION_SUFFIXES
