// A 64-bit hash of a tensor, which shows any write to it. Its version counter would not: inference
// tensors have none, and `.data` and NumPy go round it. Comparing with a copy takes thrice as long.
#include <torch/library.h>

#include <cstring>

#include "kernels/matrix.h"
#include "ops/checks.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

constexpr int64_t kLineBytes = 64, kPieceBytes = 256 * kLineBytes;

// Every bit of either number moves about half of the result's. The constants are digits of pi.
uint64_t mix(uint64_t a, uint64_t b) {
  const __uint128_t product = __uint128_t(a ^ 0x243f6a8885a308d3) * (b ^ 0x13198a2e03707344);
  return uint64_t(product) ^ uint64_t(product >> 64);
}

uint64_t hash_of(const char* data, int64_t bytes, uint64_t seed) {
  uint64_t chains[4] = {seed, seed, seed, seed};
  const auto add = [&](const char* line) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      uint64_t words[2];
      std::memcpy(words, line + i * sizeof words, sizeof words);
      chains[i] = mix(words[0], words[1] ^ chains[i]);
    }
  };
  for (; bytes >= kLineBytes; bytes -= kLineBytes, data += kLineBytes) add(data);
  char rest[kLineBytes] = {};
  std::memcpy(rest, data, bytes);
  add(rest);
  return mix(mix(chains[0], chains[1]), mix(chains[2], chains[3]));
}

int64_t fingerprint(const Tensor& x) {
  check_float("x", x);
  const Tensor values = x.contiguous();
  const char* const data = static_cast<const char*>(values.const_data_ptr());
  const int64_t bytes = values.nbytes();
  uint64_t seed = uint64_t(x.scalar_type());
  for (const int64_t size : x.sizes()) seed = mix(seed, size);
  std::atomic<uint64_t> total = seed;
  parallel(ceil_div(bytes, kPieceBytes), 600, [&](Work& work) {
    uint64_t own = 0;
    work.for_each([&](int64_t piece) {
      const int64_t first = piece * kPieceBytes;
      own += hash_of(data + first, std::min(kPieceBytes, bytes - first), mix(seed, piece));
    });
    total += own;
  });
  return total;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) { m.def("_fingerprint(Tensor x) -> int", &fingerprint); }

}  // namespace cpuops
