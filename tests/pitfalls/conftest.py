"""Faults that serving engines are known for, each with the input that brings it out."""

import dataclasses
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from octavo import AsyncLLM, EngineArgs
from tests.support.app import served_in_process


@contextmanager
def _serving(model, options=None, **arguments):
    engine = AsyncLLM.from_engine_args(EngineArgs(str(model), num_threads=1, **arguments))
    try:
        with served_in_process(engine, **(options or {})) as running:
            yield running
    finally:
        engine.shutdown()


@pytest.fixture(scope="session")
def serving():
    """(model, the server's options, **the engine's arguments) -> a context with the running server"""
    return _serving


@pytest.fixture(scope="session")
def model_with_bos(tiny_llama, tmp_path_factory):
    """Its tokenizer adds a BOS, and so does its template."""
    folder = Path(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("bos") / "model"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def served(model_with_bos):
    with _serving(model_with_bos, {"tool_call_parser": "hermes"}, max_num_seqs=3) as running:
        yield running


@pytest.fixture
def steer(served, monkeypatch):
    """Gives a logits processor to each request that comes from then on."""
    prepare = served.engine.prepare

    def install(processor):
        def prepare_steered(prompt, params, *others, **named):
            return prepare(prompt, dataclasses.replace(params, logits_processors=[processor]), *others, **named)

        monkeypatch.setattr(served.engine, "prepare", prepare_steered)

    return install


@pytest.fixture
def slowed(steer):
    """The tiny model would end 2,000 tokens in a second. This makes them take half a minute or more."""
    steer(lambda made, logits: time.sleep(0.015) or logits)
