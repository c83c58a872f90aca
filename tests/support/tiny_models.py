"""Tiny seeded checkpoints, written by Transformers."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
            else:
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") or "gemma" in model.config.model_type else 1))
    return model


def save_tiny_model(folder, model_type="llama", *, dtype=torch.float32, seed=0, shard_size="1GB", **settings):
    """Returns the folder as a string."""
    config = AutoConfig.for_model(model_type, **{**SIZES, **settings})
    model = randomize(AutoModelForCausalLM.from_config(config), seed).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def edit_json(path, remove=(), **values):
    content = json.loads(Path(path).read_text())
    for key in remove:
        del content[key]
    Path(path).write_text(json.dumps({**content, **values}))
