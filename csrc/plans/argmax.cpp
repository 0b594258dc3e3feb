#include "plans/argmax.h"

#include <cmath>
#include <cstring>

#include "plans/scheduler.h"

namespace cpuops {
namespace {

constexpr int64_t kPiece = 1024;

int64_t first_best(const float* scores, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 0; i < count && !std::isnan(scores[best]); ++i) {
    if (!(scores[i] <= scores[best])) best = i;
  }
  return best;
}

// Of a whole piece, or NaN. The narrowest vectors keep up with scores from another core's cache.
float largest(const float* scores) {
  using Floats = float __attribute__((vector_size(16)));
  Floats most[4];
  std::memcpy(most, scores, sizeof most);
  auto has_nan = Floats{} != Floats{};
  for (int64_t i = 0; i < kPiece; i += kLineFloats) {
    for (int v = 0; v < 4; ++v) {
      Floats next;
      std::memcpy(&next, scores + i + 4 * v, sizeof next);
      most[v] = most[v] > next ? most[v] : next;
      has_nan |= next != next;
    }
  }
  float lanes[kLineFloats];
  std::memcpy(lanes, most, sizeof lanes);
  return has_nan[0] | has_nan[1] | has_nan[2] | has_nan[3] ? NAN : std::ranges::max(lanes);
}

}  // namespace

void argmax(Matrix scores, int64_t rows, int64_t columns, int64_t* places) {
  const int64_t pieces = ceil_div(columns, kPiece);
  const auto start_of = [&](int64_t row, int64_t piece) {
    return static_cast<const float*>(scores.from(row, piece * kPiece).data);
  };
  const auto size_of = [&](int64_t piece) { return std::min(kPiece, columns - piece * kPiece); };
  std::vector<float> bests(rows * pieces);
  parallel(bests.size(), 0.2 * kPiece, [&](Work& work) {
    work.for_each([&](int64_t item) {
      const float* const own = start_of(item / pieces, item % pieces);
      const int64_t count = size_of(item % pieces);
      bests[item] = count == kPiece ? largest(own) : own[first_best(own, count)];
    });
  });
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t piece = first_best(&bests[row * pieces], pieces);
    places[row] = piece * kPiece + first_best(start_of(row, piece), size_of(piece));
  }
}

}  // namespace cpuops
