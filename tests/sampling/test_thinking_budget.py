"""A spent budget forces the model's own end of reasoning, and changes nothing before that."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.tool_calls import END, TOOLS, read, vocabularies
from octavo import LLM, SamplingParams
from octavo.engine.thinking import find_thinking_budget
from octavo.errors import InvalidRequestError
from octavo.sampling.rules import TokenRules
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.tokenizer import Tokenizer
from tests.support.same_answer import answers, drafts_of_random_lengths
from tests.text.parsers.test_model_formats import LOOK, TO_LOOK, model

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def start(form, kind, budget, prompt="", choice="auto", answer=None):
    words, template = vocabularies()[kind], model(form, kind).template
    plan = model(form, kind).choice.plan(prompt, TOOLS, choice, answer=answer)
    constraint = plan.structured_outputs or answer
    params = SamplingParams(thinking_token_budget=budget, structured_outputs=constraint)
    grammar = constraint and words.compiler.compile(constraint, plan.reasoning)
    rules = TokenRules.build(params, [], grammar, words.tokenizer.backend.get_vocab_size())
    thinking = find_thinking_budget(params, plan.reasoning, words.tokenizer.encode(prompt), words.tokenizer, template)
    return plan, SequenceSampler(params, replace(rules, thinking=thinking), [], 0, [words.end_id])


def allowed(sample_request):
    bits = sample_request.allowed_bits
    return None if bits is None else np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()


def write(form, kind, budget, thought, rest, **options):
    """A model that writes `thought` until a token is refused, and then `rest` as soon as it has a choice again."""
    tokenizer, (plan, sampler) = vocabularies()[kind].tokenizer, start(form, kind, budget, **options)
    wanted, afterwards = tokenizer.encode(thought + END), tokenizer.encode(rest + END)
    while wanted:
        choices = allowed(sampler.next_sample_request(0))
        if choices is None or wanted[0] in choices:
            sampler.accept(wanted.pop(0))
        elif wanted is not afterwards and len(choices) > 1:
            wanted = afterwards
        else:
            (forced,), wanted = choices, afterwards
            sampler.accept(forced)
    text = tokenizer.decode(sampler.output_token_ids[:-1])
    return text, read(plan, [text])


@pytest.mark.parametrize("kind", ["text", "tokens"])
@pytest.mark.parametrize("answer", [None, StructuredOutputsParams(choice=["Yes"])], ids=["free", "constrained"])
@pytest.mark.parametrize(
    ("form", "prompt", "opening", "rest", "ending"),
    [
        ("qwen3_coder", "<think>\n", "", "Yes", "</think>Yes"),
        ("qwen3_coder", "", "\n<think>", "Yes", "</think>Yes"),
        ("gemma4", "", "<|channel>thought", "Yes", "<channel|>Yes"),
        ("openai", "", ANALYSIS, "final<|message|>Yes", f"{NEXT}{FINAL}Yes"),
    ],
)
def test_the_end_is_forced_after_the_budget(form, prompt, opening, rest, ending, answer, kind):
    found = write(form, kind, 3, f"{opening}1234567", rest, prompt=prompt, answer=answer)
    assert found == (f"{opening}123{ending}", ("123", "Yes", []))


@pytest.mark.parametrize(
    ("budget", "reply", "expected"),
    [
        (0, "<think>12", "<think></think>Yes"),
        (2, "<think>12</think>345", None),
        (1, "An answer with <think>123 in it.", None),
        (1, "<think></think><think>123", None),
        (2, "<think>1日本", "<think>1日</think>Yes"),
        (4, f"<think>1\n{LOOK}234", f"<think>1\n{LOOK}</think>Yes"),
        (4, "<think>1 <tool_call>234", "<think>1 <tool_call>2</think>Yes"),
    ],
)
def test_only_the_first_block_counts_and_no_character_or_call_is_cut(budget, reply, expected):
    assert write("qwen3_coder", "tokens", budget, reply, "Yes")[0] == (expected or reply)


def test_an_end_that_was_begun_is_finished():
    assert write("qwen3_coder", "text", 4, "<think>1</tx", "Yes")[0] == "<think>1</think>Yes"


def test_a_closed_block_has_no_budget():
    assert write("qwen3_coder", "tokens", 0, "<think>12", "", prompt="<think></think>")[0] == "<think>12"


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_a_forced_call_follows_the_forced_end(kind):
    found = write("qwen3_coder", kind, 2, "123", f"\n{LOOK}", prompt="<think>", choice="required")
    assert found[1] == ("12", "", [("look", "{}")])
    text, parsed = write(
        "openai", kind, 2, f"{ANALYSIS}123", TO_LOOK.partition("commentary")[2] + "{}", choice="required"
    )
    assert (text, parsed[2]) == (f"{ANALYSIS}12{NEXT}{TO_LOOK}{{}}", [("look", "{}")])


def test_harmony_s_messages_share_the_budget():
    def reply(budget, text):
        return write("openai", "tokens", budget, text, "final<|message|>Yes")[0]

    assert reply(0, f"{ANALYSIS}1") == f"{FINAL}Yes"
    # The end of the first message takes 11 tokens here.
    twice = f"{ANALYSIS}1{NEXT}{ANALYSIS}2"
    assert reply(13, twice + "34") == f"{twice}{NEXT}{FINAL}Yes"
    assert reply(2, twice) == f"{ANALYSIS}1{NEXT}{FINAL}Yes"
    for whole in (f"{ANALYSIS}1{FINAL}23456", f"<|channel|>analysis to=functions.look<|message|>{{{' ' * 9}}}"):
        assert reply(3, whole) == whole


def test_drafts_end_where_the_budget_does():
    tokenizer, (_, sampler) = vocabularies()["tokens"].tokenizer, start("qwen3_coder", "tokens", 2, "<think>")
    first = sampler.next_sample_request(0)
    assert list(map(allowed, sampler.sample_requests_after(first, tokenizer.encode("1234"), 1))) == [
        None,
        tokenizer.encode("</think>"),
    ]
    assert allowed(sampler.next_sample_request(0)) is None


def test_the_range():
    assert SamplingParams(thinking_token_budget=-1).thinking_token_budget is None
    for value in (-2, 1.5, True, "3"):
        with pytest.raises(InvalidRequestError, match="thinking_token_budget"):
            SamplingParams(thinking_token_budget=value)


@pytest.mark.slow
def test_llm_gives_the_same_answer_with_drafts(tiny_llama):
    tokenizer = Tokenizer.load(Path(tiny_llama))
    # Random weights repeat themselves, and so accept drafts, only when few tokens are likely.
    common = {"logit_bias": dict.fromkeys(tokenizer.encode("17"), 100), "max_tokens": 50, "seed": 1, "logprobs": 2}
    budgets = [None, 0, 7, 20, 31]
    params = [SamplingParams(thinking_token_budget=budget, **common) for budget in budgets]
    prompts, template = ["1771 <think>"] * len(budgets), "{{ messages[0].content }}<think>"
    with LLM(tiny_llama, chat_template=template, num_threads=1, speculation=False) as llm:
        results, expected = answers(llm, prompts, params)
    free, *texts = (result.outputs[0].text for result in results)
    assert [text.partition("</think>")[0] for text in texts] == [free[:budget] for budget in budgets[1:]]
    with (
        LLM(tiny_llama, chat_template=template, num_threads=1, speculative_config={"method": "ngram"}) as llm,
        drafts_of_random_lengths() as drafts,
    ):
        assert answers(llm, prompts, params)[1] == expected
    assert any(accepted for _, accepted in drafts)
