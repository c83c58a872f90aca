"""Converts a tiny tower of each family with llama.cpp's converter, and compares Octavo's results with Transformers'.

python -m benchmarks.mmproj_conversions LLAMA_CPP_SOURCE [KIND ...]

It also checks that the mmproj files which the tests write have the converter's keys and tensors. The text models come
from the tests' writer, which `benchmarks.gguf_conversions` checks.
"""

from __future__ import annotations

import importlib
import json
import logging
import sys
import tempfile
from pathlib import Path

# The converter needs the `gguf` package of its own source.
SOURCE = Path(sys.argv[1] if sys.argv[1:] else sys.exit(__doc__)).expanduser()
usual_path, sys.path = sys.path, [str(SOURCE / "gguf-py"), str(SOURCE), *sys.path]
conversion = importlib.import_module("conversion")
sys.path = usual_path

import gguf  # noqa: E402
import numpy as np  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from tests.support.mmproj_files import error_against, save_mmproj, save_text_gguf  # noqa: E402
from tests.support.vision_models import OPTIONAL_KINDS, save_tiny_vision_model  # noqa: E402

# The converter stores Gemma 3's projection in float16 whatever the type.
TOLERANCES = {"ALL_F32": 0.003, "MOSTLY_F16": 0.01, "MOSTLY_Q8_0": 0.4}


def convert(folder: Path, path: Path, file_type: str) -> None:
    """From a checkpoint in the layout of the published ones."""
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    if config["model_type"] == "gemma3":
        tensors = {
            name if "vision_model" in name else name.replace("vision_tower.", "vision_tower.vision_model."): values
            for name, values in tensors.items()
        }
    if config["model_type"] == "gemma4_unified":
        config["audio_config"] = {"audio_embed_dim": 8}
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.glob("*processor_config.json"):
            Path(copy, file.name).write_text(file.read_text())
        Path(copy, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(copy, "model.safetensors"), {"format": "pt"})
        kind = conversion.get_model_class(config["architectures"][0], mmproj=True)
        kind(Path(copy), gguf.LlamaFileType[file_type], path, eager=True).write()


def differences(ours: Path, theirs: Path) -> list[str]:
    contents = []
    for reader in map(gguf.GGUFReader, (ours, theirs)):
        keys = {name: own.contents() for name, own in reader.fields.items() if name.startswith("clip.vision.")}
        contents.append(keys | {tensor.name: tensor.data for tensor in reader.tensors})
    first, second = contents
    return sorted(
        name
        for name in first | second
        if name not in first
        or name not in second
        or not np.array_equal(np.asarray(first[name]).astype(np.asarray(second[name]).dtype), second[name])
    )


def check(kind: str, root: Path) -> bool:
    folder, projector = root / "checkpoint", root / "mmproj-tiny.gguf"
    # Q8_0 needs rows of whole blocks.
    widths = ("mm_embed_dim", "output_proj_dims") if kind == "gemma4_unified" else ("hidden_size",)
    save_tiny_vision_model(folder, kind, vision_config=dict.fromkeys(widths, 64))
    model, errors = save_text_gguf(folder, root / "tiny.gguf"), {}
    for file_type in reversed(TOLERANCES):
        convert(folder, projector, file_type)
        errors[file_type] = error_against(folder, model, kind)
    different = differences(Path(save_mmproj(folder, root / "ours")), projector)
    figures = ", ".join(f"{name.partition('_')[2]} {error:.1e}" for name, error in errors.items())
    print(
        f"{kind:16}{figures}; the tests' file {f'differs in {different}' if different else 'is the same'}", flush=True
    )
    return all(errors[name] < TOLERANCES[name] for name in errors) and not different


def main() -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results = []
    for kind in sys.argv[2:] or OPTIONAL_KINDS:
        with tempfile.TemporaryDirectory() as root:
            results.append(check(kind, Path(root)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
