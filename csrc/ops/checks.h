// Argument checks. Each error names the argument, what was expected and what came.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <optional>
#include <string_view>

namespace cpuops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The tensor, or an undefined one for None.
inline const Tensor& or_undefined(const OptionalTensor& tensor) {
  static const Tensor undefined;
  return tensor ? *tensor : undefined;
}

void check_float_dtype(const char* name, at::ScalarType type);

// These three also check that the tensor has its memory on the CPU.
void check_float(const char* name, const Tensor& tensor);
void check_integer(const char* name, const Tensor& tensor);
void check_dtype(const char* name, const Tensor& tensor, at::ScalarType expected);

// `layout` names the axes for the message, as in "[B, T, H, K]".
void check_rank(const char* name, const Tensor& tensor, int64_t rank, const char* layout);
void check_shape(const char* name, const Tensor& tensor, at::IntArrayRef expected,
                 const char* layout);
void check_has_last_axis(const char* name, const Tensor& tensor);

void check_eps(double eps);
void check_scale(std::optional<double> scale);

// A contiguous int64 copy of each row's first position that is not padding, or else undefined.
Tensor checked_starts(const OptionalTensor& starts, int64_t batch, int64_t positions);

// Returns the position of `value` among the choices.
int check_choice(const char* name, std::string_view value,
                 std::initializer_list<std::string_view> choices);

// For a tensor that is written in place.
void check_elements_distinct(const char* name, const Tensor& tensor);
void check_apart(const char* name, const Tensor& tensor,
                 std::initializer_list<std::pair<const char*, const Tensor*>> others);

}  // namespace cpuops
