"""Nomic BERT and ModernBERT, in the forms in which they are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cosine_similarity, normalize
from transformers import AutoModel, AutoModelForMaskedLM
from transformers import AutoModelForSequenceClassification as Classifier

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor.loading.plan import plan_model
from tests.models.pooling.test_pooled_outputs import MEAN, PROMPTS, assert_close, embed, logits, pooled, score
from tests.support.pooling_models import save_pooling_model, write_modules
from tests.support.tiny_models import edit_json

NOMIC_CODE = "nomic-ai/nomic-bert-2048--"
# As nomic-embed-text-v1 had them before Transformers knew the family, at the tiny model's sizes.
NOMIC_CONFIG = {
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "auto_map": {
        "AutoConfig": f"{NOMIC_CODE}configuration_hf_nomic_bert.NomicBertConfig",
        "AutoModel": f"{NOMIC_CODE}modeling_hf_nomic_bert.NomicBertModel",
    },
    "n_embd": 72,
    "n_head": 6,
    "n_inner": 107,
    "n_layer": 2,
    "n_positions": 8192,
    "vocab_size": 509,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 0.1,
    "type_vocab_size": 2,
    "scale_attn_weights": True,
    "rotary_emb_base": 50,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": 2,
    **dict.fromkeys(["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"], False),
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
}


def mean(hidden):
    return hidden.mean(0)


def test_nomic_with_its_first_config_and_its_own_code_trusted(tmp_path):
    model = save_pooling_model(tmp_path, "nomic_bert", layer_norm_eps=0.1, rope_parameters={"rope_theta": 50.0})
    assert "encoder.layers.1.attn.Wqkv.weight" in load_file(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(NOMIC_CONFIG))
    write_modules(tmp_path, MEAN)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 8192}')
    llm = LLM(str(tmp_path), trust_remote_code=True)
    assert llm.llm_engine.model_config.max_model_len == 2048
    assert_close(embed(llm), pooled(model, mean))


def test_nomic_under_the_names_of_transformers_modules(tmp_path):
    model = save_pooling_model(tmp_path, "nomic_bert", head_dim=16)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_close(embed(LLM(str(tmp_path))), normalize(pooled(model, lambda x: x[0])))


@pytest.mark.parametrize(
    ("values", "arguments", "reason"),
    [
        ({"moe_every_n_layers": 2, "activation_function": "gelu", "qkv_proj_bias": True}, {}, "moe_every_n_layers"),
        ({"prenorm": True}, {}, "prenorm"),
        ({"rotary_emb_fraction": 0.5}, {}, "rotary_emb_fraction"),
        ({"activation_function": "gelu"}, {}, "activation_function"),
        ({"max_position_embeddings": 8192}, {"max_model_len": 2049}, "rotary_scaling_factor"),
        ({"auto_map": {"AutoModel": "mine.Encoder"}}, {"trust_remote_code": True}, "mine.Encoder"),
    ],
)
def test_other_variants_of_nomic_are_refused_by_name(tmp_path, values, arguments, reason):
    (tmp_path / "config.json").write_text(json.dumps(NOMIC_CONFIG | values))
    (tmp_path / "model.safetensors").write_text("damaged")
    with pytest.raises((CheckpointError, ConfigurationError), match=reason):
        plan_model(EngineArgs(str(tmp_path), **arguments))


def test_a_masked_modernbert_with_the_keys_of_transformers_4(tmp_path):
    save_pooling_model(tmp_path, "modernbert", AutoModelForMaskedLM, num_hidden_layers=4)
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 20.0}
    edit_json(tmp_path / "config.json", ["layer_types", "rope_parameters"], position_embedding_type="sans_pos", **old)
    write_modules(tmp_path, MEAN)
    assert_close(embed(LLM(str(tmp_path))), pooled(AutoModel.from_pretrained(tmp_path), mean))


def test_a_modernbert_reranker_with_mean_pooling_and_every_bias(tmp_path):
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    head = {"num_labels": 1, "classifier_pooling": "mean", "classifier_activation": "silu"}
    model = save_pooling_model(tmp_path, "modernbert", Classifier, **biases, **head)
    assert_close(score(LLM(str(tmp_path))), logits(model, tmp_path).sigmoid())


@pytest.mark.parametrize("model_type", ["nomic_bert", "modernbert"])
def test_quantised_while_loading_and_alike_in_any_batch(tmp_path, model_type):
    expected = pooled(save_pooling_model(tmp_path, model_type), mean)
    write_modules(tmp_path, MEAN)
    llm = LLM(str(tmp_path), quantization="int8")
    vectors = embed(llm)
    assert 1e-6 < (1 - cosine_similarity(vectors, expected)).max() < 2e-3
    assert torch.equal(embed(llm, PROMPTS[4:5])[0], vectors[4])
