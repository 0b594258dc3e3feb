// torch.classes.cpuops._Decoder, which torch_cpuops/generation fills in half a layer at a time.
// GCC warns about torch's way of reading a long tuple.
#pragma GCC diagnostic ignored "-Warray-bounds"

#include <ATen/record_function.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "ops/activation.h"
#include "ops/active_isa.h"
#include "ops/decoder_parts.h"
#include "ops/delta_net_step.h"
#include "ops/tensors.h"

namespace cpuops::decoder {
namespace {

// What this thread's calls have done so far.
struct Totals {
  int64_t calls = 0, layers = 0, waits = 0;
  double seconds = 0;
  Times times;
};
thread_local Totals totals;

class BoundDecoder : public torch::CustomClassHolder {
 public:
  explicit BoundDecoder(int64_t width) : decoder_{width, {}, {}} {}

  void add_attention(const NormArguments& norm, const LinearArguments& q, const LinearArguments& k,
                     const LinearArguments& v, const LinearArguments& o,
                     const std::optional<NormArguments>& q_norm,
                     const std::optional<NormArguments>& k_norm, int64_t size, double scale,
                     bool is_gated) {
    TORCH_CHECK_VALUE(size > 0, "a head must have features, got ", size);
    const int64_t heads = std::get<2>(q) / size / (1 + is_gated), key_heads = std::get<2>(k) / size;
    TORCH_CHECK_VALUE(heads > 0 && key_heads > 0 && heads % key_heads == 0,
                      "q_proj must give a multiple of k_proj's ", key_heads, " heads, got ", heads);
    begin_layer(
        norm, AttentionMixer{parts_.projection("q_proj", q, width(), heads * size * (1 + is_gated)),
                             parts_.projection("k_proj", k, width(), key_heads * size),
                             parts_.projection("v_proj", v, width(), key_heads * size),
                             parts_.projection("o_proj", o, heads * size, width()),
                             parts_.norm(q_norm, size), parts_.norm(k_norm, size), heads, key_heads,
                             size, float(scale), is_gated});
  }

  void add_delta_net(const NormArguments& norm, const LinearArguments& qkv,
                     const LinearArguments& z, const LinearArguments& a, const LinearArguments& b,
                     const LinearArguments& o, const Tensor& conv_weight, const Tensor& A_log,
                     const Tensor& dt_bias, const Tensor& norm_weight, double eps,
                     std::vector<int64_t> state_shape, bool tiles_heads) {
    TORCH_CHECK_VALUE(state_shape.size() == 3, "a state must have shape [HV, K, V]");
    const auto held = [&](const Tensor& tensor) {
      return parts_.floats("a delta net's weight", tensor, tensor.sizes(), "");
    };
    DeltaNet net = checked_delta_net(state_shape, held(conv_weight), held(A_log), held(dt_bias),
                                     held(norm_weight), eps);
    net.tiles_heads = tiles_heads;
    const int64_t values = net.heads * net.value_size;
    begin_layer(norm, DeltaMixer{parts_.projection("in_proj_qkv", qkv, width(), net.channels()),
                                 parts_.projection("in_proj_z", z, width(), values),
                                 parts_.projection("in_proj_a", a, width(), net.heads),
                                 parts_.projection("in_proj_b", b, width(), net.heads),
                                 parts_.projection("out_proj", o, values, width()), net});
  }

  void add_mlp(const NormArguments& norm, const MlpArguments& mlp) {
    end_layer(norm, parts_.mlp(mlp, width()));
  }

  void add_mixture(const NormArguments& norm, const LinearArguments& router, int64_t top_k,
                   bool renormalizes, const StackArguments& gate, const StackArguments& up,
                   const StackArguments& down, const ActivationArguments& activation,
                   const std::string& activations,
                   const std::optional<std::tuple<MlpArguments, LinearArguments>>& shared) {
    std::vector<linear::GatedLayers> experts = parts_.experts(gate, up, down, width());
    const int64_t count = experts.size();
    TORCH_CHECK_VALUE(top_k > 0 && top_k <= count, "top_k must be from 1 to ", count, ", got ",
                      top_k);
    Mixture mixture = {parts_.projection("the router", router, width(), count),
                       top_k,
                       renormalizes,
                       std::move(experts),
                       std::apply(fused_activation, activation),
                       linear::checked_precision(activations),
                       {}};
    if (shared) {
      mixture.shared = {parts_.mlp(std::get<0>(*shared), width()),
                        parts_.projection("shared_expert_gate", std::get<1>(*shared), width(), 1)};
    }
    end_layer(norm, std::move(mixture));
  }

