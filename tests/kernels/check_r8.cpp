// R8 from its blocks to its products, through the plans.
#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "checks.h"
#include "plans/packing.h"
#include "plans/product.h"
#include "plans/projection.h"

namespace cpuops::test {
namespace {

using namespace linear;
using Row = std::vector<double>;

void transform(Row& x, int64_t first, int64_t size) {
  const Row run(x.begin() + first, x.begin() + first + size);
  for (int64_t i = 0; i < size; ++i) {
    double sum = 0;
    for (int64_t j = 0; j < size; ++j) sum += std::popcount(uint64_t(i & j)) % 2 ? -run[j] : run[j];
    x[first + i] = sum / std::sqrt(size);
  }
}

class R8Matrix {
 public:
  R8Matrix(const Isa& isa, int64_t outputs, int64_t inputs, const Elements& codes)
      : stride_(4 + inputs),
        blocks_((outputs + 1) * stride_),
        data_(packed_bytes(isa, kR8, outputs, inputs)),
        layer{weights_at(isa, data_.as<uint8_t>(), kR8, outputs, inputs), outputs, false} {
    for (int64_t n = 0; n < outputs; ++n) {
      const float scale = random_between(-1, 1);
      std::memcpy(&blocks_[n * stride_], &scale, 4);
      for (int64_t k = 0, last = 0; k < inputs; ++k) {
        const int64_t code = codes(n, k);
        last = k % 2 ? std::clamp<int64_t>(last + code, -128, 128) - last : code;
        blocks_[n * stride_ + 4 + k] = last;
      }
    }
    for (int64_t k = 0; k < inputs; ++k)
      blocks_[outputs * stride_ + 4 + k] = 128 * random_below(2) + (k == 2 ? 0 : 63 + k % 3);

    start_case("R8, packing %ld x %ld", outputs, inputs);
    expect(first_unbounded(blocks_.data(), stride_, outputs, inputs) == outputs, "it is bounded");
    pack(isa, blocks_.data(), stride_, outputs, layer.weights);
    data_.make_read_only();
    const Guarded again(blocks_.size());
    unpack(isa, layer.weights, outputs, again.as<uint8_t>(), stride_);
    expect(std::memcmp(blocks_.data(), again.as<void>(), blocks_.size()) == 0,
           "unpacking gives the same bytes");
  }

  Row stored(int64_t output) const {
    float scale;
    std::memcpy(&scale, &blocks_[output * stride_], 4);
    Row row(layer.inputs());
    for (size_t k = 0; k < row.size(); ++k)
      row[k] = double(scale) * int8_t(blocks_[output * stride_ + 4 + k]);
    return row;
  }

  Row dense(int64_t output) const {
    Row x = stored(output);
    const int64_t count = x.size(), size = std::min<int64_t>(std::bit_floor(x.size()), 128);
    const uint8_t* const columns = &blocks_[layer.outputs * stride_ + 4];
    const auto sign = [&](int64_t k) { return columns[k] < 128 ? 1 : -1; };
    if (count % size) {
      transform(x, count - size, size);
      for (int64_t k = count - size; k < count; ++k) x[k] *= sign(k);
    }
    for (int64_t first = 0; first + size <= count; first += size) transform(x, first, size);
    for (int64_t k = 0; k < count; ++k)
      x[k] *= columns[k] % 128 ? std::ldexp(sign(k), columns[k] % 128 - 64) : 0;
    return x;
  }

 private:
  const int64_t stride_;
  std::vector<uint8_t> blocks_;
  Guarded data_;

 public:
  Layer layer;
};

double dot(const Row& a, const Row& b) {
  double sum = 0;
  for (size_t k = 0; k < a.size(); ++k) sum += a[k] * b[k];
  return sum;
}

// The kernels alone, on inputs that int8 holds exactly.
void check_kernel(const Isa& isa, const R8Matrix& matrix, int64_t rows, Range outputs,
                  const Elements& levels) {
  const int64_t inputs = matrix.layer.inputs(), width = round_up(outputs.size(), kTile);
  start_case("R8, %ld rows, %ld inputs, outputs %ld to %ld", rows, inputs, outputs.begin,
             outputs.end);
  const Guarded quantized(rows * R8Rows::stride_for(inputs));
  const R8Rows x = R8Rows::at(quantized.as<void>(), inputs);
  std::vector<Row> exact(rows, Row(inputs));
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t k = 0; k < inputs; ++k)
      exact[r][k] = (k == r % inputs ? -127 : std::round(levels(r, k))) * (1 + r);
    const Tensor row({}, 1, round_up(inputs, kGroup),
                     [&](int64_t, int64_t k) { return k < inputs ? exact[r][k] : 0; });
    isa.linear_r8.quantize(row.floats(), row.columns, x.from(r));
  }
  const Tensor bias({}, 1, width, uniform(-99, 99)), out({}, rows, width);
  isa.linear_r8.multiply(x, rows, matrix.layer.weights, outputs.begin, outputs.size(),
                         Scratch(rows * kStrip), {bias.floats(), out.floats(), width});
  const auto expected = [&](int64_t r, int64_t n) {
    return dot(exact[r], matrix.stored(outputs.begin + n)) + bias(0, n);
  };
  expect_close("out", out, ignoring_padding(out, outputs.size(), expected), {.of_largest = 1e-6});
}

