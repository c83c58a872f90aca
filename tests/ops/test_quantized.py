import pytest
import torch

from octavo.ops.interface import Projection
from octavo.weights.codes import BIT_WIDTHS, pack_codes
from octavo.weights.forms import Float8Weight, FloatWeight, Groups, IntegerWeight, TableWeight
from octavo.weights.quantize import NF4_TABLE
from tests.support.ops import assert_matches_reference, run

OUTPUTS = 45


def groups(columns, size, dtype, low=0.5, high=1.5):
    return Groups((low + torch.rand(OUTPUTS, -(-columns // size)) * (high - low)).to(dtype), size)


def codes(columns, bits):
    return pack_codes(torch.randint(2**bits, (OUTPUTS, columns), dtype=torch.uint8), bits)


def integers(bits, size, dtype=torch.float16, zero_points=False, offsets=False, two_levels=False):
    def make(columns, **common):
        def levels(small_type, low):
            first = groups(columns, size, dtype, 0.5 / 2**bits, 1.5 / 2**bits)
            return (
                (groups(columns, size, small_type, low, 4), groups(columns, 256, dtype, 0.01, 0.02))
                if two_levels
                else (first,)
            )

        return IntegerWeight(
            codes=codes(columns, bits),
            bits=bits,
            scales=levels(torch.int8, -4),
            zero_points=groups(columns, size, torch.uint8, 0, 2**bits)
            if zero_points
            else 2 ** (bits - 1) * (not offsets),
            offsets=levels(torch.uint8, 0) if offsets else (),
            **common,
        )

    return make


def table(columns, **common):
    # Entries that int8 holds exactly.
    entries = torch.cat([torch.tensor([-127, 127]), torch.randint(-127, 128, (14,))]) / 127
    return TableWeight(codes=codes(columns, 4), table=entries, scales=(groups(columns, 64, torch.float32),), **common)


def float8(size):
    def make(columns, **common):
        finite = torch.randint(0x7F, (OUTPUTS, columns)) + 0x80 * torch.randint(2, (OUTPUTS, columns))
        scales = (groups(columns, size, torch.bfloat16, 0.002, 0.004),)
        return Float8Weight(codes=finite.to(torch.uint8).view(torch.float8_e4m3fn), scales=scales, **common)

    return make


FORMS = {
    **{f"int{bits}": integers(bits, 32) for bits in BIT_WIDTHS},
    **{f"int{bits}, groups of 16": integers(bits, 16, torch.float32, zero_points=True) for bits in BIT_WIDTHS},
    "int4, zero points": integers(4, 128, torch.bfloat16, zero_points=True),
    "int4, groups of 48": integers(4, 48, zero_points=True, offsets=True),
    "int5, two levels": integers(5, 32, offsets=True, two_levels=True),
    "int6, two levels": integers(6, 16, two_levels=True),
    "int8, by row": integers(8, 10_000, zero_points=True),
    "table": table,
    "float8, by row": float8(10_000),
    "float8, blocks": float8(128),
}


def largest_activation(weight):
    return 120 if isinstance(weight, IntegerWeight) and weight.bits <= 4 else 127


def exact_activations(rows, width, largest):
    """Values that rounding to -largest..largest does not change, at another scale in each unit of 32."""
    units = torch.randint(-largest, largest + 1, (rows, -(-width // 32), 32)).float()
    units[..., 0] = largest
    return (units * torch.rand(rows, units.shape[1], 1) / largest / width**0.5).flatten(1)[:, :width].contiguous()


def linear(*weights):
    return lambda ops: ops.linear([Projection(ops.matrix(weight)) for weight in weights])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [7, 64, 300, 3420])
@pytest.mark.slow
def test_products_and_rows(cpu, form, inputs):
    weight = FORMS[form](inputs, inputs=inputs)
    for rows in [*range(1, 14), 60] if inputs == 300 else [17]:
        assert_matches_reference(cpu, linear(weight), exact_activations(rows, inputs, largest_activation(weight)))
    assert_matches_reference(cpu, lambda ops: ops.embedding(ops.matrix(weight)), [0, 44, 17, 32], tolerance=1e-6)


@pytest.mark.parametrize("form", ["int4, zero points", "table", "float8, blocks"])
def test_input_order_with_padding_and_repeats(cpu, form):
    order = torch.randint(-1, 90, (200,), dtype=torch.int32)
    weight = FORMS[form](200, inputs=90, input_order=order)
    assert_matches_reference(cpu, linear(weight), torch.randn(15, 90).sign() / 10)
    assert_matches_reference(cpu, lambda ops: ops.embedding(ops.matrix(weight)), [3, 40])


@pytest.mark.slow
def test_fused_parts_may_differ(cpu):
    weights = [FloatWeight(torch.randn(OUTPUTS, 100)), *(make(100, inputs=100) for make in FORMS.values())]
    inputs = exact_activations(29, 100, 1)
    assert_matches_reference(cpu, linear(*weights), inputs)

    def gated(ops):
        return ops.gated_linear(Projection(ops.matrix(weights[1])), Projection(ops.matrix(weights[-1])), "silu")

    assert_matches_reference(cpu, gated, inputs)


@pytest.mark.parametrize("bits", BIT_WIDTHS)
@pytest.mark.parametrize("group_size", [16, 32, 256])
def test_extreme_inputs_are_exact(cpu, bits, group_size):
    top, width = 2**bits - 1, 256
    patterns = torch.stack(
        [torch.ones(width), torch.zeros(width), *(torch.arange(width) // n % 2 for n in (1, 2, 4))]
    ).long()
    weights = patterns * top
    for zero_point in (0, 2 ** (bits - 1), top):
        weight = IntegerWeight(
            codes=pack_codes(weights.to(torch.uint8), bits),
            bits=bits,
            inputs=width,
            scales=(Groups(torch.ones(len(weights), width // group_size), group_size),),
            zero_points=zero_point,
        )
        inputs = (patterns * 2 - 1) * largest_activation(weight)
        assert torch.equal(run(cpu, linear(weight), inputs.float()), (inputs @ (weights - zero_point).T).float())


def test_rounding_is_as_fine_as_int8_allows_and_an_outlier_affects_only_its_unit(cpu):
    weight = FORMS["int8"](960, inputs=960)
    weight.scales[0].values[:, 3] = 0
    inputs = torch.randn(20, 960)
    inputs[:, 100] = 5000
    expected = inputs @ weight.dequantize().T
    assert (run(cpu, linear(weight), inputs) - expected).norm() < 0.007 * expected.norm()


def test_the_nf4_table_is_kept_to_half_a_percent_of_its_range(cpu):
    every_code = pack_codes(torch.arange(16, dtype=torch.uint8)[None], 4)
    weight = TableWeight(
        codes=every_code, table=torch.tensor(NF4_TABLE), inputs=16, scales=(Groups(torch.ones(1, 1), 64),)
    )
    assert (run(cpu, lambda ops: ops.embedding(ops.matrix(weight)), [0]) - weight.table).abs().max() < 0.005


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(cpu, bad):
    inputs = torch.randn(3, 64)
    inputs[1, 37], inputs[2] = bad, 0
    output = run(cpu, linear(FORMS["int4"](64, inputs=64)), inputs)
    assert output[0].isfinite().all()
    assert output[1].isnan().all()
    assert not output[2].any()
