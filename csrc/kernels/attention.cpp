#include "kernels/attention.h"

#include "kernels/attention_products.h"
#include "kernels/curves.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr float kNoScore = -__builtin_inff();

struct Summary {
  float* values;
  int64_t floats;

  float& largest() const { return values[floats]; }
  float& total() const { return values[floats + 1]; }
};

CPUOPS_INLINE Summary summary_of(const AttentionTile& tile, float* summaries, int64_t query) {
  return {summaries + query * tile.summary_floats(), tile.summary_floats() - kLineFloats};
}

void fold(const AttentionTile& tile, float* summaries, float* later) {
  for (int64_t query = 0; query < tile.queries(); ++query) {
    const Summary to = summary_of(tile, summaries, query), from = summary_of(tile, later, query);
    if (from.total() == 0) continue;
    if (to.total() == 0) {
      std::memcpy(to.values, from.values, tile.summary_floats() * sizeof(float));
      continue;
    }
    const float largest = to.largest() > from.largest() ? to.largest() : from.largest();
    const Vec kept = exp2_of_negative(splat(to.largest() - largest)),
              added = exp2_of_negative(splat(from.largest() - largest));
    for (int64_t i = 0; i < tile.value_size; i += kLanes)
      store(to.values + i, fma(load(from.values + i), added, load(to.values + i) * kept));
    to.largest() = largest;
    to.total() = to.total() * kept[0] + from.total() * added[0];
  }
}

void hide(float* scores, const uint8_t* mask, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(scores + i, load_bytes(mask + i) == 0 ? splat(kNoScore) : load(scores + i));
  for (; i < count; ++i) scores[i] = mask[i] ? scores[i] : kNoScore;
}

void cap(float* scores, int64_t count, SoftCap curve) {
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, curve.value(load(scores + i)));
}

// The largest of the first `seen` scores. The others, up to `count`, become no score.
CPUOPS_INLINE float largest_of(float* scores, int64_t seen, int64_t count) {
  VecI lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  Vec tops = splat(kNoScore), others = tops;
  int64_t i = 0;
  for (; i + 2 * kLanes <= seen; i += 2 * kLanes) {
    tops = at_least(tops, load(scores + i));
    others = at_least(others, load(scores + i + kLanes));
  }
  for (; i < count; i += kLanes) {
    const Vec kept = lanes < int32_t(seen - i) ? load(scores + i) : splat(kNoScore);
    store(scores + i, kept);
    tops = at_least(tops, kept);
  }
  tops = at_least(tops, others);
  CPUOPS_UNROLL
  for (int round = 0; round < kLaneBits; ++round) {
    zip(tops, tops, tops, others);
    tops = at_least(tops, others);
  }
  return tops[0];
}

// Turns scores into weights, and returns their sum.
CPUOPS_INLINE float weigh(float* scores, int64_t count, float largest) {
  const Vec shift = splat(largest == kNoScore ? 0 : largest);
  Vec totals = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weights = exp2_of_negative(load(scores + i) - shift);
    store(scores + i, weights);
    totals += weights;
  }
  return reduce_add(totals);
}

struct Pass {
  Pass(const AttentionTile& tile, Arena& arena)
      : tile(tile),
        queries(take_rows(arena, tile.key_size)),
        scores(take_rows(arena, kSpanKeys)),
        square{arena.take(kSquare * kSquare), kSquare},
        latest(arena.take(tile.queries() * tile.summary_floats())) {}

  // The extra line keeps a column of rows from landing in a few cache sets.
  Rows take_rows(Arena& arena, int64_t columns) const {
    const int64_t stride = round_up(columns, kLineFloats) + kLineFloats;
    return {arena.take(tile.queries() * stride), stride};
  }

  void read_queries() const {
    const float scale = tile.scale * kLog2E;  // so that weights are powers of two
    for (int64_t h = 0; h < tile.heads; ++h)
      load_tile(tile.q.across(h), tile.tokens, tile.key_size, queries[h],
                tile.heads * queries.stride);
    for (int64_t query = 0; query < tile.queries(); ++query) {
      for (int64_t i = 0; i < tile.key_size; i += kLanes)
        store(queries[query] + i, load(queries[query] + i) * scale);
    }
  }

