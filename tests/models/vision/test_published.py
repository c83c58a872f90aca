"""The towers at the sizes of published configs, against the names and shapes of Transformers' weights."""

from unittest.mock import MagicMock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from octavo.checkpoints.conversion import Conversion
from octavo.config.rank import ParallelRank
from octavo.executor.loading.towers import with_tower
from octavo.models.builder import LayerBuilder
from octavo.models.registry import describe_model
from octavo.weights.forms import FloatWeight

QWEN = {"depth": 27, "hidden_act": "gelu_pytorch_tanh", "hidden_size": 1152, "in_channels": 3, "num_heads": 16}
QWEN |= {"intermediate_size": 4304, "num_position_embeddings": 2304, "out_hidden_size": 5120, "patch_size": 16}
GEMMA3 = {"hidden_size": 1152, "image_size": 896, "intermediate_size": 4304, "model_type": "siglip_vision_model"}
GEMMA3 |= {"num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14, "vision_use_head": False}
GEMMA4 = {"default_output_length": 280, "global_head_dim": 72, "head_dim": 72, "hidden_size": 1152, "standardize": True}
GEMMA4 |= {"intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27, "num_key_value_heads": 16}
GEMMA4 |= {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}, "use_clipped_linears": False}
TOWERS = [
    ("qwen3_vl", QWEN | {"deepstack_visual_indexes": [8, 16, 24], "model_type": "qwen3_vl"}),
    ("qwen3_5", QWEN | {"deepstack_visual_indexes": [], "model_type": "qwen3_5"}),
    ("gemma3", GEMMA3),
    ("gemma4", GEMMA4),
    # These two have Transformers' defaults.
    ("gemma4", {"use_clipped_linears": True}),
    ("gemma4_unified", {"patch_size": 16}),
]
TEXT = {"hidden_size": 5120, "num_hidden_layers": 6, "intermediate_size": 64, "vocab_size": 64}


class Shapes:
    """A checkpoint whose tensors take no memory."""

    def __init__(self, tensors):
        self._tensors, self.unread = tensors, set(tensors)

    def has_matrix(self, module):
        return f"{module}.weight" in self._tensors

    def matrix(self, module, outputs, inputs, **part):
        return FloatWeight(self.tensor(f"{module}.weight", outputs, inputs))

    def tensor(self, name, *shape):
        assert self._tensors[name].shape == shape
        self.unread.discard(name)
        return torch.zeros(shape, device="meta" if len(shape) > 1 else "cpu")

    def ignore(self, prefix):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "vision"), TOWERS)
def test_every_weight_is_read_at_its_shape(model_type, vision):
    config = AutoConfig.for_model(model_type, text_config=dict(TEXT), vision_config=dict(vision))
    with torch.device("meta"):
        weights = AutoModelForImageTextToText.from_config(config).state_dict()
    values = config.to_dict() | {"vision_config": vision}
    tower = with_tower(values, None, describe_model(values)).tower
    checkpoint = Shapes({name: own for name, own in weights.items() if "language_model" not in name})
    conversion = Conversion(torch.float32, None, None, None)
    tower.build(LayerBuilder(checkpoint, conversion, MagicMock(), None, ParallelRank(), None, ()))
    assert list(checkpoint.unread) == ["lm_head.weight"]
