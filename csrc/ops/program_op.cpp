// cpuops::program, which keeps the programs that Python has bound for it.
//
// A kept program owns no weight. It is found by all that binding read of them, their addresses
// included, so it runs only on memory that the call itself has brought.
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "ops/program.h"

namespace cpuops::program {
namespace {

using Bound = c10::intrusive_ptr<BoundProgram>;

constexpr size_t kMostKept = 2048;  // Then all are forgotten, most of whose weights are long gone.

std::mutex kept_mutex;
std::unordered_map<std::string, Bound> kept_programs;
[[maybe_unused]] const int kept_fork_hook = pthread_atfork(
    [] { kept_mutex.lock(); }, [] { kept_mutex.unlock(); }, [] { kept_mutex.unlock(); });

std::string key_of(std::string_view steps, at::TensorList weights, int64_t inputs) {
  std::string key;
  key.reserve(steps.size() + 128 * weights.size());
  const auto add = [&](at::IntArrayRef numbers) {
    key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
  };
  add({inputs, std::ssize(weights)});
  for (const Tensor& weight : weights) {
    const at::ScalarType type = weight.scalar_type();
    check_dtype("a weight", weight, type);
    const auto* const data = static_cast<const char*>(weight.const_data_ptr());
    add({reinterpret_cast<intptr_t>(data), int64_t(type), weight.dim()});
    add(weight.sizes());
    add(weight.strides());
    // Binding reads a packed matrix's header, and compares the signs of rotations.
    const int64_t read = type == at::kByte ? linear::kLineBytes : type == at::kChar ? INT64_MAX : 0;
    if (read && weight.is_contiguous()) key.append(data, std::min(read, weight.numel()));
  }
  return key.append(steps);
}

Bound bound_program(std::string_view steps, at::TensorList weights, int64_t inputs) {
  {
    const std::string key = key_of(steps, weights, inputs);
    const std::lock_guard lock(kept_mutex);
    if (const auto found = kept_programs.find(key); found != kept_programs.end())
      return found->second;
  }
  torch::jit::Stack stack = {steps, weights, inputs};
  c10::Dispatcher::singleton().findSchemaOrThrow("cpuops::_bind_program", "").callBoxed(stack);
  const Bound bound = stack[0].toCustomClass<BoundProgram>();
  // One that had to copy a weight would miss a later write to it, so it runs only once.
  if (!bound->let_go_of(weights)) return bound;
  std::string key = key_of(steps, weights, inputs);  // binding moves what was copy-on-write
  const std::lock_guard lock(kept_mutex);
  if (kept_programs.size() >= kMostKept) kept_programs.clear();
  return kept_programs[std::move(key)] = bound;
}

Tensor run_program(std::string_view steps, at::TensorList weights, at::TensorList inputs,
                   const OptionalTensor& mask, int64_t batch, int64_t tokens, at::ScalarType dtype,
                   bool skip_padding) {
  const auto is_double = [](const Tensor& tensor) { return tensor.scalar_type() == at::kDouble; };
  if (dtype != at::kDouble && std::ranges::none_of(weights, is_double) &&
      std::ranges::none_of(inputs, is_double)) {
    return bound_program(steps, weights, inputs.size())
        ->run_rectangle(inputs, mask, batch, tokens, dtype, skip_padding);
  }
  torch::jit::Stack stack = {steps, weights, inputs, mask, batch, tokens, dtype, skip_padding};
  c10::Dispatcher::singleton().findSchemaOrThrow("cpuops::_program_composite", "").callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("program", TORCH_FN(run_program)); }

}  // namespace cpuops::program
