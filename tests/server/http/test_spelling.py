"""A misspelt field is refused, and another server's field is not."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from openai import BadRequestError
from openai.types import EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from octavo.errors import InvalidRequestError
from octavo.server.anthropic.messages_body import MessagesBody
from octavo.server.http.fields import validate_body
from octavo.server.openai.bodies import ChatBody, CompletionBody
from octavo.server.openai.pooling_bodies import EmbeddingBody, RerankBody
from octavo.server.openai.responses_body import ResponsesBody
from tests.support.app import answer_without_http
from tests.support.calls import HELLO, chat, post, refused

CHAT = {"messages": HELLO, "max_tokens": 1}
# Of vLLM, llama.cpp, OpenRouter, LiteLLM, Cohere and other servers: those that are nearest to one of ours.
OTHERS = """top_a typical_p top_n_sigma repeat_penalty repeat_last_n return_tokens return_progress n_probs n_predict
post_sampling_probs dynatemp_range reasoning_format reasoning_budget cache_prompt response_fields min_keep transforms
models route provider reasoning include_reasoning usage plugins session_id stream_interval return_token_offsets
return_prompt_text logprob_token_ids max_new_tokens min_new_tokens max_input_tokens max_retries request_timeout
litellm_metadata extra_headers input_type max_chunks_per_doc output_dimension truncate chat_template_args"""


@pytest.mark.parametrize(
    ("path", "body", "field", "meant"),
    [
        ("/v1/chat/completions", CHAT, "temprature", "temperature"),
        ("/v1/chat/completions", {**CHAT, "temperature": None}, "tempreture", "temperature"),
        ("/v1/chat/completions", {**CHAT, **dict.fromkeys(map(str, range(20)), 1)}, "toolChoice", "tool_choice"),
        ("/v1/chat/completions", {}, "mesages", "messages"),
        ("/v1/completions", {"prompt": "a"}, "max_token", "max_tokens"),
        ("/invocations", {"prompt": "a"}, "logprbos", "logprobs"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, "instrucions", "instructions"),
        ("/tokenize", {"prompt": "a"}, "add_special_token", "add_special_tokens"),
        ("/v1/embeddings", {"input": "a"}, "dimension", "dimensions"),
        ("/rerank", {"query": "a", "documents": ["b"]}, "return_document", "return_documents"),
    ],
)
def test_a_near_miss_is_refused_on_every_route(tiny, path, body, field, meant):
    with refused(field, f"Did you mean {meant}"):
        post(tiny, path, **body, **{field: 0})


def test_a_near_miss_in_the_messages_api_in_stream_options_and_in_a_batch(tiny):
    with pytest.raises(BadRequestError, match=r"stop_sequence.*Did you mean stop_sequences"):
        post(tiny, "/v1/messages", **CHAT, stop_sequence=["a"])
    with refused("stream_options.include_useage", "Did you mean include_usage"):
        chat(tiny, stream=True, max_tokens=1, stream_options={"include_useage": True})
    status, body = answer_without_http(tiny.engine, "/v1/chat/completions", {**CHAT, "temprature": 0})
    assert (status, body["error"]["param"]) == (400, "temprature")


@pytest.mark.parametrize("fields", [{"temprature": 1, "temperature": 0}, {"temprature": None}, {"top_a": 1, "sed": 1}])
def test_other_unknown_fields_pass(tiny, fields):
    assert post(tiny, "/v1/chat/completions", **CHAT, **fields)["choices"]


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody, MessagesBody, ResponsesBody, EmbeddingBody, RerankBody])
def test_no_real_field_is_taken_for_a_slip(kind):
    clients = (ChatParams, CompletionCreateParamsStreaming, ResponseCreateParamsStreaming, EmbeddingCreateParams)
    names = {name for client in (*clients, MessageCreateParamsStreaming) for name in client.__annotations__}
    assert len(names) > 60
    others = (names | set(OTHERS.split())) - kind.model_fields.keys()
    with pytest.raises(InvalidRequestError, match="Field required"):
        validate_body(kind, dict.fromkeys(others, 1))


def test_a_tool_with_the_other_protocols_key_for_its_schema_is_refused(tiny):
    tool = {"type": "function", "name": "f", "input_schema": {"type": "object"}}
    with refused("tools[0].input_schema", "named `parameters`"):
        post(tiny, "/v1/responses", input="a", max_output_tokens=1, tools=[tool])
    with pytest.raises(BadRequestError, match="named `input_schema`"):
        post(tiny, "/v1/messages", **CHAT, tools=[{"name": "f", "parameters": {"type": "object"}}])


def test_jinas_name_for_normalize_is_no_slip():
    assert validate_body(EmbeddingBody, {"input": "a", "normalized": True}).normalize is True
