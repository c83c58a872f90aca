import pytest

from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory):
    """Groups of 128 divide its widths."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    return save_tiny_model(tmp_path_factory.mktemp("qwen2"), "qwen2", **sizes)
