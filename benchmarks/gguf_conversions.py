"""Converts a tiny model of each family with llama.cpp's converter, and compares Octavo's results with Transformers'.

python -m benchmarks.gguf_conversions LLAMA_CPP_SOURCE [CASE ...]

It also checks that the files which the tests write have the converter's keys and tensors, and tokenises the
samples that come with llama.cpp's real vocabularies (the case `vocabularies`).
"""

# ruff: noqa: E402
from __future__ import annotations

import importlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

# The converter needs the `gguf` package of its own source.
SOURCE = Path(sys.argv[1] if sys.argv[1:] else sys.exit(__doc__)).expanduser()
usual_path, sys.path = sys.path, [str(SOURCE / "gguf-py"), str(SOURCE), *sys.path]
conversion = importlib.import_module("conversion")
sys.path = usual_path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo import LLM
from octavo.checkpoints.folder import Folder
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.vocabulary import read_tokenizer
from octavo.text.tokenizer import Tokenizer
from tests.support.draft_heads import Head
from tests.support.gguf_families import DECODERS, ENCODERS, family_model, oracle, tiny_wordpiece
from tests.support.gguf_models import save_gguf
from tests.support.logits import octavo_logprobs, random_token_ids, transformers_logprobs
from tests.support.tiny_models import VOCABULARY_SIZE, edit_json, tiny_tokenizer

TOLERANCE = 1e-4
# The converter knows a pre-tokenizer by a hash of a real vocabulary's output.
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
# The converter can join the gate and up rows of these.
FUSED_EXPERTS = ("qwen35moe", "qwen3next")
DRAFTING_CASES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe")
GLM_TOKENS = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}
# The converter reads only the config of the published checkpoints.
NOMIC_KEYS = {
    **dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False),
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "n_positions": 8192,
    "activation_function": "swiglu",
}
# They say nothing about the text model's results.
OTHER_KEYS = ("n_deepstack_layers", "classifier.", "pooling_type")
VOCABULARIES = ("gemma-4", "qwen35", "qwen2", "bert-bge", "llama-bpe", "llama-spm", "gpt-2", "refact")
SEPARATOR = "\n__ggml_vocab_test__\n"
TEXT = "the quick brown fox jumps over a lazy dog"


