// Compiled once for each instruction set: OCTAVO_ISA names its namespace, OCTAVO_VECTOR its vector layer.
#include "kernels/table.h"

#include "kernels/attention.h"
#include "kernels/float_product.h"
#include "kernels/low_rank.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"
#include "kernels/states.h"

namespace octavo::OCTAVO_ISA {

void set_integer_kernels(Kernels& kernels);

const Kernels& kernels() {
  static const Kernels table = [] {
    Kernels made{};
    set_integer_kernels(made);
    made.floats = {sizeof(FloatSlice), prepare_floats, multiply_floats, unpack_floats};
    made.finish_panel = finish_panel;
    made.add = add;
    made.scale = scale;
    made.add_scaled = add_scaled;
    made.multiply = multiply;
    made.clamped_swiglu = clamped_swiglu;
    made.clamp_between = clamp_between;
    made.project_down = project_down;
    made.project_up = project_up;
    made.cap = cap;
    made.norm = norm;
    made.rotate = rotate;
    made.float_attention = {write_page, scale, attend_span};
    made.merge_partials = merge_partials;
    made.convolve = convolve;
    made.delta_columns = kDeltaColumns;
    made.advance_delta_rule = advance_delta_rule;
    made.all_finite = all_finite;
    made.maximum = maximum;
    made.select_at_least = select_at_least;
    made.exponentiate = exponentiate;
    return made;
  }();
  return table;
}

}  // namespace octavo::OCTAVO_ISA
