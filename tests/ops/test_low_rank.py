import numpy as np
import pytest
import torch

from octavo.lora.adapter import LowRank
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.interface import Projection
from octavo.ops.reference.backend import ReferenceOps
from tests.support.low_rank import random_update
from tests.support.ops import run
from tests.support.weight_forms import random_weight

# By slot and by projection. None leaves the matrix alone.
RANKS = [(16, 1), (None, 7), (33, 64), (None, None)]


class Case:
    def __init__(self, outputs, inputs, form="float", gated=False):
        self.inputs, self.gated = inputs, gated
        self.weights = [random_weight(form, count, inputs) for count in (outputs, outputs if gated else 40)]
        self.biases = [torch.randn(outputs), None]
        self.updates = [
            [rank and random_update(*weight.shape, rank) for weight, rank in zip(self.weights, ranks, strict=True)]
            for ranks in RANKS
        ]

    def bind(self, ops, adapted=True, dtype=torch.float32):
        rows = ops.adapter_rows(len(RANKS), 64, dtype)
        self.sites = [rows.updates(*weight.shape) if adapted else None for weight in self.weights]
        parts = list(map(Projection, map(ops.matrix, self.weights), self.biases, self.sites))
        program = ops.program(ops.gated_linear(*parts, "silu") if self.gated else ops.linear(parts), 1)
        # After the tape is recorded, as in an engine.
        for slot, updates in enumerate(self.updates * adapted):
            for site, update in zip(self.sites, updates, strict=True):
                site.load(slot, update)

        def call(x, slots):
            rows.assign(None if slots is None else np.array(slots, np.int32))
            if isinstance(ops, CpuOps):
                ops.context.poison()
            return ops.to_tensor(program(ops.from_tensor(x)))

        return call

    def sample_request(self, rows):
        return torch.randn(rows, self.inputs), torch.randint(-1, len(RANKS), (rows,)).tolist()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 32), (107, 73), (33, 1100)])
@pytest.mark.slow
def test_matches_reference(cpu, outputs, inputs, gated):
    case = Case(outputs, inputs, gated=gated)
    ours, reference = case.bind(cpu), case.bind(ReferenceOps())
    for rows in (0, 1, 5, 16, 430):
        x, slots = case.sample_request(rows)
        torch.testing.assert_close(ours(x, slots), reference(x, slots), atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("form", ["int4", "nf4", "float8, blocks"])
def test_a_quantised_base_gets_an_unrounded_update(cpu, form):
    case = Case(70, 256, form)
    ours, reference, (x, slots) = case.bind(cpu), case.bind(ReferenceOps()), case.sample_request(30)
    expected = reference(x, slots) - reference(x, None)
    assert expected.abs().max() > 1
    torch.testing.assert_close(ours(x, slots) - ours(x, None), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("factor", [1.0, 2.0**-40, 2.0**40])
def test_a_model_of_16_bits_keeps_updates_in_float16_whatever_their_range(cpu, factor):
    def change_all(change):
        case.updates = [[update and LowRank(*change(*update)) for update in slot] for slot in case.updates]

    case = Case(107, 73)
    x, slots = case.sample_request(30)
    exact = case.bind(ReferenceOps())(x, slots)
    change_all(lambda down, up: (down * factor, up / factor))
    rounded = case.bind(cpu, dtype=torch.bfloat16)(x, slots)
    assert 1e-5 < (rounded - exact).abs().max() < 2e-3
    # An adapter that was saved in bfloat16 loses nothing.
    change_all(lambda *halves: [torch.from_numpy(half).bfloat16().float().numpy() for half in halves])
    assert torch.equal(case.bind(cpu, dtype=torch.bfloat16)(x, slots), case.bind(cpu)(x, slots))


@pytest.mark.parametrize(("form", "dtype"), [("float", torch.float32), ("int4", torch.float16)])
def test_a_row_depends_on_its_own_adapter_alone(cpu, form, dtype):
    case = Case(107, 1120, form, gated=True)
    ours, (x, slots) = case.bind(cpu, dtype=dtype), case.sample_request(230)
    together = ours(x, slots)
    assert torch.equal(together, torch.cat([ours(x[[row]], [slot]) for row, slot in enumerate(slots)]))
    base = case.bind(cpu, adapted=False)(x, None)
    assert torch.equal(ours(x, None), base)
    assert (together == base).all(1).tolist() == [slot in (-1, 3) for slot in slots]


def test_a_slot_forgets_its_last_adapter(cpu):
    case = Case(40, 50)
    ours, (x, _) = case.bind(cpu), case.sample_request(3)
    expected = ours(x, [1] * 3)
    for site, update in zip(case.sites, case.updates[1], strict=True):
        site.load(2, update)
    assert torch.equal(ours(x, [2] * 3), expected)


def test_bad_arguments(cpu):
    case = Case(40, 50)
    ours, (x, _) = case.bind(cpu), case.sample_request(2)
    update = random_update(40, 50, 2)
    for message, call in [
        ("no such adapter slot", lambda: ours(x, [0, 4])),
        ("no such adapter slot", lambda: ours(x, [0, -2])),
        ("each row needs", lambda: ours(x, [0, 0, 0])),
        ("no such adapter slot", lambda: case.sites[0].load(4, update)),
        ("does not match", lambda: case.sites[0].load(0, random_update(41, 50, 2))),
        ("one rank", lambda: case.sites[0].load(0, update._replace(down=update.down[:1]))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    misfit = Projection(cpu.matrix(random_weight("float", 40, 49)), None, case.sites[0])
    with pytest.raises(ValueError, match="shape of their matrix"):
        run(cpu, lambda ops: ops.linear([misfit]), x)
