// Runs CUDA kernels on a CPU, in a program that takes launches on its standard input. See cuda_shim.py.
//
// A block's threads are fibers. Each runs alone until it must wait, and a warp runs as far as it can before the next
// one starts, so a missing barrier gives a wrong result. Every buffer is a heap block with exact bounds.
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <type_traits>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct {
  unsigned x, y, z;
} threadIdx, blockIdx, gridDim;

namespace shim {

constexpr int kThreads = 128, kStackBytes = 64 << 10;
enum State { kAtShuffle, kAtBarrier, kDone };

struct Thread {
  void* place[5];
  State state;
  // Two in turn, so that a lane may go on to the next shuffle while others still read this one.
  float offered[2];
  int shuffle_count;
} threads[kThreads];
void* scheduler[5];
void (*body)();

void require(bool holds, const char* fault) {
  if (!holds) fprintf(stderr, "%s\n", fault), exit(1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** place) { __builtin_longjmp(place, 1); }
[[gnu::noinline, gnu::no_sanitize_address]] void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  threads[threadIdx.x].state = state;
  switch_to(threads[threadIdx.x].place, scheduler);
}

[[gnu::noinline]] void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(
      &context,
      [] {
        while (true) wait(kDone), body();
      },
      0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

State run_warp(int first, bool is_reversed) {
  while (true) {
    for (int lane = 0; lane < 32; ++lane) {
      threadIdx.x = first + (is_reversed ? 31 - lane : lane);
      switch_to(scheduler, threads[threadIdx.x].place);
    }
    const State state = threads[first].state;
    for (int lane = 1; lane < 32; ++lane) require(threads[first + lane].state == state, "a warp's lanes wait apart");
    if (state != kAtShuffle) return state;
  }
}

void run_block(bool is_reversed) {
  for (int waiting = 1; waiting;) {
    waiting = 0;
    for (int first = 0; first < kThreads; first += 32) {
      waiting += run_warp(is_reversed ? kThreads - 32 - first : first, is_reversed) == kAtBarrier;
    }
    require(waiting % (kThreads / 32) == 0, "only some warps reach a barrier");
  }
}

template <typename T>
T read() {
  T value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

struct Buffer {
  char *block, *start;
  long size;
} buffers[32];
int buffer_count;

template <typename T>
T read_argument() {
  const char kind = read<char>();
  require(kind == (std::is_pointer_v<T> ? 'p' : std::is_same_v<T, int> ? 'i' : 'f'), "an argument has the wrong kind");
  if constexpr (std::is_pointer_v<T>) {
    const long size = read<long>(), item_size = read<long>(), misalignment = read<long>();
    if (size == 0) return nullptr;
    constexpr long kWanted = sizeof(std::remove_pointer_t<T>);
    require(kWanted == 1 || kWanted == item_size, "a tensor has the wrong type");
    char* block = static_cast<char*>(malloc(misalignment + size));
    buffers[buffer_count++] = {block, block + misalignment, size};
    require(fread(block + misalignment, size, 1, stdin) == 1, "a buffer is cut short");
    return reinterpret_cast<T>(block + misalignment);
  } else {
    return read<T>();
  }
}

template <typename... Parameters>
void launch(void (*kernel)(Parameters...)) {
  static void (*function)(Parameters...);
  static std::tuple<Parameters...> arguments;
  static int block_count;
  gridDim = {read<unsigned>(), read<unsigned>(), read<unsigned>()};
  require(gridDim.y < 65536 && gridDim.z < 65536, "the grid is too large");
  require(read<int>() == sizeof...(Parameters), "the count of arguments is wrong");
  function = kernel;
  arguments = std::tuple<Parameters...>{read_argument<Parameters>()...};
  body = [] { std::apply(function, arguments); };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(block_count++ % 2);
    }
  }
  for (int index = 0; index < buffer_count; ++index) {
    fwrite(buffers[index].start, buffers[index].size, 1, stdout);
    free(buffers[index].block);
  }
  buffer_count = 0;
  fflush(stdout);
}

template <typename... Kernels>
int serve(Kernels... kernels) {
  for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) start_thread();
  while (true) {
    int index = read<int>();
    ((index-- == 0 ? launch(kernels) : void()), ...);
  }
}

}  // namespace shim

void __syncthreads() { shim::wait(shim::kAtBarrier); }

float __shfl_xor_sync(unsigned, float value, int distance) {
  const int turn = shim::threads[threadIdx.x].shuffle_count++ % 2;
  shim::threads[threadIdx.x].offered[turn] = value;
  shim::wait(shim::kAtShuffle);
  return shim::threads[threadIdx.x ^ distance].offered[turn];
}

float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
float rsqrtf(float value) { return 1 / sqrtf(value); }
int min(int left, int right) { return left < right ? left : right; }
int max(int left, int right) { return left > right ? left : right; }

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = low | (unsigned long long)high << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