  void summarize(int64_t span, float* summaries) const {
    const int64_t first = span == tile.first_span() ? tile.begin(0) : span * kSpanKeys;
    const int64_t count = lesser((span + 1) * kSpanKeys, tile.end(tile.tokens - 1)) - first;
    const Matrix keys = tile.keys.from(first), values = tile.values.from(first);
    // A key keeps its lane wherever a window begins, since the weights are summed lane by lane.
    const int64_t lead = first % kLanes, origin = first - lead, columns = lead + count;
    const Rows of_keys = {scores.data + lead, scores.stride};
    score({keys, values, count, tile.key_size}, tile.queries(), queries, of_keys, square);
    for (int64_t t = 0, query = 0; t < tile.tokens; ++t) {
      const int64_t passed = lesser(tile.begin(t) - origin, columns),
                    seen = lesser(tile.end(t) - origin, columns);
      for (int64_t h = 0; h < tile.heads; ++h, ++query) {
        if (tile.softcap > 0) cap(of_keys[query], count, SoftCap(tile.softcap * kLog2E));
        if (tile.mask.data) hide(of_keys[query], tile.mask.of(t, h) + first, count);
        for (int64_t i = 0; i < passed; ++i) scores[query][i] = kNoScore;
        summary_of(tile, summaries, query).largest() = largest_of(scores[query], seen, columns);
      }
    }
    // In a loop of its own, so that no row's exponentials wait for its largest score.
    for (int64_t query = 0; query < tile.queries(); ++query) {
      const Summary summary = summary_of(tile, summaries, query);
      summary.total() = weigh(scores[query], columns, summary.largest());
      if (tile.queries() <= kFewQueries) continue;
      for (int64_t row = query; row < count; row += tile.queries())
        prefetch_row(values, row, tile.value_size);
    }
    mix({values, keys.from(count), count, tile.value_size}, tile.queries(), of_keys,
        {summaries, tile.summary_floats()}, square);
  }

  const AttentionTile& tile;
  const Rows queries, scores, square;
  float* const latest;
};

// Reading a key and its value takes about as long as eight queries' arithmetic.
double key_time(int64_t queries, int64_t sizes) {
  return (queries + 8) * (sizes + 16) * kFmaTime / kLanes;
}

int64_t scratch_floats(const AttentionTile& tile) {
  Arena arena{};
  const Pass sized(tile, arena);
  return arena.used;
}

void summarize(const AttentionTile& tile, int64_t first, int64_t last, float* summaries,
               float* scratch) {
  if (first >= lesser(last, tile.end_span())) {
    std::memset(summaries, 0, tile.queries() * tile.summary_floats() * sizeof(float));
    return;
  }
  Arena arena{scratch, 0};
  const Pass pass(tile, arena);
  pass.read_queries();
  pass.summarize(first, summaries);
  for (int64_t span = first + 1; span < lesser(last, tile.end_span()); ++span) {
    pass.summarize(span, pass.latest);
    fold(tile, summaries, pass.latest);
  }
}

// Of a sink, beside the weights of a query's keys.
CPUOPS_INLINE float sink_weight(Matrix sink, const Summary& summary, float* scratch) {
  load_tile(sink, 1, 1, scratch, 0);
  return exp(splat(scratch[0] - summary.largest() / kLog2E))[0];
}

void finish(const AttentionTile& tile, float* summaries, int64_t count, float* scratch) {
  for (int64_t set = 1; set < count; ++set)
    fold(tile, summaries, summaries + set * tile.queries() * tile.summary_floats());
  for (int64_t query = 0; query < tile.queries(); ++query) {
    const Summary summary = summary_of(tile, summaries, query);
    if (tile.sinks.data && summary.total() != 0)
      summary.total() += sink_weight(tile.sinks.from(0, query % tile.heads), summary, scratch);
    const bool is_gated = tile.gate.first.data;
    if (is_gated)
      load_tile(tile.gate.across(query % tile.heads).from(query / tile.heads), 1, tile.value_size,
                scratch, 0);
    const Vec total = splat(summary.total());
    for (int64_t i = 0; i < tile.value_size; i += kLanes) {
      const Vec divisor = is_gated ? total * inverse_sigmoid(load(scratch + i)) : total;
      store(summary.values + i, total[0] == 0 ? Vec{} : load(summary.values + i) / divisor);
    }
  }
  const int64_t floats = tile.summary_floats();
  for (int64_t h = 0; h < tile.heads; ++h)
    store_tile(summaries + h * floats, tile.heads * floats, tile.tokens, tile.value_size,
               tile.out.across(h));
}

}  // namespace

extern const AttentionKernels attention_kernels = {key_time, scratch_floats, summarize, finish};

}  // namespace cpuops::CPUOPS_ISA
