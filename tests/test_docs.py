import ast
import re
from pathlib import Path

import pytest

from benchmarks.doc_snippets import SERVED_MODEL, Snippet, find_obstacle

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link, page)] == []


def test_troubleshooting_quotes_messages_that_the_source_has():
    nodes = (node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    tables = prose(ROOT / "docs/tuning.md").partition("## Troubleshooting")[2]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", tables, flags=re.MULTILINE))
    parts = [part.strip() for quote in re.findall(r"`(.*?)`", first_cells) for part in quote.split("...")]
    assert parts
    assert [part for part in parts if part not in strings] == []


@pytest.mark.parametrize(
    ("is_python", "text", "may_run"),
    [
        (False, f"octavo serve {SERVED_MODEL} --quantization int8", True),
        (False, "curl localhost:8000/v1/models -H 'Accept: application/json'", True),
        (True, 'import openai\nopenai.OpenAI(base_url="http://127.0.0.1:8000/v1")', True),
        (False, "pip install .", False),
        (False, "octavo serve MODEL", False),
        (False, "octavo serve Qwen/Qwen2.5-7B-Instruct-AWQ", False),
        (False, f"octavo serve {SERVED_MODEL} -tp 2", False),
        (False, "octavo bench serve --port 8080", False),
        (True, 'import openai\nopenai.OpenAI(base_url="https://llm.example/v1")', False),
    ],
)
def test_only_snippets_that_need_nothing_outside_are_run(is_python, text, may_run):
    assert (find_obstacle(Snippet("page.md:1", is_python, text)) is None) == may_run


def test_the_family_that_the_docs_show_is_the_real_one():
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), flags=re.DOTALL)
    assert snippet in (ROOT / "src/octavo/models/families/qwen3.py").read_text("utf-8")
