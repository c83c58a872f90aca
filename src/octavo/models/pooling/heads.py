"""Works out a model's pooler from its config, its sentence-transformers files and the user's overrides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.sentence_files import SentenceFiles, SentenceModule
from octavo.config.pooling import PoolerOverrides, PoolingMode
from octavo.errors import CheckpointError, ConfigurationError
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.pooling.encoder import TextEncoderSpec
from octavo.models.pooling.pooler import ACTIVATIONS, Dense, PoolerSpec, Transform, normalize
from octavo.models.pooling.sentence_settings import (
    MODEL_FILE,
    FileReader,
    model_settings,
    read_length,
    read_text_settings,
)
from octavo.weights.forms import FloatWeight, Weight

# In the order in which their results are joined.
_MODE_FLAGS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_CLASSIFIERS = ("classifier.", "score.")


def describe_embedder(
    body: TextEncoderSpec | DecoderSpec, files: SentenceFiles | None, overrides: PoolerOverrides
) -> PoolerSpec:
    """With no files, the defaults are vLLM's."""
    modes: tuple[PoolingMode, ...] = ("cls",) if isinstance(body, TextEncoderSpec) else ("lasttoken",)
    steps: list[Dense | Transform] = [normalize]
    modules, texts = _later_modules(files), read_text_settings(files, "feature-extraction", "last_hidden_state")
    if files and modules:
        if modules[0].kind != "Pooling":
            raise _unsupported(modules[0])
        files.require(modules[0].config_file)
        pooling = FileReader(files, modules[0].config_file)
        modes = (overrides.mode,) if overrides.mode else _read_modes(pooling)
        texts = replace(texts, includes_prompt=pooling.flag("include_prompt", True))
        steps = _read_steps(files, modules[1:], len(modes) * body.hidden_size)
    wishes = {overrides.normalizes, overrides.activates} - {None}
    if len(wishes) > 1:
        raise ConfigurationError("For an embedder, normalize and use_activation mean the same, but differ. Give one.")
    if wishes and steps[-1:] == [normalize]:
        steps.pop()
    if "truncate_dim" in (settings := model_settings(files)):
        width = settings.size("truncate_dim")
        steps.append(lambda vectors: vectors[:, :width])
    if True in wishes:
        steps.append(normalize)
    modes = (overrides.mode,) if overrides.mode else modes
    return PoolerSpec(modes, tuple(steps), length=read_length(files), ignored=_CLASSIFIERS, texts=texts)


def describe_cross_encoder(
    body: TextEncoderSpec | DecoderSpec, config: ConfigReader, files: SentenceFiles | None, overrides: PoolerOverrides
) -> PoolerSpec:
    if modules := _later_modules(files):
        raise _unsupported(modules[0])
    label_count = config.size("num_labels", len(config.section("id2label").values) or 2)
    if label_count != 1:
        raise CheckpointError(
            f"The model sorts texts into {label_count} classes, which Octavo does not do. "
            "Give a cross-encoder, which has one label."
        )
    if overrides.normalizes:
        raise ConfigurationError("A cross-encoder gives one score, so drop normalize from pooler_config.")
    width, texts = body.hidden_size, read_text_settings(files, "sequence-classification", "logits")
    steps: list[Dense | Transform]
    mode: PoolingMode
    if isinstance(body, TextEncoderSpec):
        mode, steps = body.classifier.mode, _classifier_steps(body)
    else:
        mode, steps = "lasttoken", [_stored("score", 1, width, bias=False)]
        texts = replace(texts, padding_id=config.values.get("pad_token_id"))
    if overrides.activates is not False:
        steps.append(_read_score_activation(config, files))
    return PoolerSpec(
        (overrides.mode or mode,), tuple(steps), is_cross_encoder=True, length=read_length(files), texts=texts
    )


