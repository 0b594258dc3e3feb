#include "kernels/delta_rule.h"

#include "kernels/delta_chunk.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// Rows of the state taken together in a decode step, so that it is read in memory order while the
// running sums are loaded and stored just once for several rows.
constexpr int kStepRows = 4;

template <int Count>
CPUOPS_INLINE void recall_rows(const Chunk& chunk, Rows state, int64_t first) {
  // The hardware's prefetcher stops at each page, and a batch of states comes from memory.
  constexpr int64_t kPageBytes = 4096;
  for (int r = 0; r < Count; ++r) {
    for (int64_t c = 0; c < chunk.value_floats; c += kLineFloats)
      prefetch(state[first + r] + c, kPageBytes);
  }
  Vec key[Count], query[Count];
  CPUOPS_UNROLL
  for (int r = 0; r < Count; ++r) {
    key[r] = splat(chunk.readers[0][first + r]);
    query[r] = splat(chunk.readers[1][first + r]);
  }
  float *const by_key = chunk.recalled[0], *const by_query = chunk.recalled[1];
  for (int64_t c = 0; c < chunk.value_floats; c += kLanes) {
    Vec key_sum = load(by_key + c), query_sum = load(by_query + c);
    CPUOPS_UNROLL
    for (int r = 0; r < Count; ++r) {
      const Vec held = load(state[first + r] + c);
      key_sum = fma(key[r], held, key_sum);
      query_sum = fma(query[r], held, query_sum);
    }
    store(by_key + c, key_sum);
    store(by_query + c, query_sum);
  }
}

template <int Count>
CPUOPS_INLINE void write_rows(const Chunk& chunk, Rows from, Rows to, int64_t first) {
  Vec key[Count], decay[Count];
  CPUOPS_UNROLL
  for (int r = 0; r < Count; ++r) {
    key[r] = splat(chunk.writers[0][first + r]);
    decay[r] = splat(chunk.total_decay[first + r]);
  }
  for (int64_t c = 0; c < chunk.value_floats; c += kLanes) {
    const Vec update = load(chunk.update[0] + c);
    CPUOPS_UNROLL
    for (int r = 0; r < Count; ++r) {
      store(to[first + r] + c, fma(key[r], update, decay[r] * load(from[first + r] + c)));
    }
  }
}

// One token, on the state where it lies. The operations are those of `Chunk::solve` and
// `Chunk::advance` in the same order, so which path a head takes does not show in its bits.
void step(const Chunk& chunk, Rows from, Rows to) {
  const int64_t rows = chunk.head.key_size, grouped_rows = rows / kStepRows * kStepRows;
  std::memset(chunk.recalled.data, 0, 2 * chunk.recalled.stride * sizeof(float));
  for (int64_t r = 0; r < grouped_rows; r += kStepRows) recall_rows<kStepRows>(chunk, from, r);
  for (int64_t r = grouped_rows; r < rows; ++r) recall_rows<1>(chunk, from, r);

  const Vec beta = splat(chunk.beta[0]), own_link = splat(chunk.query_links[0][0]);
  for (int64_t c = 0; c < chunk.value_floats; c += kLanes) {
    const Vec update = beta * (load(chunk.residual[0] + c) - load(chunk.recalled[0] + c));
    store(chunk.update[0] + c, update);
    store(chunk.output[0] + c, fma(own_link, update, load(chunk.recalled[1] + c)));
  }
  if (!to.data) return;
  for (int64_t r = 0; r < grouped_rows; r += kStepRows) write_rows<kStepRows>(chunk, from, to, r);
  for (int64_t r = grouped_rows; r < rows; ++r) write_rows<1>(chunk, from, to, r);
}

bool can_step_in_place(const DeltaHead& head, Matrix final_state) {
  return head.tokens == 1 && head.value_size % kLanes == 0 && head.initial_state.data &&
         head.initial_state.column_stride == 1 &&
         (!final_state.data || final_state.column_stride == 1);
}

CPUOPS_INLINE Rows rows_of(Matrix state) {
  return {static_cast<float*>(state.data), state.row_stride};
}

int64_t scratch_floats(const DeltaHead& head) {
  Arena arena{};
  const Chunk chunk(head, arena);
  take_rows(arena, head.key_size, head.value_size);
  return arena.used;
}

void forward(const DeltaHead& head, Matrix out, Matrix final_state, float* scratch) {
  Arena arena{scratch, 0};
  Chunk chunk(head, arena);
  if (can_step_in_place(head, final_state)) {
    chunk.read(0, 1);
    chunk.read_values(0);
    chunk.relate(1);
    step(chunk, rows_of(head.initial_state), rows_of(final_state));
    return store_tile(chunk.output.data, 0, 1, head.value_size, out);
  }

  const Rows state = take_rows(arena, head.key_size, head.value_size);
  load_state(head, head.initial_state, state);
  for (int64_t first = 0; first < head.tokens; first += kChunk) {
    chunk.read(first, lesser(kChunk, head.tokens - first));
    chunk.read_values(first);
    chunk.relate(first + kChunk);
    chunk.solve(state, true);
    store_tile(chunk.output.data, chunk.output.stride, chunk.tokens, head.value_size,
               out.from(first));
    if (final_state.data || first + kChunk < head.tokens) chunk.advance(state, state);
  }
  if (final_state.data)
    store_tile(state.data, state.stride, head.key_size, head.value_size, final_state);
}

}  // namespace

extern const DeltaRuleKernels delta_rule_kernels = {scratch_floats, forward};

}  // namespace cpuops::CPUOPS_ISA
