// The checks of a call to a program.
#include <ATen/record_function.h>
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/delta_net_step.h"
#include "ops/program.h"
#include "ops/tensors.h"

namespace cpuops::program {
namespace {

constexpr int64_t kMostPositions = std::numeric_limits<int32_t>::max();

// What this thread's calls have done so far.
struct Totals {
  int64_t calls = 0, mixers = 0, waits = 0;
  double seconds = 0;
  Times times;
};
thread_local Totals totals;

Room checked_room(const Part& part, const Tensor& tensor, int64_t heads, int64_t size,
                  int64_t first) {
  check_rank("the cache", tensor, 4, "[B, HK, room, D]");
  check_shape("the cache", tensor, {part.batch, heads, tensor.size(2), size}, "[B, HK, room, D]");
  TORCH_CHECK_VALUE(tensor.size(2) >= part.end() - first, "the cache must have room for ",
                    part.end() - first, " positions, got ", tensor.size(2));
  check_elements_distinct("the cache", tensor);
  return {View::writable(tensor), heads, size, first};
}

KeyValues checked_key_values(const Part& part, const KeyValueShape& shape, const Tensor* rooms,
                             int64_t first) {
  const int64_t earliest_seen =
      std::max(std::ranges::min(part.starts), part.past - (shape.reach - 1));
  const int64_t needed = std::min(earliest_seen, part.past);
  TORCH_CHECK_VALUE(first >= 0 && first <= needed, "the cache of layer ", shape.layer,
                    " must begin at a position from 0 to ", needed, ", got ", first);
  return {checked_room(part, rooms[0], shape.heads, shape.key_size, first),
          checked_room(part, rooms[1], shape.heads, shape.value_size, first)};
}

void add_records(const Part& part, const DeltaNet& net, at::ScalarType conv_type,
                 const Tensor& inputs, const Tensor& rules, States& states) {
  check_dtype("the recorded inputs", inputs, conv_type);
  check_shape("the recorded inputs", inputs, {part.batch, part.tokens, net.channels()},
              "[B, T, C]");
  check_dtype("the recorded states", rules, at::kFloat);
  check_rank("the recorded states", rules, 5, "[at most T, B, HV, K, V]");
  states.recorded_tokens = std::min(rules.size(0), part.tokens);
  check_shape("the recorded states", rules,
              {states.recorded_tokens, part.batch, net.heads, net.key_size, net.value_size},
              "[at most T, B, HV, K, V]");
  TORCH_CHECK_VALUE(inputs.is_contiguous() && rules.is_contiguous(), "records must be contiguous");
  const int64_t head = net.key_size * net.value_size;
  states.conv_inputs = View::writable(inputs);
  states.earlier_rules = {rules.mutable_data_ptr(),
                          DType::kFloat32,
                          {part.batch * net.heads * head, head, net.value_size, 1}};
}

Part checked_part(const PartFields& fields, const Expectations& expected, HeldMemory& held) {
  const auto& [batch, tokens, past, starts, kept, caches, firsts, counts, records] = fields;
  TORCH_CHECK_VALUE(batch > 0 && tokens > 0 && tokens <= kMostPositions / batch,
                    "a part must have 1 to ", kMostPositions, " tokens, got ", batch, " x ",
                    tokens);
  TORCH_CHECK_VALUE(past >= 0 && past <= kMostPositions, "past must be from 0 to ", kMostPositions,
                    ", got ", past);
  TORCH_CHECK_VALUE(kept >= 0 && kept <= tokens, "kept must be from 0 to ", tokens, ", got ", kept);
  Part part = {batch, tokens, past, kept, std::vector<int64_t>(batch)};
  if (starts)
    std::copy_n(checked_starts(starts, batch, kMostPositions).const_data_ptr<int64_t>(), batch,
                part.starts.begin());

  const size_t entries = expected.caches.size();
  TORCH_CHECK_VALUE(caches.size() == 2 * entries && firsts.size() == entries, "a part must have ",
                    2 * entries, " caches and ", entries, " firsts, got ", caches.size(), " and ",
                    firsts.size());
  const size_t nets = std::ranges::count_if(
      expected.caches, [](const auto& shape) { return std::holds_alternative<DeltaNet>(shape); });
  TORCH_CHECK_VALUE(records.empty() || records.size() == 2 * nets,
                    "records must be empty, or have two tensors for each delta net, got ",
                    records.size());
  for (const Tensor& tensor : caches) check_float("the cache", tensor);
  for (const Tensor& tensor : records) check_float("a record", tensor);
  for (const Tensor& count : counts) {
    check_dtype("a count", count, at::kLong);
    check_rank("a count", count, 0, "[]");
  }
  for (const auto* written : {&caches, &records}) {
    for (const Tensor& tensor : *written) held.hold(tensor);
  }

  part.key_values.reserve(entries - nets);
  for (size_t i = 0; i < entries; ++i) {
    if (const auto* shape = std::get_if<KeyValueShape>(&expected.caches[i])) {
      part.key_values.push_back(checked_key_values(part, *shape, &caches[2 * i], firsts[i]));
      continue;
    }
    const DeltaNet& net = std::get<DeltaNet>(expected.caches[i]);
    const Tensor &conv = caches[2 * i], &rule = caches[2 * i + 1];
    check_delta_states(net, batch, conv, rule);
    for (const Tensor* state : {&conv, &rule}) state->unsafeGetTensorImpl()->bump_version();
    const size_t record = 2 * part.states.size();
    part.states.push_back({View::writable(conv), View::writable(rule)});
    if (!records.empty())
      add_records(part, net, conv.scalar_type(), records[record], records[record + 1],
                  part.states.back());
  }
  return part;
}

// A copy, so that nobody can change it once it has been checked.
std::vector<int64_t> checked_tokens(const OptionalTensor& tokens, int64_t rows,
                                    int64_t vocabulary) {
  check_dtype("tokens", or_undefined(tokens), at::kLong);
  check_shape("tokens", *tokens, {rows}, "[rows]");
  const int64_t *const given = tokens->const_data_ptr<int64_t>(), stride = tokens->stride(0);
  std::vector<int64_t> copy(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t token = copy[row] = given[row * stride];
    TORCH_CHECK_INDEX(token >= 0 && token < vocabulary, "tokens must be from 0 to ", vocabulary - 1,
                      ", got ", token);
  }
  return copy;
}

std::vector<Given> checked_inputs(const std::vector<Tensor>& inputs, int64_t rows,
                                  const Expectations& expected, HeldMemory& held) {
  std::vector<Given> matrices(inputs.size());
  for (const auto& [index, width] : expected.input_widths) {
    TORCH_CHECK_VALUE(index < std::ssize(inputs), "inputs must have at least ", index + 1,
                      " tensors, got ", inputs.size());
    check_float("an input", inputs[index]);
    check_shape("an input", inputs[index], {rows, width}, "[rows, width]");
    held.hold(inputs[index]);
    matrices[index] = {View(inputs[index]).matrix(0, 1), rows};
  }
  return matrices;
}

// Of a tensor that has these `sizes`, or 1 in any axis but the last.
std::array<int64_t, 2> broadcast_strides(const char* name, const Tensor& tensor,
                                         at::DimVector sizes, const char* layout) {
  check_rank(name, tensor, sizes.size(), layout);
  std::array<int64_t, 2> strides = {};
  for (int64_t axis = 0; axis < tensor.dim() - 1; ++axis) {
    if (tensor.size(axis) == 1) {
      sizes[axis] = 1;
    } else {
      strides[axis] = tensor.stride(axis);
    }
  }
  check_shape(name, tensor, sizes, layout);
  return strides;
}

// A copy, so that nobody can change it during the run.
std::vector<uint8_t> checked_mask(const Tensor& mask, int64_t batch, int64_t tokens) {
  check_dtype("mask", mask, at::kBool);
  const int64_t row_stride =
                    broadcast_strides("mask", mask, {batch, tokens}, "[batch or 1, tokens]")[0],
                stride = mask.stride(1);
  const auto* const given = static_cast<const uint8_t*>(mask.const_data_ptr());
  std::vector<uint8_t> copy(batch * tokens);
  for (int64_t row = 0; row < batch; ++row) {
    for (int64_t token = 0; token < tokens; ++token)
      copy[row * tokens + token] = given[row * row_stride + token * stride];
  }
  return copy;
}

void check_unmoved(const HeldMemory& held) {
  TORCH_CHECK(!held.has_moved(), "another thread moved the cache's memory during a step");
}

}  // namespace

Tensor BoundProgram::run(const OptionalTensor& tokens, const std::vector<Tensor>& inputs,
                         const std::vector<PartFields>& given_parts, at::ScalarType dtype) const {
  RECORD_FUNCTION("cpuops::program", std::vector<c10::IValue>());
  const Stopwatch watch(totals.seconds);
  TORCH_CHECK_VALUE(result_width_, "the program must be finished before it runs");
  TORCH_CHECK(!memory_->is_lost(),
              "the model was moved to another kind of shared memory while it generated; "
              "call set_sharing_strategy before it is first shared");
  check_float_dtype("dtype", dtype);
  HeldMemory read, written;  // Python's other threads run meanwhile
  std::vector<Part> parts;
  int64_t rows = 0, kept_rows = 0;
  for (const PartFields& fields : given_parts) {
    const Part& part = parts.emplace_back(checked_part(fields, expected, written));
    rows += part.batch * part.tokens;
    kept_rows += part.batch * part.kept;
  }
  const auto ids = expected.vocabulary ? checked_tokens(tokens, rows, *expected.vocabulary)
                                       : std::vector<int64_t>();
  const std::vector<Given> matrices = checked_inputs(inputs, rows, expected, read);

  Tensor out = new_tensor({kept_rows, result_width_}, dtype);
  const Call call = {active_isa(),
                     parts,
                     ids,
                     matrices,
                     {out.mutable_data_ptr(), dtype_of(dtype), result_width_, 1},
                     totals.times};
  check_unmoved(written);  // so the views are of the memory that is held
  totals.waits += program.run(call);
  check_unmoved(written);
  TORCH_CHECK(!call.overflows,
              "a float16 cache holds at most 65,504, and this model computed more, or NaN; "
              "use bfloat16 or float32 for the cache, and for the model if that is float16");
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [batch, tokens, past, starts, kept, caches, firsts, counts, records] =
        given_parts[i];
    for (const Tensor& count : counts) *count.mutable_data_ptr<int64_t>() += tokens;
  }
  totals.mixers += mixers;
  ++totals.calls;
  return out;
}

