"""The page behind a key, a proxy and a name."""

import http.client
from contextlib import closing

import pytest
from playwright.sync_api import expect

from octavo.server.web.routes import PAGE_PATHS
from tests.server.web.chat import NAME
from tests.support.app import served_in_process

pytestmark = pytest.mark.slow

KEY = "clé-鍵"


def get(url, path):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", path)
        return connection.getresponse()


@pytest.fixture(scope="module")
def guarded(scripted):
    with served_in_process(scripted.engine, served_model_name=[NAME], api_key=[KEY], root_path="/llm") as running:
        yield running.url


def give_key(chat, key=KEY):
    chat.page.get_by_label("API key", exact=True).fill(key)
    chat.page.keyboard.press("Enter")


def test_only_the_page_and_its_files_need_no_key(guarded, url):
    for path in PAGE_PATHS:
        for root in ("", "/llm"):
            reply = get(guarded, root + path)
            assert reply.status == 200
            assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    for path in ("/chat-page/", "/chat-page/index.html", "/chat-page/../routes.py", "/chat-page/..%2Froutes.py"):
        assert (get(guarded, path).status, get(url, path).status) == (401, 404)
    assert get(guarded, "/chat-page/../v1/models").status == 401


def test_the_key_is_asked_for_and_kept_only_as_long_as_the_user_says(visit, guarded):
    chat = visit(f"{guarded}/llm/")
    give_key(chat, "wrong")
    expect(chat.page.get_by_text("The server refused the last key.")).to_be_visible()
    chat.button("Cancel").click()
    expect(chat.notices).to_contain_text("needs an API key")
    chat.button("Try again").click()
    give_key(chat)
    expect(chat.picker).to_have_value(NAME)
    chat.page.reload()
    chat.ask("Hi")
    expect(chat.answers).to_have_text("Hello.")

    other = visit(f"{guarded}/llm", beside=chat)
    other.page.get_by_label("Remember it").check()
    give_key(other)
    expect(other.picker).to_have_value(NAME)
    expect(visit(guarded, beside=chat).picker).to_have_value(NAME)


@pytest.mark.parametrize("path", ["/llm", "/llm/"])
def test_a_proxy_may_strip_the_root_path(visit, guarded, path):
    def forward(route):
        address = route.request.url.removeprefix(guarded)
        if not address.startswith("/llm"):
            return route.abort()
        return route.continue_(url=guarded + address.removeprefix("/llm"))

    chat = visit(guarded + path, prepare=lambda page: page.route("**/*", forward))
    give_key(chat)
    chat.ask("Hi")
    expect(chat.answers).to_have_text("Hello.")


def test_copying_works_with_and_without_a_secure_context(visit, url, guarded, model):
    model.say("```make\nall:\n\techo <é>\n```")
    for address, is_secure in ((url, True), (guarded.replace("127.0.0.1", "chat.test"), False)):
        chat = visit(address)
        assert chat.page.evaluate("isSecureContext") == is_secure
        if not is_secure:
            give_key(chat)
        chat.ask("Hi")
        name, text = (
            ("Copy message", "```make\nall:\n\techo <é>\n```") if is_secure else ("Copy code", "all:\n\techo <é>")
        )
        chat.button(name).last.click()
        expect(chat.page.get_by_role("status")).to_have_text("Copied")
        chat.prompt.press("ControlOrMeta+v")
        expect(chat.prompt).to_have_value(text)


def test_a_name_that_the_server_does_not_admit_is_explained(visit, scripted):
    # As on 0.0.0.0, where the server answers to any host but not to any origin.
    with served_in_process(scripted.engine, allowed_origins=["http://chat.test:1"]) as running:
        chat = visit(running.url.replace("127.0.0.1", "chat.test"))
        expect(chat.notices.get_by_text("--allowed-origins")).to_be_visible()
