// Norms and gated activations, in float32. INPUT names the type of the tables.
#include "numbers.cuh"

// In the order of `Activation` in ops/specs.py.
enum Activation { kIdentity, kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kSigmoid };

__device__ inline float sum_over_block(float value) {
  __shared__ float by_warp[kWarps];
  value = sum_over_lanes(value);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (float part : by_warp) sum += part;
  __syncthreads();
  return sum;
}

// A block takes one row. With a residual, it normalises the sum of the two, and writes that to `total`.
extern "C" __global__ void __launch_bounds__(kThreads)
    normalize(const INPUT* __restrict__ x, const INPUT* __restrict__ residual, INPUT* __restrict__ result,
              INPUT* __restrict__ total, const float* __restrict__ weight, const float* __restrict__ bias, int width,
              float epsilon, int centers) {
  const Offset start = Offset(blockIdx.x) * width;
  const auto read = [&](int column) {
    return to_float(x[start + column]) + (residual ? to_float(residual[start + column]) : 0);
  };
  float mean = 0, squares = 0;
  if (centers) {
    for (int column = threadIdx.x; column < width; column += kThreads) mean += read(column);
    mean = sum_over_block(mean) / width;
  }
#pragma unroll 8
  for (int column = threadIdx.x; column < width; column += kThreads) {
    squares += (read(column) - mean) * (read(column) - mean);
  }
  const float factor = rsqrtf(sum_over_block(squares) / width + epsilon);
#pragma unroll 8
  for (int column = threadIdx.x; column < width; column += kThreads) {
    const float value = read(column);
    if (residual) store(total[start + column], value);
    store(result[start + column], (value - mean) * factor * weight[column] + (bias ? bias[column] : 0));
  }
}

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ inline float activate(float x, int activation) {
  switch (activation) {
    case kSilu:
      return x * sigmoid(x);
    case kGelu:
      return x * (0.5f + 0.5f * erff(x * 0.7071067811865476f));
    case kGeluTanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
      return x * sigmoid(1.5957691216057308f * x * (1 + 0.044715f * x * x));
    case kQuickGelu:
      return x * sigmoid(1.702f * x);
    case kRelu:
      // Unlike a maximum, this keeps NaN.
      return x < 0 ? 0 : x;
    case kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

// The grid is [rows, tiles of columns].
extern "C" __global__ void __launch_bounds__(kThreads)
    gate(const INPUT* __restrict__ gates, const INPUT* __restrict__ ups, INPUT* __restrict__ result, int gate_stride,
         int up_stride, int width, int activation) {
  const Offset row = blockIdx.x;
#pragma unroll 4
  for (int column = blockIdx.y * kThreads + threadIdx.x; column < width; column += gridDim.y * kThreads) {
    const float activated = activate(to_float(gates[row * gate_stride + column]), activation);
    store(result[row * width + column], activated * to_float(ups[row * up_stride + column]));
  }
}
