import logging
import os
import signal

import pytest
import torch

# A background job inherits Ctrl-C as ignored, and would pass that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# On tiny models, PyTorch's threads only wait for each other, and on a busy machine they wait for long.
torch.set_num_threads(1)
# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# A server that several tests share logs its throughput from a timer, in the middle of whichever test comes next.
logging.getLogger("octavo").addFilter(lambda record: record.threadName != "octavo-throughput-log")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "smollm2" in item.fixturenames:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smollm2():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    """kind -> the folder, which tests must not change"""
    from functools import cache

    from tests.support.vision_models import save_tiny_vision_model

    return cache(lambda kind: save_tiny_vision_model(tmp_path_factory.mktemp(kind), kind))
