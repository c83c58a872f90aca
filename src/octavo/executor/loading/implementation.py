"""Chooses between a family of our own and the Transformers fallback."""

from __future__ import annotations

from importlib.metadata import version

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError
from octavo.models.interface import ModelSpec
from octavo.models.own_code import DROP_TRUST, GENERATOR_CLASSES, own_classes
from octavo.models.registry import FAMILIES, describe_model, require_generator


def choose_implementation(arguments: EngineArgs, source: ModelSource) -> tuple[ModelSpec, bool]:
    """The model, and whether it needs eager ops."""
    model_type = source.config.get("model_type")
    if arguments.model_impl == "transformers":
        return _fall_back(arguments, source, "model_impl is transformers."), True
    if str(model_type) not in FAMILIES:
        reason = f"Octavo has no code of its own for the model type {model_type!r}."
        if arguments.model_impl == "vllm":
            raise CheckpointError(f"{reason} Pass --model-impl auto to try its Transformers module.")
        return _fall_back(arguments, source, reason), True
    if classes := own_classes(source.config, GENERATOR_CLASSES):
        reason = f"It has its own code in auto_map ({classes})."
        if not arguments.trust_remote_code:
            logger.warning("the model runs as a plain %s. %s That needs --trust-remote-code.", model_type, reason)
        elif arguments.model_impl == "vllm":
            raise CheckpointError(f"{reason} Pass --model-impl auto to run that. {DROP_TRUST}")
        else:
            return _fall_back(arguments, source, reason), True
    require_generator(source.config)
    try:
        spec = describe_model(source.config, arguments.max_model_len)
    except CheckpointError as refusal:
        if arguments.model_impl == "vllm":
            raise
        try:
            return _fall_back(arguments, source, f"Octavo's own code refuses it. {refusal}"), True
        except CheckpointError as second_refusal:
            raise CheckpointError(f"{refusal} {second_refusal}") from second_refusal
    return spec, False


def _fall_back(arguments: EngineArgs, source: ModelSource, reason: str) -> ModelSpec:
    # Imported here because Transformers is slow to load.
    import transformers

    if not transformers.is_torch_available():
        raise CheckpointError(
            f"The model needs its Transformers module: {reason} Transformers {transformers.__version__} runs no "
            f"model on PyTorch {version('torch')}. Upgrade PyTorch."
        )
    from octavo.models.fallback.model import describe_fallback

    spec = describe_fallback(source, arguments.trust_remote_code)
    require_generator(source.config)
    logger.warning("the model runs through its Transformers module, which is the slower path: %s", reason)
    return spec
