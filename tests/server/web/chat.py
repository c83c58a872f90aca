"""A model whose words a test dictates, and a user of the page."""

import dataclasses
import json
import threading
from contextlib import aclosing

import torch
from playwright.sync_api import expect

from tests.support.waiting import PATIENCE_SECONDS

NAME = "org/tiny"


class ScriptedModel:
    def __init__(self, engine):
        self.engine = engine
        self._run, engine.run = engine.run, self._scripted_run
        self._go_on = threading.Semaphore(0)
        self.running = 0
        self.say("Hello.")

    def say(self, *parts, failure=None):
        """The next replies. After each part but the last, the model waits for `go_on`."""
        self._go_on.release(100)
        self._parts, self._failure, self._go_on = parts, failure, threading.Semaphore(0)

    def go_on(self):
        self._go_on.release()

    async def _scripted_run(self, requests):
        (self.request,) = requests
        token_ids, pauses, go_on = [], set(), self._go_on
        for part in (*self._parts[:-1], self._parts[-1] + "<|im_end|>"):
            pauses.add(len(token_ids) or None)
            token_ids += self.engine.text_tokenizer.encode(part, add_special_tokens=False)

        def dictate(output_ids, logits):
            if len(output_ids) in pauses:
                go_on.acquire(timeout=PATIENCE_SECONDS)
            forced = torch.full_like(logits, -torch.inf)
            forced[token_ids[min(len(output_ids), len(token_ids) - 1)]] = 0
            return forced

        params = self.request.params.clone()
        params.logits_processors = [dictate]
        async with aclosing(self._run([dataclasses.replace(self.request, params=params)])) as outputs:
            self.running += 1
            try:
                async for output in outputs:
                    if self._failure is not None and output.finished:
                        raise self._failure
                    yield output
            finally:
                self.running -= 1


class Chat:
    def __init__(self, page):
        self.page = page
        self.prompt = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.locator(".bubble")
        self.replies = page.locator("article.assistant")
        self.answers = page.locator("article.assistant > .markdown")
        self.titles = page.locator("#conversations a")
        self.notices = page.locator("#notices")
        self.picker = page.get_by_role("combobox", name="Model")
        # The bodies of the chat requests.
        self.sent = []
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request.post_data_json))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.prompt.fill(text)
        self.button("Send").click()

    def wait_for_reply(self):
        expect(self.replies.last.get_by_role("button").last).to_be_enabled()
        expect(self.button("Send")).to_be_visible()

    def ask(self, text):
        self.send(text)
        self.wait_for_reply()

    def set(self, **fields):
        self.button("Settings").click()
        for name, value in fields.items():
            self.page.locator(f"#settings [name={name}]").fill(value)
        self.button("Save").click()

    def export(self, button="Export all"):
        with self.page.expect_download() as download:
            self.button(button).click()
        return json.loads(download.value.path().read_bytes())

    def import_file(self, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with self.page.expect_file_chooser() as chooser:
            self.button("Import").click()
        chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": data})


def card(name, status="loaded", capabilities=("completion",), **fields):
    return {"id": name, "status": status, "capabilities": capabilities, "alias_of": None, "parent": None, **fields}


def listing(cards):
    """Makes the server seem to list these cards, which the test may change later."""
    return lambda page: page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))


def exported(*texts, **fields):
    """An export of one conversation, in which the user and the model take turns."""
    messages = [
        {"parent": index - 1 if index else None, "role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]
    conversation = {"id": "a1", "title": "Old", "created": 1, "updated": 2, "system": "", "current": len(texts) - 1}
    return {"format": "octavo-chat", "version": 1, "conversations": [{**conversation, "messages": messages, **fields}]}
