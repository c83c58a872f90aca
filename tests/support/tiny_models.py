"""Tiny seeded checkpoints, written by Transformers."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.checkpoint_files import edit_tensors
from tests.support.text import english_text

VOCABULARY_SIZE = 509
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# No size is a multiple of a panel or a vector.
SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
FULL, SLIDING = "full_attention", "sliding_attention"
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 41}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 23, **_EXPERTS}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 33, "final_logit_softcapping": 6.0}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_bias": True}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2, "logits_scaling": 1.3}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
# By model type: the settings beside SIZES under which a tiny model has the parts that are special to its family.
FAMILY_SETTINGS = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED_EXPERT,
    "qwen3_next": _QWEN3_5 | _SHARED_EXPERT | {"mlp_only_layers": [1]},
    # A small model: per-layer embeddings, and two layers that read the caches of earlier ones.
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY_SIZE},
    # A dense one, whose full layers take their keys for values.
    "gemma4_unified_text": _GEMMA4
    | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {"head_dim": 16, "sliding_window": 33, "num_local_experts": 6, "num_experts_per_tok": 3}
    | {"swiglu_limit": 1.5, "rope_parameters": {**_YARN, "truncate": False}},
    "lfm2": _LFM2 | {"block_multiple_of": 7},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": {"num_hidden_layers": 3, "layer_types": [SLIDING, "conv", FULL], "head_dim": 16, "sliding_window": 33},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 4},
    "granitemoehybrid": _GRANITE
    | {"layer_types": [FULL] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4}
    | {"num_local_experts": 0, "shared_intermediate_size": 53},
    "ministral3": {"head_dim": 16, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.2}},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 41, "use_qk_norm": True}
    | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "attention_bias": True, "head_dim": 16},
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen2_moe": _SHARED_EXPERT,
}
# To change `gemma4_text` into the expert model.
GEMMA4_EXPERTS = FAMILY_SETTINGS["gemma4_unified_text"] | {
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 41,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 64}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
# By the model type of a checkpoint as it is published: that of its decoder, and the configs of its other parts.
WHOLE_MODELS = {
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_TOWER}),
    "gemma4": ("gemma4_text", {"vision_config": _GEMMA4_TOWER, "audio_config": _AUDIO}),
    "gemma4_unified": ("gemma4_unified_text", {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}}),
    "mistral3": ("ministral3", {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16}}),
}
# The norms of these are stored less one.
_ZERO_CENTERED = re.compile(r"gemma(?!4)|qwen3_5|qwen3_next")


def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([english_text()], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def randomize(model, seed=0):
    """Weights large enough that attention is sharp and logits vary; biases and norms that matter."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
            elif name.endswith("A_log"):
                # Some heads forget within a token, and some within a hundred.
                parameter.copy_(noise * 1.5 - 2.5)
            else:
                is_centered = _ZERO_CENTERED.search(model.config.model_type) and "linear_attn.norm" not in name
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") or is_centered else 1))
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias", "e_score_correction_bias")):
                buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.15 + name.endswith("scalar"))
    return model


def save_tiny_model(folder, model_type="llama", *, dtype=torch.float32, seed=0, shard_size="1GB", **settings):
    """Returns the folder as a string."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy({**SIZES, **settings}))
    model = randomize(AutoModelForCausalLM.from_config(config), seed).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_family(folder, model_type, **changes):
    """A model type of FAMILY_SETTINGS."""
    return save_tiny_model(folder, model_type, **{**FAMILY_SETTINGS[model_type], **changes})


def save_whole_model(folder, model_type, **saving):
    """A model type of WHOLE_MODELS. Returns Transformers' model."""
    text_type, parts = copy.deepcopy(WHOLE_MODELS[model_type])
    text = copy.deepcopy({**SIZES, **FAMILY_SETTINGS[text_type], "model_type": text_type, "pad_token_id": 1})
    config = AutoConfig.for_model(model_type, text_config=text, **parts)
    implementations = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = randomize(AutoModelForImageTextToText.from_config(config, **implementations))
    model.save_pretrained(folder, **saving)
    tiny_tokenizer().save_pretrained(folder)
    return model


def cycle_value_heads(folder):
    """Puts the value heads of a tiny `qwen3_5_text` into the order that they have in a GGUF file."""
    changes, shape = {}, (_QWEN3_5["linear_num_key_heads"], -1)
    heads = torch.arange(_QWEN3_5["linear_num_value_heads"]).view(shape).T.flatten()
    size = _QWEN3_5["linear_value_head_dim"]
    values = (heads[:, None] * size + torch.arange(size)).flatten()
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        if re.search(r"in_proj_[ab]|A_log|dt_bias", name):
            changes[name] = tensor[heads]
        elif re.search(r"in_proj_(qkv|z)|conv1d", name):
            changes[name] = torch.cat([tensor[: -len(values)], tensor[-len(values) :][values]])
        elif "out_proj" in name:
            changes[name] = tensor[:, values].contiguous()
    edit_tensors(folder, changes)
    edit_json(Path(folder, "config.json"), linear_cycles_key_heads=True)


def edit_json(path, remove=(), **values):
    content = json.loads(Path(path).read_text())
    for key in remove:
        del content[key]
    Path(path).write_text(json.dumps({**content, **values}))
