"""A GGUF model, as the rest of Octavo sees it."""

from __future__ import annotations

from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.gguf.architectures import find_architecture
from octavo.checkpoints.gguf.checkpoint import GgufCheckpoint, refuse_unknown_tensors
from octavo.checkpoints.gguf.config import read_config, read_generation_config, read_layers
from octavo.checkpoints.gguf.draft_layer import find_draft_layer
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.naming import all_parts
from octavo.checkpoints.gguf.ollama import OTHER_PARTS, restate_keys
from octavo.checkpoints.gguf.pooling import is_embedding_decoder, read_encoder_pooling
from octavo.checkpoints.gguf.tensor_table import TensorTable
from octavo.checkpoints.gguf.tensor_types import FloatType
from octavo.checkpoints.gguf.tokens import Tokens
from octavo.checkpoints.gguf.vocabulary import read_tokenizer
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.source import choose_generation_config, fetch_other_tokenizer
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource


def find_gguf_model(arguments: EngineArgs, repository: Repository, file_name: str) -> FoundModel:
    files, metadata = GgufFiles.open(repository, all_parts(file_name))
    metadata = restate_keys(metadata)
    architecture, keys = find_architecture(metadata, files.tensors), Keys(metadata)
    layout = architecture.layout
    layers, draft_layers = read_layers(keys, architecture, files)
    draft_files = files.select(tuple(f"blk.{layer}." for layer in draft_layers[:1]))
    files.leave_out((*OTHER_PARTS, *architecture.unused, *(f"blk.{layer}." for layer in draft_layers)))
    files.fold_scales(lambda name: layout.original_name(layout.usual_name(name)) is None)
    files.check_types()
    tensors = TensorTable(files, layout)
    refuse_unknown_tensors(tensors)
    config = read_config(keys, architecture, tensors, len(layers))

    types = files.matrix_types()
    dtypes = [kind.dtype for kind in types if isinstance(kind, FloatType)]
    is_quantized = len(dtypes) < len(types)
    # A quantised file does not say what it was made from, and a GPU's float16 might not hold its activations.
    config["dtype"] = str(dtypes[0]).removeprefix("torch.") if dtypes and not is_quantized else "bfloat16"
    config["eos_token_id"] = Tokens(metadata).end_ids
    if not architecture.is_encoder and arguments.runner != "generate" and is_embedding_decoder(keys):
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
        return GgufCheckpoint(files.download(), layout, config)

    scheme = f"GGUF {' + '.join(kind.name for kind in types)}" if is_quantized else None
    pooling = read_encoder_pooling(keys) if architecture.is_encoder else None
    return FoundModel(
        source,
        scheme,
        frozenset({"gguf"}),
        open_checkpoint,
        lambda _: files.packed_bytes,
        pooling,
        draft_layer=find_draft_layer(draft_files, layout, config),
    )
