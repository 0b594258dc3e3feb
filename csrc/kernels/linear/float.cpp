// Packed weights as floats, a block at a time: the product with float activations, the input's
// gradient and an embedding's rows. Only the decoding is compiled for each format.
#include "kernels/linear/formats.h"
#include "kernels/matmul.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kPanelFloats = kStrip * kBlock;
constexpr int kSpanSteps = kLeastSpan / 4;

// One block of a vector of outputs.
struct Decoded {
  int spans;
  Scale scales[kBlock / kLeastSpan];
  VecU levels[kBlock / 4];  // code − offset, as signed bytes
};

template <class F>
void decode_as(const Weights& weights, int64_t output, int64_t block, Decoded& to) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  constexpr int64_t kGroupBytes = F::kFile.code_bits() * kLineBytes;
  constexpr int kRepeats = F::kCoding.span / kLeastSpan;
  read_scales<F>(weights, output, block, [&](int span, Scale found) {
    if constexpr (!F::kCoding.has_minimum)
      found.minimum = splat(-0.0f);  // adds nothing, even to −0
    for (int i = 0; i < kRepeats; ++i) to.scales[span * kRepeats + i] = found;
  });
  const int groups = groups_in<F>(weights, block);
  const uint8_t* lines = weights.codes_of(output) + block * kGroups * kGroupBytes;
  for (int group = 0; group < groups; ++group, lines += kGroupBytes) {
    CPUOPS_UNROLL
    for (int step = 0; step < kGroupSteps; ++step) {
      to.levels[group * kGroupSteps + step] =
          VecU(Bytes(read_codes<F>(lines, step, [](auto codes) { return codes; })) -
               uint8_t(F::kCoding.offset));
    }
  }
  to.spans = groups * kGroup / kLeastSpan;
}

void decode_r8(const Weights& weights, int64_t output, int64_t block, Decoded& to) {
  const Vec scale = load_as<Vec>(weights.r8_scale_of(output));
  const uint8_t* const lines = weights.codes_of(output) + block * kBlock * kTile;
  to.spans = lesser(kBlock, round_up(weights.inputs, kGroup) - block * kBlock) / kLeastSpan;
  for (int span = 0; span < to.spans; ++span) to.scales[span] = {scale};
  for (int step = 0; step < to.spans * kSpanSteps; ++step)
    to.levels[step] = load_as<VecU>(lines + step * kLineBytes);
}

template <class... F>
struct Table {
  static constexpr void (*kRows[])(const Weights&, int64_t, int64_t, Decoded&) = {decode_as<F>...};
};

CPUOPS_INLINE void decode(const Weights& weights, int64_t output, int64_t block, Decoded& to) {
  if (weights.format == kR8) return decode_r8(weights, output, block, to);
  ForAllFormats<Table>::kRows[weights.format](weights, output, block, to);
}

// panel[input][output] for one block of one strip. Returns the block's inputs.
int64_t dequantize_strip(const Weights& weights, int64_t first_output, int64_t block,
                         float* panel) {
  Decoded decoded;
  for (int64_t n = 0; n < kStrip; n += kLanes) {
    decode(weights, first_output + n, block, decoded);
    for (int span = 0; span < decoded.spans; ++span) {
      const auto [scale, minimum] = decoded.scales[span];
      CPUOPS_UNROLL
      for (int step = 0; step < kSpanSteps; ++step) {
        const VecU levels = decoded.levels[span * kSpanSteps + step];
        CPUOPS_UNROLL
        for (int b = 0; b < 4; ++b) {
          store(panel + (span * kLeastSpan + 4 * step + b) * kStrip + n,
                fma(to_float(VecI(levels << (24 - 8 * b)) >> 24), scale, minimum));
        }
      }
    }
  }
  return decoded.spans * kLeastSpan;
}

void multiply_strip(Inputs<FloatBlock> inputs, const Weights& weights, int64_t first_output,
                    int64_t, float* sums, float* panel) {
  std::memset(sums, 0, inputs.rows * kStrip * sizeof(float));
  for (int64_t block = 0; block < weights.blocks(); ++block) {
    const int64_t depth = dequantize_strip(weights, first_output, block, panel);
    const Scalars rows{inputs.data[block * inputs.block_stride].values, kBlock, 1};
    multiply_add({inputs.rows, kStrip, depth, rows, {panel, kStrip}}, nullptr, {sums, kStrip},
                 {sums, kStrip});
  }
}

