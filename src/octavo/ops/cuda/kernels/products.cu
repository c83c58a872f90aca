// Products with a packed weight. INPUT and RESULT name the types of the activations and of the result.
#include "weights.cuh"

// Of a warp. They share each load of activations, and take 8 * 4 registers beside at most 8 * 4 sums.
constexpr int kOutputs = 4;

// The grid is [tiles of rows, tiles of outputs], so blocks that run together find their weights in L2.
template <int kRows>
__device__ inline void multiply(const Weight& weight, int columns, const INPUT* x, const float* bias, RESULT* result,
                                int row_count, int output_count) {
  const int lane = threadIdx.x % 32, first_row = blockIdx.x * kRows;
  const int first_output = (blockIdx.y * kWarps + threadIdx.x / 32) * kOutputs;
  float sums[kRows][kOutputs] = {};
  // One row waits on memory, and needs several loads in flight. Spare rows and outputs repeat the last.
  constexpr int kStepsAtOnce = kRows == 1 ? 4 : 1;
#pragma unroll kStepsAtOnce
  for (int column = 8 * lane; column < columns; column += 8 * 32) {
    float weights[kOutputs][8];
#pragma unroll
    for (int output = 0; output < kOutputs; ++output) {
      weight.read(min(first_output + output, output_count - 1), column, weights[output]);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float inputs[8];
      load_octet<IS_ALIGNED>(x + Offset(min(first_row + row, row_count - 1)) * columns, column, columns, inputs);
#pragma unroll
      for (int i = 0; i < 8 * kOutputs; ++i)
        sums[row][i % kOutputs] += weights[i % kOutputs][i / kOutputs] * inputs[i / kOutputs];
    }
  }
#pragma unroll
  for (int i = 0; i < kRows * kOutputs; ++i) {
    const float sum = sum_over_lanes(sums[i / kOutputs][i % kOutputs]);
    const int row = first_row + i / kOutputs, output = first_output + i % kOutputs;
    if (lane == i && row < row_count && output < output_count) {
      store(result[Offset(row) * output_count + output], bias ? sum + bias[output] : sum);
    }
  }
}

#define MULTIPLY(ROWS)                                                                                         \
  extern "C" __global__ void __launch_bounds__(kThreads) multiply_##ROWS(                                      \
      WEIGHT_PARAMETERS, const INPUT* x, const float* bias, RESULT* result, int row_count, int output_count) { \
    multiply<ROWS>(Weight(WEIGHT_ARGUMENTS), columns, x, bias, result, row_count, output_count);               \
  }
MULTIPLY(1)
MULTIPLY(2)
MULTIPLY(4)
MULTIPLY(8)

// Writes the rows from `first_output` on in the type of the activations, for cuBLAS. A block takes one row.
extern "C" __global__ void __launch_bounds__(kThreads) widen(WEIGHT_PARAMETERS, INPUT* widened, int first_output) {
  const Weight weight(WEIGHT_ARGUMENTS);
  INPUT* row = widened + Offset(blockIdx.x) * columns;
#pragma unroll 2
  for (int column = 8 * threadIdx.x; column < columns; column += 8 * kThreads) {
    float values[8];
    weight.read(first_output + blockIdx.x, column, values);
    Octet<INPUT> octet;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      store(octet.items[i], values[i]);
      if (!IS_ALIGNED && column + i < columns) row[column + i] = octet.items[i];
    }
    if (IS_ALIGNED) *reinterpret_cast<Octet<INPUT>*>(row + column) = octet;
  }
}
