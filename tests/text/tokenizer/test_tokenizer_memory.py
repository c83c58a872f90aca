import random
import subprocess
import sys

import pytest

from octavo.text.tokenizer import Tokenizer

# A process of its own has no free memory in which growth could hide.
SCRIPT = """
import pathlib, random, sys, psutil
from octavo.text.tokenizer import Tokenizer

tokenizer, before = Tokenizer.load(pathlib.Path(sys.argv[1])), psutil.Process().memory_info().rss
for _ in range(4000):
    tokenizer.encode("".join(random.choices("qzxjkv", k=250)))
print(psutil.Process().memory_info().rss - before)
"""


def test_long_made_up_words_are_not_hoarded(tiny_llama):
    """Kept, they would take over 30 MB, on each thread that tokenises."""
    assert int(subprocess.check_output([sys.executable, "-c", SCRIPT, tiny_llama])) < 10_000_000


LIMITED = """
import pathlib, resource, sys, psutil
from octavo.errors import InvalidRequestError
from octavo.text.tokenizer import Tokenizer

tokenizer = Tokenizer.load(pathlib.Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
print(len(tokenizer.encode("a," * 600_000)))
try:
    tokenizer.encode("🦜" * 1_000_000)
except InvalidRequestError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.slow
def test_a_large_text_under_an_address_space_limit_is_tokenised_or_refused(make_folder):
    count, refusal = subprocess.check_output([sys.executable, "-c", LIMITED, make_folder()], text=True).splitlines()
    assert int(count) == 1_200_001 and "give the process more memory" in refusal


@pytest.mark.parametrize("style", ["byte_level", "byte_fallback", "metaspace"])
@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_text_in_pieces_has_the_librarys_tokens(make_folder, monkeypatch, style, add_special_tokens):
    monkeypatch.setattr("octavo.text.tokenizer._PIECE", 200)
    monkeypatch.setattr("octavo.text.tokenizer._CONTEXT", 50)
    spaced = {"content": "<a b,c>", "lstrip": True, "rstrip": True}
    tokenizer = Tokenizer.load(make_folder(style, additional_special_tokens=[spaced]))
    words = [
        "the",
        "object",
        "'s",
        " ",
        " ",
        "  ",
        "\n",
        "12345",
        "日本語，",
        "e\u0301",
        "🦜",
        "</s>",
        "<a b,c>",
        "a" * 70,
    ]
    text = "".join(random.Random(0).choices(words, k=8000))
    expected = tokenizer.backend.encode(text, add_special_tokens=add_special_tokens).ids
    assert tokenizer.encode(text, add_special_tokens) == expected
