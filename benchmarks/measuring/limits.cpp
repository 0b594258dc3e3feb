// The machine's own limits: bare loops of the instructions that the kernels are made of.
#include <cstdint>
#include <cstring>

#include "simd/vec.h"

using namespace cpuops::CPUOPS_ISA;

namespace {

constexpr int kChains = 12;  // enough independent sums to hide any latency

// Makes the compiler forget what a register holds, so that nothing is hoisted or merged.
template <class V>
inline void launder(V& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

template <class V, class Step>
void repeat(int64_t rounds, V operand, Step step) {
  V sums[kChains] = {};
  for (int64_t i = 0; i < rounds; ++i) {
    CPUOPS_UNROLL
    for (int c = 0; c < kChains; ++c) {
      launder(operand);
      sums[c] = step(sums[c], operand);
    }
  }
  CPUOPS_UNROLL
  for (int c = 0; c < kChains; ++c) launder(sums[c]);
}

}  // namespace

// Each returns the operations done, or bytes read, by all threads together.
extern "C" {

double fma_peak(int threads, int64_t rounds) {
#pragma omp parallel num_threads(threads)
  repeat(rounds, splat(0.5f), [](Vec sum, Vec x) { return fma(x, x, sum); });
  return 2.0 * kLanes * kChains * rounds * threads;
}

double int8_peak(int threads, int64_t rounds) {
#pragma omp parallel num_threads(threads)
  repeat(rounds, splat_bits(0x01010101), [](VecU sum, VecU x) { return dot4(sum, x, x); });
  return 8.0 * kLanes * kChains * rounds * threads;
}

// With int32 sums, which full bytes need. Without a byte dot product, that takes a second multiply.
double wide_int8_peak(int threads, int64_t rounds) {
#pragma omp parallel num_threads(threads)
  repeat(rounds, VecI{} + 1, [](VecI sum, VecI x) { return signed_dot4(sum, VecU(x), VecU(x)); });
  return 8.0 * kLanes * kChains * rounds * threads;
}

double read_memory(int threads, const char* data, int64_t bytes) {
  constexpr int64_t kPiece = 1 << 20;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t piece = 0; piece < bytes / kPiece; ++piece) {
    VecU seen = {};
    for (const char* line = data + piece * kPiece; line < data + (piece + 1) * kPiece; line += 64) {
      prefetch(line, 4096);
      for (int i = 0; i < 64; i += sizeof(VecU)) seen |= load_as<VecU>(line + i);
    }
    launder(seen);
  }
  return bytes / kPiece * kPiece;
}
}