  void add_head(const NormArguments& norm, const LinearArguments& logits) {
    decoder_.head = {parts_.norm(norm, width()), parts_.projection("lm_head", logits, width())};
  }

  // `caches` has two tensors for each layer, and `counts` the tokens that each delta net has seen.
  // `records` is empty, or has two for each delta net. After a RuntimeError the caches are void.
  Tensor run(const Tensor& x, const Tensor& cos, const Tensor& sin, const OptionalTensor& starts,
             int64_t past, const std::vector<Tensor>& caches, const std::vector<Tensor>& counts,
             const std::vector<Tensor>& records, int64_t kept) const {
    RECORD_FUNCTION("cpuops::decoder", std::vector<c10::IValue>());
    const Stopwatch watch(totals.seconds);
    TORCH_CHECK(!parts_.is_lost(),
                "the model was moved to another kind of shared memory while it generated; "
                "call set_sharing_strategy before it is first shared");
    check_float("x", x);
    check_rank("x", x, 3, "[B, T, D]");
    const int64_t batch = x.size(0), tokens = x.size(1);
    check_shape("x", x, {batch, tokens, width()}, "[B, T, D]");
    TORCH_CHECK_VALUE(past >= 0 && kept >= 0 && kept <= tokens && x.numel() > 0,
                      "expected tokens, and past and kept in range, got ", x.sizes(), ", ", past,
                      " and ", kept);
    check_rank("cos", cos, 3, "[B, T, R]");
    const int64_t rotated = cos.size(2);
    const auto angles = [&](const char* name, const Tensor& given) {
      check_float(name, given);
      check_shape(name, given, {cos.size(0) == 1 ? 1 : batch, tokens, rotated / 2 * 2},
                  "[B, T, R]");
      const bool is_ready = given.scalar_type() == at::kFloat && given.stride(2) == 1;
      const Tensor floats = is_ready ? given : given.to(at::kFloat).contiguous();
      return given.size(0) == batch ? floats : floats.expand({batch, tokens, rotated});
    };
    const Tensor cosines = angles("cos", cos), sines = angles("sin", sin);
    const Tensor firsts = checked_starts(starts, batch, std::numeric_limits<int32_t>::max());
    const Step step = {active_isa(),
                       batch,
                       tokens,
                       past,
                       starts ? firsts.const_data_ptr<int64_t>() : nullptr,
                       View(cosines),
                       View(sines),
                       rotated,
                       totals.times};
    HeldMemory written;  // Python's other threads run meanwhile
    const std::vector<Cache> checked = checked_caches(step, caches, records, written);
    for (const Tensor& count : counts) {
      check_dtype("a count", count, at::kLong);
      check_rank("a count", count, 0, "[]");
    }

    const int64_t outputs = decoder_.head ? decoder_.head->logits.outputs() : width();
    Tensor out = new_tensor({batch, kept, outputs}, x.scalar_type());
    check_unmoved(written);  // so the views are of the memory that is held
    totals.waits += decoder_.run(step, checked, RowMajor(x).matrix, kept, RowMajor(out).matrix);
    check_unmoved(written);
    TORCH_CHECK(!step.overflows,
                "a float16 cache holds at most 65,504, and this model computed more, or NaN; "
                "use bfloat16 or float32 for the cache, and for the model if that is float16");
    for (const Tensor& count : counts) *count.mutable_data_ptr<int64_t>() += tokens;
    totals.layers += decoder_.layers.size();
    ++totals.calls;
    return out;
  }

 private:
  int64_t width() const { return decoder_.width; }

  void begin_layer(const NormArguments& norm, decltype(Layer::mixer) mixer) {
    begun_ = {parts_.norm(norm, width()), mixer, {}, {}};
  }

  void end_layer(const NormArguments& norm, decltype(Layer::feed_forward) feed_forward) {
    TORCH_CHECK_VALUE(begun_, "a layer must begin with its attention or its delta net");
    decoder_.layers.push_back(
        {begun_->mixer_norm, begun_->mixer, parts_.norm(norm, width()), std::move(feed_forward)});
    begun_.reset();
  }

