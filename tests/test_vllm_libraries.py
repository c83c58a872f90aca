"""Calls as lm-eval, outlines, LangChain and LlamaIndex make them. benchmarks/vllm_libraries.py runs the real ones."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import LLM, SamplingParams, TokensPrompt
from octavo.errors import CheckpointError
from octavo.renderers.hf import resolve_chat_template
from octavo.sampling_params import StructuredOutputsParams
from octavo.tokenizers import get_tokenizer
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.hub import running_hub
from tests.support.tiny_models import edit_json, tiny_tokenizer

TEXT = "one two three four"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    unset = dict.fromkeys(["revision", "tokenizer", "tokenizer_revision", "max_num_seqs", "quantization"])
    with LLM(model=tiny_llama, tokenizer_mode="auto", max_model_len=64, max_lora_rank=16, **unset) as llm:
        yield llm


def test_a_harness_scores_a_text_as_transformers_does(llm, tiny_llama):
    tokenizer = get_tokenizer(tiny_llama, tokenizer_mode="auto", trust_remote_code=False, revision=None)
    ids = tokenizer([TEXT], return_attention_mask=False).input_ids[0]
    assert ids == AutoTokenizer.from_pretrained(tiny_llama).encode(TEXT)
    params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    (result,) = llm.generate([TokensPrompt(prompt_token_ids=ids)], sampling_params=[params], use_tqdm=False)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([ids])).logits[0].log_softmax(-1)
    for entries, token, row in zip(result.prompt_logprobs[1:], ids[1:], expected, strict=False):
        assert entries[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert max(entries, key=lambda each: entries[each].logprob) == row.argmax()


def test_a_harness_renders_the_prompt_that_chat_does(llm, tiny_llama):
    tokenizer = get_tokenizer(tiny_llama)
    template = resolve_chat_template(
        tokenizer, chat_template=None, tools=None, model_config=llm.llm_engine.model_config
    )
    prompt = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True, chat_template=template)
    assert prompt == llm.chat(HELLO, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    choices = [(None, None), (None, [{"type": "function"}]), ("tool_use", None), ("{{ 3 }}", None)]
    assert [resolve_chat_template(tokenizer, *choice)[3] for choice in choices] == ["1", "2", "2", "3"]


def test_a_tokenizer_alone_with_no_template_or_with_the_processor_s(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "alone", ignore=shutil.ignore_patterns("*.jinja", "*.safetensors"))
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert resolve_chat_template(get_tokenizer(folder), None, None) is None
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 4 }}"}))
    assert resolve_chat_template(get_tokenizer(folder), None, None) == "{{ 4 }}"


def test_a_tokenizer_from_the_hub_or_a_gguf_file_takes_options(tiny_llama, tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.repositories["a/llama"] = tiny_llama
        save_gguf(hub.folder / "m-Q8_0.gguf", tiny_model(), tokenizer=tiny_tokenizer())
        for name in ("a/llama", "a/b", "a/b:Q8_0"):
            plain, framed = (
                get_tokenizer(name, add_bos_token=adds, bos_token=tiny_tokenizer().eos_token) for adds in (False, True)
            )
            assert plain.encode(TEXT) == tiny_tokenizer().encode(TEXT, add_special_tokens=False)
            assert framed.encode(TEXT) == [framed.bos_token_id, *plain.encode(TEXT)]
            assert (plain.name_or_path, plain.truncation_side) == (name, "left")
        assert not [name for name in hub.downloads if name.endswith((".safetensors", ".gguf"))]
        with pytest.raises(CheckpointError, match="no such model"):
            get_tokenizer("a/absent")
    with pytest.raises(ValueError, match="tokenizer_mode='mistral'"):
        get_tokenizer(tiny_llama, tokenizer_mode="mistral")


def test_settings_are_copied_by_their_names_to_add_a_constraint(llm):
    given = SamplingParams(n=2, seed=3, stop="x", logit_bias={5: 1})
    values = {name: getattr(given, name) for name in given.__struct_fields__}
    assert SamplingParams(**values) == given and tuple(values) == SamplingParams.__struct_fields__
    params = SamplingParams(**{**values, "structured_outputs": StructuredOutputsParams(regex="[0-9]{3}")})
    (result,) = llm.chat(messages=HELLO, sampling_params=params, use_tqdm=False)
    assert [bool(re.fullmatch("[0-9]{3}", each.text)) for each in result.outputs] == [True, True]


def test_settings_are_filtered_by_the_class_s_annotations(llm):
    values = {"n": 1, "best_of": None, "max_tokens": 3, "top_k": -1, "temperature": 0, "stop": None, "logprobs": None}
    values |= {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "ignore_eos": True}
    assert values.keys() <= SamplingParams.__annotations__.keys()
    assert len(llm.generate([TEXT], SamplingParams(**values), use_tqdm=False)[0].outputs[0].token_ids) == 3
