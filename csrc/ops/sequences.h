// The sequences of a recurrent op: rows of a batch, or pieces of one packed row.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/checks.h"

namespace cpuops {

struct Sequence {
  int64_t batch, start, length;
  int64_t slot;  // its state's index; negative for a padding sequence
};

// Indices are copied as they are checked, so nothing can change them afterwards.
class Sequences {
 public:
  Sequences(int64_t batch, int64_t tokens, const OptionalTensor& cu_seqlens);

  // Points the sequences at slots of a pool of states.
  void assign_slots(const Tensor& state_indices, int64_t slots);

  int64_t count() const { return count_; }
  bool has_padding() const {
    return std::ranges::any_of(slots_, [](int64_t slot) { return slot < 0; });
  }

  Sequence operator[](int64_t i) const {
    const int64_t slot = slots_.empty() ? i : slots_[i];
    if (bounds_.empty()) return {i, 0, tokens_, slot};
    return {0, bounds_[i], bounds_[i + 1] - bounds_[i], slot};
  }

  double mean_length() const {
    return bounds_.empty() ? tokens_ : double(tokens_) / std::max<int64_t>(count_, 1);
  }

 private:
  int64_t count_, tokens_;
  std::vector<int64_t> bounds_, slots_;
};

}  // namespace cpuops
