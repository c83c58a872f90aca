// Copies a caller's weight into its panels.
#pragma once

#include "ops/matrix_layout.h"

namespace octavo {

// `memory` holds zeros.
void fill_panels(Context& context, const MatrixSource& source, const PanelLayout& layout, const PanelMemory& memory);

}  // namespace octavo
