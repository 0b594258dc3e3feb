#include "kernels/matmul_tiles.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct FloatStep {
  CPUOPS_INLINE Vec apply(Vec left, Vec right, Vec sum) { return fma(left, right, sum); }
};

}  // namespace

void multiply(const Product& product, Rows out) {
  panels<FloatStep, false>({product, {}, {}, out});
}

void multiply_add(const Product& product, const float* keep, Rows base, Rows out) {
  panels<FloatStep, true>({product, keep, base, out});
}

}  // namespace cpuops::CPUOPS_ISA
