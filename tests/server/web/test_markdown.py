"""The page's Markdown, against markdown-it-py."""

import random
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.server.web.chat import exported

pytestmark = pytest.mark.slow

BLOCKS = [
    "Plain text\non two lines  \nor three\\\nor four.",
    "# Title #\nText",
    "### A `b` *c*",
    "Title\n=====",
    "#hashtag and 3 * 4 * 5 and snake_case_name and 2*3",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k** l* **m*",
    "**Note:** a*b*c **(x)** *a**b* ** no ** ~5 or ~6",
    "`a *b*` `` c`d `` ` e and \\*f\\* \\a &amp; &lt; &#65; &#x42; &nothing;",
    '[a **b**](https://chat.test/x_(y) "title") <https://chat.test/z> [c] (d) [e](<https://chat.test/f>)',
    "<b>bold</b> <script>alert(1)</script>",
    "- a\n- b\n  - c\n    1. d\n    2. e\n- f",
    "* a\n\n* b\ngoes on",
    "7. a\n8. b\n\n   more\n9. c",
    "1) Run:\n   ```sh\n   ls\n\n   pwd\n   ```\n2) Done",
    "+ a\n\t+ b\n+\n+ > c",
    "Steps:\n1. a\n2. b",
    "1000. a\n\n1001. b",
    "Text\n```a``` b",
    "It was\n1984. A year",
    "> a\nb\n>\n> - c\n> > d",
    "```python\ndef f(x):  # *a*\n\treturn 'b' + \"<c>\" * 2\n\n```",
    "````md\n```js\nx\n```\n````",
    "~~~\n# a\n~~~",
    "Code:\n\n    a\n      b",
    "---",
    "* * *",
    "| a | b | c |\n|:--|:-:|--:|\n| `x\\|y` | **z** |\n| 1 | 2 | 3 | 4 |",
    "Text\na | b\n--- | ---\n1 | 2",
]
KEPT_ATTRIBUTES = ("href", "start", "align", "style")
RENDER = """async ([texts, step]) => {
    const { markdownView } = await import("/chat-page/markdown.js");
    return texts.map((text) => {
        const parent = document.createElement("div");
        const show = markdownView(parent);
        for (let end = step; step && end < text.length; end += step) show(text.slice(0, end), true);
        show(text);
        for (const header of parent.querySelectorAll("header")) header.remove();
        return parent.innerHTML;
    });
}"""


class Outline(HTMLParser):
    """The tags and text of some HTML, without what only styles it."""

    def __init__(self, html):
        super().__init__()
        self.parts = [""]
        self.feed(html)
        self.close()
        self.parts = [part.strip("\n") for part in self.parts if part.strip("\n")]

    def handle_starttag(self, tag, attributes):
        kept = [value.removeprefix("text-align:") for name, value in attributes if name in KEPT_ATTRIBUTES]
        if tag not in ("div", "span"):
            self.parts += [f"<{' '.join([tag, *kept])}>", ""]

    def handle_endtag(self, tag):
        if tag not in ("div", "span", "br", "hr"):
            self.parts += [f"</{tag}>", ""]

    def handle_data(self, data):
        self.parts[-1] += data


@pytest.fixture(scope="module")
def page(browser, url):
    with browser.new_page() as page:
        page.goto(url, timeout=0)
        yield page


@pytest.fixture(scope="module")
def documents():
    chance = random.Random(0)
    return BLOCKS + ["\n\n".join(chance.choices(BLOCKS, k=5)) for _ in range(60)]


def test_it_agrees_with_markdown_it(page, documents):
    reference = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    # Its links are relative, and so stay text in the page.
    manual = (Path(__file__).parents[3] / "docs/server.md").read_text("utf-8").replace("](", "](https://chat.test/")
    texts = [*documents, manual]
    for text, html in zip(texts, page.evaluate(RENDER, [texts, 0]), strict=True):
        assert Outline(html).parts == Outline(reference.render(text)).parts, text


