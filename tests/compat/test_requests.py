import dataclasses
import pickle

import pytest

from octavo import SamplingParams
from octavo.compat.calls import prompt_or_inputs
from octavo.engine.call_options import read_call_options
from octavo.lora.request import LoRARequest
from octavo.sampling_params import GuidedDecodingParams, StructuredOutputsParams


def test_guided_decoding_is_a_keyword_and_an_attribute():
    constraint = GuidedDecodingParams(None, "a+", None, None, None, "outlines")
    assert (constraint.regex, constraint.backend) == ("a+", "outlines")
    assigned = SamplingParams()
    assigned.guided_decoding = constraint
    replaced = dataclasses.replace(SamplingParams(), guided_decoding=constraint)
    for params in (SamplingParams(guided_decoding=constraint), assigned.clone(), replaced):
        assert params.structured_outputs == pickle.loads(pickle.dumps(params)).guided_decoding == constraint
    assert GuidedDecodingParams.from_optional(json=None, json_object=False, backend="outlines") is None


def test_two_constraints_are_refused():
    constraint = StructuredOutputsParams(regex="a+")
    with pytest.raises(ValueError, match="not both"):
        SamplingParams(structured_outputs=constraint, guided_decoding=constraint)
    with pytest.raises(ValueError, match="not both"):
        read_call_options(SamplingParams(structured_outputs=constraint), constraint=constraint)
    with pytest.raises(ValueError, match="Did you mean guided_decoding"):
        SamplingParams(guided_decodng=constraint)


def test_lora_local_path_is_a_keyword_and_an_attribute():
    request = LoRARequest("sql", 1, lora_local_path="folder")
    assert request == LoRARequest("sql", 1, "folder")
    assert request.lora_local_path == request.path == "folder"


@pytest.mark.parametrize("given", [("a", "b"), (None, None)])
def test_a_prompt_is_given_once(given):
    with pytest.raises(ValueError, match="Give the prompt once"):
        prompt_or_inputs(*given)
