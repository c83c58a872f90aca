from array import array
from types import SimpleNamespace

import pytest

from octavo import SamplingParams
from octavo.executor.batch import pack_batch
from octavo.executor.lora_manager import AdapterDirector
from octavo.executor.model_io import Outcome, Work
from octavo.lora.adapter import Adapter
from octavo.scheduler.step import Admission, Chunk, Step


class Inner:
    def pack(self, step):
        return pack_batch(step.chunks, (), 16)

    def order(self, step, batch):
        return SimpleNamespace(work=Work(batch, step.chunks, [], step.released))

    def settle(self, order, outcome):
        return []


@pytest.fixture
def director():
    return AdapterDirector(Inner(), 2)


def order(director, names):
    """A sequence of two tokens for each letter, which names its adapter. A dash has none."""
    adapters = [None if name == "-" else Adapter(name.encode(), {}) for name in names]
    admitted = [Admission(i, [1, 2], SamplingParams(), 0, frozenset(), adapter=a) for i, a in enumerate(adapters)]
    numbers = list(range(len(names)))
    step = Step([Chunk(number, 0, [1, 2], array("i", [0]), True) for number in numbers], admitted, numbers)
    return director.order(step, director.pack(step))


def run(director, names, *, fails=False):
    made = order(director, names)
    if not fails:
        director.settle(made, Outcome())
    slots = made.work.adapter_slots
    loaded = {slot: adapter.digest.decode() for slot, adapter in made.work.loaded_adapters.items()}
    return loaded, None if slots is None else slots.tolist()


def test_an_adapter_is_sent_once_and_the_least_recently_used_goes(director):
    assert run(director, "a-ba") == ({0: "a", 1: "b"}, [0, 0, -1, -1, 1, 1, 0, 0])
    assert run(director, "a") == ({}, [0, 0])
    assert run(director, "-") == ({}, None)
    assert run(director, "c") == ({1: "c"}, [1, 1])


def test_a_newcomer_spares_the_rest_of_its_step(director):
    run(director, "ab")
    assert run(director, "ca") == ({1: "c"}, [1, 1, 0, 0])


def test_a_failed_step_is_trusted_with_nothing(director):
    run(director, "ab")
    run(director, "c", fails=True)
    assert run(director, "c")[0] == {0: "c"}
    run(director, "d", fails=True)
    assert run(director, "bc")[0] == {1: "b"}


def test_a_late_step_does_not_vouch_for_a_later_load(director):
    early = order(director, "a")
    run(director, "bc")
    run(director, "a", fails=True)
    director.settle(early, Outcome())
    assert list(run(director, "a")[0].values()) == ["a"]


def test_too_many_adapters_in_a_step(director):
    with pytest.raises(RuntimeError, match="max_loras is 2"):
        order(director, "abc")
    assert run(director, "---") == ({}, None)
