import pytest
from transformers import AutoConfig

from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor.loading.plan import plan_model
from tests.support.pooling_models import write_modules
from tests.support.tiny_models import SIZES

MEAN, LAST = ("Pooling", {"pooling_mode": "mean"}), ("Pooling", {"pooling_mode": ["lasttoken"]})
CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}


def plan(folder, model_type="bert", modules=(), config=None, **arguments):
    """Whatever opens its weights fails."""
    AutoConfig.for_model(model_type, **{**SIZES, "pad_token_id": 1}).save_pretrained(folder)
    (folder / "model.safetensors").write_text("damaged")
    if modules:
        write_modules(folder, *modules)
    return plan_model(EngineArgs(str(folder), hf_overrides=config, **arguments))


@pytest.mark.parametrize(
    ("settings", "tasks"),
    [
        ({}, ("embed", "score")),
        ({"config": {**CLASSIFIER, "num_labels": 1}}, ("score",)),
        ({"config": CLASSIFIER, "modules": [MEAN]}, ("embed", "score")),
        ({"model_type": "llama"}, ("generate",)),
        ({"model_type": "gpt2", "config": {"architectures": ["GPT2LMHeadModel"]}}, ("generate",)),
        ({"model_type": "llama", "modules": [("LogitScore", None)]}, ("generate",)),
        ({"model_type": "llama", "modules": [LAST]}, ("embed", "score")),
        ({"model_type": "llama", "modules": [LAST], "runner": "generate"}, ("generate",)),
    ],
)
def test_the_files_tell_the_job(tmp_path, settings, tasks):
    assert plan(tmp_path, **settings).tasks == tasks


def test_the_tuned_length_is_a_default(tmp_path):
    assert plan(tmp_path, "roberta").wanted_length == plan(tmp_path, "roberta").max_num_batched_tokens == 2046
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 50}')
    assert plan(tmp_path).wanted_length == 50
    assert plan(tmp_path, max_model_len=200).wanted_length == 200


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"runner": "generate"}, "is an encoder"),
        ({"pipeline_parallel_size": 2}, "pipeline stages"),
        ({"enable_lora": True}, "--enable-lora is for"),
        ({"speculative_config": {"method": "ngram"}}, "--speculative-config is for"),
        ({"model_impl": "transformers"}, "--model-impl transformers is for"),
        ({"max_num_batched_tokens": 100}, "must hold the longest"),
        ({"max_model_len": 2049}, "2,048 positions only"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type must be one of"),
        ({"pooler_config": {"normalize": 1}}, "true or false"),
        ({"pooler_config": {"truncate_prompt_tokens": 0}}, "positive integer, or -1"),
        ({"pooler_config": {"step_tag_id": 3}}, "does not support 'step_tag_id'"),
        ({"pooler_config": {"normalize": True, "use_activation": False}}, "but differ"),
        ({"config": CLASSIFIER}, "2 classes"),
        ({"config": {"architectures": ["BertForTokenClassification"]}}, "neither embeds nor scores"),
        ({"config": {"position_embedding_type": "alibi"}}, "position_embedding_type must be"),
        ({"config": {**CLASSIFIER, "num_labels": 1, "sbert_ce_default_activation_function": "my.Own"}}, "torch.nn's"),
        ({"modules": [MEAN, ("LSTM", None)]}, "cannot run the module 'LSTM'"),
        ({"modules": [("Pooling", None)]}, "config.json, which is missing"),
        ({"modules": [("Pooling", {"pooling_mode": "median"})]}, "1_Pooling/config.json, pooling_mode must"),
        ({"modules": [MEAN, ("Dense", {})]}, "model.safetensors, which is missing"),
        ({"model_type": "mpnet", "modules": [MEAN]}, "cannot embed or score with the model type 'mpnet'"),
        ({"model_type": "llama", "modules": [MEAN]}, "last token only"),
        ({"model_type": "llama", "modules": [LAST], "config": {"is_causal": False}}, "both directions"),
        ({"model_type": "llama", "pooler_config": {"normalize": True}}, "--runner pooling"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_are_opened(tmp_path, settings, reason):
    with pytest.raises((CheckpointError, ConfigurationError), match=reason):
        plan(tmp_path, **settings)


@pytest.mark.parametrize("content", ["{", "3", '[{"type": 1, "path": ""}]', "[{}]"])
def test_a_damaged_list_of_modules_is_named(tmp_path, content):
    (tmp_path / "modules.json").write_text(content)
    with pytest.raises(CheckpointError, match=r"modules\.json must list modules"):
        plan(tmp_path)
