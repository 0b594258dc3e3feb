// Ternary weights times many rows of int8 activations, by table lookup: for CPUs that have no byte
// dot product. See Note [Packed layout].
//
// A byte of codes stands for four weights, so it picks one of 3⁴ signed sums of four inputs. Those
// sums are tabulated for a whole vector of rows, in int16. One load and one add then do the work of
// four multiply-adds in every row, and the tables pay for themselves over hundreds of outputs.
//
// The integer sums are exact and the float steps are those of pq2_int8.cpp, so the bits are too.
#include "kernels/pq2.h"
#include "kernels/tile.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace pq2;

// 32-bit lane i holds row i in its low half and row kLanes + i in its high half.
using RowSums = int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kRows = 2 * kLanes;

constexpr int kTables = kGroup / 4;  // of one group; together they fit in L1
constexpr int kEntries = 81;
constexpr int kOverrun = 40;  // how far a code 3 reaches, should data wrongly claim to have none

// Where kLanes outputs look in one group's tables: two 16-bit byte offsets to a lane.
struct Picks {
  VecU pairs[kTables / 2];
};

struct RowFloats {
  Vec low, high;
};

struct Scratch {
  RowSums tables[kTables * kEntries + kOverrun];
  Vec inputs[2][kBlock / 4];  // [half of the rows][four input bytes], a row to a lane
  float input_scales[kGroups][kRows];
  Picks picks[kGroups][kSpan / kLanes];
  float weight_scales[kSpan];
  VecU dots[kGroups - 1][kSpan];
  RowFloats totals[kSpanRows / kRows][kSpan];
};

void read_weights(Weights weights, int64_t first_output, int64_t outputs, int64_t block,
                  Scratch& to) {
  for (int64_t n = 0; n < outputs; n += kLanes) {
    const uint8_t* const lines = weights.codes_at(first_output + n, block);
    store(to.weight_scales + n, load_float16(weights.scales_at(first_output + n, block)));
    CPUOPS_UNROLL
    for (int line = 0; line < kCodeBytes / kLineBytes; ++line) {
      // Each byte goes from base 4 to base 3: first its nibbles, then the whole.
      VecU bytes = load_as<VecU>(lines + line * kLineBytes);
      bytes -= (bytes >> 2) & 0x33333333u;
      bytes -= ((bytes >> 4) & 0x0f0f0f0fu) * 7u;
      // Byte b of a group's line l has table 4l + b.
      CPUOPS_UNROLL
      for (int b = 0; b < 2; ++b) {
        const uint32_t table = line % 2 * 4 + b, starts = (table | (table + 2) << 16) * kEntries;
        to.picks[line / 2][n / kLanes].pairs[line % 2 * 2 + b] =
            (((bytes >> 8 * b) & 0x00ff00ffu) + starts) * uint32_t(sizeof(RowSums));
      }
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

void fill_tables(int group, Scratch& to) {
  for (int table = 0; table < kTables; ++table) {
    RowSums x[4];
    CPUOPS_UNROLL
    for (int p = 0; p < 4; ++p) {
      const int word = group * kTables + table / 4 * 4 + p, to_top = 24 - 8 * (table % 4);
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

CPUOPS_INLINE VecU look_up(const RowSums* tables, const char* picks) {
  const auto entry = [=](uint64_t offset) {
    return *reinterpret_cast<const RowSums*>(reinterpret_cast<const char*>(tables) + offset);
  };
  RowSums sums = {};
  CPUOPS_UNROLL
  for (int pair = 0; pair < kTables / 2; ++pair) {
    const uint32_t offsets = load_as<uint32_t>(picks + pair * sizeof(VecU));
    sums += entry(offsets & 0xffff) + entry(offsets >> 16);
  }
  return VecU(sums);
}

// Calls use(output, its sums over one group) for each output.
template <class Use>
CPUOPS_INLINE void look_up_group(int group, int64_t outputs, Scratch& scratch, Use use) {
  fill_tables(group, scratch);
  for (int64_t first = 0; first < outputs; first += kLanes) {
    const char* picks = reinterpret_cast<const char*>(&scratch.picks[group][first / kLanes]);
    _Pragma("GCC unroll 4") for (int lane = 0; lane < kLanes; ++lane, picks += 4) {
      use(first + lane, look_up(scratch.tables, picks));
    }
  }
}

// Sums wait for the block's last group as int16: as floats, they would push the tables out of L1.
// Neither pass is inlined, or the compiler hoists more addresses than it has registers.
__attribute__((noinline)) void keep_group(int group, int64_t outputs, Scratch& scratch) {
  VecU* const kept = scratch.dots[group];
  look_up_group(group, outputs, scratch, [=](int64_t n, VecU dots) { kept[n] = dots; });
}

__attribute__((noinline)) void finish_block(int64_t outputs, Scratch& scratch, RowFloats* totals) {
  RowFloats scales[kGroups];
  std::memcpy(scales, scratch.input_scales, sizeof scales);
  look_up_group(kGroups - 1, outputs, scratch, [&](int64_t n, VecU last) {
    RowFloats sums = {};
    CPUOPS_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const VecU dots = group < kGroups - 1 ? scratch.dots[group][n] : last;
      sums.low = fma(to_float(VecI(dots << 16) >> 16), scales[group].low, sums.low);
      sums.high = fma(to_float(VecI(dots) >> 16), scales[group].high, sums.high);
    }
    const Vec scale = splat(scratch.weight_scales[n]);
    totals[n] = {fma(sums.low, scale, totals[n].low), fma(sums.high, scale, totals[n].high)};
  });
}

void multiply(Inputs<QuantizedBlock> inputs, Weights weights, int64_t first_output, int64_t outputs,
              float* sums, float* memory) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
  outputs = round_up(outputs, kStrip);
  std::memset(scratch.totals, 0, ceil_div(inputs.rows, kRows) * sizeof scratch.totals[0]);
  for (int64_t block = 0; block < weights.blocks; ++block) {
    read_weights(weights, first_output, outputs, block, scratch);
    for (int64_t row = 0; row < inputs.rows; row += kRows) {
      read_rows(inputs.data + block * inputs.block_stride + row, inputs.rows - row, scratch);
      for (int group = 0; group < kGroups - 1; ++group) keep_group(group, outputs, scratch);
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

}  // namespace

extern const pq2::LookupKernels pq2_lookup_kernels = {sizeof(Scratch) / sizeof(float), multiply};

}  // namespace cpuops::CPUOPS_ISA
