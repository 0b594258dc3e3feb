// The pq2_* ops, which are the packed_* ops with the format fixed. Exported programs hold them.
//
// Each only calls its packed op through the dispatcher, and so has all of that op's rules.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace cpuops {
namespace {

constexpr std::pair<const char*, const char*> kPq2Ops[] = {
    {"cpuops::packed_pack", "pq2_pack(Tensor blocks) -> Tensor"},
    {"cpuops::packed_unpack", "pq2_unpack(Tensor data, int out_features) -> Tensor"},
    {"cpuops::packed_linear",
     "pq2_gemm(Tensor x, Tensor data, int out_features, Tensor? bias=None, "
     "str activations='int8', Tensor? signs=None, int block_size=0) -> Tensor"},
    {"cpuops::packed_linear_backward",
     "pq2_gemm_backward(Tensor grad, Tensor data, int out_features, Tensor? bias, Tensor? signs, "
     "int block_size) -> (Tensor grad_x, Tensor grad_bias)"},
    {"cpuops::packed_project",
     "pq2_project(Tensor x, Tensor[] data, int[] out_features, Tensor?[] bias, "
     "str activations='int8', Tensor? signs=None, int block_size=0) -> Tensor[]"},
    {"cpuops::packed_embedding",
     "pq2_embedding(Tensor indices, Tensor data, int num_embeddings, ScalarType dtype, "
     "Tensor? signs=None, int block_size=0) -> Tensor"},
#define CPUOPS_PQ2_MLP                                                                        \
  "Tensor x, Tensor gate_data, Tensor up_data, Tensor down_data, int hidden_features, "       \
  "int out_features, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, " \
  "float beta=4.0, float? linear_beta=25.0, str activations='int8', Tensor? signs=None, "     \
  "int block_size=0, Tensor? down_signs=None, int down_block_size=0"
    {"cpuops::packed_mlp", "pq2_mlp(" CPUOPS_PQ2_MLP ") -> Tensor"},
    {"cpuops::packed_mlp_backward",
     "pq2_mlp_backward(Tensor grad, " CPUOPS_PQ2_MLP
     ") -> (Tensor grad_x, Tensor grad_gate_bias, Tensor grad_up_bias, Tensor grad_down_bias)"}};

class WithFormat : public c10::OperatorKernel {
 public:
  explicit WithFormat(const char* packed) : packed_(packed, "") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    // Not in the constructor: the files of a library register in any order.
    const c10::OperatorHandle packed = c10::Dispatcher::singleton().findOp(packed_).value();
    size_t place = stack->size() - op.schema().arguments().size();
    for (const c10::Argument& argument : packed.schema().arguments()) {
      if (argument.name().ends_with("format")) {
        stack->insert(stack->begin() + place, format_);
      } else if (argument.name() == "formats") {  // one for each matrix in the list before it
        const size_t count = (*stack)[place - 1].toListRef().size();
        stack->insert(stack->begin() + place, std::vector(count, format_.toStringRef()));
      }
      ++place;
    }
    packed.callBoxed(stack);
  }

 private:
  const c10::OperatorName packed_;
  const c10::IValue format_ = "PQ2_0";
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  for (const auto& [packed, text] : kPq2Ops) {
    const c10::FunctionSchema schema = torch::schema(text);
    m.def(c10::FunctionSchema(schema), {at::Tag::pt2_compliant_tag});
    // In inference mode a tracer would decompose the op only below autocast, and lose the cast.
    for (const auto key :
         {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::AutocastCPU}) {
      auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<WithFormat>(packed));
      m.impl(schema.name().c_str(), torch::dispatch(key, std::move(kernel)));
    }
  }
}

}  // namespace cpuops
