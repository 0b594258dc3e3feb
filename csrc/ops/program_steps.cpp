// A function for each step of torch_cpuops/graph/steps.py and schedule.py, with every check. It
// takes the number of the step's buffer, and then the step's fields.
#include <torch/library.h>

#include "ops/activation.h"
#include "ops/delta_net_step.h"
#include "ops/packed_experts.h"
#include "ops/program.h"
#include "plans/program/cache_steps.h"
#include "plans/program/expert_steps.h"
#include "plans/program/product_steps.h"
#include "plans/program/row_steps.h"

namespace cpuops::program::bind {
namespace {

using Self = const c10::intrusive_ptr<BoundProgram>&;
using Span = const SpanFields&;
using Text = const std::string&;
using linear::Optional;
using linear::Required;
using MaybeNumber = std::optional<double>;

void check_divides(const char* name, int64_t value, const char* whole_name, int64_t whole) {
  TORCH_CHECK_VALUE(value > 0 && whole % value == 0, name, " must divide the ", whole, " ",
                    whole_name, ", got ", value);
}

void input(Self self, int64_t out, int64_t width, int64_t index) {
  TORCH_CHECK_VALUE(index >= 0 && !self->expected.input_widths.contains(index),
                    "an Input must have an index of its own, got ", index);
  self->program.add(Input{index, self->write(out, width)});
  self->expected.input_widths[index] = width;
}

void embed(Self self, int64_t out, const MatrixFields& matrix) {
  const Projection table = self->projection(matrix);
  auto& vocabulary = self->expected.vocabulary;
  vocabulary = std::min(table.outputs(), vocabulary.value_or(table.outputs()));
  self->program.add(Embed{table, self->write(out, table.inputs())});
}

void join(Self self, int64_t out, const std::vector<SpanFields>& parts,
          const std::vector<double>& factors) {
  TORCH_CHECK_VALUE(parts.size() == factors.size(), "factors must have the length of parts, ",
                    parts.size(), ", got ", factors.size());
  Join step;
  int64_t width = 0;
  for (size_t i = 0; i < parts.size(); ++i)
    width += step.parts.emplace_back(self->read("a part", parts[i]), factors[i]).first.width;
  step.out = self->write(out, width);
  self->program.add(std::move(step));
}

template <class Operation>
void arithmetic(Self self, int64_t out, Span x, const c10::IValue& other) {
  Arithmetic<Operation> step = {self->read("x", x)};
  const int64_t width = step.x.width;
  if (other.isTensor()) {
    step.other = self->vector("other", other.toTensor(), {width, 1});
    step.other_width = other.toTensor().numel();
  } else {
    const SpanFields span = other.to<SpanFields>();
    step.other_width = std::get<2>(span) == 1 ? 1 : width;
    step.other = self->read("other", span, step.other_width);
  }
  step.out = self->write(out, width, step.x);
  self->program.add(step);
}

void activate(Self self, int64_t out, Span x, const std::optional<SpanFields>& up, Text curve,
              double beta, MaybeNumber linear_beta) {
  const Columns gate = self->read("x", x);
  self->program.add(
      Activate{gate, up ? std::optional(self->read("up", *up, gate.width)) : std::nullopt,
               fused_activation(curve, beta, linear_beta), self->write(out, gate.width, gate)});
}

void clamp(Self self, int64_t out, Span span, double low, double high) {
  TORCH_CHECK_VALUE(low <= high, "low must be at most high, got ", low, " and ", high);
  const Columns x = self->read("x", span);
  self->program.add(Clamp{x, float(low), float(high), self->write(out, x.width, x)});
}

void norm(Self self, int64_t out, Span span, int64_t size, double eps, bool subtracts_mean,
          Optional weight, bool zero_centered, Optional bias) {
  const Columns x = self->read("x", span);
  check_divides("size", size, "columns of x", x.width);
  check_eps(eps);
  const auto by_run = [&](const char* name, Optional tensor) {
    Matrix runs = self->vector(name, tensor, {size, x.width});
    if (tensor && tensor->numel() > size) runs.row_stride = size * runs.column_stride;
    return runs;
  };
  self->program.add(Norm{x, size, float(eps), subtracts_mean, zero_centered,
                         by_run("weight", weight), by_run("bias", bias),
                         self->write(out, x.width, x)});
}

void rotate(Self self, int64_t out, Span span, int64_t size, int64_t first, Span cosines,
            Span sines, bool is_interleaved) {
  const Columns x = self->read("x", span), cos = self->read("cos", cosines),
                sin = self->read("sin", sines, cos.width);
  check_divides("size", size, "columns of x", x.width);
  TORCH_CHECK_VALUE(first >= 0 && cos.width % 2 == 0 && cos.width <= size - first,
                    "cos must cover an even number of a head's ", size, " columns, got ", cos.width,
                    " from ", first);
  self->program.add(Rotate{x, size, first, cos, sin, is_interleaved, self->write(out, x.width, x)});
}

// Several of one input, which share a job.
void project(
    Self self,
    const std::vector<std::tuple<int64_t, SpanFields, MatrixFields, OptionalTensor>>& all) {
  TORCH_CHECK_VALUE(!all.empty(), "a job must have a step");
  Projects step;
  for (const auto& [out, x, matrix, bias] : all) {
    TORCH_CHECK_VALUE(x == std::get<1>(all[0]), "the Projects of a job must have one input");
    const Projection by = self->projection(matrix, bias);
    step.x = self->read("x", x, by.inputs());
    step.results.push_back({by, self->write(out, by.outputs())});
  }
  self->program.add(std::move(step));
}

// Several that share a job.
void add_product(
    Self self,
    const std::vector<std::tuple<int64_t, SpanFields, SpanFields, MatrixFields, double>>& all) {
  AddProducts step;
  for (const auto& [out, base_span, x, matrix, factor] : all) {
    const Projection by = self->projection(matrix);
    TORCH_CHECK_VALUE(by.dense.data, "the matrix must be dense");
    const Columns base = self->read("base", base_span, by.outputs());
    step.terms.push_back({base, self->read("x", x, by.inputs()), by.dense, float(factor),
                          self->write(out, base.width, base)});
  }
  self->program.add(std::move(step));
}

// A matrix, its bias and the first of its outputs that is wanted.
using OutputsFields = std::tuple<MatrixFields, OptionalTensor, int64_t>;

void gated_mlp(Self self, int64_t out, Span x, int64_t hidden, const OutputsFields& gate_fields,
               const std::optional<OutputsFields>& up_fields, const MatrixFields& down_matrix,
               Optional down_bias, Text curve, double beta, MaybeNumber linear_beta) {
  const Projection down = self->projection(down_matrix, down_bias);
  TORCH_CHECK_VALUE(down.inputs() == hidden, "x must have ", down.inputs(), " columns, got ",
                    hidden);
  const auto half = [&](const OutputsFields& fields) {
    const auto& [matrix, bias, first] = fields;
    Projection by = self->projection(matrix, bias);
    TORCH_CHECK_VALUE(!by.dense.data && !down.dense.data && by.precision == down.precision,
                      "the matrices of an MLP must be packed, with the same activations");
    TORCH_CHECK_VALUE(first >= 0 && first % linear::kStrip == 0 && hidden <= by.outputs() - first,
                      "a half must be some of the ", by.outputs(), " columns of its Project, got ",
                      hidden, " from ", first);
    by.layer = by.layer.part(first, hidden);
    self->read("x", x, by.inputs());
    return by;
  };
  const Projection gate = half(gate_fields), up = up_fields ? half(*up_fields) : Projection{};
  const Projection rotated_as_up = {gate.layer, gate.precision, up.rotation};
  TORCH_CHECK_VALUE(!up_fields || gate.takes_input_as(rotated_as_up),
                    "gate and up must have one rotation");
  self->program.add(GatedMlp{self->read("x", x),
                             {gate.layer, up.layer, down.layer, up_fields.has_value()},
                             fused_activation(curve, beta, linear_beta),
                             gate.precision,
                             gate.rotation,
                             down.rotation,
                             self->write(out, down.outputs())});
}

// The layer's shape and its place among the keys and values, or else null and their number.
std::pair<KeyValueShape*, int64_t> find_key_values(Self self, int64_t layer) {
  int64_t place = 0;
  for (auto& cache : self->expected.caches) {
    KeyValueShape* const shape = std::get_if<KeyValueShape>(&cache);
    if (shape && shape->layer == layer) return {shape, place};
    place += shape != nullptr;
  }
  return {nullptr, place};
}

void store(Self self, int64_t, Span key_span, Span value_span, int64_t heads, int64_t layer) {
  const Columns keys = self->read("keys", key_span), values = self->read("values", value_span);
  check_divides("heads", heads, "columns of keys", keys.width);
  check_divides("heads", heads, "columns of values", values.width);
  const auto [earlier, place] = find_key_values(self, layer);
  TORCH_CHECK_VALUE(!earlier, "layer ", layer, " must have one Store, got a second");
  self->expected.caches.push_back(
      KeyValueShape{layer, heads, keys.width / heads, values.width / heads});
  self->program.add(Store{keys, values, place});
}

void attend(Self self, int64_t out, Span span, int64_t heads, int64_t layer, double scale,
            std::optional<int64_t> window, MaybeNumber softcap, Optional sinks, bool is_causal) {
  constexpr int64_t kAllKeys = int64_t(1) << 40;
  const auto [shape, place] = find_key_values(self, layer);
  TORCH_CHECK_VALUE(shape, "layer ", layer, " must have a Store before it is attended to");
  const Columns queries = self->read("queries", span);
  check_divides("heads", heads, "columns of queries", queries.width);
  check_divides("the Store's heads", shape->heads, "heads of queries", heads);
  TORCH_CHECK_VALUE(queries.width / heads == shape->key_size,
                    "a head of queries must have the keys' ", shape->key_size, " columns, got ",
                    queries.width / heads);
  check_scale(scale);
  TORCH_CHECK_VALUE(window.value_or(1) > 0, "window must be at least 1, got ", *window);
  TORCH_CHECK_VALUE(!softcap || (*softcap >= 1e-30 && *softcap <= 1e30),
                    "softcap must be between 1e-30 and 1e+30, got ", *softcap);
  shape->reach = std::max(shape->reach, window.value_or(kAllKeys));
  self->program.add(Attend{queries, heads, place, float(scale),
                           std::min(window.value_or(0), kAllKeys), float(softcap.value_or(0)),
                           self->vector("sinks", sinks, {heads}), is_causal,
                           self->write(out, heads * shape->value_size)});
  ++self->mixers;
}

void self_attend(Self self, int64_t out, Span query_span, Span key_span, Span value_span,
                 int64_t heads, int64_t key_heads, double scale, bool is_causal, bool is_masked) {
  const Columns queries = self->read("queries", query_span),
                values = self->read("values", value_span);
  check_divides("heads", heads, "columns of queries", queries.width);
  check_divides("key_heads", key_heads, "heads of queries", heads);
  check_divides("key_heads", key_heads, "columns of values", values.width);
  const Columns keys = self->read("keys", key_span, queries.width / heads * key_heads);
  check_scale(scale);
  self->program.add(SelfAttend{queries, keys, values, heads, key_heads, float(scale), is_causal,
                               is_masked, self->write(out, values.width / key_heads * heads)});
  ++self->mixers;
}

void delta_net(Self self, int64_t out, Span qkv, Span z, Span a, Span b, Required conv_weight,
               Required A_log, Required dt_bias, Required norm_weight, double eps,
               const std::vector<int64_t>& state_shape, int64_t) {
  TORCH_CHECK_VALUE(state_shape.size() == 3, "state_shape must be [HV, K, V], got ", state_shape);
  const DeltaNet net = checked_delta_net(
      state_shape, self->held_floats("conv_weight", conv_weight), self->held_floats("A_log", A_log),
      self->held_floats("dt_bias", dt_bias), self->held_floats("norm_weight", norm_weight), eps);
  auto& caches = self->expected.caches;
  const int64_t values = net.heads * net.value_size;
  const int64_t place = std::ranges::count_if(
      caches, [](const auto& cache) { return std::holds_alternative<DeltaNet>(cache); });
  self->program.add(Delta{self->read("qkv", qkv, net.channels()), self->read("z", z, values),
                          self->read("a", a, net.heads), self->read("b", b, net.heads), net, place,
                          self->write(out, values)});
  caches.push_back(net);
  ++self->mixers;
}

void route(Self self, int64_t out, Span span, int64_t top_k, Text curve, bool renormalizes,
           double scale, Optional expert_scales, Optional bias, int64_t groups,
           int64_t kept_groups) {
  const Columns scores = self->read("scores", span);
  const int64_t count = scores.width;
  TORCH_CHECK_VALUE(count <= 1 << 24, "scores must have at most 2^24 columns, got ",
                    count);  // as floats
  check_divides("groups", groups, "experts", count);
  TORCH_CHECK_VALUE(kept_groups > 0 && kept_groups <= groups, "kept_groups must be from 1 to ",
                    groups, ", got ", kept_groups);
  const int64_t candidates = count / groups * kept_groups;
  TORCH_CHECK_VALUE(top_k > 0 && top_k <= candidates, "top_k must be from 1 to ", candidates,
                    ", got ", top_k);
  check_scale(scale);
  self->program.add(
      Route{scores, Route::Curve(check_choice("curve", curve, {"softmax", "sigmoid"})),
            renormalizes, float(scale), self->vector("expert_scales", expert_scales, {count}),
            self->vector("bias", bias, {count}), groups, kept_groups, self->write(out, 2 * top_k)});
  self->routes[out] = count;
}

// After `route` come the arguments of `packed_experts`, in its order.
void experts(Self self, int64_t out, Span x, int64_t route, Optional gate_data, Required up_data,
             Required down_data, Text gate_format, Text up_format, Text down_format,
             int64_t hidden_features, int64_t out_features, Text activation, double beta,
             MaybeNumber linear_beta, Text activations, Optional gate_bias, Optional up_bias,
             Optional down_bias, double alpha, MaybeNumber gate_limit, MaybeNumber up_limit,
             double up_offset) {
  for (const OptionalTensor* bias : {&gate_bias, &up_bias, &down_bias}) {
    if (*bias) self->held_floats("a bias", **bias);
  }
  const linear::CheckedExperts all(
      {gate_data ? self->held_bytes("gate_data", *gate_data) : gate_data,
       self->held_bytes("up_data", up_data), self->held_bytes("down_data", down_data), gate_format,
       up_format, down_format, hidden_features, out_features, activation, beta, linear_beta,
       activations, gate_bias, up_bias, down_bias, alpha, gate_limit, up_limit, up_offset});
  TORCH_CHECK_VALUE(self->routes.contains(route), "route must be an earlier Route, got step ",
                    route);
  TORCH_CHECK_VALUE(self->routes[route] == all.count(), "the Route must choose among the ",
                    all.count(), " experts, got ", self->routes[route]);
  std::vector<linear::GatedLayers> layers;
  for (int64_t i = 0; i < all.count(); ++i) layers.push_back(all[i]);
  self->program.add(Experts{
      self->read("x", x, all.inputs()), self->program.read({route, 0, self->program.width(route)}),
      std::move(layers), all.activation, all.precision, self->write(out, all.outputs())});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.class_<BoundProgram>("_Program")
      .def(torch::init<>())
      .def("Input", &input)
      .def("Embed", &embed)
      .def("Join", &join)
      .def("Add", &arithmetic<std::plus<float>>)
      .def("Multiply", &arithmetic<std::multiplies<float>>)
      .def("Activate", &activate)
      .def("Clamp", &clamp)
      .def("Norm", &norm)
      .def("Rotate", &rotate)
      .def("Project", &project)
      .def("AddProduct", &add_product)
      .def("GatedMlp", &gated_mlp)
      .def("Store", &store)
      .def("Attend", &attend)
      .def("SelfAttend", &self_attend)
      .def("DeltaNet", &delta_net)
      .def("Route", &route)
      .def("Experts", &experts)
      .def("finish", &BoundProgram::finish)
      .def("run", &BoundProgram::run);
  // Implemented in torch_cpuops/graph/program_op.py. Its schema needs the class.
  m.def(
      "_bind_program(str steps, Tensor[] weights, int inputs) -> "
      "__torch__.torch.classes.cpuops._Program");
}

}  // namespace cpuops::program::bind
