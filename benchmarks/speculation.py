"""Decoding with and without speculation, on a task that copies a text with small changes.

python -m benchmarks.speculation [--model MODEL] [--draft MODEL] [--batch]
"""

import argparse
import statistics
from functools import partial

from benchmarks.batch_load import CLIENTS, compare
from octavo import LLM, CompletionOutput, SamplingParams

ROUNDS = 3
CODE = '''```python
def price_of_order(order, catalogue, tax_rate):
    """Add up the lines of an order, with discounts and tax."""
    total = 0
    for line in order.lines:
        product = catalogue.find(line.product_id)
        if product is None:
            raise KeyError(f"unknown product {line.product_id}")
        total += product.price * line.quantity
    if order.coupon is not None:
        total -= order.coupon.discount_for(total)
    if total < order.free_shipping_from:
        total += order.shipping_fee
    return round(total * (1 + tax_rate), 2)
```'''
TASK = f"{CODE}\n\nRewrite this function with type hints, and call it order_price."


def decode(llm: LLM) -> tuple[CompletionOutput, float]:
    """The answer, and its rate after the first token. A draft model's reading of the prompt counts against it."""
    params = SamplingParams(temperature=0, max_tokens=160)
    [result] = llm.chat([{"role": "user", "content": TASK}], params, use_tqdm=False)
    [answer] = result.outputs
    return answer, (len(answer.token_ids) - 1) / (result.metrics.last_token_ts - result.metrics.first_token_ts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", action="store_true", help="Run the batch load instead, where drafts rarely pay.")
    options = parser.parse_args()
    configs = {"off": None, "n-gram": {"method": "ngram"}, "draft model": {"model": options.draft}}
    start = partial(LLM, options.model, max_num_seqs=CLIENTS)
    if options.batch:
        engines = {name: start(speculative_config=config) for name, config in configs.items()}
        compare({name: partial(llm.generate, use_tqdm=False) for name, llm in engines.items()}, rounds=3)
        return
    rates: dict[str, list[float]] = {name: [] for name in configs}
    answers = []
    for _ in range(ROUNDS):
        for name, config in configs.items():
            # A new engine each time, so that none has seen the text or learnt its rates from it.
            with start(speculative_config=config) as llm:
                answer, rate = decode(llm)
            answers.append(answer)
            rates[name].append(rate)
    if any(answer != answers[0] for answer in answers):
        raise SystemExit("The answers differ.")
    lines = [line for line in answers[0].text.splitlines() if line.strip()]
    changed = sum(line not in CODE.splitlines() for line in lines)
    print(f"{len(answers[0].token_ids)} tokens, the same in every run; {changed} of {len(lines)} lines are not copies")
    for name, own in rates.items():
        ratios = [ours / plain for ours, plain in zip(own, rates["off"], strict=True)]
        print(
            f"{name:12} {statistics.median(own):6.1f} tokens/s  {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
