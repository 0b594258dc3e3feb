#include "ops/sequences.h"

#include <algorithm>

namespace cpuops {
namespace {

std::vector<int64_t> read_integers(const Tensor& vector) {
  std::vector<int64_t> values(vector.size(0));
  const int64_t stride = vector.stride(0);
  const auto read = [&](const auto* data) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = data[i * stride];
  };
  vector.scalar_type() == at::kInt ? read(vector.const_data_ptr<int32_t>())
                                   : read(vector.const_data_ptr<int64_t>());
  return values;
}

}  // namespace

Sequences::Sequences(int64_t batch, int64_t tokens, const OptionalTensor& cu_seqlens)
    : count_(batch), tokens_(tokens) {
  if (!cu_seqlens) return;
  check_integer("cu_seqlens", *cu_seqlens);
  TORCH_CHECK_VALUE(cu_seqlens->dim() == 1 && cu_seqlens->numel() > 0,
                    "cu_seqlens must have shape [N + 1], got ", cu_seqlens->sizes());
  TORCH_CHECK_VALUE(batch == 1, "cu_seqlens needs a batch of 1, got ", batch);
  bounds_ = read_integers(*cu_seqlens);
  count_ = bounds_.size() - 1;
  TORCH_CHECK_VALUE(bounds_.front() == 0 && bounds_.back() == tokens,
                    "cu_seqlens must run from 0 to T = ", tokens, ", got ", bounds_.front(), " to ",
                    bounds_.back());
  const auto fall = std::ranges::adjacent_find(bounds_, std::greater());
  TORCH_CHECK_VALUE(fall == bounds_.end(), "cu_seqlens must not decrease, got ", fall[0], " then ",
                    fall[1]);
}

void Sequences::assign_slots(const Tensor& state_indices, int64_t slots) {
  check_integer("state_indices", state_indices);
  check_shape("state_indices", state_indices, {count_}, "[N]");
  slots_ = read_integers(state_indices);
  std::vector<int64_t> used = slots_;
  std::erase_if(used, [](int64_t slot) { return slot < 0; });
  std::ranges::sort(used);
  TORCH_CHECK_INDEX(used.empty() || used.back() < slots, "state_indices must be below the ", slots,
                    " slots of state, got ", used.back());
  const auto repeat = std::ranges::adjacent_find(used);
  TORCH_CHECK_VALUE(repeat == used.end(), "state_indices must not repeat, got ", *repeat, " twice");
}

}  // namespace cpuops
