from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.sampling.rules import TokenRules
from octavo.sampling_params import SamplingParams

tokens = st.integers(0, 2)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    words=st.lists(st.tuples(st.lists(tokens, min_size=1, max_size=4), st.integers(0, 50)), min_size=1, max_size=15),
    output=st.lists(tokens, max_size=6),
)
def test_bans_equal_a_plain_search(words, output):
    rules = TokenRules.build(SamplingParams(), [[*before, last] for before, last in words], None, 51)
    found = {int(token_id) for token_ids in rules.bans.after(output) for token_id in token_ids}
    assert found == {last for before, last in words if output[-len(before) :] == before}
