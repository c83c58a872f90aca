from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.cuda.products import form_of
from octavo.ops.interface import Projection
from octavo.weights.sharding import cut_unit, select_columns
from tests.support.cuda import make_target
from tests.support.cuda_products import assert_close, on_device, random_table
from tests.support.cuts import assert_holds, held_bytes
from tests.support.weight_forms import FORMS, RARE_FORMS, random_weight

CUTS = [(0, 1792), (1792, 3420), (0, 1710), (1710, 3420), (768, 1536), (48, 80), (257, 258), (3419, 3420), (1, 3419)]


@pytest.fixture(params=_native.usable_instruction_sets())
def cpu(request):
    torch.manual_seed(0)
    return CpuOps(request.param, 1)


def shuffled(form, inputs):
    return replace(random_weight(form, 8, inputs), input_order=torch.randperm(inputs).int())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_any_cut(cpu, form):
    whole = random_weight(form, 9, 3420)
    for start, stop in CUTS:
        assert_holds(cpu, select_columns(whole, slice(start, stop)), whole.dequantize()[:, start:stop])
    twice = select_columns(select_columns(whole, slice(100, 3000)), slice(1001, 2000))
    assert_holds(cpu, twice, whole.dequantize()[:, 1101:2100])


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.slow
def test_any_cut_of_an_input_order(cpu, form):
    # With padding and repeats; and with so few columns that a cut may keep none.
    for whole in [shuffled(form, 700), *(random_weight(form, 9, 700, columns=count) for count in (900, 5))]:
        for start, stop in [(0, 384), (351, 700), (100, 187), (5, 6)]:
            assert_holds(cpu, select_columns(whole, slice(start, stop)), whole.dequantize()[:, start:stop])


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        ("float", 32),
        ("fp4", 32),
        ("float8, by row", 32),
        ("nf4", 64),
        ("int4, groups of 48", 96),
        ("int4, zero points", 128),
        ("int6, two levels", 256),
    ],
)
def test_cuts_on_the_unit_add_nothing(form, unit):
    whole = random_weight(form, 4, 3420)
    assert cut_unit(whole) == unit
    shards = [select_columns(whole, slice(*ends)) for ends in pairwise([0, 3 * unit, 10 * unit, 3420])]
    assert all(getattr(shard, "input_order", None) is None for shard in shards)
    # Each shard has its own copy of a row's scale.
    assert sum(map(held_bytes, shards)) == held_bytes(whole) + (2 * 4 * 4 if "by row" in form else 0)


def test_a_cut_inside_a_group_adds_less_than_a_group():
    assert select_columns(random_weight("int4, zero points", 4, 29568), slice(14784, 29568)).columns == 14784 + 64


@pytest.mark.parametrize(("ranks", "most"), [(2, 0.76), (4, 0.46), (8, 0.28)])
def test_shares_of_shuffled_inputs_are_small_and_alike(ranks, most):
    """A GPU compiles its kernels for each form, and wants all experts in one."""
    torch.manual_seed(0)
    wholes = [shuffled("int4, zero points", 14336) for _ in range(12)]
    shards = [select_columns(whole, slice(14336 // ranks, 2 * 14336 // ranks)) for whole in wholes]
    assert len({form_of(Projection(shard)) for shard in shards}) == 1
    assert held_bytes(shards[0]) < most * held_bytes(wholes[0])


def test_an_order_that_wastes_the_most(cpu):
    """Each group keeps one column more than fills its runs."""
    kept = torch.arange(64 * 128) % 128 < 65
    order = torch.cat([kept.nonzero(), (~kept).nonzero()])[:, 0].argsort().int()
    whole = replace(random_weight("int4, zero points", 4, len(order)), input_order=order)
    assert_holds(cpu, select_columns(whole, slice(0, 64 * 65)), whole.dequantize()[:, : 64 * 65])


def test_all_the_columns_are_the_weight_itself():
    whole = shuffled("nf4", 200)
    assert select_columns(whole, slice(None)) is whole is select_columns(whole, slice(0, 200))


@pytest.mark.parametrize("columns", [slice(3, 3), slice(0, 65), slice(-8, None), slice(0, 64, 2)])
def test_what_is_no_range_is_refused(columns):
    with pytest.raises(ValueError, match="no range"):
        select_columns(random_weight("int4", 4, 64), columns)


@pytest.mark.parametrize(
    "form", ["int4, zero points", "int6, two levels", "nf4", "float8, blocks", "int8, by row", *RARE_FORMS]
)
@pytest.mark.slow
def test_triton_multiplies_by_cuts(form):
    pytest.importorskip("triton")
    from octavo.ops.cuda.products import make_product

    target = make_target(torch.float32)
    for whole in (random_weight(form, 8, 700), shuffled(form, 700)):
        inputs, shard = random_table(target, 2, 207), select_columns(whole, slice(301, 508))
        product = make_product("triton", target, on_device(target, Projection(shard)))(inputs)
        assert_close(target, product, inputs.cpu() @ whole.dequantize()[:, 301:508].T)