void check_plan(const Isa& isa, int64_t outputs, int64_t inputs, int64_t rows, DType dtype) {
  R8Matrix matrix(isa, outputs, inputs, uniform(-128, 128));
  std::vector<Row> dense;
  for (int64_t n = 0; n < outputs; ++n) dense.push_back(matrix.dense(n));
  start_case("R8's plans, %ld x %ld, %ld rows, dtype %d", outputs, inputs, rows, int(dtype));
  const Tensor x(any(dtype), rows, inputs, uniform(-1, 1));
  const Tensor bias(any(dtype), 1, outputs, uniform(-1, 1));
  matrix.layer.bias = bias;
  for (Precision precision : {Precision::kFloat, Precision::kInt8}) {
    const Tensor out(any(dtype), rows, outputs);
    multiply(isa, x, rows, precision, {}, {{Result{&matrix.layer, out}}});
    const auto expected = [&](int64_t r, int64_t n) {
      double sum = bias(0, n);
      for (int64_t k = 0; k < inputs; ++k) sum += x(r, k) * dense[n][k];
      return sum;
    };
    expect_close("out", out, expected, {.of_largest = precision == Precision::kInt8 ? 0.02 : 4e-6});
  }

  const Tensor grad(any(dtype), rows, outputs, uniform(-1, 1)), grad_x(any(dtype), rows, inputs);
  multiply_transposed(isa, {{Destination{&matrix.layer, {0, rows}, grad}}}, {}, grad_x);
  const auto expected = [&](int64_t r, int64_t k) {
    double sum = 0;
    for (int64_t n = 0; n < outputs; ++n) sum += grad(r, n) * dense[n][k];
    return sum;
  };
  expect_close("grad_x", grad_x, expected, {.of_largest = 4e-6});

  const int64_t index = outputs - 1;
  const Tensor row(any(dtype), 1, inputs);
  look_up_rows(isa, matrix.layer, {&index, 1}, {}, row);
  expect_close("row", row, [&](int64_t, int64_t k) { return dense[index][k]; },
               {.of_largest = 4e-6});
}

}  // namespace

void check_r8(const Isa& isa) {
  const R8Matrix shallow(isa, 2 * kStrip, 37, uniform(-128, 128));
  const R8Matrix deep(isa, kStrip, 1100, uniform(-128, 128));
  const Range cuts[] = {{0, 64}, {16, 32}, {80, 113}, {96, 128}, {64, 65}};
  for (int64_t rows = 1; rows <= 14; ++rows)
    check_kernel(isa, shallow, rows, cuts[rows % 5], uniform(-127, 127));
  for (int64_t rows : {1, 7}) check_kernel(isa, deep, rows, {0, 48}, uniform(-127, 127));

  constexpr int kPairs[][2] = {{64, 64}, {-64, -64}, {127, 1}, {-128, 0}, {127, -128}, {-128, 127}};
  const R8Matrix extreme(isa, 6, 1100, [&](int64_t n, int64_t k) { return kPairs[n][k % 2]; });
  check_kernel(isa, extreme, 4, {0, 6},
               [](int64_t r, int64_t k) { return r >> k % 2 & 1 ? 127 : -127; });

  // So many rows take short sums, where there are any. Of these runs, some fit and some do not.
  const R8Matrix mild(isa, kStrip, 1100, uniform(-70, 70));
  check_kernel(isa, mild, 17, {0, 48}, [](int64_t r, int64_t k) {
    return random_between(-127, 127) / (1 + (r + k / kRun) % 3);
  });
  check_kernel(isa, extreme, 16, {0, 6},
               [](int64_t r, int64_t k) { return (r >> k % 2 & 1 ? 127 : -127) / (1 + r / 4); });
  // Parallel vectors reach the bound: 8·64·63 fits an int16, and 8·64·64 does not.
  const R8Matrix level(isa, 2, 3 * kRun, [](int64_t n, int64_t) { return n ? -64 : 64; });
  check_kernel(isa, level, 16, {0, 2},
               [](int64_t r, int64_t) { return (62 + r / 2) * (r % 2 ? -1 : 1); });
  // One large sum, at each place of a run that is otherwise zero.
  const R8Matrix lone(isa, 16, 2 * kRun, [](int64_t, int64_t) { return 64; });
  check_kernel(isa, lone, 16, {0, 16}, [](int64_t r, int64_t k) {
    return k / 16 == 8 + r / 2 && k / 2 % 2 == r % 2 ? 100 : 0;
  });
  for (int64_t place = 0; place < 16; ++place) {
    const R8Matrix spike(isa, 32, kRun, [&](int64_t n, int64_t k) {
      return n == place * 2 + place % 2 && k / 16 == place / 2 && k / 2 % 2 == place % 2 ? 64 : 0;
    });
    check_kernel(isa, spike, 16, {0, 32}, [](int64_t, int64_t) { return 100; });
  }

  int64_t turn = 0;
  for (int64_t inputs : {1, 3, 4, 13, 31, 64, 96, 128, 300}) {
    check_plan(isa, turn % 2 ? 80 : 17, inputs, 2 + turn % 4 * 2, kDTypes[turn % 5 % 3]);
    ++turn;
  }
}

}  // namespace cpuops::test
