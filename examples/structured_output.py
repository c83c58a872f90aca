"""Make the model answer in JSON that obeys a schema."""

import argparse
from typing import Literal

from pydantic import BaseModel

from octavo import LLM, SamplingParams
from octavo.sampling_params import StructuredOutputsParams


class Review(BaseModel, extra="forbid"):
    sentiment: Literal["positive", "negative"]
    would_return: bool


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
llm = LLM(parser.parse_args().model)

constraint = StructuredOutputsParams(json=Review.model_json_schema(), disable_any_whitespace=True)
[result] = llm.chat(
    [{"role": "user", "content": "Rate this review in JSON: The soup was superb, and we will be back."}],
    SamplingParams(temperature=0, max_tokens=100, structured_outputs=constraint),
)
print(repr(Review.model_validate_json(result.outputs[0].text)))
