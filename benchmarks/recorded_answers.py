"""Shows that a change leaves every answer bitwise as it was.

    python -m benchmarks.recorded_answers FOLDER    # before the change: makes tiny models, and records their answers
    python -m benchmarks.recorded_answers FOLDER    # after it: compares

The cases cover every family and weight form, adapters, speculation, images, pooling and two ranks.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from octavo import LLM, SamplingParams
from octavo.lora.request import LoRARequest

_NGRAM = {"speculative_config": {"method": "ngram"}}
_SPLITS = {"tp": {"tensor_parallel_size": 2}, "pp": {"pipeline_parallel_size": 2}}


def make_cases(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """A case is the arguments of `LLM`, and perhaps an `adapter`, an image's `placeholder` or `embeds`."""
    import torch

    from tests.models.test_families import CASES, save
    from tests.support import gguf_models, pooling_models, vision_models
    from tests.support.peft_adapters import ATTENTION, save_adapter
    from tests.support.quantized_models import SCHEMES, save_quantized
    from tests.support.tiny_models import save_tiny_model

    models = {case: save(folder / case, case) for case in CASES}
    for case, model in models.items():
        yield case, {"model": model}
        yield f"{case}, reference", {"model": model, "backend": "reference"}
        yield f"{case}, bfloat16", {"model": model, "dtype": "bfloat16"}
    for case in ("llama", "gemma3", "mistral", "mixtral"):
        adapter = save_adapter(folder / f"{case} adapter", models[case], target_modules=ATTENTION)
        yield f"{case}, adapter", {"model": models[case], "enable_lora": True, "adapter": adapter}
        yield f"{case}, ngram", {"model": models[case], **_NGRAM}
        yield f"{case}, draft", {"model": models[case], "speculative_config": {"model": models["mistral"]}}
    for case in ("gemma3", "mixtral"):
        for name, split in _SPLITS.items():
            yield f"{case}, {name}", {"model": models[case], **split}
    yield "fallback", {"model": models["gemma2"], "model_impl": "transformers"}

    wide = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    floats = save_tiny_model(folder / "wide", "qwen2", dtype=torch.bfloat16, **wide)
    experts = save_tiny_model(folder / "wide experts", "mixtral", dtype=torch.bfloat16, num_local_experts=4, **wide)
    for scheme in SCHEMES:
        save_quantized(floats, folder / scheme, scheme, dequantized=False)
        yield scheme, {"model": str(folder / scheme)}
    for method in ("int8", "int4", "fp8", "bitsandbytes"):
        yield f"experts, {method}", {"model": experts, "quantization": method}
    for kind in ("F16", *gguf_models.LEGACY_TYPES, *gguf_models.K_TYPES):
        gguf_models.save_gguf(folder / f"{kind}.gguf", gguf_models.tiny_model(**wide), kind)
        yield kind, {"model": str(folder / f"{kind}.gguf")}
    for kind in vision_models.KINDS:
        model = vision_models.save_tiny_vision_model(folder / kind, kind)
        yield kind, {"model": str(model), "placeholder": vision_models.image_placeholder(kind)}
    for kind in pooling_models.ENCODERS:
        pooling_models.save_pooling_model(folder / kind, kind)
        yield kind, {"model": str(folder / kind), "embeds": True}


def answers(adapter: str = "", placeholder: str = "", embeds: bool = False, **arguments: Any) -> list[Any]:
    generator = random.Random(0)
    prompts: list[Any] = [[generator.randrange(3, 500) for _ in range(length)] for length in (3, 40, 100)]
    with LLM(**arguments, **({} if embeds else {"max_num_batched_tokens": 128})) as llm:
        if embeds:
            return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)]
        # The long one repeats itself, so that drafts are right, and passes every window.
        prompts.append(prompts[2] * 3)
        if placeholder:
            image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (140, 168, 3), np.uint8))
            prompts.append({"prompt": f"See {placeholder} here", "multi_modal_data": {"image": image}})
        request = LoRARequest("adapter", 1, adapter) if adapter else None
        found = []
        # The second round finds the prompts in the prefix cache.
        for sampling in ({"temperature": 0}, {"temperature": 0.9, "seed": 1}):
            params = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=3, **sampling)
            for result in llm.generate(prompts, params, use_tqdm=False, lora_request=request):
                [output] = result.outputs
                logprobs = [[[token, entry.logprob] for token, entry in top.items()] for top in output.logprobs]
                found.append([list(output.token_ids), logprobs])
        return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", default="", metavar="TEXT", help="compare only the cases with this in their name")
    options = parser.parse_args()
    path = options.folder / "answers.json"
    if not path.exists():
        record = {name: [case, answers(**case)] for name, case in make_cases(options.folder.resolve())}
        path.write_text(json.dumps(record))
        print(f"Recorded {len(record)} cases.")
        return 0
    record = {name: entry for name, entry in json.loads(path.read_text()).items() if options.k in name}
    changed = [name for name, (case, expected) in record.items() if answers(**case) != expected]
    print(f"{len(record) - len(changed)} of {len(record)} cases are bitwise the same.", *changed, sep="\n")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
