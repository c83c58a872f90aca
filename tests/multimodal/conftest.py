import pytest

from tests.support.vision_models import save_tiny_vision_model


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    folders = {}

    def folder(kind):
        if kind not in folders:
            folders[kind] = save_tiny_vision_model(tmp_path_factory.mktemp(kind), kind)
        return folders[kind]

    return folder
