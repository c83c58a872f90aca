"""Complete a batch of prompts, and then a conversation. Takes the engine's flags, such as --model."""

from octavo import LLM, EngineArgs, SamplingParams
from octavo.utils import FlexibleArgumentParser

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
llm = LLM(**vars(parser.parse_args()))
params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=32)

for result in llm.generate(["The capital of France is", "Bread is made of"], params):
    print(f"{result.prompt!r} -> {result.outputs[0].text!r}")

[result] = llm.chat([{"role": "user", "content": "Name three rivers."}], params)
print(f"Answer: {result.outputs[0].text!r}")
