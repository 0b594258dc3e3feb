#include "plans/decoder/mixers.h"

#include <cmath>
#include <cstring>

#include "plans/attention.h"
#include "plans/scheduler.h"

namespace cpuops::decoder {
namespace {

// The rotary embedding, which pairs each feature of the first half with one of the second.
void rotate(const Step& step, int64_t row, float* __restrict head) {
  const auto angles = [&](const Strided& all) {
    return static_cast<const float*>(all.matrix(1, 2, {row / step.tokens, row % step.tokens}).data);
  };
  const float *const cos = angles(step.cos), *const sin = angles(step.sin);
  const int64_t half = step.rotated / 2;
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

bool fits_float16(const float* values, int64_t count) {
  int misfits = 0;
  for (int64_t i = 0; i < count; ++i) misfits |= !(std::abs(values[i]) < 65520);  // or rounds to ∞
  return !misfits;
}

bool are_finite_halves(const void* halves, int64_t count) {
  constexpr uint16_t kExponent = 0x7c00;
  uint16_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits;
    std::memcpy(&bits, static_cast<const char*>(halves) + 2 * i, sizeof bits);
    largest = std::max<uint16_t>(largest, bits & kExponent);
  }
  return largest != kExponent;
}

}  // namespace

void AttentionMixer::run(const Step& step, const Cache& cache, const Activations& x,
                         Matrix out) const {
  const Isa& isa = step.isa;
  const int64_t rows = step.rows(), group = heads / key_heads, pitch = is_gated ? 2 * size : size;
  // A store of the last head reads whole vectors.
  const Activations queries(rows, q.outputs()), keys(rows, k.outputs() + kLineFloats),
      values(rows, v.outputs() + kLineFloats), mixed(rows, o.inputs());
  step.project(x, rows, {{&q, queries}, {&k, keys}, {&v, values}});

  parallel(rows * key_heads, (group + 2) * (30 + 0.5 * size), [&](Work& work) {
    work.for_each([&](int64_t item) {
      const int64_t row = item / key_heads, key_head = item % key_heads;
      const auto prepare = [&](const Norm& norm, float* first, int64_t count) {
        norm.apply(isa, float_matrix(first, pitch), count, float_matrix(first, pitch));
        for (int64_t head = 0; head < count; ++head) rotate(step, row, first + head * pitch);
      };
      prepare(q_norm, queries[row] + key_head * group * pitch, group);
      prepare(k_norm, keys[row] + key_head * size, 1);
      const std::array<int64_t, 4> place = {row / step.tokens, key_head,
                                            step.past + row % step.tokens};
      const auto store = [&](float* head, const Strided& room) {
        if (room.dtype == DType::kFloat16 && !fits_float16(head, size)) {
          const bool is_padding = step.starts && place[2] < step.starts[place[0]];
          if (!is_padding) step.overflows = true;
          std::fill_n(head, size, 0.0f);
        }
        isa.tile.store(head, 0, 1, size, room.matrix(2, 3, place));
      };
      store(keys[row] + key_head * size, cache.first);
      store(values[row] + key_head * size, cache.second);
    });
  });

  const auto by_head = [&](float* data, int64_t stride, int64_t head_stride) {
    return Strided{data, DType::kFloat32, {step.tokens * stride, head_stride, stride, 1}};
  };
  Attention attention = {step.batch,
                         heads,
                         key_heads,
                         step.tokens,
                         step.past + step.tokens,
                         size,
                         size,
                         scale,
                         by_head(queries[0], queries.stride, pitch),
                         by_head(is_gated ? queries[0] + size : nullptr, queries.stride, pitch),
                         cache.first,
                         cache.second,
                         step.starts};
  {
    const Stopwatch watch(step.times.attention);
    attention.out = by_head(mixed[0], mixed.stride, size);
    attend(isa, {&attention, 1});
  }
  step.project(mixed, rows, {{&o, out}});
}

void DeltaMixer::run(const Step& step, const Cache& cache, const Activations& x, Matrix out) const {
  const int64_t rows = step.rows();
  for (int64_t sequence = 0; step.starts && sequence < step.batch; ++sequence) {
    const int64_t padding = std::clamp<int64_t>(step.starts[sequence] - step.past, 0, step.tokens);
    std::fill_n(x[sequence * step.tokens], padding * x.stride, 0.0f);
  }
  const Activations inputs(rows, qkv.outputs()), gates(rows, z.outputs()), decays(rows, net.heads),
      strengths(rows, net.heads), mixed(rows, o.inputs());
  // In the type of the convolution's state, so that a token is the same there as in this call.
  Matrix conv_inputs = cache.conv_inputs.data ? cache.conv_inputs : Matrix(inputs);
  conv_inputs.dtype = cache.first.dtype;
  step.project(x, rows, {{&qkv, conv_inputs}, {&z, gates}, {&a, decays}, {&b, strengths}});
  for (int64_t row = 0; conv_inputs.dtype == DType::kFloat16 && row < rows; ++row) {
    if (!are_finite_halves(conv_inputs.from(row).data, qkv.outputs())) step.overflows = true;
  }
  {
    const Stopwatch watch(step.times.delta_nets);
    const int64_t head = net.key_size * net.value_size, whole = net.heads * head;
    std::vector<DeltaSequence> sequences;
    for (int64_t i = 0; i < step.batch; ++i) {
      const auto own = [&](Matrix all) { return all.from(i * step.tokens); };
      const Strided earlier = {cache.earlier_states ? cache.earlier_states + i * whole : nullptr,
                               DType::kFloat32,
                               {step.batch * whole, head, net.value_size, 1}};
      sequences.push_back({step.tokens, own(conv_inputs), own(gates), own(mixed), own(decays),
                           own(strengths), cache.first[i].matrix(1, 0), cache.second[i], earlier,
                           cache.recorded_tokens});
    }
    net.run(step.isa, sequences);
  }
  step.project(mixed, rows, {{&o, out}});
}

}  // namespace cpuops::decoder
