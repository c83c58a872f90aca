import random
from collections import Counter

import pytest

from octavo import SamplingParams
from octavo.sampling.penalties import PenaltyTable


@pytest.mark.parametrize("last_n", [1, 5, 64, 1000])
def test_with_a_limit_only_the_last_tokens_count(last_n):
    rng = random.Random(last_n)
    tokens = rng.choices(range(12), k=20)
    table = PenaltyTable(
        SamplingParams(presence_penalty=1, frequency_penalty=0.5, penalty_last_n=last_n), tokens.copy()
    )
    for _ in range(200):
        table.copy().add(99)
        penalties = table.current()
        expected = {token: 1 + count / 2 for token, count in Counter(tokens[-last_n:]).items()}
        assert sorted(zip(penalties.token_ids, penalties.values, strict=True)) == sorted(expected.items())
        tokens.append(rng.randrange(12))
        table.add(tokens[-1])


def test_a_limit_of_zero_turns_the_penalties_off():
    assert not PenaltyTable.is_needed(SamplingParams(repetition_penalty=2, penalty_last_n=0))
