// Ternary weights times many rows of int8 activations, by table lookup: for CPUs that have no byte
// dot product. See Note [Packed layout].
//
// A byte of codes stands for four weights, so it picks one of 3⁴ signed sums of four inputs. Those
// sums are tabulated for a whole vector of rows, in int16. One load and one add then do the work of
// four multiply-adds in every row, and the tables pay for themselves over hundreds of outputs.
//
// The integer sums are exact and the float steps are those of microkernel.h, so the bits are too.
#include "kernels/linear/formats/pq2_0.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kCodeBytes = kTile * kBlock / 4;  // of one tile and block

// 32-bit lane i holds row i in its low half and row kLanes + i in its high half.
using RowSums = int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kRows = 2 * kLanes;

// The most outputs and rows of one call, whose sums should stay in L2.
constexpr int64_t kSpan = 1024, kSpanRows = kLanes > 8 ? 64 : 128;

constexpr int kEntries = 81;
constexpr int kGroupTables = kGroup / 4;
constexpr int kLineTables = 4;
// Tables in use at a time. They must leave room in an L1 of 32 KB, so the widest take two passes.
constexpr int kTables =
    kGroupTables * kEntries * sizeof(RowSums) < 24'000 ? kGroupTables : kLineTables;
constexpr int kPassLines = kTables / kLineTables;
constexpr int kGroupPasses = kGroupTables / kTables;
constexpr int kPasses = kGroups * kGroupPasses;
constexpr int kOverrun = 40;  // how far a code 3 reaches, should data wrongly claim to have none

struct RowFloats {
  Vec low, high;
};

struct Scratch {
  RowSums tables[kTables * kEntries + kOverrun];
  Vec inputs[2][kBlock / 4];  // [half of the rows][four input bytes], a row to a lane
  float input_scales[kGroups][kRows];
  uint64_t picks[kPasses][kPassLines][kSpan];  // four 16-bit byte offsets into the tables
  float weight_scales[kSpan];
  RowSums dots[kGroups][kSpan];
  RowFloats totals[kSpanRows / kRows][kSpan];
};

void read_weights(const Weights weights, int64_t first_output, int64_t outputs, int64_t block,
                  Scratch& to) {
  for (int64_t n = 0; n < outputs; n += kLanes) {
    const uint8_t* const lines = weights.codes_of(first_output + n) + block * kCodeBytes;
    store(to.weight_scales + n, fields_of<PQ2_0>(weights, first_output + n, block).half(0));
    CPUOPS_UNROLL
    for (int line = 0; line < kCodeBytes / kLineBytes; ++line) {
      // Each byte goes from base 4 to base 3: first its nibbles, then the whole.
      VecU bytes = load_as<VecU>(lines + line * kLineBytes);
      bytes -= (bytes >> 2) & 0x33333333u;
      bytes -= ((bytes >> 4) & 0x0f0f0f0fu) * 7u;
      // Byte b of a pass's line l has table 4l + b.
      Vec offsets[2];
      CPUOPS_UNROLL
      for (int b = 0; b < 2; ++b) {
        const uint32_t table = line % kPassLines * kLineTables + b;
        const uint32_t starts = (table | (table + 2) << 16) * kEntries;
        offsets[b] = Vec((((bytes >> 8 * b) & 0x00ff00ffu) + starts) * uint32_t(sizeof(RowSums)));
      }
      riffle<1>(offsets);
      std::memcpy(&to.picks[line / kPassLines][line % kPassLines][n], offsets, sizeof offsets);
      if (n % kTile == 0) prefetch(lines, kCodeBytes + line * kLineBytes);
    }
  }
}

// Transposes one block of kRows rows. The last row stands in for any past `count`.
void read_rows(const QuantizedBlock* rows, int64_t count, Scratch& to) {
  const auto row = [=](int r) -> const QuantizedBlock& { return rows[lesser(r, count - 1)]; };
  for (int half = 0; half < 2; ++half) {
    for (int word = 0; word < kBlock / 4; word += kLanes) {
      Vec square[kLanes];
      CPUOPS_UNROLL
      for (int r = 0; r < kLanes; ++r)
        square[r] = load_as<Vec>(row(half * kLanes + r).values + 4 * word);
      riffle<kLaneBits>(square);
      CPUOPS_UNROLL
      for (int r = 0; r < kLanes; ++r) to.inputs[half][word + r] = square[r];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int group = 0; group < kGroups; ++group) to.input_scales[group][r] = row(r).scales[group];
  }
}

CPUOPS_INLINE RowSums weighted(int code, RowSums input) {
  return code == 0 ? -input : code == 1 ? RowSums{} : input;
}

void fill_tables(int pass, Scratch& to) {
  for (int table = 0; table < kTables; ++table) {
    RowSums x[4];
    CPUOPS_UNROLL
    for (int p = 0; p < 4; ++p) {
      const int word = pass * kTables + table / 4 * 4 + p, to_top = 24 - 8 * (table % 4);
      const VecU low = VecU(to.inputs[0][word]) << to_top, high = VecU(to.inputs[1][word])
                                                                  << to_top;
      x[p] = RowSums((low >> 16) | (high & 0xffff0000u)) >> 8;
    }
    RowSums first_two[9];
    CPUOPS_UNROLL
    for (int i = 0; i < 9; ++i) first_two[i] = weighted(i % 3, x[0]) + weighted(i / 3, x[1]);
    CPUOPS_UNROLL
    for (int j = 0; j < 9; ++j) {
      const RowSums last_two = weighted(j % 3, x[2]) + weighted(j / 3, x[3]);
      CPUOPS_UNROLL
      for (int i = 0; i < 9; ++i) to.tables[table * kEntries + 9 * j + i] = first_two[i] + last_two;
    }
  }
}

