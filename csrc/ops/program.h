// torch.classes.cpuops._Program, which torch_cpuops/graph/program.py fills in a step at a time.
#pragma once

#include <torch/custom_class.h>

#include <map>
#include <tuple>
#include <variant>

#include "ops/held_memory.h"
#include "plans/delta_net.h"
#include "plans/program/program.h"
#include "plans/projection.h"

namespace cpuops::program {

// The fields of Python's `Span`, `Matrix` and `Part`.
using SpanFields = std::tuple<int64_t, int64_t, int64_t>;
using MatrixFields =
    std::tuple<Tensor, std::optional<std::string>, int64_t, std::string, OptionalTensor, int64_t>;
using PartFields =
    std::tuple<int64_t, int64_t, int64_t, OptionalTensor, int64_t, std::vector<Tensor>,
               std::vector<int64_t>, std::vector<Tensor>, std::vector<Tensor>>;

struct KeyValueShape {
  int64_t layer, heads, key_size, value_size;
  int64_t reach = 1;  // the most keys that a token sees
};

// What the steps expect of a call.
struct Expectations {
  std::map<int64_t, int64_t> input_widths;  // by index
  std::optional<int64_t> vocabulary;
  std::vector<std::variant<KeyValueShape, DeltaNet>> caches;
};

// Checks what steps read and write, and keeps the memory that they point into, whatever becomes of
// its tensors.
class BoundProgram : public torch::CustomClassHolder {
 public:
  // Of any width, unless `width` is given.
  Columns read(const char* name, const SpanFields& span, std::optional<int64_t> width = {});
  Columns write(int64_t buffer, int64_t width, std::optional<Columns> over = {});

  // One row with all the elements of a tensor, which must have one of these `sizes`.
  Matrix vector(const char* name, const OptionalTensor& tensor,
                std::initializer_list<int64_t> sizes);
  Projection projection(const MatrixFields& matrix, const OptionalTensor& bias = {});
  const Tensor& held_floats(const char* name, const Tensor& tensor);
  Tensor held_bytes(const char* name, const Tensor& tensor, at::ScalarType type = at::kByte);

  void finish(const SpanFields& result);
  // Wrong arguments raise before anything is written. After a RuntimeError the caches are void.
  Tensor run(const OptionalTensor& tokens, const std::vector<Tensor>& inputs,
             const std::vector<PartFields>& parts, at::ScalarType dtype) const;
  // The arguments of `cpuops::program`, for steps that need no tokens and no cache.
  Tensor run_rectangle(at::TensorList inputs, const OptionalTensor& mask, int64_t batch,
                       int64_t tokens, at::ScalarType dtype, bool skip_padding) const;

  // Leaves it to the caller to keep the memory, unless some is not that of these `weights`.
  bool let_go_of(at::TensorList weights);

  Program program;
  Expectations expected;
  // By buffer, the experts that a Route chooses among. Only `Experts` may read those buffers.
  std::map<int64_t, int64_t> routes;
  int64_t mixers = 0;  // steps of attention or of a delta net

 private:
  Columns checked(const char* name, const SpanFields& span) const;

  std::optional<HeldMemory> memory_{std::in_place};
  int64_t result_width_ = 0;
};

}  // namespace cpuops::program
