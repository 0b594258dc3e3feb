#include "kernels/delta_rule.h"

#include "kernels/delta_by_token.h"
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
      if (c % kLineFloats == 0) prefetch(state[first + r] + c, kPageBytes);
      const Vec held = in_register(load(state[first + r] + c));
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
// Returns false, with the state as it was, if the output is not finite. Inlined, its loops
// would spill registers.
__attribute__((noinline)) bool step(const Chunk& chunk, Rows from, Rows to) {
  const int64_t rows = chunk.group.key_size, grouped_rows = rows / kStepRows * kStepRows;
  std::memset(chunk.recalled.data, 0, 2 * chunk.recalled.stride * sizeof(float));
  for (int64_t r = 0; r < grouped_rows; r += kStepRows) recall_rows<kStepRows>(chunk, from, r);
  for (int64_t r = grouped_rows; r < rows; ++r) recall_rows<1>(chunk, from, r);

  const Vec beta = splat(chunk.beta[0]), own_link = splat(chunk.query_links[0][0]);
  const Vec read = splat(chunk.read_factors[0]);
  for (int64_t c = 0; c < chunk.value_floats; c += kLanes) {
    const Vec update = beta * (load(chunk.residual[0] + c) - read * load(chunk.recalled[0] + c));
    store(chunk.update[0] + c, update);
    store(chunk.output[0] + c, fma(own_link, update, read * load(chunk.recalled[1] + c)));
  }
  if (!is_finite(chunk.output, 1, chunk.value_floats)) return false;
  if (!to.data) return true;
  // From the end, since a state is larger than L1 and its last rows are still there.
  for (int64_t r = grouped_rows; r < rows; ++r) write_rows<1>(chunk, from, to, r);
  for (int64_t r = grouped_rows - kStepRows; r >= 0; r -= kStepRows)
    write_rows<kStepRows>(chunk, from, to, r);
  return true;
}

// Whether the products can work on a caller's state where it lies.
bool is_rows(const DeltaGroup& group, Matrix state) {
  return state.data && state.column_stride == 1 && group.value_size % kLanes == 0;
}

bool can_step_in_place(const DeltaGroup& group) {
  bool can = group.tokens == 1;
  for (int64_t j = 0; can && j < group.head_count; ++j) {
    const Matrix to = group.heads[j].final_state;
    can = is_rows(group, group.heads[j].initial_state) && (!to.data || is_rows(group, to));
  }
  return can;
}

CPUOPS_INLINE Rows rows_of(Matrix state) {
  return {static_cast<float*>(state.data), state.row_stride};
}

struct Forward {
  Forward(const DeltaGroup& group, Arena& arena)
      : group(group),
        keys(group, arena),
        chunk(keys, arena),
        states(take_rows(arena, group.head_count * group.key_size, group.value_size)),
        by_token(chunk, arena) {}

  Rows state(int64_t j) const { return states.from(j * group.key_size); }

  void step_in_place() {
    keys.read(0);
    for (int64_t j = 0; j < group.head_count; ++j) {
      const DeltaHead& head = group.heads[j];
      chunk.relate(head, {});
      chunk.read_values(head);
      if (step(chunk, rows_of(head.initial_state), rows_of(head.final_state))) {
        store_tile(chunk.output.data, 0, 1, group.value_size, head.out);
      } else {
        run_chunk(head, state(j));
      }
    }
  }

  // The first chunk reads the caller's state and the last one writes it, which saves two copies.
  bool is_direct(Matrix state) const { return group.tokens > 0 && is_rows(group, state); }

  void run() {
    for (int64_t j = 0; j < group.head_count; ++j) {
      const Matrix initial = group.heads[j].initial_state;
      if (!is_direct(initial)) load_state(group, initial, state(j));
    }
    for (int64_t first = 0; first < group.tokens; first += kChunk) {
      keys.read(first);
      for (int64_t j = 0; j < group.head_count; ++j) run_chunk(group.heads[j], state(j));
    }
    for (int64_t j = 0; j < group.head_count; ++j) {
      const Matrix final = group.heads[j].final_state;
      if (!is_direct(final)) store_state(group, state(j), final);
    }
  }

  void run_chunk(const DeltaHead& head, Rows own) {
    const bool is_first = keys.first == 0, is_last = keys.first + kChunk >= group.tokens;
    const Rows from = is_first && is_direct(head.initial_state) ? rows_of(head.initial_state) : own;
    const Rows to = is_last && is_direct(head.final_state) ? rows_of(head.final_state) : own;
    chunk.relate(head, {{head.v, head.out}, group.value_size});
    chunk.read_values(head);
    chunk.solve(from, true);
    const bool advances = head.final_state.data || !is_last;
    const bool is_spoiled = !is_finite(chunk.output, keys.tokens, chunk.value_floats);
    if (is_spoiled) by_token.mend(head, from, advances ? to : Rows{}, true);
    store_tile(chunk.output.data, chunk.output.stride, keys.tokens, group.value_size,
               head.out.from(keys.first));
    if (advances && !is_spoiled) chunk.advance(from, to);
  }

  const DeltaGroup& group;
  ChunkKeys keys;
  Chunk chunk;
  const Rows states;
  const ByToken by_token;
};

// Three multiply-adds for each element of the state and token, and a pass over it through memory.
double head_time(int64_t key_size, int64_t value_size, double tokens) {
  return 200 + key_size * value_size * (0.12 + 3 * tokens * kFmaTime / kLanes);
}

int64_t scratch_floats(const DeltaGroup& group) {
  Arena arena{};
  const Forward sized(group, arena);
  return arena.used;
}

void forward(const DeltaGroup& group, float* scratch) {
  Arena arena{scratch, 0};
  Forward pass(group, arena);
  can_step_in_place(group) ? pass.step_in_place() : pass.run();
}

}  // namespace

extern const DeltaRuleKernels delta_rule_kernels = {head_time, scratch_floats, forward};

}  // namespace cpuops::CPUOPS_ISA
