from array import array
from types import SimpleNamespace

import pytest

from octavo import SamplingParams
from octavo.executor.batch import pack_batch
from octavo.executor.lora_manager import LoRAManager
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.lora.adapter import Adapter
from octavo.scheduler.step import Chunk, NewSequence, Step


class Inner:
    def pack(self, step):
        return pack_batch(step.chunks, (), 16)

    def prepare_inputs(self, step, batch):
        return SimpleNamespace(model_input=ModelInput(batch, step.chunks, [], step.released))

    def process_outputs(self, prepared, model_output):
        return []


@pytest.fixture
def processor():
    return LoRAManager(Inner(), 2)


def prepare_inputs(processor, names):
    """A sequence of two tokens for each letter, which names its adapter. A dash has none."""
    adapters = [None if name == "-" else Adapter(name.encode(), {}) for name in names]
    admitted = [NewSequence(i, [1, 2], SamplingParams(), 0, frozenset(), adapter=a) for i, a in enumerate(adapters)]
    numbers = list(range(len(names)))
    step = Step([Chunk(number, 0, [1, 2], array("i", [0]), True) for number in numbers], admitted, numbers)
    return processor.prepare_inputs(step, processor.pack(step))


def run(processor, names, *, fails=False):
    made = prepare_inputs(processor, names)
    if not fails:
        processor.process_outputs(made, ModelOutput())
    slots = made.model_input.adapter_slots
    loaded = {slot: adapter.digest.decode() for slot, adapter in made.model_input.loaded_adapters.items()}
    return loaded, None if slots is None else slots.tolist()


def test_an_adapter_is_sent_once_and_the_least_recently_used_goes(processor):
    assert run(processor, "a-ba") == ({0: "a", 1: "b"}, [0, 0, -1, -1, 1, 1, 0, 0])
    assert run(processor, "a") == ({}, [0, 0])
    assert run(processor, "-") == ({}, None)
    assert run(processor, "c") == ({1: "c"}, [1, 1])


def test_a_newcomer_spares_the_rest_of_its_step(processor):
    run(processor, "ab")
    assert run(processor, "ca") == ({1: "c"}, [1, 1, 0, 0])


def test_a_failed_step_is_trusted_with_nothing(processor):
    run(processor, "ab")
    run(processor, "c", fails=True)
    assert run(processor, "c")[0] == {0: "c"}
    run(processor, "d", fails=True)
    assert run(processor, "bc")[0] == {1: "b"}


def test_a_late_step_does_not_vouch_for_a_later_load(processor):
    early = prepare_inputs(processor, "a")
    run(processor, "bc")
    run(processor, "a", fails=True)
    processor.process_outputs(early, ModelOutput())
    assert list(run(processor, "a")[0].values()) == ["a"]


def test_too_many_adapters_in_a_step(processor):
    with pytest.raises(RuntimeError, match="max_loras is 2"):
        prepare_inputs(processor, "abc")
    assert run(processor, "---") == ({}, None)
