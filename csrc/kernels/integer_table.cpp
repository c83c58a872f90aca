// Compiled like table.cpp, and also for the instruction sets that differ from another only in their integer products.
#include "kernels/integer_attention.h"
#include "kernels/integer_product.h"

namespace octavo::OCTAVO_ISA {

void set_integer_kernels(Kernels& kernels) {
  kernels.integers = {sizeof(RoundedSlice), prepare_integers<false>, multiply_integers<false>, unpack_integers};
  kernels.integer_attention = {write_integer_page, prepare_integer_query, attend_integer_span};
}

#ifdef OCTAVO_HAS_WINOGRAD
// For cores that have more vector pipes than can multiply. The bits are the same.
void set_spare_pipe_kernels(Kernels& kernels) {
  kernels.integers = {sizeof(RoundedSlice), prepare_integers<true>, multiply_integers<true>, unpack_integers};
}
#endif

}  // namespace octavo::OCTAVO_ISA
