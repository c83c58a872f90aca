"""Conversations, in a real browser against a real server."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.web.chat import NAME, card, exported, listing
from tests.support.images import encoded, noise
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

DISTANCE_TO_END = "box => box.scrollHeight - box.clientHeight - box.scrollTop"
TWO_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def turns(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def test_a_reply_streams_with_folded_reasoning_and_its_figures(chat, model):
    chat.page.evaluate("() => { window.now = 0; performance.now = () => window.now }")
    model.say("<think>Let me *see*", ".</think>It is ", "**Paris**.")
    chat.send("Which city is the capital of France?")
    expect(chat.replies.locator("summary")).to_have_text("Reasoning…")
    expect(chat.replies).not_to_contain_text("Let me")
    chat.replies.locator("summary").click()
    expect(chat.replies.locator("details em")).to_have_text("see")
    model.go_on()
    expect(chat.answers).to_have_text("It is")
    model.go_on()
    chat.wait_for_reply()
    expect(chat.answers.locator("strong")).to_have_text("Paris")
    first_length = len(model.request.prompt_token_ids)

    model.say("Y", "es, it is.")
    chat.send("Sure?")
    expect(chat.answers.last).to_have_text("Y")
    chat.page.evaluate("window.now = 2000")
    model.go_on()
    chat.wait_for_reply()
    assert turns(chat.sent[1])[1:] == [("assistant", "It is **Paris**."), ("user", "Sure?")]
    later_count = len(model.engine.text_tokenizer.encode("es, it is.<|im_end|>", add_special_tokens=False))
    cached = f"{first_length // 16 * 16} of {len(model.request.prompt_token_ids)} prompt tokens cached"
    figures = ["tiny", f"{later_count / 2:.1f} tokens/s", f"{later_count + 1} tokens", cached]
    expect(chat.replies.last.locator(".figures span")).to_have_text(figures)


def test_stop_ends_the_request_and_keeps_the_text(chat, model):
    for stop in (chat.button("Stop").click, lambda: chat.page.keyboard.press("Escape")):
        model.say("So far", " and no further")
        chat.send("Go")
        expect(chat.replies.last).to_contain_text("So far")
        expect(chat.button("Stop")).to_be_visible()
        stop()
        expect(chat.replies.last).to_contain_text("Stopped")
        wait_until(lambda: model.running == 0)
        expect(chat.prompt).to_be_focused()
        chat.button("New chat").click()
        expect(chat.replies).to_have_count(0)
    chat.titles.first.click()
    expect(chat.answers).to_have_text("So far")


def test_edit_and_regenerate_keep_the_earlier_versions(chat, model):
    chat.ask("One")
    chat.ask("Two")
    model.say("Again.")
    chat.button("Regenerate").last.click()
    expect(chat.replies.last).to_contain_text("2 / 2")
    assert chat.sent[2] == chat.sent[1]

    chat.button("Edit").first.click()
    chat.page.keyboard.type(" more")
    chat.page.keyboard.press("Enter")
    expect(chat.questions).to_have_text(["One more"])
    chat.wait_for_reply()
    assert turns(chat.sent[3]) == [("user", "One more")]

    chat.page.reload()
    chat.button("Previous version").click()
    expect(chat.questions).to_have_text(["One", "Two"])
    expect(chat.answers).to_have_text(["Hello.", "Again."])
    expect(chat.button("Next version").first).to_be_focused()


def test_only_the_settings_that_are_set_are_sent(chat):
    chat.ask("One")
    assert chat.sent[0].keys() == {"model", "messages", "stream", "stream_options"}
    chat.set(system="Be brief.", temperature="0", max_tokens="2")
    chat.page.reload()
    chat.ask("Two")
    assert {name: chat.sent[1][name] for name in chat.sent[1].keys() - chat.sent[0].keys()} == {
        "temperature": 0,
        "max_tokens": 2,
    }
    assert turns(chat.sent[1])[0] == ("system", "Be brief.")
    expect(chat.replies.last).to_contain_text("Cut off at the token limit")

    chat.button("Settings").click()
    chat.button("Use defaults").click()
    chat.page.get_by_label("Reasoning").select_option("Off")
    chat.button("Save").click()
    chat.ask("Three")
    assert chat.sent[2].keys() - chat.sent[0].keys() == {"reasoning_effort"}
    assert chat.sent[2]["reasoning_effort"] == "none"


def test_enter_sends_but_not_with_shift_or_during_composition(chat):
    expect(chat.picker).to_have_value(NAME)
    chat.page.keyboard.press("Enter")
    chat.page.keyboard.type("a")
    chat.page.keyboard.press("Shift+Enter")
    chat.page.keyboard.type("b")
    chat.prompt.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    chat.prompt.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(chat.prompt).to_have_value("a\nb")
    chat.page.keyboard.press("Enter")
    chat.wait_for_reply()
    assert [turns(body) for body in chat.sent] == [[("user", "a\nb")]]


def test_failures_are_shown_and_can_be_tried_again(chat, model):
    error = chat.replies.last.locator(".error")
    chat.ask("x" * 5000)
    expect(error).to_contain_text("maximum context length")

    chat.button("New chat").click()
    unfinished = 'data: {"choices":[{"delta":{"content":"Half"}}]}\n\n'
    for answer, message in (
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"), "The server answered 502"),
        (lambda route: route.fulfill(body=unfinished), "broke before the reply was complete"),
    ):
        chat.page.route("**/v1/chat/completions", answer, times=1)
        chat.send("Hi")
        expect(error).to_contain_text(message)
    assert turns(chat.sent[-1]) == [("user", "Hi\n\nHi\n\nHi")]
    expect(chat.answers).to_have_text("Half")

    model.say("Never", failure=RuntimeError())
    chat.button("Try again").last.click()
    expect(error).to_contain_text("failed")
    model.say("At last.")
    chat.button("Try again").last.click()
    expect(chat.answers).to_have_text("At last.")


def test_the_picker_offers_generators_and_follows_the_server(visit):
    cards = [card("embedder", capabilities=["embedding"])]
    chat = visit(prepare=listing(cards))
    expect(chat.page.get_by_text("octavo pull HuggingFaceTB/SmolLM2-360M-Instruct")).to_be_visible()
    cards += [card("cold", "unloaded"), card("alias", alias_of=NAME), card(NAME), card("lora", parent=NAME)]
    cards += [card("a/twin"), card("b/twin")]
    expect(chat.picker.locator("option")).to_have_text(["cold", "tiny", "lora", "a/twin", "b/twin"])
    expect(chat.picker).to_have_value(NAME)

    chat.picker.select_option("cold")
    chat.page.reload()
    expect(chat.picker).to_have_value("cold")
    chat.ask("Hi")
    expect(chat.replies).to_contain_text("The model 'cold' does not exist")


def test_a_model_that_was_unloaded_meanwhile_is_said_to_load(visit):
    cards, held = [card(NAME)], []
    chat = visit(prepare=listing(cards))
    expect(chat.page.locator("#model-status")).to_have_text("Loaded")
    chat.page.route("**/v1/chat/completions", lambda route: held.append(route))
    cards[0] = card(NAME, "unloaded")
    chat.send("Hi")
    expect(chat.replies).to_contain_text(f"Loading {NAME}…")
    cards[0] = card(NAME)
    # Playwright runs the handler only during one of its own calls.
    wait_until(lambda: chat.page.title() and held)
    held[0].continue_()
    expect(chat.answers).to_have_text("Hello.")
    expect(chat.page.locator("#model-status")).to_have_text("Loaded")


def test_images_reach_only_a_model_that_reads_them(visit):
    cards = [card(NAME, capabilities=["completion", "vision"]), card("text")]
    chat = visit(prepare=listing(cards))
    files = {"wide.png": encoded(noise(4096, 64)), "notes.png": b"no image"}
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Add images").click()
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()])
    expect(chat.notices).to_contain_text("cannot read notes.png")
    chat.ask("What is it?")
    expect(chat.answers).to_have_text("Hello.")
    image, text = chat.sent[0]["messages"][0]["content"]
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (2048, 32)
    assert text == {"type": "text", "text": "What is it?"}

    chat.page.reload()
    expect(chat.page.locator("article img")).to_have_js_property("naturalWidth", 2048)
    chat.picker.select_option("text")
    expect(chat.button("Add images")).to_be_hidden()
    chat.ask("And now?")
    expect(chat.notices).to_contain_text("text cannot read images")
    assert turns(chat.sent[1])[0] == ("user", "What is it?")


def test_scrolling_follows_the_reply_until_the_user_scrolls_up(chat, model):
    scroller = chat.page.get_by_role("region", name="Messages")
    chat.import_file(exported("Count", "line\n\n" * 60))
    chat.titles.click()
    expect(chat.answers).to_have_count(1)
    model.say("a\n\n" * 4 + "one", "\n\nb" * 4 + " two", "\n\nc" * 4 + " three")
    chat.send("More")
    expect(chat.answers.last.get_by_text("one")).to_be_in_viewport()

    scroller.evaluate("box => box.scrollTop = 100")
    expect(chat.button("Scroll to the end")).to_be_visible()
    model.go_on()
    expect(chat.answers.last).to_contain_text("two")
    chat.page.evaluate(TWO_FRAMES)
    assert scroller.evaluate("box => box.scrollTop") == 100

    chat.button("Scroll to the end").click()
    model.go_on()
    chat.wait_for_reply()
    chat.page.evaluate(TWO_FRAMES)
    assert scroller.evaluate(DISTANCE_TO_END) < 2


def test_on_a_phone_nothing_is_wider_than_the_screen(visit):
    chat = visit(viewport={"width": 360, "height": 700}, has_touch=True, is_mobile=True, color_scheme="dark")
    wide = f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n\n{'|head' * 20}\n{'|-' * 20}"
    expect(chat.button("New chat")).to_be_hidden()
    chat.button("Conversations").tap()
    chat.import_file(exported("y" * 200, wide))
    chat.button("Conversations").tap()
    chat.titles.tap()
    expect(chat.answers.locator("th")).to_have_count(20)
    expect(chat.button("New chat")).to_be_hidden()
    for selector in ("html", "main", "#scroller"):
        expect(chat.page.locator(selector)).to_have_js_property("scrollWidth", 360)
    expect(chat.page.locator("body")).to_have_css("background-color", "rgb(26, 27, 26)")
    chat.prompt.fill("a")
    chat.prompt.press("Enter")
    expect(chat.prompt).to_have_value("a\n")
