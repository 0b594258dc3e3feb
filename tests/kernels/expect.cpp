#include "expect.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <random>
#include <vector>

namespace cpuops::test {
namespace {

constexpr int64_t kReportedFailures = 50;

char case_name[200];
struct sigaction earlier_actions[NSIG];
std::mt19937 generator;

// On return the instruction faults again, into the sanitizer's handler or the default one.
void on_crash(int signal) {
  const char* const pieces[] = {"CRASH in ", case_name, "\n"};
  for (const char* text : pieces) {
    if (write(STDOUT_FILENO, text, std::strlen(text)) < 0) break;
  }
  sigaction(signal, &earlier_actions[signal], nullptr);
}

bool is_close(DType dtype, double actual, double expected, double error) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  if (std::abs(actual - expected) <= error) return true;
  return round_to(dtype, expected - error) <= actual && actual <= round_to(dtype, expected + error);
}

}  // namespace

void start_case(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(case_name, sizeof case_name, format, arguments);
  va_end(arguments);
  ++tally.cases;
}

void name_the_case_on_crashes() {
  struct sigaction action = {};
  action.sa_handler = on_crash;
  for (int signal : {SIGSEGV, SIGBUS, SIGILL}) sigaction(signal, &action, &earlier_actions[signal]);
}

void expect(bool holds, const char* claim) {
  if (!holds && ++tally.failures <= kReportedFailures)
    std::printf("FAILED in %s: %s\n", case_name, claim);
}

void expect_close(const char* name, const Tensor& actual, const Elements& expected,
                  Tolerance tolerance) {
  std::vector<double> wanted;
  double largest = 0;
  for (int64_t i = 0; i < actual.rows * actual.columns; ++i) {
    wanted.push_back(expected(i / actual.columns, i % actual.columns));
    if (std::isfinite(wanted[i])) largest = std::max(largest, std::abs(wanted[i]));
  }
  for (int64_t i = 0; i < std::ssize(wanted); ++i, ++tally.values) {
    const int64_t row = i / actual.columns, column = i % actual.columns;
    const double error = tolerance.relative * std::abs(wanted[i]) + tolerance.absolute +
                         tolerance.of_largest * largest;
    if (is_close(actual.dtype(), actual(row, column), wanted[i], error)) continue;
    char claim[200];
    std::snprintf(claim, sizeof claim, "%s[%ld, %ld] is %.9g, not %.9g", name, row, column,
                  actual(row, column), wanted[i]);
    return expect(false, claim);
  }
}

void reseed() { generator.seed(); }
int64_t random_below(int64_t limit) { return generator() % limit; }
double random_between(double low, double high) {
  return low + (high - low) * generator() * 0x1p-32;
}

Elements uniform(double low, double high) {
  return [=](int64_t, int64_t) { return random_between(low, high); };
}

Format any(DType dtype) { return {dtype, kLayouts[random_below(std::size(kLayouts))]}; }

}  // namespace cpuops::test
