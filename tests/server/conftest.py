import pytest

from tests.support.server import running_server


@pytest.fixture(scope="session")
def server(smollm2):
    flags = ["--max-model-len", "128", "--served-model-name", "smol", "alias", "--num_threads=1"]
    with running_server(smollm2, *flags) as running:
        yield running