void add_transposed(Matrix grad, int64_t rows, int64_t outputs, const Weights& weights,
                    int64_t block, float* sums, float* scratch) {
  const Rows panel{scratch + kPanelFloats, kBlock}, grad_strip{scratch + 2 * kPanelFloats, kStrip};
  for (int64_t first = 0; first < outputs; first += kStrip) {
    const int64_t count = lesser(kStrip, outputs - first);
    const int64_t inputs = dequantize_strip(weights, first, block, scratch);
    load_tile(float_matrix(scratch, kStrip).transposed(), count, inputs, panel.data, kBlock);
    load_tile(grad.from(0, first), rows, count, grad_strip.data, kStrip);
    multiply_add({rows, inputs, count, grad_strip.scalars(), panel}, nullptr, {sums, kBlock},
                 {sums, kBlock});
  }
}

// R8 and Q8_0, which tables are packed in. Their codes are gathered without their neighbours'.
void dequantize_bytes(const Weights& weights, int64_t output, int64_t upcoming, float* to) {
  const int64_t groups = ceil_div(weights.inputs, kGroup), lane = output % kLanes;
  const uint8_t *codes = weights.codes_of(output), *const later = weights.codes_of(upcoming);
  for (int64_t step = 0; step < groups * kGroupSteps; ++step) {
    prefetch(later, step * kLineBytes);
    std::memcpy(to + groups * (kGroup - kGroupSteps) + step, codes + step * kLineBytes, 4);
  }
  // The bytes wait in the last quarter of `to`, which the floats reach only as they read them.
  codes = reinterpret_cast<const uint8_t*>(to + groups * (kGroup - kGroupSteps));
  for (int64_t group = 0; group < groups; ++group, codes += kGroup, to += kGroup) {
    float scale;
    if (weights.format == kR8) {
      scale = load_as<float>(weights.r8_scale_of(output));
    } else {
      prefetch(fields_of<Q8_0>(weights, upcoming, group).halves, 0);
      scale = fields_of<Q8_0>(weights, output - lane, group).half(0)[lane];
    }
    VecI levels[kGroup / kLanes];
    CPUOPS_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) levels[v] = load_bytes(codes + v * kLanes);
    CPUOPS_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v)
      store(to + v * kLanes, to_float((levels[v] ^ 128) - 128) * scale);
  }
}

void dequantize_row(const Weights& weights, int64_t output, int64_t upcoming, float* to) {
  if (weights.format == kR8 || weights.format == kQ8)
    return dequantize_bytes(weights, output, upcoming, to);
  const int lane = output % kLanes;
  Decoded decoded;
  for (int64_t block = 0; block < weights.blocks(); ++block) {
    decode(weights, output - lane, block, decoded);
    uint32_t words[kBlock / 4];
    for (int step = 0; step < decoded.spans * kSpanSteps; ++step)
      words[step] = decoded.levels[step][lane] ^ 0x80808080u;
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(words);
    for (int span = 0; span < decoded.spans; ++span) {
      const Scale& scale = decoded.scales[span];
      CPUOPS_UNROLL
      for (int i = 0; i < kLeastSpan; i += kLanes, bytes += kLanes, to += kLanes) {
        store(to, fma(to_float(load_bytes(bytes) - 128), splat(scale.scale[lane]),
                      splat(scale.minimum[lane])));
      }
    }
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

// Dequantizing takes about as long as four more rows.
double time(int64_t rows, int64_t outputs) { return (rows + 4) * outputs * kFmaTime / kLanes; }

}  // namespace

extern const linear::FloatKernels float_kernels = {
    {{kTileRows, 96, kStrip, kStrip, kPanelFloats, time}, multiply_strip},
    add_transposed,
    dequantize_row,
    add_bias};

}  // namespace cpuops::CPUOPS_ISA
