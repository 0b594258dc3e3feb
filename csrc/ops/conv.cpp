#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/sequences.h"
#include "ops/tensors.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

// A result in the memory order of `x`: time is the unit-stride axis unless the channels are.
Tensor new_in_order_of(const Tensor& x) {
  if (x.stride(1) != 1 || x.is_contiguous()) return new_like(x);
  Tensor out = new_tensor({x.numel()}, x.scalar_type());
  const int64_t channels = std::max<int64_t>(x.size(1), 1),
                tokens = std::max<int64_t>(x.size(2), 1);
  out.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), {channels * tokens, 1, channels});
  return out;
}

// The checked inputs of one call. Axes are [B, C, T], and a state's [slot, C, history].
class Conv {
 public:
  Conv(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
       std::optional<std::string_view> activation, const OptionalTensor& cu_seqlens)
      : sequences(checked_sequences(x, weight, bias, cu_seqlens)), x_(x) {
    if (activation) check_choice("activation", *activation, {"silu", "swish"});
    whole_.channels = x.size(1);
    whole_.taps = weight.size(1);
    whole_.history = whole_.taps - 1;
    whole_.silu = activation.has_value();
    whole_.weight = View(weight).matrix(1, 0);
    whole_.bias = row_of(or_undefined(bias));
  }

  at::DimVector state_sizes(int64_t slots) const {
    return {slots, whole_.channels, whole_.history};
  }

  void check_state(const char* name, const Tensor& state, int64_t slots) const {
    check_float(name, state);
    check_shape(name, state, state_sizes(slots), "[N, C, W - 1]");
  }

  void keep_history(int64_t history) { whole_.history = std::max(whole_.history, history); }

  void forward(const View& initial_state, const View& out, const View& final_state) const {
    const ConvKernels& kernels = active_isa().conv;
    const int64_t width = strip_width(sequences.count()), strips = ceil_div(whole_.channels, width);
    parallel(sequences.count() * strips, width * conv_channel_time(sequences.mean_length()),
             [&](Work& work) {
               float* const scratch = scratch_for(kernels, width, 0);
               work.for_each([&](int64_t item) {
                 const Sequence sequence = sequences[item % sequences.count()];
                 if (sequence.slot < 0) return;
                 const int64_t channel = item / sequences.count() * width;
                 kernels.forward(strip_of(sequence, channel, width, initial_state),
                                 tokens_of(out, sequence, channel),
                                 state_of(final_state, sequence, channel), scratch);
               });
             });
  }

  struct Gradients {
    View out, final_state, x, weight, bias, initial_state;
  };

  // An item is a strip of channels in every sequence, as they all add to the same parameters.
  void backward(const View& initial_state, const Gradients& grads) const {
    const Isa& isa = active_isa();
    const int64_t width = strip_width(1), taps = whole_.taps, parameter_floats = (taps + 1) * width;
    const double strip_time =
        3 * width * conv_channel_time(sequences.count() * sequences.mean_length());
    parallel(ceil_div(whole_.channels, width), strip_time, [&](Work& work) {
      float* const parameters = scratch_for(isa.conv, width, parameter_floats);
      work.for_each([&](int64_t item) {
        const int64_t channel = item * width, channels = std::min(width, whole_.channels - channel);
        std::fill_n(parameters, parameter_floats, 0.0f);
        for (int64_t i = 0; i < sequences.count(); ++i) {
          const Sequence sequence = sequences[i];
          const ConvGradients to = {tokens_of(grads.out, sequence, channel),
                                    state_of(grads.final_state, sequence, channel),
                                    tokens_of(grads.x, sequence, channel),
                                    state_of(grads.initial_state, sequence, channel), parameters};
          isa.conv.backward(strip_of(sequence, channel, width, initial_state), to,
                            parameters + parameter_floats);
        }
        const int64_t stride = round_up(channels, kLineFloats);
        isa.tile.store(parameters, stride, taps, channels, grads.weight.matrix(1, 0, {channel}));
        if (whole_.bias.data)
          isa.tile.store(parameters + taps * stride, 0, 1, channels,
                         grads.bias.matrix(1, 0, {channel}));
      });
    });
  }

  Sequences sequences;

 private:
  static Sequences checked_sequences(const Tensor& x, const Tensor& weight,
                                     const OptionalTensor& bias, const OptionalTensor& cu_seqlens) {
    check_float("x", x);
    check_float("weight", weight);
    check_rank("x", x, 3, "[B, C, T]");
    check_rank("weight", weight, 2, "[C, W]");
    check_shape("weight", weight, {x.size(1), std::max<int64_t>(weight.size(1), 1)}, "[C, W]");
    if (bias) {
      check_float("bias", *bias);
      check_shape("bias", *bias, {x.size(1)}, "[C]");
    }
    return {x.size(0), x.size(2), cu_seqlens};
  }

