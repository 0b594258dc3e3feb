#include <iterator>

#include "checks.h"

namespace cpuops::test {
namespace {

// clang-format off
constexpr double kEdges[] = {
    NAN, INFINITY, -INFINITY, 0, -1e30, 0x1.fffffep127,
    0x1.01p0, 0x1.03p0, 0x1.010002p0,                            // ties of bfloat16
    0x1.002p0, 0x1.006p0, -0x1.002002p0,                         // ties of float16
    65504, 65519.996, 65520,                                     // its overflow
    0x1p-14, 0x1.ffcp-15, 0x1p-24, 0x1p-25, 0x1.8p-24, -0x1.000002p-25};  // its underflow
// clang-format on

double edgy(int64_t, int64_t) {
  if (random_below(4) == 0) return kEdges[random_below(std::size(kEdges))];
  return std::ldexp(random_between(-2, 2), random_below(46) - 28);
}

void check_load(const Isa& isa, Matrix from, int64_t rows, int64_t columns,
                const Elements& expected) {
  const int64_t stride = round_up(columns, kLineFloats);
  const Tensor to({}, rows, stride);
  isa.tile.load(from, rows, columns, to.floats(), stride);
  // How far the zeros reach depends on the vector width, which is at least four.
  expect_close("loaded", to, [&](int64_t r, int64_t c) {
    if (c < columns) return expected(r, c);
    return c >= round_up(columns, 4) && std::isnan(to(r, c)) ? double(NAN) : 0.0;
  });
}

void check_moves(const Isa& isa, Format format, int64_t rows, int64_t columns) {
  start_case("tile %ld x %ld, dtype %d, layout %d", rows, columns, int(format.dtype),
             int(format.layout));
  const Tensor input(format, rows, columns, edgy);
  check_load(isa, input, rows, columns, std::cref(input));

  Matrix broadcast = input;
  broadcast.row_stride = 0;
  check_load(isa, broadcast, rows, columns, [&](int64_t, int64_t c) { return input(0, c); });

  const Tensor floats({}, rows, round_up(columns, kLineFloats), edgy), out(format, rows, columns);
  isa.tile.store(floats.floats(), floats.columns, rows, columns, out);
  expect_close("stored", out, std::cref(floats));
}

// Rounding these as numbers would carry into the sign, or leave an infinity.
void check_nan_payloads(const Isa& isa, DType dtype) {
  start_case("tile of NaN payloads, dtype %d", int(dtype));
  constexpr uint32_t kNans[] = {0x7fffffff, 0xffffffff, 0x7f800001, 0xff808000};
  const Scratch floats(kLineFloats);
  for (int64_t i = 0; i < kLineFloats; ++i) floats.as<uint32_t>()[i] = kNans[i % 4];
  Tensor out({dtype}, 1, kLineFloats);
  out.fill(zeros);
  isa.tile.store(floats, 0, 1, kLineFloats, out);
  expect_close("stored", out, [](int64_t, int64_t) { return NAN; });
}

}  // namespace

void check_tile(const Isa& isa) {
  constexpr int64_t kShapes[][2] = {{0, 5},  {3, 0},  {1, 1},   {1, 33}, {3, 7},
                                    {4, 16}, {4, 37}, {16, 16}, {17, 3}, {35, 33}};
  for (DType dtype : kDTypes) {
    for (Layout layout : kLayouts) {
      for (auto [rows, columns] : kShapes) check_moves(isa, {dtype, layout}, rows, columns);
    }
    check_nan_payloads(isa, dtype);
  }
}

}  // namespace cpuops::test