@pytest.mark.parametrize("step", [1, 7])
def test_a_streamed_text_ends_as_the_whole_one(page, documents, step):
    assert page.evaluate(RENDER, [documents, step]) == page.evaluate(RENDER, [documents, 0])


def test_where_it_departs_from_commonmark(page):
    cases = {
        "\\(a_1 * b_2 * c\\) $$x\\,*y*$$": ["\\(a_1 * b_2 * c\\) $$x\\,*y*$$"],
        "$x^*$ then $y^*$ $\\{a\\}$ <https:example>": ["$x^*$ then $y^*$ $\\{a\\}$ <https:example>"],
        "$5 or *not* $6": ["$5 or ", "<em>", "not", "</em>", " $6"],
        "\\[\nx\n=\ny\n\\]": ["\\[\nx\n=\ny\n\\]"],
        "So\n$$a\n- b\n$$\nc": ["So", "</p>", "<p>", "$$a\n- b\n$$", "</p>", "<p>", "c"],
        "**注意：**文字": ["<strong>", "注意：", "</strong>", "文字"],
        "(https://chat.test/a_b).": ["(", "<a https://chat.test/a_b>", "https://chat.test/a_b", "</a>", ")."],
        "![cat](https://chat.test/a.png)": ["<a https://chat.test/a.png>", "cat", "</a>"],
        "[a](/v1/models)": ["[a](/v1/models)"],
    }
    assert [Outline(html).parts[1:-1] for html in page.evaluate(RENDER, [list(cases), 0])] == list(cases.values())


def test_half_written_blocks_do_not_flash(page):
    show = """async (texts) => {
        const { markdownView } = await import("/chat-page/markdown.js");
        return texts.map((text) => {
            const parent = document.createElement("div");
            markdownView(parent)(text, true);
            return [parent.lastChild.className || parent.lastChild.localName, parent.textContent];
        });
    }"""
    texts = ["Text\n-", "Text\n\n| a | b |\n|--", "```\nx = 1\n``", "| a | b |\n|-|-|\n| c"]
    assert page.evaluate(show, texts) == [["p", "Text"], ["p", "Text"], ["code", "x = 1"], ["table", "abc"]]


def test_more_text_touches_only_the_end_of_a_long_reply(page):
    changes = """async (text) => {
        const { markdownView } = await import("/chat-page/markdown.js");
        const parent = document.createElement("div");
        const [show, observer] = [markdownView(parent), new MutationObserver(() => {})];
        show(text, true);
        observer.observe(parent, { subtree: true, childList: true, characterData: true });
        show(text + "more", true);
        return observer.takeRecords().map(({ type }) => type);
    }"""
    text = "Some *text*.\n\n" * 500 + "```py\n" + "x = f(1)\n" * 500 + "y"
    assert page.evaluate(changes, text) == ["characterData"]


def test_a_model_that_repeats_itself_does_not_overflow_the_stack(page):
    texts = [">" * 20_000 + "a", "- " * 5000 + "a", "*a " * 5000 + "b* " * 5000, "[" * 20_000 + "a"]
    assert all("a" in "".join(Outline(html).parts) for html in page.evaluate(RENDER, [texts, 0]))


def test_text_neither_runs_nor_fetches(chat, url):
    text = (
        f"<img src={url}/fetched onerror=alert(1)> <style>*{{display:none}}</style> ![a]({url}/fetched) "
        "[b](javascript:alert(1)) [c](data:text/html,x) <javascript:alert(1)>\n\n"
        "```<img/src=x>\n</code><img src=x>\n```"
    )
    requested = []
    chat.page.on("request", lambda request: requested.append(request.url))
    chat.import_file(exported(text, text, title=text))
    chat.titles.click()
    expect(chat.questions).to_have_text(text)
    expect(chat.answers).to_contain_text("[b](javascript:alert(1)) [c](data:text/html,x)")
    expect(chat.page.locator(":is(#thread, #conversations) :is(img, style)")).to_have_count(0)
    expect(chat.answers.locator("a")).to_have_text([f"{url}/fetched", "a"])
    assert not [address for address in requested if not address.startswith((f"{url}/v1/", f"{url}/chat-page/"))]
