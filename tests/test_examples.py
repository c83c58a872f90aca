import re
import runpy
import sys
from pathlib import Path

import pytest

EXPECTED = {
    "beam_search.py": r"(-\d+\.\d\d .The best thing about winter is.+\n){4}",
    "generate.py": r"'The capital of France is' -> .{3,}\n'Bread is made of' -> .{3,}\nAnswer: .{3,}\n",
    "stream_async.py": r"(?s).+\nFinished: (length|stop)\n",
    "structured_output.py": r"Review\(sentiment='(positive|negative)', would_return=(True|False)\)\n",
}


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("examples/*.py")), ids=lambda path: path.name)
def test_example_runs(path, tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "--model", tiny_llama])
    capsys.readouterr()
    names = runpy.run_path(str(path), run_name="__main__")
    if "llm" in names:
        names["llm"].close()
    assert re.fullmatch(EXPECTED[path.name], capsys.readouterr().out)
