"""Adapters that PEFT makes, and PEFT's own results with them."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from octavo import SamplingParams
from tests.support.logits import transformers_logprobs

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]
SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def load_base(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def save_adapter(folder, base, seed=0, *, safe=True, copies=False, **settings):
    """`base` is a folder, or a model that this changes. Returns the adapter's folder as a string."""
    base = base if isinstance(base, torch.nn.Module) else load_base(base)
    model = get_peft_model(base, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings}))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                # A look-up reads one input, and not a sum over all of them.
                inputs = 1 if "lora_embedding_A" in name else parameter.shape[-1]
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.4 / inputs**0.5)
    model.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=copies)
    return str(folder)


def save_vocabulary_adapter(folder, base, seed=0, **settings):
    """PEFT decides whether to save copies of the base's embeddings and head."""
    return save_adapter(folder, base, seed, copies="auto", **{"target_modules": VOCABULARY, **settings})


def peft_model(base, adapter):
    base = base if isinstance(base, torch.nn.Module) else load_base(base)
    return base if adapter is None else PeftModel.from_pretrained(base, adapter)


def assert_matches(output, model, tolerance=1e-4):
    """`output` is greedy. Checks its tokens, and each logprob that it has."""
    (completion,), prompt = output.outputs, output.prompt_token_ids
    token_ids = [*prompt, *completion.token_ids]
    expected = transformers_logprobs(model, token_ids)[:-1]
    assert completion.token_ids == expected[len(prompt) - 1 :].argmax(1).tolist()
    entries = [*(output.prompt_logprobs or [None])[1:], *completion.logprobs]
    scored = token_ids[-len(entries) :]
    actual = [entry[token_id].logprob for entry, token_id in zip(entries, scored, strict=True)]
    assert actual == pytest.approx(expected[-len(entries) :][range(len(scored)), scored].tolist(), abs=tolerance)
