import pytest
import torch

from tests.support.cuda import make_target


@pytest.fixture
def target():
    torch.manual_seed(0)
    return make_target()
