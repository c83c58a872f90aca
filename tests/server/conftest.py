import shutil
from pathlib import Path

import pytest

from octavo import AsyncLLM, EngineArgs
from tests.support.app import served_in_process
from tests.support.server import running_server


@pytest.fixture(scope="session")
def server(smollm2):
    flags = ["--max-model-len", "128", "--served-model-name", "smol", "alias", "--num_threads=1"]
    with running_server(smollm2, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def tiny(tiny_llama, tmp_path_factory):
    """A tiny model behind a server. Its tokenizer adds a BOS, as its template does."""
    from tokenizers import Tokenizer, processors

    folder = Path(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("with-bos") / "model"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    engine = AsyncLLM.from_engine_args(EngineArgs(str(folder), num_threads=1, scheduling_policy="priority"))
    with served_in_process(engine, served_model_name=["org/tiny"]) as running:
        running.folder = folder
        yield running
    engine.shutdown()
