"""One browser and one tiny model for all the page's tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from octavo import AsyncLLM, EngineArgs
from tests.server.web.chat import NAME, Chat, ScriptedModel
from tests.support.app import served_in_process

PATIENCE_MILLISECONDS = 60_000
# The browser finds this one name at the tests' own servers, and no other name anywhere.
HOSTS = "--host-resolver-rules=MAP chat.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="package")
def browser():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("The chat page's tests need `chromium` on the PATH.")
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", HOSTS]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="package")
def scripted(tiny_vision_model):
    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_vision_model("qwen2_vl"), max_num_seqs=2, num_threads=1))
    yield ScriptedModel(engine)
    engine.shutdown()


@pytest.fixture
def model(scripted):
    yield scripted
    scripted.say("Hello.")


@pytest.fixture(scope="package")
def url(scripted):
    with served_in_process(scripted.engine, served_model_name=[NAME], reasoning_parser="qwen3") as running:
        yield running.url


@pytest.fixture
def visit(browser, url, model):
    """Opens the page in a new tab of a new profile. An uncaught error or a broken policy fails the test."""
    contexts, faults = [], []

    def open_page(address=url, prepare=None, beside=None, **options):
        if beside is None:
            contexts.append(browser.new_context(reduced_motion="reduce", **options))
        context = beside.page.context if beside else contexts[-1]
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        if prepare:
            prepare(page)
        page.goto(address)
        return Chat(page)

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def chat(visit):
    return visit()
