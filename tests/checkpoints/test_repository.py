import pytest
from huggingface_hub import constants

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model


def test_only_the_needed_files_are_downloaded_and_the_weights_last(smollm2, tmp_path):
    plan = plan_model(EngineArgs(smollm2, download_dir=tmp_path))
    assert tmp_path in plan.source.folder.parents
    assert {path.name for path in plan.source.folder.iterdir()} == {
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_cached_model_starts_offline(smollm2, monkeypatch):
    LLM(smollm2).close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with LLM(smollm2) as llm:
        assert llm.generate("Hello", use_tqdm=False)[0].finished
    with pytest.raises(CheckpointError, match=r"Cannot get some/other.*offline"):
        LLM("some/other")


@pytest.mark.parametrize("name", ["./absent", "a/b/c", "", "two words"])
def test_a_name_that_can_be_no_model(name):
    with pytest.raises(CheckpointError, match=r"does not exist|neither a folder"):
        LLM(name)
