// 2-bit weights times floats, and the float work around the products. See Note [Packed layout].
#include "kernels/matmul.h"
#include "kernels/pq2.h"
#include "kernels/tile.h"
#include "simd/elements.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace pq2;

constexpr int kLineInputs = 16;
constexpr int64_t kPanelFloats = kStrip * kBlock;

// Where each of a line's 16 inputs sits in its output's 32 bits.
constexpr uint32_t kCodeShifts[kLineInputs] = {0, 8,  16, 24, 2, 10, 18, 26,
                                               4, 12, 20, 28, 6, 14, 22, 30};

// panel[input][output] for one block of one strip.
void dequantize_by_input(Weights weights, int64_t first_output, int64_t block, float* panel) {
  for (int64_t n = 0; n < kStrip; n += kLanes) {
    const uint8_t* const lines = weights.codes_at(first_output + n, block);
    const Vec scales = load_float16(weights.scales_at(first_output + n, block));
    for (int line = 0; line < kBlock / kLineInputs; ++line) {
      const VecU codes = load_as<VecU>(lines + line * kLineBytes);
      CPUOPS_UNROLL
      for (int i = 0; i < kLineInputs; ++i) {
        store(panel + (line * kLineInputs + i) * kStrip + n,
              code_values(codes >> kCodeShifts[i]) * scales);
      }
    }
  }
}

CPUOPS_INLINE void dequantize_block(const uint8_t* lines, float scale, float* to) {
  for (int line = 0; line < kBlock / kLineInputs; ++line) {
    const VecU codes = splat_bits(load_as<uint32_t>(lines + line * kLineBytes));
    CPUOPS_UNROLL
    for (int i = 0; i < kLineInputs; i += kLanes) {
      store(to + line * kLineInputs + i,
            code_values(codes >> load_as<VecU>(kCodeShifts + i)) * scale);
    }
  }
}

CPUOPS_INLINE float scale_of(Weights weights, int64_t output, int64_t block) {
  const int64_t lane = output % kLanes;
  return load_float16(weights.scales_at(output - lane, block))[lane];
}

void multiply_strip(Inputs<FloatBlock> inputs, Weights weights, int64_t first_output, int64_t,
                    float* sums, float* panel) {
  std::memset(sums, 0, inputs.rows * kStrip * sizeof(float));
  for (int64_t block = 0; block < weights.blocks; ++block) {
    dequantize_by_input(weights, first_output, block, panel);
    const Scalars rows{inputs.data[block * inputs.block_stride].values, kBlock, 1};
    multiply_add({inputs.rows, kStrip, kBlock, rows, {panel, kStrip}}, nullptr, {sums, kStrip},
                 {sums, kStrip});
  }
}

void add_transposed(Matrix grad, int64_t rows, int64_t outputs, Weights weights, int64_t block,
                    float* sums, float* scratch) {
  const Rows panel{scratch, kBlock}, grad_strip{scratch + kPanelFloats, kStrip};
  for (int64_t first = 0; first < outputs; first += kStrip) {
    const int64_t count = lesser(kStrip, outputs - first);
    for (int64_t n = 0; n < count; ++n) {
      dequantize_block(weights.codes_at(first + n, block), scale_of(weights, first + n, block),
                       panel[n]);
    }
    load_tile(grad.from(0, first), rows, count, grad_strip.data, kStrip);
    multiply_add({rows, kBlock, count, grad_strip.scalars(), panel}, nullptr, {sums, kBlock},
                 {sums, kBlock});
  }
}

void dequantize_row(Weights weights, int64_t output, float* to) {
  for (int64_t block = 0; block < weights.blocks; ++block) {
    dequantize_block(weights.codes_at(output, block), scale_of(weights, output, block),
                     to + block * kBlock);
  }
}

void add_bias(Matrix bias, int64_t rows, int64_t outputs, float* sums) {
  float widened[kStrip];
  load_tile(bias, 1, outputs, widened, 0);
  for (int64_t r = 0; r < rows; ++r, sums += kStrip) {
    for (int64_t n = 0; n < outputs; n += kLanes)
      store(sums + n, load(sums + n) + load(widened + n));
  }
}

void hadamard(float* x, int64_t count, int64_t size) {
  // Short distances, within two vectors: each riffle brings the next index bit to the top, where a
  // butterfly pairs whole vectors, and the last one restores the order.
  const float factor = 1 / __builtin_sqrtf(size);
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    Vec pair[2] = {load(x + i) * factor, load(x + i + kLanes) * factor};
    CPUOPS_UNROLL
    for (int distance = kLanes; distance >= 1; distance /= 2) {
      if (distance < size) {
        const Vec sum = pair[0] + pair[1];
        pair[1] = pair[0] - pair[1];
        pair[0] = sum;
      }
      riffle<1>(pair);
    }
    store(x + i, pair[0]);
    store(x + i + kLanes, pair[1]);
  }
  for (int64_t distance = 2 * kLanes; distance < size; distance *= 2) {
    for (float* run = x; run < x + count; run += 2 * distance) {
      for (int64_t i = 0; i < distance; i += kLanes) {
        const Vec a = load(run + i), b = load(run + distance + i);
        store(run + i, a + b);
        store(run + distance + i, a - b);
      }
    }
  }
}

void apply_signs(float* __restrict x, int64_t count, const int8_t* __restrict signs) {
  for (int64_t i = 0; i < count; ++i) x[i] *= signs[i];  // the compiler vectorizes this
}

// Dequantizing takes about as long as four more rows.
double time(int64_t rows, int64_t outputs) { return (rows + 4) * outputs * kFmaTime / kLanes; }

}  // namespace

extern const pq2::FloatKernels pq2_float_kernels = {
    {{kTileRows, 96, kStrip, kStrip, kPanelFloats, time}, multiply_strip},
    add_transposed,
    dequantize_row,
    add_bias,
    hadamard,
    apply_signs};

}  // namespace cpuops::CPUOPS_ISA
