import importlib
from pathlib import Path

import pytest

import octavo
from octavo.compat.engine_args import OLD_NAMES

DOCS = Path(__file__).parents[1] / "docs"
POOLED = "EmbeddingOutput EmbeddingRequestOutput PoolingOutput PoolingRequestOutput ScoringOutput ScoringRequestOutput"
# Each of these is a promise. Add to the list with care, and take nothing away.
SURFACE = {
    "octavo": "LLM AsyncEngineArgs AsyncLLM AsyncLLMEngine CompletionOutput EngineArgs LLMEngine PromptType "
    "RequestOutput SamplingParams TextPrompt TokensPrompt __version__ __version_tuple__ PoolingParams " + POOLED,
    "octavo.beam_search": "BeamSearchOutput BeamSearchSequence",
    "octavo.engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "octavo.engine.async_llm_engine": "AsyncEngineArgs AsyncLLMEngine",
    "octavo.engine.llm_engine": "LLMEngine",
    "octavo.entrypoints.llm": "LLM",
    "octavo.errors": "CheckpointError ConfigurationError EngineDeadError GenerationError InvalidRequestError "
    "OctavoError",
    "octavo.inputs": "PromptType TextPrompt TokensPrompt",
    "octavo.logprobs": "Logprob PromptLogprobs SampleLogprobs",
    "octavo.lora.request": "LoRARequest",
    "octavo.outputs": "CompletionOutput Logprob RequestOutput RequestStateStats " + POOLED,
    "octavo.pooling_params": "PoolingParams",
    "octavo.renderers.hf": "resolve_chat_template",
    "octavo.sampling_params": "BeamSearchParams GuidedDecodingParams LogitsProcessor RequestOutputKind "
    "SamplingParams StructuredOutputsParams",
    "octavo.sequence": "Logprob PromptLogprobs SampleLogprobs",
    "octavo.tokenizers": "get_tokenizer",
    "octavo.transformers_utils.tokenizer": "get_tokenizer",
    "octavo.utils": "FlexibleArgumentParser random_uuid",
    "octavo.utils.argparse_utils": "FlexibleArgumentParser",
    "octavo.v1.engine.async_llm": "AsyncLLM",
    "octavo.v1.engine.llm_engine": "LLMEngine",
    "octavo.v1.metrics.reader": "Counter Gauge Metric",
}


@pytest.mark.parametrize("module", SURFACE)
def test_public_names_exist_and_are_in_the_reference(module):
    (row,) = (line for line in (DOCS / "api.md").read_text("utf-8").splitlines() if line.startswith(f"| `{module}` |"))
    for name in SURFACE[module].split():
        assert hasattr(importlib.import_module(module), name)
        assert f"`{name}`" in row


def test_the_package_exports_nothing_else():
    assert sorted(octavo.__all__) == sorted(SURFACE["octavo"].split())


def test_every_argument_and_old_name_is_documented():
    def missing(names, page):
        return [name for name in names if f"`{name}`" not in (DOCS / page).read_text("utf-8")]

    assert missing(OLD_NAMES, "from-vllm.md") == []
    assert missing([*vars(octavo.EngineArgs("m")), *octavo.SamplingParams.__dataclass_fields__], "api.md") == []
