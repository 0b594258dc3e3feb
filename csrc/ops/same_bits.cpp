// Shows any write to a tensor since it was copied. Its version counter would not: inference tensors
// have none, and `.data` and NumPy go round it. `torch.equal` is several times slower.
#include <torch/library.h>

#include <cstring>

#include "ops/checks.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

// Also false if either is not contiguous.
bool same_bits(const Tensor& a, const Tensor& b) {
  check_float("a", a);
  check_float("b", b);
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype() || !a.is_contiguous() || !b.is_contiguous())
    return false;
  constexpr int64_t kPiece = 1 << 14;
  const int64_t bytes = a.nbytes();
  const char *ours = static_cast<const char*>(a.const_data_ptr()),
             *theirs = static_cast<const char*>(b.const_data_ptr());
  std::atomic<bool> are_same = true;
  parallel((bytes + kPiece - 1) / kPiece, 500, [&](Work& work) {
    work.for_each([&](int64_t piece) {
      const int64_t first = piece * kPiece;
      if (std::memcmp(ours + first, theirs + first, std::min(kPiece, bytes - first)))
        are_same = false;
    });
  });
  return are_same;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) { m.def("_same_bits(Tensor a, Tensor b) -> bool", &same_bits); }

}  // namespace cpuops
