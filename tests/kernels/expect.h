// Cases, their seeded inputs and their verdicts.
#pragma once

#include <cmath>
#include <functional>

#include "tensor.h"

namespace cpuops::test {

struct Tally {
  int64_t cases, values, failures;
};

inline Tally tally;

// Names what follows, for reports of a failure or a crash.
__attribute__((format(printf, 1, 2))) void start_case(const char* format, ...);
void name_the_case_on_crashes();

void expect(bool holds, const char* claim);

// The error allowed before a result is rounded to its dtype. The rounding itself must be exact.
struct Tolerance {
  double relative = 0;
  double absolute = 0;
  double of_largest = 0;  // for sums, whose error follows the size of their terms
};

// Infinities and NaN must match too.
void expect_close(const char* name, const Tensor& actual, const Elements& expected,
                  Tolerance tolerance = {});

// Expects nothing of the columns from `used` on.
inline Elements ignoring_padding(const Tensor& actual, int64_t used, Elements expected) {
  return [=, &actual](int64_t r, int64_t c) { return c < used ? expected(r, c) : actual(r, c); };
}

void reseed();
int64_t random_below(int64_t limit);
double random_between(double low, double high);
Elements uniform(double low, double high);

// In a random layout.
Format any(DType dtype);

inline double zeros(int64_t, int64_t) { return 0; }

}  // namespace cpuops::test
