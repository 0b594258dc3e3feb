// What the dispatcher does before a kernel runs: autograd, version counters and autocast.
//
// Note [Backward ops are found by name]
// The gradient of op `f` is op `f_backward`. That takes a gradient for each result of `f`, then
// whichever arguments of `f` it needs, under the same names; only those are saved. It returns
// `grad_a` for each differentiable argument `a`, empty where `a` is None. One kernel thus serves
// every op, and a call that needs no gradient pays only for a look at its arguments.
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

namespace cpuops {
namespace {

using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

std::span<IValue> arguments_of(const OperatorHandle& op, Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

// The name of the first argument that holds a tensor for which `test` is true, or null.
template <class Test>
const std::string* find_argument(const OperatorHandle& op, Stack& stack, Test test) {
  const auto holds = [&](const IValue& value) {
    return value.isTensor() && test(value.toTensor());
  };
  const std::span<IValue> arguments = arguments_of(op, stack);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isList() ? std::ranges::any_of(arguments[i].toListRef(), holds)
                              : holds(arguments[i])) {
      return &op.schema().arguments()[i].name();
    }
  }
  return nullptr;
}

// The first argument that needs a gradient, or null. Tangents would be dropped, so they are
// refused.
const std::string* argument_needing_gradient(const OperatorHandle& op, Stack& stack) {
  const std::string* dual = find_argument(op, stack, [](const at::Tensor& tensor) {
    return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
  });
  TORCH_CHECK_NOT_IMPLEMENTED(!dual, op.schema().name(), " has no forward-mode derivative, but ",
                              *dual,
                              " has a tangent; the function in torch_cpuops supports forward mode");
  if (!at::GradMode::is_enabled()) return nullptr;
  return find_argument(op, stack, [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.requires_grad();
  });
}

void run_below_autograd(const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
}

OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

std::optional<size_t> gradient_index(const OperatorHandle& backward, const std::string& argument) {
  const auto& results = backward.schema().returns();
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].name() == "grad_" + argument) return i;
  }
  return std::nullopt;
}

struct CpuOp : torch::autograd::Function<CpuOp> {
  // `tensors` are those of `stack`, in order: autograd draws its edges from them.
  static variable_list forward(AutogradContext* context, at::TensorList /*tensors*/,
                               const OperatorHandle* op, DispatchKeySet keys, Stack* stack) {
    const c10::FunctionSchema& schema = op->schema();
    const OperatorHandle backward = find_op(schema.name() + "_backward");
    const std::span<IValue> arguments = arguments_of(*op, *stack);

    std::vector<int64_t> gradient_indices;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].isTensor()) continue;
      const std::string& name = schema.arguments()[i].name();
      const std::optional<size_t> index = gradient_index(backward, name);
      TORCH_CHECK_VALUE(index || !arguments[i].toTensor().requires_grad(), name,
                        " requires a gradient, which ", schema.name(), " does not give");
      gradient_indices.push_back(index ? int64_t(*index) : -1);
    }

    variable_list saved_tensors;
    std::vector<IValue> saved_values;
    for (const c10::Argument& wanted :
         std::span(backward.schema().arguments()).subspan(schema.returns().size())) {
      const IValue& value = arguments[schema.argumentIndexWithName(wanted.name()).value()];
      saved_tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
      saved_values.push_back(value.isTensor() ? IValue() : value);
    }
    context->save_for_backward(saved_tensors);
    context->saved_data["backward"] = backward.schema().name();
    context->saved_data["values"] = c10::ivalue::Tuple::create(std::move(saved_values));
    context->saved_data["gradient_indices"] = gradient_indices;

    run_below_autograd(*op, keys, *stack);
    variable_list results;
    for (IValue& result : torch::jit::pop(*stack, schema.returns().size())) {
      results.push_back(std::move(result).toTensor());
    }
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    Stack stack(gradients.begin(), gradients.end());
    const variable_list tensors = context->get_saved_variables();
    const auto& values = context->saved_data["values"].toTupleRef().elements();
    for (size_t i = 0; i < tensors.size(); ++i) {
      stack.push_back(tensors[i].defined() ? IValue(tensors[i]) : values[i]);
    }
    find_op(context->saved_data["backward"].toStringRef()).callBoxed(stack);

    variable_list results;
    for (const int64_t index : context->saved_data["gradient_indices"].toIntVector()) {
      results.push_back(index < 0 ? at::Tensor() : stack[index].toTensor());
    }
    results.resize(results.size() + 3);  // for `op`, `keys` and `stack`
    return results;
  }
};

void differentiate(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  if (!argument_needing_gradient(op, *stack)) return run_below_autograd(op, keys, *stack);
  variable_list tensors;
  for (const IValue& argument : arguments_of(op, *stack)) {
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
  }
  for (at::Tensor& result : CpuOp::apply(at::TensorList(tensors), &op, keys, stack)) {
    stack->emplace_back(std::move(result));
  }
}

