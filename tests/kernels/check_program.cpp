// A program's memory, under the sanitizers: odd widths, padding, dropped positions and kept rows.
#include <functional>

#include "checks.h"
#include "plans/program/cache_steps.h"
#include "plans/program/program.h"
#include "plans/program/row_steps.h"

namespace cpuops::test {

using namespace program;

// With keys of zero, attention is the mean of the values in its window.
void check_program(const Isa& isa) {
  constexpr int64_t kSize = 21, kBatch = 3, kTokens = 40, kKept = 4, kWindow = 3, kPast = 9;
  constexpr int64_t kFirst = kPast - kWindow + 1, kRoom = kPast + kTokens - kFirst;
  start_case("a program");
  Program steps;
  steps.add(Input{0, steps.write(0, 2 * kSize)});
  steps.add(Join{{{steps.read({0, 0, kSize}), 0.0f}}, steps.write(1, kSize)});
  steps.add(Store{steps.read({1, 0, kSize}), steps.read({0, kSize, kSize}), 0});
  steps.add(
      Attend{steps.read({0, 0, kSize}), 1, 0, 1, kWindow, 0, {}, true, steps.write(2, kSize)});
  const Columns mean = steps.read({2, 0, kSize});
  steps.add(Arithmetic<std::plus<float>>{mean, steps.read({0, 0, kSize}), kSize,
                                         steps.write(3, kSize, mean)});
  steps.finish({3, 1, kSize - 1});

  const Tensor x(any(DType::kBFloat16), kBatch * kTokens, 2 * kSize, uniform(-1, 1));
  Tensor keys({}, kBatch * kRoom, kSize), values({}, kBatch * kRoom, kSize);
  for (Tensor* room : {&keys, &values})
    room->fill([](int64_t r, int64_t) { return r < kWindow - 1 ? 0 : NAN; });
  const auto room_of = [&](const Tensor& all) {
    return Room{{all.data(), all.dtype(), {kRoom * kSize, 0, kSize, 1}}, 1, kSize, kFirst};
  };
  const Part part = {kBatch,
                     kTokens,
                     kPast,
                     kKept,
                     {0, kPast + kTokens - 2, kPast + 5},
                     {{room_of(keys), room_of(values)}}};
  const Tensor out({}, kBatch * kKept, kSize - 1);
  const Given input = {x, kBatch * kTokens};
  Times times;
  steps.run({isa, {&part, 1}, {}, {&input, 1}, out, times});

  const auto expected = [&](int64_t r, int64_t c) {
    const int64_t token = kTokens - kKept + r % kKept, row = r / kKept * kTokens + token;
    const int64_t seen = std::min(kWindow, kPast + token + 1 - part.starts[r / kKept]);
    double sum = 0;
    for (int64_t i = 0; i < seen; ++i) sum += x(row - i, kSize + c + 1) / seen;
    return seen > 0 ? sum + x(row, c + 1) : 0;
  };
  expect_close("out", out, expected, {.absolute = 1e-6});
  expect(values(kRoom + kWindow, 0) == 0, "padding left zeros");
}

}  // namespace cpuops::test