def save_tokenizer(case: str, folder: Path) -> Any:
    tokenizer = tiny_wordpiece() if case in ("bert", "nomic-bert") else tiny_tokenizer()
    if case == "qwen35moe":
        # Transformers makes it Qwen's own class, which would add tokens for these.
        tokenizer.unk_token = tokenizer.pad_token = tokenizer.eos_token
    if case == "glm4moe":
        tokenizer.add_special_tokens({"extra_special_tokens": GLM_TOKENS})
    if case.startswith("gemma4"):
        tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a", "▁a"]
        tokens += [f"<0x{byte:02X}>" for byte in range(256)]
        tokens += [f"<unused{index}>" for index in range(VOCABULARY_SIZE - len(tokens))]
        tokenizer = transformers.GemmaTokenizer({token: index for index, token in enumerate(tokens)}, [("▁", "a")])
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_checkpoint(case: str, model: Any, folder: Path) -> None:
    """In the layout of the family's published checkpoints."""
    if case.startswith("qwen3vl"):
        model_type = model.config.model_type.removesuffix("_text")
        config = transformers.AutoConfig.for_model(model_type, text_config=model.config.to_dict(), vision_config=TOWER)
        whole = transformers.AutoModelForImageTextToText.from_config(config)
        whole.model.language_model, whole.lm_head = model.model, torch.nn.Linear(1, 1, bias=False)
        whole.lm_head.weight = model.lm_head.weight
        model = whole
    model.save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), folder / "config.json"
    if case == "qwen3vlmoe" and tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape[1] == 96:
        tensors |= {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    if case == "gemma4-unified":
        edit_json(config, architectures=["Gemma4UnifiedForConditionalGeneration"])
    if case == "nomic-bert":
        edit_json(config, **NOMIC_KEYS)
    if case in ENCODERS:
        (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "pooling"}]))
        (folder / "pooling").mkdir()
        (folder / "pooling" / "config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_family(case: str, folder: Path, **changes: Any) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    model = family_model(case, vocab_size=VOCABULARY_SIZE + len(GLM_TOKENS) * (case == "glm4moe"), **changes)
    save_checkpoint(case, model, folder)
    if case == "glm4moe":
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return model, save_tokenizer(case, folder)


def convert(folder: Path, path: Path, has_draft_layer: bool = False, **options: bool) -> Path:
    kind = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    kind.no_mtp = not has_draft_layer
    kind(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **options).write()
    return path


def differences(ours: Path, theirs: Path) -> list[str]:
    """The names of the keys and tensors in which two files differ."""
    contents = []
    for reader in map(gguf.GGUFReader, (ours, theirs)):
        prefix = f"{reader.fields['general.architecture'].contents()}."
        keys = {name: field.contents() for name, field in reader.fields.items() if name.startswith(prefix)}
        keys = {name: value for name, value in keys.items() if not name.removeprefix(prefix).startswith(OTHER_KEYS)}
        contents.append(keys | {tensor.name: tensor.data for tensor in reader.tensors})
    first, second = contents
    return sorted(name for name in first | second if not np.array_equal(first.get(name), second.get(name)))


def decoder_error(model: Any, path: Path) -> float:
    token_ids = random_token_ids(80)
    expected, options = transformers_logprobs(oracle(model), token_ids), {"kv_cache_dtype": "float32", "chunk_size": 50}
    results = [octavo_logprobs(path, token_ids, backend=backend, **options) for backend in ("reference", "cpu")]
    return max(float((result - expected).abs().max()) for result in results)


def encoder_error(model: Any, tokenizer: Any, path: Path) -> float:
    token_ids = tokenizer.encode(TEXT)
    if not isinstance(tokenizer, transformers.BertTokenizer):
        token_ids = [tokenizer.bos_token_id, *token_ids, tokenizer.eos_token_id]
    expected = model(torch.tensor([token_ids])).last_hidden_state[0].mean(0).detach()
    with LLM(str(path)) as llm:
        [result] = llm.embed(TEXT, use_tqdm=False)
    return float((torch.tensor(result.outputs.embedding) - expected / expected.norm()).abs().max())


def check_family(case: str, root: Path) -> bool:
    folder = root / "checkpoint"
    model, tokenizer = save_family(case, folder)
    paths = {
        "plain": convert(folder, root / "plain.gguf"),
        "fused": convert(folder, root / "fused.gguf", fuse_qkv=True, fuse_gate_up_exps=case in FUSED_EXPERTS),
    }
    if case in DRAFTING_CASES:
        Head(model.config).add_to(folder)
        paths["with MTP"] = convert(folder, root / "mtp.gguf", has_draft_layer=True)
    errors = {
        name: decoder_error(model, path) if case in DECODERS else encoder_error(model, tokenizer, path)
        for name, path in paths.items()
    }
    save_gguf(root / "ours.gguf", model, "F32")
    different = differences(root / "ours.gguf", paths["plain"])
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"{case:16}{figures}; the tests' file {f'differs in {different}' if different else 'is the same'}")
    return max(errors.values()) < TOLERANCE and not different


def check_vocabulary(name: str) -> bool:
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    metadata = GgufFiles.open(Folder(path.parent), [path.name])[1]
    # These files are older than the key, and llama.cpp takes it to be false.
    metadata.values.setdefault("tokenizer.ggml.normalizer.nfc", False)
    tokenizer = Tokenizer.load(read_tokenizer(metadata))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    same = sum(tokenizer.encode(text, False) == token_ids for text, token_ids in zip(texts, expected, strict=True))
    print(f"{name:16}{same} of {len(texts)} samples have llama.cpp's tokens")
    return same == len(texts)


def main() -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results = []
    for case in sys.argv[2:] or [*DECODERS, *ENCODERS, "vocabularies"]:
        with tempfile.TemporaryDirectory() as root:
            results += (
                map(check_vocabulary, VOCABULARIES) if case == "vocabularies" else [check_family(case, Path(root))]
            )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