// Where gradients are needed, packed_project is a packed_linear for each matrix, with the same
// bits.
void differentiate_each_matrix(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  if (!argument_needing_gradient(op, *stack)) return run_below_autograd(op, keys, *stack);
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const size_t count = arguments[1].toListRef().size();
  const auto fits = [&](const IValue& value) {
    return !value.isList() || value.toListRef().size() == count;
  };
  TORCH_CHECK_VALUE(count > 0 && std::ranges::all_of(arguments, fits),
                    "data, formats, out_features and bias must have one length of at least 1");
  c10::List<at::Tensor> results;
  for (size_t matrix = 0; matrix < count; ++matrix) {
    Stack call;
    for (const IValue& value : arguments)
      call.push_back(value.isList() ? value.toListRef()[matrix] : value);
    find_op("cpuops::packed_linear").callBoxed(call);
    results.push_back(call[0].toTensor());
  }
  stack->emplace_back(std::move(results));
}

void refuse_gradients(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const std::string* needy = argument_needing_gradient(op, *stack);
  TORCH_CHECK_VALUE(!needy, *needy, " requires a gradient, which ", op.schema().name(),
                    " does not give; call it under torch.no_grad(), or use the functional op");
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// A program has no backward pass, so autograd is shown its composite.
void differentiate_program(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const bool is_recording = at::GradMode::is_enabled();
  const bool has_derivative = find_argument(op, *stack, [&](const at::Tensor& tensor) {
    return tensor.defined() &&
           ((is_recording && tensor.requires_grad()) || tensor._fw_grad(/*level=*/0).defined());
  });
  if (!has_derivative) return run_below_autograd(op, keys, *stack);
  find_op("cpuops::_program_composite").callBoxed(stack);
}

// Autograd learns of a write only from the version counter, which nothing else would bump.
void bump_versions(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const std::span<IValue> arguments = arguments_of(op, *stack);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    if (alias && alias->isWrite() && arguments[i].toTensor().defined())
      torch::autograd::impl::bump_version(arguments[i].toTensor());
  }
  run_below_autograd(op, keys, *stack);
}

IValue autocast(const IValue& value) {
  if (value.isTensor()) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCPU), value.toTensor(),
                                     at::kCPU);
  }
  if (!value.isList()) return value;
  c10::impl::GenericList cast(value.toList().elementType());
  for (const IValue& element : value.toListRef()) cast.push_back(autocast(element));
  return cast;
}

// Inputs and biases are cast as F.linear's are. Packed weights are bytes, which autocast leaves,
// and the experts' routing `weights` keep their precision.
void cast_like_linear(const OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCPU);
  const c10::Argument* declared = op.schema().arguments().data();
  for (IValue& argument : arguments_of(op, *stack)) {
    if (declared++->name() != "weights") argument = autocast(argument);
  }
  op.callBoxed(stack);
}

constexpr const char* kDifferentiable[] = {
    "silu_and_mul",      "situ_glu",         "gelu_and_mul",     "gelu",
    "gated_delta_rule",  "causal_conv1d",    "rms_norm",         "layer_norm",
    "packed_linear",     "packed_mlp",       "packed_experts",   "packed_outputs",
    "packed_recurrence", "decode_attention", "encoder_attention"};
constexpr const char* kInPlace[] = {
    "silu_and_mul_out",        "situ_glu_out",         "gelu_and_mul_out", "gelu_out",
    "gated_delta_rule_update", "causal_conv1d_update", "delta_net_step"};
constexpr const char* kWithoutGradient[] = {"packed_quantize", "packed_pack", "packed_unpack",
                                            "packed_embedding"};
constexpr const char* kLinear[] = {"packed_linear", "packed_project", "packed_outputs",
                                   "packed_mlp", "packed_experts"};

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, Autograd, m) {
  for (const char* name : kDifferentiable) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<differentiate>());
    // A second derivative raises when it is asked for.
    m.impl((std::string(name) + "_backward").c_str(),
           torch::autograd::autogradNotImplementedFallback());
  }
  m.impl("packed_project", torch::CppFunction::makeFromBoxedFunction<differentiate_each_matrix>());
  for (const char* name : kInPlace)
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
  for (const char* name : kWithoutGradient)
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
  m.impl("program", torch::CppFunction::makeFromBoxedFunction<differentiate_program>());
}

TORCH_LIBRARY_IMPL(cpuops, ADInplaceOrView, m) {
  for (const char* name : kInPlace)
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<bump_versions>());
}

// torch's fallbacks for lazily negated and conjugated views take an op that writes an argument to
// return it, and corrupt the heap if it does not. These views go on to our checks instead.
TORCH_LIBRARY_IMPL(cpuops, Negative, m) {
  for (const char* name : kInPlace) m.impl(name, torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(cpuops, Conjugate, m) {
  for (const char* name : kInPlace) m.impl(name, torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(cpuops, AutocastCPU, m) {
  for (const char* name : kLinear)
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<cast_like_linear>());
}

}  // namespace cpuops
