"""The sampling and prompt fields, over HTTP on a tiny model."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo.outputs import Logprob
from octavo.server.openai.logprobs import LogprobWriter
from tests.support.calls import HELLO, chat, complete, refused
from tests.support.tiny_models import VOCABULARY_SIZE

SNOW = "Snow is white"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny.folder)


def choice_of(tiny, *prompt, **fields):
    return complete(tiny, *prompt, return_token_ids=True, **fields).choices[0]


def test_echo_without_new_tokens_scores_the_prompt_as_transformers_does(tiny, tokenizer):
    ids = tokenizer.encode(SNOW)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny.folder)(torch.tensor([ids])).logits[0]
    expected = logits[:-1].log_softmax(-1)
    for prompt, text in [(SNOW, SNOW), (ids, "<s>" + SNOW)]:
        reply = complete(tiny, prompt, echo=True, logprobs=1, max_tokens=0)
        (choice,) = reply.choices
        scored = choice.logprobs
        assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
        assert (scored.token_logprobs[0], scored.top_logprobs[0]) == (None, None)
        assert scored.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
        best = [max(top.values()) for top in scored.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
        assert all(map(text.startswith, scored.tokens[1:], scored.text_offset[1:]))
    (choice,) = complete(tiny, echo=True, max_tokens=0).choices
    assert (choice.text, choice.logprobs) == (SNOW, None)
    assert [chunk.choices[0].text for chunk in complete(tiny, echo=True, max_tokens=0, stream=True)] == [SNOW]


def test_streamed_echo_comes_once_for_each_choice(tiny, tokenizer):
    prompts = [SNOW, "Grass"]
    fields = {"echo": True, "logprobs": 1, "max_tokens": 3, "n": 2, "temperature": 1, "seed": 3, "ignore_eos": True}
    chunks = complete(tiny, prompts, stream=True, **fields)
    choices = complete(tiny, prompts, **fields).choices
    assert len(choices) == 4
    for choice in choices:
        prompt = prompts[choice.index // 2]
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert choice.text.startswith(prompt)
        assert len(choice.logprobs.tokens) == len(tokenizer.encode(prompt)) + 3
        assert choice.logprobs.text_offset[-3] == len(prompt)
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            assert [item for part in parts for item in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


def test_chat_echo_repeats_only_the_message_that_is_continued(tiny):
    fields = {"max_tokens": 2, "continue_final_message": True}
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = "Well," + chat(tiny, messages, **fields).choices[0].message.content
    assert chat(tiny, messages, echo=True, **fields).choices[0].message.content == expected
    chunks = chat(tiny, messages, echo=True, stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chat(tiny, echo=True, max_tokens=2).choices == chat(tiny, max_tokens=2).choices


def test_prompt_logprobs_are_whole_on_a_cache_hit(tiny):
    prompt = list(range(100, 133))
    first, second = (choice_of(tiny, prompt, prompt_logprobs=1).prompt_logprobs for _ in range(2))
    assert first == second
    assert first[0] is None
    for token_id, position in zip(prompt[1:], first[1:], strict=True):
        assert set(position[str(token_id)]) == {"logprob", "rank", "decoded_token"}
    whole = chat(tiny, prompt_logprobs=0, max_tokens=1)
    assert len(whole.prompt_logprobs) == whole.usage.prompt_tokens
    assert chat(tiny, prompt_logprobs=0, max_tokens=1, stream=True)[0].prompt_logprobs == whole.prompt_logprobs


def test_bias_allowed_ids_and_bad_words(tiny, tokenizer):
    assert choice_of(tiny, logit_bias={"77": 100}).token_ids == [77] * 8
    assert set(choice_of(tiny, allowed_token_ids=[70, 71], temperature=2).token_ids) <= {70, 71}
    first, second = tokenizer.convert_tokens_to_ids(["q", "z"])
    assert choice_of(tiny, logit_bias={first: 100, second: 50}, bad_words=["q"]).text == "z" * 8


@pytest.mark.parametrize("token_id", [VOCABULARY_SIZE, -1])
def test_token_id_outside_the_vocabulary_disturbs_no_other_request(tiny, token_id):
    long = {"max_tokens": 200, "ignore_eos": True}
    expected = choice_of(tiny, **long)
    faults = {name: [token_id] for name in ("stop_token_ids", "allowed_token_ids", "prompt")}
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(choice_of, tiny, **long)
        for name, value in {**faults, "logit_bias": {token_id: 1}}.items():
            with refused(name, name):
                complete(tiny, min_tokens=2, **{name: value})
        assert beside.result() == expected


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 11}])
def test_same_request_same_answer_alone_among_others_and_cached(tiny, sampling):
    def answer(prompt, salt):
        reply = complete(tiny, prompt, max_tokens=128, ignore_eos=True, logprobs=2, cache_salt=salt, **sampling)
        return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens

    prompt = list(range(200, 240))
    alone, cached = answer(prompt, f"alone {sampling}")
    assert cached == 0
    assert answer(prompt, f"alone {sampling}") == (alone, 32)
    others = [[index + 5] * (index + 3) for index in range(7)]
    assert answer([prompt, *others], f"among others {sampling}") == (alone, 0)


def test_truncation_keeps_the_side_that_is_asked_for(tiny):
    prompt = list(range(10, 30))
    assert choice_of(tiny, prompt, truncate_prompt_tokens=4).prompt_token_ids == prompt[-4:]
    assert choice_of(tiny, prompt, truncate_prompt_tokens=4, truncation_side="right").prompt_token_ids == prompt[:4]
    assert complete(tiny, "a b " * 3000, truncate_prompt_tokens=30).usage.prompt_tokens == 30
    assert choice_of(tiny, "q" * 9, truncate_prompt_tokens=2, echo=True, max_tokens=0).text == "qq"


def test_best_of_returns_the_likeliest(tiny):
    fields = {"temperature": 1, "seed": 5, "logprobs": 0, "ignore_eos": True}
    ranked = sorted(complete(tiny, n=4, **fields).choices, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    expected = [(index, choice.text) for index, choice in enumerate(ranked[:2])]
    assert [(choice.index, choice.text) for choice in complete(tiny, n=2, best_of=4, **fields).choices] == expected
    chunks = complete(tiny, n=2, best_of=4, stream=True, **fields)
    assert [(chunk.choices[0].index, chunk.choices[0].text) for chunk in chunks] == expected


def test_priority_reaches_the_engine(tiny, monkeypatch):
    run, priorities = tiny.engine.run, []
    monkeypatch.setattr(tiny.engine, "run", lambda requests: priorities.append(requests[0].priority) or run(requests))
    chat(tiny, priority=-3, max_tokens=1)
    assert priorities == [-3]


@pytest.mark.parametrize("key", ["snow", "1.5", "-4", str(VOCABULARY_SIZE)])
def test_a_bad_key_of_logit_bias_is_named(tiny, key):
    for call in (complete, chat):
        with refused("logit_bias", f"logit_bias.*{key}"):
            call(tiny, logit_bias={"7": 1, key: 1})


@pytest.mark.parametrize(
    ("name", "neutral", "asking"),
    [
        ("return_weight_versions", False, True),
        ("routed_experts_prompt_start", 0, 2),
        ("ec_transfer_params", {}, {"a": 1}),
    ],
)
def test_vllms_fields_for_features_that_are_absent(tiny, name, neutral, asking):
    complete(tiny, max_tokens=1, **{name: neutral})
    with refused(name, "does not support"):
        complete(tiny, **{name: asking})


def test_tokens_as_ids(tiny):
    fields = {"return_tokens_as_token_ids": True, "logit_bias": {77: 100}, "max_tokens": 1}
    assert choice_of(tiny, logprobs=0, **fields).logprobs.tokens == ["token_id:77"]
    assert chat(tiny, logprobs=True, **fields).choices[0].logprobs.content[0].token == "token_id:77"


def test_parts_of_characters_have_keys_of_their_own(tiny):
    text = "雪は白い"
    logprobs = choice_of(tiny, text, echo=True, logprobs=10, max_tokens=3).logprobs
    as_ids = choice_of(tiny, text, echo=True, logprobs=10, max_tokens=3, return_tokens_as_token_ids=True).logprobs
    assert logprobs.tokens[1:13] == [f"bytes:\\x{byte:02x}" for byte in text.encode()]
    for at, top in enumerate(logprobs.top_logprobs[1:], 1):
        assert list(top.values()) == list(as_ids.top_logprobs[at].values())
        assert top[logprobs.tokens[at]] == logprobs.token_logprobs[at]


def test_tokens_that_read_alike_have_keys_of_their_own():
    writer = LogprobWriter(SimpleNamespace(token_bytes=lambda token_id: b"A", token_text=None), writes_ids=False)
    written = writer.for_completion([7], [{7: Logprob(-2.0, 2), 4: Logprob(-1.0, 1)}], 0)
    assert written["top_logprobs"] == [{"A": -2.0, "token_id:4": -1.0}]


def test_prompt_has_one_bos(tiny, tokenizer):
    prompt = chat(tiny, max_tokens=1, return_token_ids=True).prompt_token_ids
    assert prompt == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert prompt.count(tokenizer.bos_token_id) == 1
    assert choice_of(tiny, "").prompt_token_ids == [tokenizer.bos_token_id]
    with refused("prompt", "empty"):
        complete(tiny, "", add_special_tokens=False)


def test_each_of_several_streamed_choices_finishes_once(tiny):
    chunks = chat(tiny, n=3, stream=True, temperature=1, max_tokens=12)
    for index in range(3):
        *reasons, last = [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].index == index]
        assert last in ("stop", "length")
        assert not any(reasons)
