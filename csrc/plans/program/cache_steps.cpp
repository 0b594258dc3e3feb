#include "plans/program/cache_steps.h"

#include <cmath>

#include "plans/attention.h"
#include "plans/scheduler.h"

namespace cpuops::program {
namespace {

bool fits_float16(const float* values, int64_t count) {
  int misfits = 0;
  for (int64_t i = 0; i < count; ++i) misfits |= !(std::abs(values[i]) < 65520);  // or rounds to ∞
  return !misfits;
}

void store(const Run& run, const float* heads, int64_t count, int64_t size, Matrix to) {
  if (to.dtype == DType::kFloat16 && !fits_float16(heads, count * size)) run.call.overflows = true;
  run.isa.tile.store(heads, size, count, size, to);
}

void store_zeros(const Isa& isa, int64_t rows, int64_t columns, Matrix to) {
  float* const zeros = thread_scratch(round_up(columns, kLineFloats));
  std::fill_n(zeros, round_up(columns, kLineFloats), 0.0f);
  isa.tile.store(zeros, 0, rows, columns, to);
}

// [1, heads, tokens, size]
Strided by_head(const Run& run, const Sequence& sequence, Columns all, int64_t heads) {
  return {run.at(all, sequence.rows.begin),
          DType::kFloat32,
          {0, all.width / heads, run[all].row_stride, 1}};
}

}  // namespace

void Store::run(const Run& run, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Sequence& sequence = run.sequence_of(row);
    const auto append = [&](Columns from, const Room& room) {
      store(run, run.at(from, row), room.heads, room.size,
            room.at(sequence.index, sequence.position_of(row)));
    };
    append(keys, sequence.part->key_values[cache].keys);
    append(values, sequence.part->key_values[cache].values);
  }
}

void clear_padding(const Run& run) {
  Weighing weighing;
  for (const Sequence& sequence : run.sequences)
    weighing.add(1, 1 + 200.0 * sequence.padding() * sequence.part->key_values.size());
  parallel(weighing, [&](Work& work) {
    work.for_each([&](int64_t item) {
      const Sequence& sequence = run.sequences[item];
      for (const auto& [keys, values] : sequence.part->key_values) {
        for (int64_t i = 0; i < sequence.padding(); ++i) {
          for (const Room* room : {&keys, &values})
            store_zeros(run.isa, room->heads, room->size,
                        room->at(sequence.index, sequence.part->past + i));
        }
      }
    });
  });
}

void Attend::run(const Run& run) const {
  const Stopwatch watch(run.call.times.attention);
  std::vector<Attention> calls;
  calls.reserve(run.sequences.size());
  for (const Sequence& sequence : run.sequences) {
    if (sequence.rows.size() == 0) continue;
    const auto from_start = [&](const Room& room) {
      return Strided{room.at(sequence.index, sequence.start()).data, room.data.dtype,
                     room.data.strides};
    };
    const auto& [keys, values] = sequence.part->key_values[cache];
    calls.push_back({.batch = 1,
                     .heads = heads,
                     .key_heads = keys.heads,
                     .tokens = sequence.rows.size(),
                     .positions = sequence.part->end() - sequence.start(),
                     .key_size = keys.size,
                     .value_size = values.size,
                     .scale = scale,
                     .q = by_head(run, sequence, queries, heads),
                     .gate = {},
                     .keys = from_start(keys),
                     .values = from_start(values),
                     .starts = nullptr,
                     .is_causal = is_causal,
                     .window = window,
                     .softcap = softcap,
                     .sinks = sinks,
                     .out = by_head(run, sequence, out, heads)});
  }
  attend(run.isa, calls);
}

void SelfAttend::run(const Run& run) const {
  const Stopwatch watch(run.call.times.attention);
  std::vector<Attention> calls;
  calls.reserve(run.sequences.size());
  for (const Sequence& sequence : run.sequences) {
    calls.push_back({.batch = 1,
                     .heads = heads,
                     .key_heads = key_heads,
                     .tokens = sequence.rows.size(),
                     .positions = sequence.rows.size(),
                     .key_size = keys.width / key_heads,
                     .value_size = values.width / key_heads,
                     .scale = scale,
                     .q = by_head(run, sequence, queries, heads),
                     .gate = {},
                     .keys = by_head(run, sequence, keys, key_heads),
                     .values = by_head(run, sequence, values, key_heads),
                     .starts = nullptr,
                     .is_causal = is_causal,
                     .mask = is_masked && !sequence.part->skips_hidden ? sequence.mask() : nullptr,
                     .out = by_head(run, sequence, out, heads)});
  }
  attend(run.isa, calls);
}

void Delta::run(const Run& run) const {
  const Stopwatch watch(run.call.times.delta_nets);
  // The convolution's inputs get the type of its state, so that a token is the same there as in
  // this call. A record of them is such a copy already.
  const auto is_copied = [&](const Part& part) {
    return part.states[cache].conv_inputs.data || part.states[cache].conv.dtype != DType::kFloat32;
  };
  const bool has_copies = std::ranges::any_of(run.call.parts, is_copied);
  const Buffer halves(has_copies ? run.rows() * ceil_div(qkv.width, 2) : 0);

  std::vector<DeltaSequence> all;
  all.reserve(run.sequences.size());
  for (const Sequence& sequence : run.sequences) {
    const States& states = sequence.part->states[cache];
    const int64_t row = sequence.rows.begin, index = sequence.index;
    Matrix inputs = run[qkv].from(row);
    if (states.conv_inputs.data) {
      const Matrix record = states.conv_inputs[index].matrix(0, 1);
      store_zeros(run.isa, sequence.padding(), qkv.width, record);
      inputs = record.from(sequence.padding());
    } else if (is_copied(*sequence.part)) {
      inputs = Matrix{halves.data(), states.conv.dtype, qkv.width, 1}.from(row);
    }
    Strided earlier = states.earlier_rules;
    earlier.data = earlier.matrix(0, 0, {0, index * net.heads}).data;
    all.push_back({sequence.rows.size(), inputs, run[z].from(row), run[out].from(row),
                   run[a].from(row), run[b].from(row), states.conv[index].matrix(1, 0),
                   states.rule[index], earlier, states.recorded_tokens});
  }

  parallel(has_copies ? run.rows() : 0, 0.3 * qkv.width, [&](Work& work) {
    work.for_each([&](int64_t row) {
      const Sequence& sequence = run.sequence_of(row);
      if (!is_copied(*sequence.part)) return;
      const Matrix copy = all[&sequence - run.sequences.data()].qkv;
      store(run, run.at(qkv, row), 1, qkv.width, copy.from(row - sequence.rows.begin));
    });
  });
  net.run(run.isa, all);
}

}  // namespace cpuops::program
