#include "ops/checks.h"

#include <algorithm>

#include "ops/overlap.h"

namespace cpuops {
namespace {

std::string dtype_name(at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

// Elements from the first to the last, both included.
int64_t extent(const Tensor& tensor) {
  if (tensor.is_contiguous() || tensor.numel() == 0) return tensor.numel();
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return last + 1;
}

void check_memory(const char* name, const Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), name, " must be a tensor, got None");
  TORCH_CHECK_VALUE(tensor.is_cpu(), name, " must be on cpu, got ", tensor.device());
  TORCH_CHECK_VALUE(!tensor.is_neg(), name, " must not be a lazily negated view here; call ", name,
                    ".resolve_neg() first");
  // Sharded training frees a parameter's storage and keeps its shape.
  const size_t needed =
      tensor.numel() ? (tensor.storage_offset() + extent(tensor)) * tensor.itemsize() : 0;
  TORCH_CHECK_VALUE(needed <= tensor.storage().nbytes(), name, " must have ", needed,
                    " bytes of storage, got ", tensor.storage().nbytes());
  // Only a program can meet one, since its calls do not pass the dispatcher.
  TORCH_CHECK_TYPE(needed == 0 || tensor.storage().data(), name,
                   " must hold its own values, got a tensor subclass without memory");
}

}  // namespace

void check_float_dtype(const char* name, at::ScalarType type) {
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf, name,
                   " must be float32, bfloat16 or float16, got ", dtype_name(type));
}

void check_float(const char* name, const Tensor& tensor) {
  check_memory(name, tensor);
  check_float_dtype(name, tensor.scalar_type());
}

void check_integer(const char* name, const Tensor& tensor) {
  check_memory(name, tensor);
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, name, " must be int32 or int64, got ",
                   dtype_name(type));
}

void check_dtype(const char* name, const Tensor& tensor, at::ScalarType expected) {
  check_memory(name, tensor);
  TORCH_CHECK_TYPE(tensor.scalar_type() == expected, name, " must be ", dtype_name(expected),
                   ", got ", dtype_name(tensor.scalar_type()));
}

void check_rank(const char* name, const Tensor& tensor, int64_t rank, const char* layout) {
  TORCH_CHECK_VALUE(tensor.dim() == rank, name, " must have shape ", layout, ", got ",
                    tensor.sizes());
}

void check_shape(const char* name, const Tensor& tensor, at::IntArrayRef expected,
                 const char* layout) {
  TORCH_CHECK_VALUE(tensor.sizes() == expected, name, " must have shape ", layout, " = ", expected,
                    ", got ", tensor.sizes());
}

void check_has_last_axis(const char* name, const Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.dim() > 0, name, " must have at least one axis, got a scalar");
}

void check_eps(double eps) {
  TORCH_CHECK_VALUE(eps >= 0 && eps <= 1e30, "eps must be between 0 and 1e+30, got ", eps);
}

void check_scale(std::optional<double> scale) {
  TORCH_CHECK_VALUE(!scale || (*scale >= -1e30 && *scale <= 1e30),
                    "scale must be between -1e+30 and 1e+30, got ", *scale);
}

Tensor checked_starts(const OptionalTensor& starts, int64_t batch, int64_t positions) {
  if (!starts) return {};
  check_integer("starts", *starts);
  check_shape("starts", *starts, {batch}, "[B]");
  Tensor copy = starts->to(at::kLong, false, /*copy=*/true, at::MemoryFormat::Contiguous);
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t start = copy.const_data_ptr<int64_t>()[row];
    TORCH_CHECK_INDEX(start >= 0 && start <= positions, "starts must be from 0 to ", positions,
                      ", got ", start);
  }
  return copy;
}

int check_choice(const char* name, std::string_view value,
                 std::initializer_list<std::string_view> choices) {
  const auto found = std::ranges::find(choices, value);
  TORCH_CHECK_VALUE(found != choices.end(), name, " must be one of '", c10::Join("', '", choices),
                    "', got '", value, "'");
  return found - choices.begin();
}

void check_elements_distinct(const char* name, const Tensor& tensor) {
  if (tensor.is_contiguous() || tensor.numel() == 0) return;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> axes;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) axes.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::sort(axes.begin(), axes.end());
  int64_t last = 0;
  for (const auto& [stride, size] : axes) {
    TORCH_CHECK_VALUE(stride > last, name,
                      " is written in place, so its elements must not share memory, got shape ",
                      tensor.sizes(), " with strides ", tensor.strides());
    last += (size - 1) * stride;
  }
}

void check_apart(const char* name, const Tensor& tensor,
                 std::initializer_list<std::pair<const char*, const Tensor*>> others) {
  for (const auto& [other_name, other] : others) {
    TORCH_CHECK_VALUE(!may_overlap(tensor, *other), name,
                      " is written in place, so it must not share memory with ", other_name);
  }
}

}  // namespace cpuops
