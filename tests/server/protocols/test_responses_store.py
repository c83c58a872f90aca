import openai
import pytest

from octavo.server.serving.response_store import ResponseStore, StoredResponse, StoreOptions
from tests.server.protocols.test_responses import CALLS, TOOLS, create
from tests.support.app import served_in_process


def assert_not_kept(client, response):
    with pytest.raises(openai.BadRequestError, match="not found") as refusal:
        client.responses.create(model="tiny", input="Hi", previous_response_id=response.id)
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.BadRequestError, match="no stored item"):
        client.responses.create(model="tiny", input=[{"type": "item_reference", "id": response.output[0].id}])
    for method in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            method(response.id)


def test_a_chain_gives_the_prompt_of_the_whole_conversation(served):
    served.script, asked = CALLS, [{"role": "user", "content": "Hi"}]
    fields = {"instructions": "Forgotten.", "tools": TOOLS, "store": True, "stream": True}
    first = list(served.openai.responses.create(model="tiny", input=asked, **fields))[-1].response
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "ok"} for item in first.output[2:]]
    served.script = "Done."
    second = create(served, input=results, previous_response_id=first.id, store=True)
    assert (second.store, second.previous_response_id) == (True, first.id)
    assert served.openai.responses.retrieve(second.id).model_dump() == second.model_dump()
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = []
    for items in (first.output, references):
        create(served, input=[*asked, *items, *results, *second.output, *asked], instructions="New.")
        prompts.append(served.prompt)
    served.openai.responses.delete(first.id)
    assert_not_kept(served.openai, first)
    create(served, input="Hi", instructions="New.", previous_response_id=second.id)
    assert prompts == [served.prompt] * 2


def test_only_an_explicit_store_keeps_and_only_for_its_key(served):
    served.script = "Yes"
    unasked, kept = create(served, input="Hi"), create(served, input="Hi", store=True)
    assert not unasked.store
    assert_not_kept(served.openai, unasked)
    assert_not_kept(served.openai.with_options(api_key="another"), kept)
    assert served.openai.responses.retrieve(kept.id).output_text == "Yes"


def test_the_flag_keeps_unless_the_request_declines_or_does_not_fit(served):
    served.script = "Yes"
    options = {"served_model_name": ["tiny"], "enable_responses_store": True, "responses_store_bytes": 3000}
    with served_in_process(served.engine, **options) as running:
        responses = running.client.responses
        kept = responses.create(model="tiny", input="Hi")
        for fields in ({"input": "Hi", "store": False}, {"input": "Hi " * 1000}):
            response = responses.create(model="tiny", **fields)
            assert not response.store
            assert_not_kept(running.client, response)
        assert responses.retrieve(kept.id).store


def test_the_store_is_bounded_and_expires():
    now, stored = 0, StoredResponse(b"a" * 1000, b"b" * 1000)
    store = ResponseStore(StoreOptions(responses_store_bytes=2 * stored.byte_count), lambda: now)
    for now in range(3):
        assert store.put(b"key", str(now), stored)
    assert [store.get(b"key", name) for name in "012"] == [None, stored, stored]
    now = 3601
    assert [store.get(b"key", name) for name in "12"] == [None, stored]
    assert store.delete(b"key", "2")
    assert store.byte_count == 0
