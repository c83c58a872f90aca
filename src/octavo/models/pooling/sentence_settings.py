"""What sentence-transformers' files say of a model's texts: their prompt, their case and their length."""

from __future__ import annotations

from typing import Any, get_args

from octavo.checkpoints.sentence_files import SentenceFiles
from octavo.config.pooling import Similarity, TextSettings
from octavo.errors import CheckpointError
from octavo.models.config_reader import ConfigReader

MODEL_FILE = "config_sentence_transformers.json"
# Early versions named the file of the Transformer module after the family.
_MODULE_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")]
_TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
_ARGUMENTS = (*_TOKENIZER_ARGUMENTS, "model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")
# They leave the maths as it is.
_KNOWN_ARGUMENTS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side", "use_fast"}


class FileReader(ConfigReader):
    def __init__(self, files: SentenceFiles | None, name: str) -> None:
        super().__init__(files.settings(name) if files else {})
        self._name = name

    def fault(self, key: str, expected: str) -> CheckpointError:
        found = repr(self.values[key]) if key in self else "missing"
        return CheckpointError(f"In the model's {self._name}, {key} must be {expected}, but is {found}.")


def model_settings(files: SentenceFiles | None) -> FileReader:
    """The library reads them only beside a list of modules."""
    return FileReader(files if files and files.modules else None, MODEL_FILE)


def read_text_settings(files: SentenceFiles | None, task: str, output: str) -> TextSettings:
    """`task` and `output` are the library's names for the class that runs, and for what is taken from it."""
    module, model = _module_settings(files), model_settings(files)
    module.choice("transformer_task", task, {task: None})
    modalities, plain = module.section("modality_config").values, {"method": "forward", "method_output_name": output}
    if modalities and ("message" in modalities or modalities.get("text") != plain):
        raise module.fault("modality_config", f'for plain text, with no "message" and with {plain}')
    if "tokenizer_name_or_path" in module:
        raise module.fault("tokenizer_name_or_path", "left out, with that tokenizer given as --tokenizer")
    for key in _ARGUMENTS:
        known = _KNOWN_ARGUMENTS | ({"model_max_length"} if key in _TOKENIZER_ARGUMENTS else set())
        if others := module.section(key).values.keys() - known:
            raise module.fault(key, f"without {', '.join(sorted(others))}, which Octavo does not apply")
    # Other names are those of the library's other kinds of model, and it takes the cosine for them here.
    named: Any = model.values.get("similarity_fn_name")
    similarity: Similarity = named if named in get_args(Similarity) else "cosine"
    return TextSettings(_read_prompt(model), lowers_case=module.flag("do_lower_case", False), similarity=similarity)


def read_length(files: SentenceFiles | None) -> int | None:
    module, tokenizer = _module_settings(files), FileReader(files, "tokenizer_config.json")
    for arguments in map(module.section, _TOKENIZER_ARGUMENTS):
        if "model_max_length" in arguments:
            return arguments.size("model_max_length")
    if "max_seq_length" in module:
        return module.size("max_seq_length")
    # Newer versions of the library keep it with the tokenizer.
    return tokenizer.size("model_max_length") if files and files.modules and "model_max_length" in tokenizer else None


def _module_settings(files: SentenceFiles | None) -> FileReader:
    readers = [FileReader(files, name) for name in _MODULE_FILES]
    return next((reader for reader in readers if reader.values), readers[0])


def _read_prompt(model: FileReader) -> str:
    if "default_prompt_name" not in model:
        return ""
    # The library knows these two in every embedder.
    prompts = {"query": "", "document": "", **model.section("prompts").values}
    prompt = model.choice("default_prompt_name", None, prompts) or ""
    if not isinstance(prompt, str):
        raise model.fault("prompts", "an object of strings")
    return prompt
