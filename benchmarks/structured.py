"""What a JSON schema costs in batch throughput.

python -m benchmarks.structured [MODEL]
"""

from __future__ import annotations

import statistics
import sys
import time

from octavo import LLM, SamplingParams
from octavo.sampling_params import StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["author", "editor", "printer"]},
        "biography": {"type": "string"},
    },
    "required": ["name", "age", "role", "biography"],
    "additionalProperties": False,
}
# Long enough that no output ends early, so that both runs make the same steps.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}


def main() -> None:
    llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct", speculation=False)
    prompts = [f"A JSON list of the people in publishing house number {index}:" for index in range(16)]

    def rate(constraint: StructuredOutputsParams | None) -> float:
        params = SamplingParams(temperature=0.7, max_tokens=64, ignore_eos=True, structured_outputs=constraint)
        llm.reset_prefix_cache()
        started = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started)

    schema = StructuredOutputsParams(json=SCHEMA)
    rate(schema)
    rounds = [(rate(None), rate(schema)) for _ in range(5)]
    free, constrained = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(second / first for first, second in rounds)
    print(f"free {free:.0f} tokens/s, with a schema {constrained:.0f} tokens/s, median ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
