import pytest

from octavo import LLM
from octavo.errors import CheckpointError, ConfigurationError
from octavo.models.config_reader import ConfigReader
from octavo.models.rope import read_rope
from tests.support.logits import assert_matches_transformers
from tests.support.tiny_models import edit_json, save_tiny_model

TRAINED = {"original_max_position_embeddings": 512}
SCALINGS = [
    ("default", {}),
    ("dynamic", {"factor": 2.0}),
    ("linear", {"factor": 4.0}),
    ("llama3", {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 16.0, **TRAINED}),
    ("yarn", {"factor": 4.0, **TRAINED}),
    ("yarn", {"factor": 4.0, "beta_fast": 8, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5, **TRAINED}),
]


@pytest.mark.parametrize(("kind", "settings"), SCALINGS)
@pytest.mark.slow
def test_each_scaling_under_each_spelling(tmp_path, kind, settings):
    modern = {"rope_type": kind, "rope_theta": 500_000.0, **settings}
    expected = save_tiny_model(tmp_path / "expected", head_dim=32, rope_parameters=dict(modern))
    model = save_tiny_model(tmp_path / "model", head_dim=32)
    for layout in (
        {"rope_parameters": modern},
        {"rope_parameters": None, "rope_theta": 500_000, "rope_scaling": {"type": kind, **settings}},
        {"rope_parameters": None, "rope_theta": 500_000, "rope_scaling": {"rope_type": kind, **settings}},
    ):
        edit_json(f"{model}/config.json", **layout)
        assert_matches_transformers(model, expected_model=expected, length=600, tolerance=1e-3)


def test_an_unknown_scaling_is_refused(tiny_llama):
    with pytest.raises(CheckpointError, match=r"rope_type must be one of .*yarn.*'spiral'"):
        LLM(tiny_llama, hf_overrides={"rope_scaling": {"type": "spiral"}})


def test_dynamic_scaling_is_refused_where_it_would_begin(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    model = save_tiny_model(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ConfigurationError, match="dynamic for the first 2,048"):
        LLM(model, max_model_len=4096)


def test_yarn_lengthens_the_context_as_qwen_documents_it():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    assert read_rope(ConfigReader({"rope_scaling": scaling}), 64, 32_768).context_length == 131_072
