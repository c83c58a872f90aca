// Paged attention for the sequences that have one token in the step. All lengths are read from the GPU's memory.
//
// INPUT and CACHE name types. A block takes HEADS query heads of one KV head, over one split of a sequence's keys.
// Within it, a team of LANES lanes shares each key, with eight columns or sixteen for a lane.
#include "numbers.cuh"

constexpr int kGroup = QUERY_HEADS / KV_HEADS, kTilesInGroup = (kGroup + HEADS - 1) / HEADS;
constexpr int kTeams = kThreads / LANES, kOctets = (HEAD_SIZE + 8 * LANES - 1) / (8 * LANES);
// A team takes this many keys between two rescalings. With HEADS * kOctets <= 4, a thread needs about 160 registers.
constexpr int kKeys = 4;
// A split's result for a head is its weighted values, its largest score, and the sum of its weights.
constexpr int kLargest = HEAD_SIZE, kTotal = HEAD_SIZE + 1, kPartialSize = HEAD_SIZE + 2;
// Finite, so that a team with no keys subtracts no infinities.
constexpr float kNoScore = -1e30f;
constexpr float kLog2e = 1.4426950408889634f;

template <typename T>
__device__ inline void load_share(const T* head, float (&values)[kOctets][8]) {
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int column = 8 * (octet * LANES + threadIdx.x % LANES);
    if (8 * LANES * kOctets == HEAD_SIZE || column < HEAD_SIZE) {
      load_octet<HEAD_SIZE % 8 == 0>(head, column, HEAD_SIZE, values[octet]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[octet][i] = 0;
    }
  }
}

// The grid is [KV_HEADS * kTilesInGroup, splits, sequences]. `partials` is [sequences, QUERY_HEADS, splits, ...].
extern "C" __global__ void __launch_bounds__(kThreads)
    attend(const INPUT* queries, const CACHE* keys, const CACHE* values, float* partials, const int* query_starts,
           const int* lengths, const int* block_starts, const int* block_ids, float scale, float soft_cap) {
  const int sequence = blockIdx.z, row = query_starts[sequence];
  if (query_starts[sequence + 1] != row + 1) return;
  const int team = threadIdx.x / LANES, kv_head = blockIdx.x / kTilesInGroup;
  const int first_head = kv_head * kGroup + blockIdx.x % kTilesInGroup * HEADS, last_head = (kv_head + 1) * kGroup - 1;
  const int length = lengths[sequence], first_key = WINDOW ? max(0, length - WINDOW) : 0;
  const int span = max(SHORTEST_SPAN, int((length - first_key + gridDim.y - 1) / gridDim.y));
  const int start = first_key + blockIdx.y * span, end = min(length, start + span);
  const int* blocks = block_ids + block_starts[sequence];

  float own[HEADS][kOctets][8], sums[HEADS][kOctets][8] = {}, largest[HEADS], totals[HEADS] = {};
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    load_share(queries + (Offset(row) * QUERY_HEADS + min(first_head + head, last_head)) * HEAD_SIZE, own[head]);
    largest[head] = kNoScore;
  }
  // Every team makes as many turns, as the shuffles need. A spare key repeats the last, with a weight of zero.
  for (int first = start; first < end; first += kKeys * kTeams) {
    Offset places[kKeys];
    float scores[kKeys][HEADS];
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const Word position = min(first + key * kTeams + team, end - 1);
      const Offset slot = Offset(blocks[position / BLOCK_SIZE]) * BLOCK_SIZE + position % BLOCK_SIZE;
      places[key] = (slot * KV_HEADS + kv_head) * HEAD_SIZE;
      float share[kOctets][8];
      load_share(keys + places[key], share);
#pragma unroll
      for (int head = 0; head < HEADS; ++head) {
        scores[key][head] = 0;
#pragma unroll
        for (int i = 0; i < 8 * kOctets; ++i) scores[key][head] += own[head][i / 8][i % 8] * share[i / 8][i % 8];
      }
    }
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
      const float before = largest[head];
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        float score = sum_over_lanes<LANES>(scores[key][head]) * scale;
        score = kLog2e * (HAS_SOFT_CAP ? soft_cap * tanhf(score) : score);
        scores[key][head] = first + key * kTeams + team < end ? score : 2 * kNoScore;
        largest[head] = fmaxf(largest[head], scores[key][head]);
      }
      const float factor = exp2f(before - largest[head]);
      totals[head] *= factor;
#pragma unroll
      for (int i = 0; i < 8 * kOctets; ++i) sums[head][i / 8][i % 8] *= factor;
    }
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      float share[kOctets][8];
      load_share(values + places[key], share);
#pragma unroll
      for (int head = 0; head < HEADS; ++head) {
        const float weight = exp2f(scores[key][head] - largest[head]);
        totals[head] += weight;
#pragma unroll
        for (int i = 0; i < 8 * kOctets; ++i) sums[head][i / 8][i % 8] += weight * share[i / 8][i % 8];
      }
    }
  }

  __shared__ float by_team[kTeams][kPartialSize];
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) {
      const int column = 8 * (i / 8 * LANES + threadIdx.x % LANES) + i % 8;
      if (column < HEAD_SIZE) by_team[team][column] = sums[head][i / 8][i % 8];
    }
    if (threadIdx.x % LANES == 0) {
      by_team[team][kLargest] = largest[head];
      by_team[team][kTotal] = totals[head];
    }
    __syncthreads();
    for (int column = threadIdx.x; column < kPartialSize && first_head + head <= last_head; column += kThreads) {
      float best = kNoScore, sum = 0;
      for (const auto& part : by_team) best = fmaxf(best, part[kLargest]);
      for (const auto& part : by_team) sum += part[column] * exp2f(part[kLargest] - best);
      const Offset index = (Offset(sequence) * QUERY_HEADS + first_head + head) * gridDim.y + blockIdx.y;
      partials[index * kPartialSize + column] = column == kLargest ? best : sum;
    }
    __syncthreads();
  }
}

// The grid is [QUERY_HEADS, sequences]. A sequence with no keys, such as padding, gets zeros.
extern "C" __global__ void __launch_bounds__(kThreads)
    merge(const float* partials, const int* query_starts, const float* sinks, INPUT* output, int splits, float scale) {
  const int head = blockIdx.x, row = query_starts[blockIdx.y];
  if (query_starts[blockIdx.y + 1] != row + 1) return;
  const float* first = partials + (Offset(blockIdx.y) * QUERY_HEADS + head) * splits * kPartialSize;
  const float sink = sinks ? kLog2e * sinks[head] : 2 * kNoScore;
  float best = sink;
  for (int split = 0; split < splits; ++split) best = fmaxf(best, first[split * kPartialSize + kLargest]);
  for (int column = threadIdx.x; column < HEAD_SIZE; column += kThreads) {
    float sum = 0, total = exp2f(sink - best);
    for (int split = 0; split < splits; ++split) {
      const float* part = first + split * kPartialSize;
      const float factor = exp2f(part[kLargest] - best);
      sum += factor * part[column];
      total += factor * part[kTotal];
    }
    store(output[(Offset(row) * QUERY_HEADS + head) * HEAD_SIZE + column], total == 0 ? 0 : scale * sum / total);
  }
}
