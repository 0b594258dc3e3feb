// Products on bfloat16 dot products, which take two steps of the depth at once. Both operands are
// rounded into pairs, one to a float's place, and then go through the tiles of the float product.
#if defined(__AVX512BF16__) && !defined(CPUOPS_PORTABLE)

#include "kernels/matmul_tiles.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct PairStep {
  CPUOPS_INLINE Vec apply(Vec left, Vec right, Vec sum) { return dot2(sum, left, right); }
};

// For an operand whose depth runs along its rows.
void pair_columns(const float* from, int64_t stride, int64_t rows, int64_t depth, Rows to) {
  for (int64_t r = 0; r < rows; ++r, from += stride) {
    for (int64_t i = 0; i < depth; i += 2 * kLanes) {
      const Vec second = i + kLanes < depth ? load(from + i + kLanes) : Vec{};
      store(to[r] + i / 2, bfloat16_run(load(from + i), second));
    }
  }
}

// For one whose depth runs across them.
void pair_rows(const float* from, int64_t stride, int64_t depth, int64_t columns, Rows to) {
  for (int64_t k = 0; k < depth; k += 2, from += 2 * stride) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const Vec second = k + 1 < depth ? load(from + stride + c) : Vec{};
      store(to[k / 2] + c, bfloat16_pairs(load(from + c), second));
    }
  }
}

int64_t scratch_floats(int64_t rows, int64_t depth) {
  return whole_vectors(ceil_div(depth, 2)) * (whole_vectors(rows) + kTileColumns);
}

void multiply_rounded(const Product& product, const float* keep, Rows base, Rows out,
                      float* scratch) {
  const Scalars from = product.left;
  const int64_t rows = product.rows, pairs = ceil_div(product.depth, 2);
  const bool is_transposed = from.depth_stride != 1;
  const Rows right = {scratch, kTileColumns};
  const Rows left = {right[pairs], whole_vectors(is_transposed ? rows : pairs)};
  is_transposed ? pair_rows(from.data, from.depth_stride, product.depth, rows, left)
                : pair_columns(from.data, from.row_stride, rows, product.depth, left);

  for (int64_t first = 0; first < product.columns; first += kTileColumns) {
    const int64_t columns = lesser(kTileColumns, product.columns - first);
    pair_rows(product.right.data + first, product.right.stride, product.depth, columns, right);
    const Product paired = {rows, columns, pairs,
                            is_transposed ? left.transposed() : left.scalars(), right};
    const Rows to = {out.data + first, out.stride};
    base.data ? panels<PairStep, true>({paired, keep, {base.data + first, base.stride}, to})
              : panels<PairStep, false>({paired, {}, {}, to});
  }
}

}  // namespace

extern const RoundedProduct bfloat16_product = {scratch_floats, multiply_rounded};

}  // namespace cpuops::CPUOPS_ISA

#endif
