#include "ops/program.h"

#include "ops/packed_matrix.h"
#include "ops/tensors.h"

namespace cpuops::program {
namespace {

constexpr int64_t kMostBuffers = 1 << 20, kMostColumns = 1 << 30;

}  // namespace

Columns BoundProgram::checked(const char* name, const SpanFields& span) const {
  const auto [buffer, first, width] = span;
  const int64_t whole = program.width(buffer);
  TORCH_CHECK_VALUE(whole > 0 && !routes.contains(buffer), name,
                    " must be in the buffer of an earlier step that is no Store or Route, got ",
                    buffer);
  TORCH_CHECK_VALUE(first >= 0 && width > 0 && width <= whole - first, name,
                    " must be some of the ", whole, " columns of buffer ", buffer, ", got ", width,
                    " from ", first);
  return {buffer, first, width};
}

Columns BoundProgram::read(const char* name, const SpanFields& span, std::optional<int64_t> width) {
  const Columns columns = checked(name, span);
  TORCH_CHECK_VALUE(!width || columns.width == *width, name, " must have ", *width,
                    " columns, got ", columns.width);
  return program.read(columns);
}

Columns BoundProgram::write(int64_t buffer, int64_t width, std::optional<Columns> over) {
  TORCH_CHECK_VALUE(
      buffer >= 0 && buffer < kMostBuffers && !program.width(buffer) && !result_width_,
      "a step must write a new buffer of an unfinished program, got ", buffer);
  TORCH_CHECK_VALUE(width > 0 && width <= kMostColumns, "a buffer must have 1 to ", kMostColumns,
                    " columns, got ", width);
  return program.write(buffer, width, over);
}

Matrix BoundProgram::vector(const char* name, const OptionalTensor& given,
                            std::initializer_list<int64_t> sizes) {
  if (!given) return {};
  const Tensor& tensor = held_floats(name, *given);
  const int64_t size = tensor.numel();
  TORCH_CHECK_VALUE(std::ranges::count(sizes, size), name, " must have ", c10::Join(" or ", sizes),
                    " elements, got ", tensor.sizes());
  int64_t stride = 1;
  if (!tensor.is_contiguous()) {
    const int64_t axis =
        std::find(tensor.sizes().begin(), tensor.sizes().end(), size) - tensor.sizes().begin();
    TORCH_CHECK_VALUE(axis < tensor.dim(), name,
                      " is read in place, so it must be contiguous or a vector, got shape ",
                      tensor.sizes(), " with strides ", tensor.strides());
    stride = tensor.stride(axis);
  }
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor.scalar_type()), 0, stride};
}

Projection BoundProgram::projection(const MatrixFields& matrix, const OptionalTensor& bias) {
  const auto& [data, format, outputs, activations, signs, block_size] = matrix;
  Projection projection;
  if (format) {
    projection.layer = linear::CheckedLayer(held_bytes("data", data), *format, outputs);
    projection.precision = linear::checked_precision(activations);
    projection.rotation = linear::CheckedRotation(
        signs ? held_bytes("signs", *signs, at::kChar) : signs, block_size, projection.inputs());
  } else {
    check_rank("data", held_floats("data", data), 2, "[N, K]");
    check_shape("data", data, {outputs, data.size(1)}, "[N, K]");
    TORCH_CHECK_VALUE(!signs, "signs are only for a packed matrix, got a dense one");
    projection = Projection::of_dense(View(data).matrix(0, 1), outputs, data.size(1));
  }
  TORCH_CHECK_VALUE(outputs > 0 && projection.inputs() > 0, "a matrix must not be empty, got ",
                    outputs, " x ", projection.inputs());
  projection.layer.bias = vector("bias", bias, {outputs});
  return projection;
}

const Tensor& BoundProgram::held_floats(const char* name, const Tensor& tensor) {
  check_float(name, tensor);
  memory_->hold(tensor);
  return tensor;
}

Tensor BoundProgram::held_bytes(const char* name, const Tensor& tensor, at::ScalarType type) {
  check_dtype(name, tensor, type);
  Tensor adjacent = tensor.dim() > 0 && tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
  memory_->hold(adjacent);
  return adjacent;
}

void BoundProgram::finish(const SpanFields& result) {
  TORCH_CHECK_VALUE(!result_width_, "the program is finished already");
  const Columns columns = checked("the result", result);
  program.finish(columns);
  result_width_ = columns.width;
}

bool BoundProgram::let_go_of(at::TensorList weights) {
  if (!memory_->holds_only(weights)) return false;
  memory_.emplace();
  return true;
}

}  // namespace cpuops::program