def _classifier_steps(body: TextEncoderSpec) -> list[Dense | Transform]:
    head, width = body.classifier, body.hidden_size
    dense, output = _stored(head.dense, width, width, bias=head.dense_bias), _stored(head.output, 1, width, bias=True)
    if head.activation is None:
        return [dense, np.tanh, output]
    read_norm = None if head.norm is None else partial(body.read_norm, module=head.norm)
    return [replace(dense, activation=head.activation, read_norm=read_norm), output]


def _later_modules(files: SentenceFiles | None) -> Sequence[SentenceModule]:
    """Those after the model itself. Dropout does nothing outside training."""
    modules = [module for module in files.modules if module.kind != "Dropout"] if files else []
    if modules and (modules[0].kind != "Transformer" or modules[0].folder not in ("", ".")):
        raise _unsupported(modules[0])
    return modules[1:]


def _unsupported(module: SentenceModule) -> CheckpointError:
    return CheckpointError(
        f"Octavo cannot run the module {module.kind!r} at {module.folder!r} in modules.json. It runs a Transformer "
        "in the model's own folder, then Pooling, then any of Dense and Normalize."
    )


def _read_modes(config: ConfigReader) -> tuple[PoolingMode, ...]:
    if "pooling_mode" not in config:
        modes = tuple(mode for mode, flag in _MODE_FLAGS.items() if config.flag(flag, False)) or ("mean",)
    else:
        named = config.values["pooling_mode"]
        modes = tuple(named) if isinstance(named, list) else (named,)
    if not modes or any(mode not in tuple(_MODE_FLAGS) for mode in modes):
        raise config.fault("pooling_mode", f"some of {', '.join(_MODE_FLAGS)}")
    return modes


def _read_steps(files: SentenceFiles, modules: Sequence[SentenceModule], width: int) -> list[Dense | Transform]:
    steps: list[Dense | Transform] = []
    for module in modules:
        if module.kind not in ("Normalize", "Dense"):
            raise _unsupported(module)
        config = FileReader(files, module.config_file)
        for key in ("module_input_name", "module_output_name"):
            config.choice(key, "sentence_embedding", {"sentence_embedding": None})
        if module.kind == "Normalize":
            steps.append(normalize)
            continue
        files.require(module.config_file)
        files.require(module.weight_file)
        if config.size("in_features") != width:
            raise config.fault("in_features", f"{width}, the width of what comes before")
        if config.flag("use_residual", False):
            raise config.fault("use_residual", "false")
        outputs = config.size("out_features")
        dense = _apart(files, module, outputs, width, bias=config.flag("bias", True))
        steps += [dense, _read_activation(config, "activation_function", "Tanh")]
        width = outputs
    return steps


def _read_score_activation(config: ConfigReader, files: SentenceFiles | None) -> Transform:
    """Each version of the library has kept it in another place. The newest wins."""
    for reader in (FileReader(files, MODEL_FILE), config.section("sentence_transformers")):
        if "activation_fn" in reader:
            return _read_activation(reader, "activation_fn", "Sigmoid")
    return _read_activation(config, "sbert_ce_default_activation_function", "Sigmoid")


def _read_activation(config: ConfigReader, key: str, default: str) -> Transform:
    path: Any = config.values[key] if key in config else f"torch.nn.{default}"
    name = path.rpartition(".")[2] if isinstance(path, str) and path.startswith("torch.nn.") else None
    if name not in ACTIVATIONS:
        raise config.fault(key, f"one of torch.nn's {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _stored(module: str, outputs: int, inputs: int, *, bias: bool) -> Dense:
    def read(checkpoint: Checkpoint) -> tuple[Weight, torch.Tensor | None]:
        weight = checkpoint.matrix(module, outputs, inputs)
        return weight, checkpoint.tensor(f"{module}.bias", outputs) if bias else None

    return Dense(read)


def _apart(files: SentenceFiles, module: SentenceModule, outputs: int, inputs: int, *, bias: bool) -> Dense:
    def read(checkpoint: Checkpoint) -> tuple[Weight, torch.Tensor | None]:
        weight, biases = files.read_dense(module, outputs, inputs, bias)
        return FloatWeight(weight), biases

    return Dense(read)
