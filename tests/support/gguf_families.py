"""A tiny model of each newer family, with only the settings that a GGUF file can state."""

import copy
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModel, BertTokenizer, DynamicCache

from tests.support.gguf_models import tiny_model
from tests.support.tiny_models import FAMILY_SETTINGS, GEMMA4_EXPERTS, SIZES, VOCABULARY_SIZE, randomize

# Legacy blocks divide every width.
_WIDTHS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32, "hidden_size_per_layer_input": 32}
_DELTA_NET = {"linear_key_head_dim": 24, "linear_value_head_dim": 16, "head_dim": 32}
_GEMMA4_HEADS = {"head_dim": 16, "global_head_dim": 32}
_YARN = FAMILY_SETTINGS["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.7}
_MROPE = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
# A case's name -> its model type, and the changes to that family's usual settings.
DECODERS = {
    "qwen35": ("qwen3_5_text", _DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", _DELTA_NET),
    "qwen3next": ("qwen3_next", _DELTA_NET | {"mlp_only_layers": []}),
    "gemma4-small": ("gemma4_text", _GEMMA4_HEADS),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4_HEADS),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS | _GEMMA4_HEADS | {"use_double_wide_mlp": False}),
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "qwen3vl": ("qwen3_vl_text", {"head_dim": 16, "rope_parameters": _MROPE}),
    "qwen3vlmoe": (
        "qwen3_vl_moe_text",
        {"head_dim": 16, "rope_parameters": _MROPE, "num_experts": 5, "moe_intermediate_size": 64},
    ),
    "lfm2": ("lfm2", {"conv_bias": False, "block_auto_adjust_ff_dim": False}),
    "lfm2moe": ("lfm2_moe", {"conv_bias": False, "routed_scaling_factor": 1.0}),
    "lfm3": ("lfm3", {}),
    "granite": ("granite", {}),
    "granitemoe": ("granitemoe", {}),
    "mistral3": ("ministral3", {"rope_parameters": _YARN}),
    "glm4moe": ("glm4_moe", {}),
    "smollm3": ("smollm3", {}),
    "qwen2moe": ("qwen2_moe", {}),
}
ENCODERS = {
    "bert": ("bert", {}),
    "nomic-bert": ("nomic_bert", {"pad_token_id": 0}),
    "modern-bert": (
        "modernbert",
        {"num_hidden_layers": 4, "local_attention": 16, "cls_token_id": 0, "sep_token_id": 2},
    ),
}


class _TextPart(torch.nn.Module):
    """Transformers has no class for a Qwen3-VL that generates without its tower."""

    def __init__(self, config):
        super().__init__()
        self.config, self.model = config, AutoModel.from_config(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, token_ids):
        output = self.model(token_ids)
        output.logits = self.lm_head(output.last_hidden_state)
        return output


class _TokenByToken(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token_ids):
        cache = DynamicCache(config=self.model.config)
        rows = [self.model(token_id, cache=cache).logits for token_id in token_ids.split(1, dim=1)]
        return SimpleNamespace(logits=torch.cat(rows, dim=1))


def oracle(model):
    """Transformers' prefill of a delta net differs from its own decoding by up to 3e-4, and from float64 as much."""
    return _TokenByToken(model) if "linear_attention" in (getattr(model.config, "layer_types", None) or ()) else model


def family_model(case, **changes):
    model_type, own = (DECODERS | ENCODERS)[case]
    settings = {**FAMILY_SETTINGS.get(model_type, {}), **own}
    settings |= {name: width for name, width in _WIDTHS.items() if settings.get(name)} | changes
    if case in DECODERS and "vl" not in case:
        return tiny_model(model_type, **settings)
    settings = copy.deepcopy({**SIZES, "hidden_size": 96, "intermediate_size": 160, **settings})
    if case in DECODERS:
        return randomize(_TextPart(AutoConfig.for_model(model_type, **settings)))
    del settings["num_key_value_heads"]
    return randomize(AutoModel.from_config(AutoConfig.for_model(model_type, **settings))).eval()


def tiny_wordpiece():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces += [f"{start}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz" for start in ("", "##")]
    pieces += [f"[unused{index}]" for index in range(VOCABULARY_SIZE - len(pieces))]
    return BertTokenizer({piece: index for index, piece in enumerate(pieces)})
