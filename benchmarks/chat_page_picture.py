"""Takes docs/chat-page.png: the chat page after a real model has answered, with the figures that it then shows.

It needs `chromium` on the PATH. The speed in the picture is this machine's, so run it while nothing else does.
"""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.support.server import PATIENCE_SECONDS, running_server

QUESTIONS = (
    "What is a palindrome? Answer in one sentence.",
    "Write a short Python function that checks for one.",
)


def take_picture(url: str, chromium: str) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1100, "height": 640}, device_scale_factor=1.5)
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.goto(url)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Temperature").fill("0")
        page.get_by_role("button", name="Save").click()
        for index, question in enumerate(QUESTIONS):
            page.get_by_role("textbox", name="Message", exact=True).fill(question)
            page.get_by_role("button", name="Send").click()
            page.get_by_role("button", name="Regenerate").nth(index).wait_for()
        print(page.locator("#thread").inner_text())
        # Tall enough for the whole conversation.
        height = page.evaluate("innerHeight + scroller.scrollHeight - scroller.clientHeight")
        page.set_viewport_size({"width": 1100, "height": height})
        page.mouse.move(0, 300)
        return page.screenshot()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/chat-page.png")
    arguments, flags = parser.parse_known_args()
    if (chromium := shutil.which("chromium")) is None:
        parser.error("There is no `chromium` on the PATH. Install it.")
    with running_server(arguments.model, *flags) as server:
        picture = take_picture(server.url, chromium)
    Image.open(io.BytesIO(picture)).convert("RGB").save(arguments.output, optimize=True)


if __name__ == "__main__":
    main()
