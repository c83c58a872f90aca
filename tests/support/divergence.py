"""How far an engine's answers are from those of Transformers in float32."""

import torch
from transformers import AutoConfig

from octavo import LLM
from tests.support.image_prompts import all_token_ids, greedy, image_prompt, noise, reference_logprobs
from tests.support.logits import mean_kl, random_token_ids, transformers_logprobs

SMALL = {"max_num_seqs": 2, "max_model_len": 256, "num_gpu_blocks_override": 48, "gpu_memory_utilization": 0.2}


def divergence(model, floats=None, *, kind=None, **arguments):
    """The mean KL over the tokens generated for two prompts. With `kind`, a vision model's, the first has an image.

    `floats` is a checkpoint with the values that the model's stand for.
    """
    floats, size = floats or model, AutoConfig.from_pretrained(floats or model).get_text_config().vocab_size
    images = [noise(84, 56)] if kind else []
    prompts = [{"prompt_token_ids": random_token_ids(length, 500, length)} for length in (37, 3)]
    prompts[0] = image_prompt(kind, images) if kind else prompts[0]
    with LLM(str(model), max_logprobs=size, **{**SMALL, **arguments}) as llm:
        results = llm.generate(prompts, greedy(max_tokens=4, logprobs=size), use_tqdm=False)
    actual, expected = [], []
    for result, own_images in zip(results, (images, []), strict=True):
        [output], token_ids = result.outputs, all_token_ids(result)
        assert output.finish_reason == "length", output.stop_reason
        actual += [[position[token].logprob for token in range(size)] for position in output.logprobs]
        whole = reference_logprobs(floats, token_ids, own_images) if kind else transformers_logprobs(floats, token_ids)
        expected.append(whole[-5:-1])
    assert torch.cat(expected).std(1).min() > 0.5, "near-uniform logits would match anything"
    result = mean_kl(torch.cat(expected), torch.tensor(actual))
    print(f"mean KL {result:.1e}")
    return result
