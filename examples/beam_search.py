"""Find a prompt's likeliest continuations."""

import argparse

from octavo import LLM
from octavo.sampling_params import BeamSearchParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
llm = LLM(parser.parse_args().model)

[result] = llm.beam_search(
    [{"prompt": "The best thing about winter is"}], BeamSearchParams(beam_width=4, max_tokens=12)
)
for beam in result.sequences:
    print(f"{beam.cum_logprob:.2f} {beam.text!r}")