  std::vector<Cache> checked_caches(const Step& step, at::TensorList tensors,
                                    at::TensorList records, HeldMemory& written) const {
    TORCH_CHECK_VALUE(tensors.size() == 2 * decoder_.layers.size(),
                      "caches must have two tensors for each layer, got ", tensors.size());
    for (const Tensor& tensor : tensors) {
      check_float("the cache", tensor);
      written.hold(tensor);
    }
    const bool is_recording = !records.empty();
    std::vector<Cache> caches;
    for (const Layer& layer : decoder_.layers) {
      const Tensor &first = tensors[2 * caches.size()], &second = tensors[2 * caches.size() + 1];
      if (const auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
        caches.push_back({room(step, *attention, first), room(step, *attention, second)});
        continue;
      }
      const DeltaNet& net = std::get<DeltaMixer>(layer.mixer).net;
      check_delta_states(net, step.batch, first, second);
      for (const Tensor* state : {&first, &second}) state->unsafeGetTensorImpl()->bump_version();
      caches.push_back({View::writable(first), View::writable(second)});
      if (!is_recording) continue;
      TORCH_CHECK_VALUE(records.size() >= 2, "records must have two tensors for each delta net");
      add_records(step, net, first.scalar_type(), records[0], records[1], caches.back());
      records = records.slice(2);
    }
    return caches;
  }

  static void check_unmoved(const HeldMemory& caches) {
    TORCH_CHECK(!caches.has_moved(), "another thread moved the cache's memory during a step");
  }

  static View room(const Step& step, const AttentionMixer& mixer, const Tensor& tensor) {
    check_rank("the cache", tensor, 4, "[B, HK, room, D]");
    check_shape("the cache", tensor, {step.batch, mixer.key_heads, tensor.size(2), mixer.size},
                "[B, HK, room, D]");
    TORCH_CHECK_VALUE(tensor.size(2) - step.tokens >= step.past, "the cache has no room");
    TORCH_CHECK_VALUE(step.rotated <= mixer.size, "cos must have at most a head's ", mixer.size,
                      " features, got ", step.rotated);
    check_elements_distinct("the cache", tensor);
    return View::writable(tensor);
  }

  static void add_records(const Step& step, const DeltaNet& net, at::ScalarType conv_type,
                          const Tensor& inputs, const Tensor& states, Cache& cache) {
    check_dtype("the recorded inputs", inputs, conv_type);
    check_shape("the recorded inputs", inputs, {step.batch, step.tokens, net.channels()},
                "[B, T, C]");
    check_dtype("the recorded states", states, at::kFloat);
    cache.recorded_tokens = std::min(states.size(0), step.tokens);
    check_shape("the recorded states", states,
                {cache.recorded_tokens, step.batch, net.heads, net.key_size, net.value_size},
                "[at most T, B, HV, K, V]");
    TORCH_CHECK_VALUE(inputs.is_contiguous() && states.is_contiguous(),
                      "records must be contiguous");
    cache.conv_inputs = RowMajor(inputs).matrix;
    cache.earlier_states = states.mutable_data_ptr<float>();
  }

  Parts parts_;
  Decoder decoder_;
  std::optional<Layer> begun_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.class_<BoundDecoder>("_Decoder")
      .def(torch::init<int64_t>())
      .def("add_attention", &BoundDecoder::add_attention)
      .def("add_delta_net", &BoundDecoder::add_delta_net)
      .def("add_mlp", &BoundDecoder::add_mlp)
      .def("add_mixture", &BoundDecoder::add_mixture)
      .def("add_head", &BoundDecoder::add_head)
      .def("run", &BoundDecoder::run);
  // For tests and benchmarks: this thread's calls, layers and waits so far, then its seconds in all
  // and in the products, attention and delta nets.
  m.def("_decoder_totals() -> float[]", [] {
    const auto& [calls, layers, waits, seconds, times] = totals;
    return std::vector<double>{double(calls),  double(layers),  double(waits),   seconds,
                               times.products, times.attention, times.delta_nets};
  });
}

}  // namespace cpuops::decoder
