#include "kernels/delta_rule.h"

#include "kernels/delta_by_token.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A decode step goes through the state in bands of rows, which is nearly memory order, and through
// a band in tiles whose sums, or updates, stay in registers.
constexpr int64_t kBandRows = 16;
constexpr int kRecallVectors = kRegisters / 4, kWriteVectors = 8;

template <int Width>
CPUOPS_INLINE void recall_tile(const Chunk& chunk, Rows state, int64_t first, int64_t last,
                               int64_t column) {
  // A model's states come from memory, and the hardware's prefetcher stops at each page. So the
  // tiles of a band fetch the next one between them, in memory order.
  const float* upcoming = state[first] + kBandRows * (state.stride + column);
  float *const by_key = chunk.recalled[0] + column, *const by_query = chunk.recalled[1] + column;
  Vec key_sums[Width], query_sums[Width];
  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) {
    key_sums[v] = first ? load(by_key + v * kLanes) : Vec{};
    query_sums[v] = first ? load(by_query + v * kLanes) : Vec{};
  }
  for (int64_t r = first; r < last; ++r, upcoming += Width * kLanes) {
    const Vec key = splat(chunk.readers[0][r]), query = splat(chunk.readers[1][r]);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      if (v * kLanes % kLineFloats == 0) prefetch(upcoming, v * sizeof(Vec));
      const Vec held = in_register(load(state[r] + column + v * kLanes));
      key_sums[v] = fma(key, held, key_sums[v]);
      query_sums[v] = fma(query, held, query_sums[v]);
    }
  }
  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) {
    store(by_key + v * kLanes, key_sums[v]);
    store(by_query + v * kLanes, query_sums[v]);
  }
}

template <int Width>
CPUOPS_INLINE void write_tile(const Chunk& chunk, Rows from, Rows to, int64_t first, int64_t last,
                              int64_t column) {
  Vec update[Width];
  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) update[v] = load(chunk.update[0] + column + v * kLanes);
  for (int64_t r = last - 1; r >= first; --r) {
    const Vec key = splat(chunk.writers[0][r]), decay = splat(chunk.total_decay[r]);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const int64_t at = column + v * kLanes;
      store(to[r] + at, fma(key, update[v], decay * load(from[r] + at)));
    }
  }
}

// One token, on the state where it lies. The operations are those of `Chunk::solve` and
// `Chunk::advance` in the same order, so which path a head takes does not show in its bits.
// Returns false, with the state as it was, if the output is not finite. Inlined, its loops
// would spill registers.
__attribute__((noinline)) bool step(const Chunk& chunk, Rows from, Rows to) {
  const int64_t rows = chunk.group.key_size, columns = chunk.value_floats;
  for (int64_t first = 0; first < rows; first += kBandRows) {
    const int64_t last = lesser(first + kBandRows, rows);
    int64_t c = 0;
    for (; c + kRecallVectors * kLanes <= columns; c += kRecallVectors * kLanes)
      recall_tile<kRecallVectors>(chunk, from, first, last, c);
    for (; c < columns; c += kLanes) recall_tile<1>(chunk, from, first, last, c);
  }

  const Vec beta = splat(chunk.beta[0]), own_link = splat(chunk.query_links[0][0]);
  const Vec read = splat(chunk.read_factors[0]);
  for (int64_t c = 0; c < columns; c += kLanes) {
    const Vec update = beta * (load(chunk.residual[0] + c) - read * load(chunk.recalled[0] + c));
    store(chunk.update[0] + c, update);
    store(chunk.output[0] + c, fma(own_link, update, read * load(chunk.recalled[1] + c)));
  }
  if (!is_finite(chunk.output, 1, columns)) return false;
  if (!to.data) return true;
  // From the end, since a state is larger than L1 and its last rows are still there.
  for (int64_t last = rows; last > 0; last -= kBandRows) {
    const int64_t first = last - lesser(last, kBandRows);
    int64_t c = 0;
    for (; c + kWriteVectors * kLanes <= columns; c += kWriteVectors * kLanes)
      write_tile<kWriteVectors>(chunk, from, to, first, last, c);
    for (; c < columns; c += kLanes) write_tile<1>(chunk, from, to, first, last, c);
  }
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
