// The rate of each kind of product, from registers alone. ceiling.py compiles it for one of x86's vector layers.
#include OCTAVO_VECTOR

using namespace octavo::OCTAVO_ISA;

namespace {

// Three quarters of the registers hold sums, as in the kernels.
constexpr int kSums = kRegisters * 3 / 4;

// Hides a value from the compiler, which would otherwise multiply it only once.
template <typename Vector>
OCTAVO_INLINE Vector opaque(Vector& vector) {
  __asm__ volatile("" : "+v"(vector.raw));
  return vector;
}

// Returns the number of products, of which `add` makes `per_lane` in each lane.
template <typename Vector, typename Add>
double repeat(int rounds, int per_lane, Vector operand, const Add& add) {
  Vector sums[kSums];
  OCTAVO_UNROLL for (Vector& sum : sums) sum = opaque(operand);
  for (int round = 0; round < rounds; ++round) {
    OCTAVO_UNROLL for (Vector& sum : sums) sum = add(sum, opaque(operand));
  }
  OCTAVO_UNROLL for (Vector& sum : sums) opaque(sum);
  return double(rounds) * kSums * kLanes * per_lane;
}

template <int kBits>
double repeat_dot(int rounds) {
  Words words = splat_word(0x5a3c6917);
  const auto codes = Dot<kBits>::prepare(opaque(words));
  return repeat(rounds, 4, words, [&](Words sum, Words operand) { return Dot<kBits>::add(sum, codes, operand); });
}

}  // namespace

// `arithmetic` is as in runtime/workload.h.
extern "C" double multiply(int arithmetic, int rounds) {
  if (arithmetic == 0) return repeat(rounds, 1, splat(0.3f), [](Floats s, Floats a) { return multiply_add(a, a, s); });
  if (arithmetic == 2) return repeat_dot<8>(rounds);
  if (arithmetic == 3) return repeat_dot<4>(rounds);
  return repeat(rounds, 2, splat_word(0x5a3c6917), [](Words s, Words a) { return add_pair_products(s, a, a); });
}
