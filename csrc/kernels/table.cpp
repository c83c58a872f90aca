// Compiled once for each instruction set: OCTAVO_ISA names its namespace, OCTAVO_VECTOR its vector layer.
#include "kernels/table.h"

#include "kernels/attention.h"
#include "kernels/float_product.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"

namespace octavo::OCTAVO_ISA {

const Kernels& kernels() {
  static const Kernels table = [] {
    Kernels made{};
    made.float_tile_rows = kFloatTileRows;
    made.pack_float_tile = pack_float_tile;
    made.multiply_floats = multiply_floats;
    made.finish_panel = finish_panel;
    made.unpack_row = unpack_row;
    made.add = add;
    made.scale = scale;
    made.rms_norm = rms_norm;
    made.rotate = rotate;
    made.write_page = write_page;
    made.attend_span = attend_span;
    made.merge_partial = merge_partial;
    made.all_finite = all_finite;
    made.maximum = maximum;
    made.select_at_least = select_at_least;
    made.exponentiate = exponentiate;
    return made;
  }();
  return table;
}

}  // namespace octavo::OCTAVO_ISA
