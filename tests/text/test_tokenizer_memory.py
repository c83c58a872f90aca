import subprocess
import sys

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
