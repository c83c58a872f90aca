"""No conversation is lost silently: reloads, several tabs, failing storage, export and import."""

import json
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.server.web.chat import exported

pytestmark = pytest.mark.slow


def contents(export):
    return [[message["content"] for message in each["messages"]] for each in export["conversations"]]


def test_a_reply_goes_on_behind_another_conversation_and_survives_a_reload(chat, model):
    model.say("Early", " and late", " and never")
    chat.send("First")
    expect(chat.answers).to_have_text("Early")
    chat.button("New chat").click()
    expect(chat.replies).to_have_count(0)
    model.go_on()
    chat.page.go_back()
    expect(chat.answers).to_have_text("Early and late")

    other = chat.page.context.new_page()
    other.goto(chat.page.url)
    chat.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(other.locator("article.assistant")).to_contain_text("Early and late")
    chat.page.reload()
    expect(chat.answers).to_have_text("Early and late")
    expect(chat.titles).to_have_text(["First"])


def test_two_tabs_follow_each_other_and_a_conflict_keeps_both_versions(chat, visit):
    chat.ask("One")
    other = visit(chat.page.url, beside=chat)
    expect(other.questions).to_have_text(["One"])
    other.ask("Two")
    expect(chat.answers).to_have_count(2)

    chat.button("Edit").last.click()
    other.ask("Three")
    chat.page.get_by_label("Edited message").fill("Changed")
    chat.page.get_by_label("Edited message").press("Enter")
    expect(chat.notices).to_contain_text("Another tab changed this conversation")
    chat.wait_for_reply()
    expect(other.titles).to_have_text(["One (copy)", "One"])
    assert [texts[::2] for texts in contents(other.export())] == [["One", "Two", "Changed"], ["One", "Two", "Three"]]


def test_a_deletion_can_be_undone(chat):
    chat.ask("One")
    chat.titles.hover()
    chat.button("Delete “One”").click()
    expect(chat.titles).to_have_count(0)
    expect(chat.replies).to_have_count(0)
    chat.button("Undo").click()
    chat.titles.click()
    expect(chat.answers).to_have_text("Hello.")


def test_a_double_click_deletes_one_conversation_and_each_deletion_keeps_its_undo(chat):
    for text in ("One", "Two", "Three"):
        chat.button("New chat").click()
        chat.ask(text)
    chat.titles.first.hover()
    chat.button("Delete “Three”").click()
    expect(chat.titles).to_have_text(["Two", "One"])
    chat.page.mouse.down(click_count=2)
    chat.page.mouse.up(click_count=2)
    chat.titles.last.hover()
    chat.button("Delete “One”").click()
    expect(chat.button("Undo")).to_have_count(2)
    expect(chat.titles).to_have_text(["Two"])


def test_full_storage_is_reported_and_the_conversation_is_saved_once_there_is_room(visit, url):
    # Chromium looks at the quota once for many writes, so it is set before the page opens its database.
    chat = visit(f"{url}/version")
    set_quota = partial(chat.page.context.new_cdp_session(chat.page).send, "Storage.overrideQuotaForOrigin")
    set_quota({"origin": url, "quotaSize": 1})
    chat.page.goto(url)
    chat.ask("One")
    expect(chat.notices).to_contain_text("storage is full")
    assert contents(chat.export("Export")) == [["One", "Hello."]]
    chat.import_file(exported("Old"))
    expect(chat.notices).to_contain_text("Nothing was imported")

    set_quota({"origin": url})
    chat.ask("Two")
    expect(chat.notices).not_to_contain_text("not being saved")
    chat.page.reload()
    expect(chat.questions).to_have_text(["One", "Two"])


def test_without_storage_the_page_works_and_warns_before_it_closes(visit):
    forbid = """for (const name of ["indexedDB", "localStorage", "sessionStorage"])
        Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } })"""
    chat = visit(prepare=lambda page: page.add_init_script(forbid))
    expect(chat.notices).to_contain_text("does not let this page store data")
    chat.set(seed="7")
    chat.ask("One")
    assert chat.sent[0]["seed"] == 7
    chat.button("New chat").click()
    expect(chat.replies).to_have_count(0)
    chat.titles.click()
    expect(chat.answers).to_have_text("Hello.")
    assert contents(chat.export("Export")) == [["One", "Hello."]]
    with chat.page.expect_event("dialog") as dialog:
        chat.page.close(run_before_unload=True)
    assert dialog.value.type == "beforeunload"
    dialog.value.accept()


def test_an_export_comes_back_whole_and_an_import_overwrites_nothing(chat, visit, model):
    model.say("<think>Hm</think>龘🦜")
    chat.set(system="Be brief.")
    chat.ask("Où?")
    export = chat.export()
    assert (export["format"], export["version"], contents(export)) == ("octavo-chat", 1, [["Où?", "龘🦜"]])

    other = visit()
    other.import_file(b"\xef\xbb\xbf" + json.dumps(export, ensure_ascii=False).encode())
    expect(other.notices).to_have_text("Imported 1 conversation.")
    assert other.export() == export
    other.import_file(export)
    expect(other.notices).to_have_text("Imported 0 conversations. 1 was here already.")
    other.import_file(exported("Different", id=export["conversations"][0]["id"]))
    expect(other.titles).to_have_text(["Où?", "Old"])


def test_a_bad_file_is_refused_whole_with_its_cause(chat):
    good = exported("Kept")
    chat.import_file(good)
    expect(chat.titles).to_have_count(1)

    def with_message(**fields):
        bad = exported("x", messages=[{"parent": None, "role": "user", "content": "x", **fields}])
        return {**bad, "conversations": [*exported("Fine", id="b")["conversations"], *bad["conversations"]]}

    for content, cause in (
        (json.dumps(good).encode()[:-9], "not complete JSON"),
        (None, "not an export of Octavo's"),
        (json.dumps(exported("café"), ensure_ascii=False).encode("cp1252"), "in UTF-8"),
        ([{"conv": {}, "messages": []}], "not an export of Octavo's"),
        ({**good, "version": 2}, "version 2 of the format, and this page reads version 1. Upgrade"),
        ({**good, "version": "1"}, "version must be 1"),
        ({**good, "conversations": [None]}, "conversations[0] must be an object"),
        (exported("x", current=1), "conversations[0].current must be null or a whole number below 1"),
        (with_message(parent=0), "conversations[1].messages[0].parent must be null"),
        (with_message(content=None), "content must be a string"),
        (with_message(images=["http://chat.test/a.png"]), "images must be a list of data: URLs"),
    ):
        chat.import_file(content)
        expect(chat.notices).to_contain_text(cause)
    assert chat.export() == good