Tensor BoundProgram::run_rectangle(at::TensorList inputs, const OptionalTensor& mask, int64_t batch,
                                   int64_t tokens, at::ScalarType dtype, bool skip_padding) const {
  const Stopwatch watch(totals.seconds);
  check_float_dtype("dtype", dtype);
  TORCH_CHECK_VALUE(
      batch >= 0 && tokens >= 0 && tokens <= kMostPositions / std::max<int64_t>(batch, 1),
      "batch and tokens must give 0 to ", kMostPositions, " rows, got ", batch, " x ", tokens);
  std::vector<Given> matrices(inputs.size());
  for (const auto& [index, width] : expected.input_widths) {
    check_float("an input", inputs.at(index));
    const auto strides = broadcast_strides("an input", inputs[index], {batch, tokens, width},
                                           "[batch or 1, tokens or 1, width]");
    Matrix first = View(inputs[index]).matrix(1, 2);
    first.row_stride = strides[1];
    matrices[index] = {first, tokens, strides[0]};
  }
  const std::vector<uint8_t> shown =
      mask ? checked_mask(*mask, batch, tokens) : std::vector<uint8_t>();

  Tensor out = new_tensor({batch, tokens, result_width_}, dtype);
  if (out.numel() == 0) return out;
  const Part part = {.batch = batch,
                     .tokens = tokens,
                     .past = 0,
                     .kept = tokens,
                     .starts = std::vector<int64_t>(batch),
                     .mask = mask ? shown.data() : nullptr,
                     .skips_hidden = mask && skip_padding};
  totals.waits += program.run({active_isa(),
                               {&part, 1},
                               {},
                               matrices,
                               {out.mutable_data_ptr(), dtype_of(dtype), result_width_, 1},
                               totals.times});
  totals.mixers += mixers;
  ++totals.calls;
  return out;
}

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  // For tests and benchmarks: this thread's calls, Attend and DeltaNet steps and waits so far, then
  // its seconds in all and in the products, attention and delta nets.
  m.def("_program_totals() -> float[]", [] {
    const auto& [calls, mixers, waits, seconds, times] = totals;
    return std::vector<double>{double(calls),  double(mixers),  double(waits),   seconds,
                               times.products, times.attention, times.delta_nets};
  });
}

}  // namespace cpuops::program