CPUOPS_INLINE RowSums look_up(const RowSums* tables, uint64_t picks) {
  const auto entry = [=](uint32_t offset) {
    return *reinterpret_cast<const RowSums*>(reinterpret_cast<const char*>(tables) + offset);
  };
  const uint32_t low = picks, high = picks >> 32;
  return entry(low & 0xffff) + entry(low >> 16) + entry(high & 0xffff) + entry(high >> 16);
}

// Calls use(output, its sums over the pass's tables) for each output.
template <class Use>
CPUOPS_INLINE void look_up_pass(int pass, int64_t outputs, Scratch& scratch, Use use) {
  fill_tables(pass, scratch);
  const auto& picks = scratch.picks[pass];
  _Pragma("GCC unroll 4") for (int64_t n = 0; n < outputs; ++n) {
    RowSums sums = {};
    CPUOPS_UNROLL
    for (int line = 0; line < kPassLines; ++line) sums += look_up(scratch.tables, picks[line][n]);
    use(n, sums);
  }
}

// Sums wait for the block's last group as int16: as floats, they would push the tables out of L1.
// Neither pass is inlined, or the compiler hoists more addresses than it has registers.
template <bool StartsGroup>
__attribute__((noinline)) void keep_pass(int pass, int64_t outputs, Scratch& scratch) {
  RowSums* const kept = scratch.dots[pass / kGroupPasses];
  look_up_pass(pass, outputs, scratch,
               [=](int64_t n, RowSums dots) { kept[n] = StartsGroup ? dots : kept[n] + dots; });
}

__attribute__((noinline)) void finish_block(int64_t outputs, Scratch& scratch, RowFloats* totals) {
  RowFloats scales[kGroups];
  std::memcpy(scales, scratch.input_scales, sizeof scales);
  look_up_pass(kPasses - 1, outputs, scratch, [&](int64_t n, RowSums last) {
    if constexpr (kGroupPasses > 1) last += scratch.dots[kGroups - 1][n];
    RowFloats sums = {};
    CPUOPS_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const VecU dots = VecU(group < kGroups - 1 ? scratch.dots[group][n] : last);
      sums.low = fma(to_float(VecI(dots << 16) >> 16), scales[group].low, sums.low);
      sums.high = fma(to_float(VecI(dots) >> 16), scales[group].high, sums.high);
    }
    const Vec scale = splat(scratch.weight_scales[n]);
    totals[n] = {fma(sums.low, scale, totals[n].low), fma(sums.high, scale, totals[n].high)};
  });
}

void multiply(Inputs<QuantizedBlock> inputs, const Weights& weights, int64_t first_output,
              int64_t outputs, float* sums, float* memory) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
  outputs = round_up(outputs, kStrip);
  std::memset(scratch.totals, 0, ceil_div(inputs.rows, kRows) * sizeof scratch.totals[0]);
  for (int64_t block = 0; block < weights.blocks(); ++block) {
    read_weights(weights, first_output, outputs, block, scratch);
    for (int64_t row = 0; row < inputs.rows; row += kRows) {
      read_rows(inputs.data + block * inputs.block_stride + row, inputs.rows - row, scratch);
      for (int pass = 0; pass < kPasses - 1; ++pass)
        (pass % kGroupPasses ? keep_pass<false> : keep_pass<true>)(pass, outputs, scratch);
      finish_block(outputs, scratch, scratch.totals[row / kRows]);
    }
  }
  for (int64_t n = 0; n < outputs; n += kStrip) {
    for (int64_t row = 0; row < inputs.rows; row += kRows) {
      const Matrix totals =
          float_matrix(reinterpret_cast<float*>(scratch.totals[row / kRows] + n), kRows);
      load_tile(totals.transposed(), lesser(kRows, inputs.rows - row), kStrip,
                sums + n * inputs.rows + row * kStrip, kStrip);
    }
  }
}

// In nanoseconds, a lookup and the reading of a vector's worth of weights. Filling the tables takes
// as long as the lookups of some more outputs.
double time(int64_t rows, int64_t outputs) {
  constexpr double kLookup = kLanes > 8 ? 0.66 : 0.36, kWeights = kLanes > 8 ? 0.6 : 0.25;
  constexpr double kTableOutputs = 64;
  return outputs * kWeights / kLanes +
         ceil_div(rows, kRows) * (outputs + kTableOutputs) * kLookup / 4;
}

}  // namespace

extern const linear::PackedProduct<linear::QuantizedBlock> lookup_product = {
    {kRows, kSpanRows, kSpan / 4, kSpan, sizeof(Scratch) / sizeof(float), time}, multiply};

}  // namespace cpuops::CPUOPS_ISA