  static Matrix tokens_of(const View& view, const Sequence& sequence, int64_t channel) {
    return view.matrix(2, 1, {sequence.batch, channel, sequence.start});
  }

  static Matrix state_of(const View& view, const Sequence& sequence, int64_t channel) {
    return view.matrix(2, 1, {sequence.slot, channel});
  }

  ConvStrip strip_of(const Sequence& sequence, int64_t channel, int64_t width,
                     const View& initial_state) const {
    ConvStrip strip = whole_;
    strip.tokens = sequence.length;
    strip.channels = std::min(width, whole_.channels - channel);
    strip.x = tokens_of(x_, sequence, channel);
    strip.weight = whole_.weight.from(0, channel);
    strip.bias = whole_.bias.from(0, channel);
    strip.initial_state = state_of(initial_state, sequence, channel);
    return strip;
  }

  // Wide strips read memory in longer runs; narrow ones give every thread some.
  int64_t strip_width(int64_t repeats) const {
    constexpr int64_t kNarrowest = 32, kWidest = 256;
    return std::clamp(whole_.channels * repeats / host::threads() / kNarrowest * kNarrowest,
                      kNarrowest, kWidest);
  }

  float* scratch_for(const ConvKernels& kernels, int64_t width, int64_t extra_floats) const {
    ConvStrip widest = whole_;
    widest.channels = width;
    return thread_scratch(extra_floats + kernels.scratch_floats(widest));
  }

  const View x_;
  ConvStrip whole_ = {};
};

std::tuple<Tensor, Tensor> causal_conv1d(const Tensor& x, const Tensor& weight,
                                         const OptionalTensor& bias,
                                         std::optional<std::string_view> activation,
                                         const OptionalTensor& initial_state,
                                         bool output_final_state,
                                         const OptionalTensor& cu_seqlens) {
  const Conv conv(x, weight, bias, activation, cu_seqlens);
  const int64_t count = conv.sequences.count();
  if (initial_state) conv.check_state("initial_state", *initial_state, count);
  const Tensor out = new_in_order_of(x);
  const Tensor final_state =
      new_tensor(conv.state_sizes(output_final_state ? count : 0), x.scalar_type());
  conv.forward(View(or_undefined(initial_state)), View(out), View(final_state));
  return {out, final_state};
}

Tensor causal_conv1d_update(const Tensor& x, const Tensor& state, const Tensor& weight,
                            const OptionalTensor& bias, std::optional<std::string_view> activation,
                            const OptionalTensor& state_indices, const OptionalTensor& cu_seqlens) {
  Conv conv(x, weight, bias, activation, cu_seqlens);
  check_rank("state", state, 3, "[N, C, W - 1]");
  conv.keep_history(state.size(2));
  conv.check_state("state", state, state_indices ? state.size(0) : conv.sequences.count());
  if (state_indices) conv.sequences.assign_slots(*state_indices, state.size(0));
  check_elements_distinct("state", state);
  const View pool = View::writable(state);
  check_apart("state", state, {{"x", &x}, {"weight", &weight}, {"bias", &or_undefined(bias)}});
  Tensor out = new_in_order_of(x);
  if (conv.sequences.has_padding()) out.zero_();
  conv.forward(pool, View(out), pool);
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> causal_conv1d_backward(
    const Tensor& grad, const Tensor& grad_final_state, const Tensor& x, const Tensor& weight,
    const OptionalTensor& bias, std::optional<std::string_view> activation,
    const OptionalTensor& initial_state, bool output_final_state,
    const OptionalTensor& cu_seqlens) {
  const Conv conv(x, weight, bias, activation, cu_seqlens);
  const int64_t count = conv.sequences.count();
  if (initial_state) conv.check_state("initial_state", *initial_state, count);
  check_float("grad", grad);
  check_shape("grad", grad, x.sizes(), "[B, C, T]");
  conv.check_state("grad_final_state", grad_final_state, output_final_state ? count : 0);

  const Tensor grad_x = new_in_order_of(x), grad_weight = new_like(weight),
               grad_bias = new_gradient(or_undefined(bias)),
               grad_initial_state = new_gradient(or_undefined(initial_state));
  conv.backward(View(or_undefined(initial_state)),
                {View(grad), View(grad_final_state), View(grad_x), View(grad_weight),
                 View(grad_bias), View(grad_initial_state)});
  return {grad_x, grad_weight, grad_bias, grad_initial_state};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("causal_conv1d", TORCH_FN(causal_conv1d));
  m.impl("causal_conv1d_update", TORCH_FN(causal_conv1d_update));
  m.impl("causal_conv1d_backward", TORCH_FN(causal_conv1d_backward));
}

}  // namespace cpuops
