// Count a byte of `a` up from its first, and one of `b` down from its last. They are the same byte
// if the two counts add up to the distance between those ends, each count being a sum of strides
// times indices. So the question is whether that distance is such a sum, over the axes of both.
#include "ops/overlap.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace cpuops {
namespace {

struct ByteAxis {
  int64_t stride, last;  // indices run from 0 to `last`
};

using ByteAxes = c10::SmallVector<ByteAxis, 12>;

// Returns the distance from the tensor's first byte to its last.
int64_t add_axes(const Tensor& tensor, ByteAxes& axes) {
  int64_t reach = 0;
  const auto add = [&](int64_t stride, int64_t size) {
    if (stride > 0 && size > 1) axes.push_back({stride, size - 1});
    reach += stride * (size - 1);
  };
  add(1, tensor.itemsize());
  for (int64_t d = 0; d < tensor.dim(); ++d)
    add(tensor.stride(d) * tensor.itemsize(), tensor.size(d));
  return reach;
}

// Sorts by falling stride, and joins axes that together step evenly.
void simplify(ByteAxes& axes) {
  std::sort(axes.begin(), axes.end(), [](ByteAxis a, ByteAxis b) { return a.stride < b.stride; });
  ByteAxes joined;
  for (const ByteAxis axis : axes) {
    const auto finer = std::find_if(joined.begin(), joined.end(), [&](ByteAxis other) {
      return axis.stride % other.stride == 0 && axis.stride / other.stride <= other.last + 1;
    });
    if (finer == joined.end()) {
      joined.push_back(axis);
    } else {
      finer->last += axis.last * (axis.stride / finer->stride);
    }
  }
  axes.assign(joined.rbegin(), joined.rend());
}

bool may_add_up(std::span<const ByteAxis> axes, int64_t total, int64_t& tries_left) {
  if (axes.empty()) return total == 0;
  const auto [stride, last] = axes.front();
  int64_t reach = 0, divisor = stride;
  for (const ByteAxis finer : axes.subspan(1)) {
    reach += finer.stride * finer.last;
    divisor = std::gcd(divisor, finer.stride);
  }
  if (total % divisor != 0) return false;
  for (int64_t i = std::min(last, total / stride); i >= 0 && total - i * stride <= reach; --i) {
    if (--tries_left < 0 || may_add_up(axes.subspan(1), total - i * stride, tries_left))
      return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.numel() == 0 || b.numel() == 0) return false;
  ByteAxes axes;
  const int64_t a_reach = add_axes(a, axes), b_reach = add_axes(b, axes);
  const int64_t distance = reinterpret_cast<intptr_t>(b.const_data_ptr()) + b_reach -
                           reinterpret_cast<intptr_t>(a.const_data_ptr());
  if (distance < 0 || distance > a_reach + b_reach) return false;
  simplify(axes);
  int64_t tries_left = 100'000;
  return may_add_up({axes.data(), axes.size()}, distance, tries_left);
}

}  // namespace cpuops
