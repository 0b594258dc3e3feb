#include "plans/attention.h"

#include <cstring>

#include "plans/flush_subnormals.h"
#include "plans/scheduler.h"
#include "plans/tiling.h"

namespace cpuops {
namespace {

constexpr int64_t kTilesForAThread = 8;

// The queries of a tile share the transposing of its keys, and also the keys that it may skip.
// `trim` shows in the bits, so a masked call's tiles must not depend on the threads or the batch.
int64_t most_queries(const Attention& call) {
  if (call.is_causal) return 96;
  if (call.mask) return 128;
  const int64_t all = call.batch * call.heads * call.tokens;
  return std::clamp<int64_t>(all / (kTilesForAThread * available_threads()), 48, 256);
}

// Leaves out the keys at either end that are hidden from all of the tile's queries. If the mask was
// only padding, nothing is left of it.
void trim(AttentionTile& tile) {
  const int64_t positions = tile.first_sees;
  int64_t begin = positions, end = 0, patterns = 0;
  const uint8_t* latest = nullptr;
  for (int64_t h = 0; h < tile.heads; ++h) {
    for (int64_t t = 0; t < tile.tokens; ++t) {
      const uint8_t* const row = tile.mask.of(t, h);
      if (latest && (row == latest || std::memcmp(row, latest, positions) == 0)) continue;
      int64_t first = 0, last = positions;
      while (first < begin && !row[first]) ++first;
      while (last > end && !row[last - 1]) --last;
      begin = first, end = last, latest = row, ++patterns;
    }
  }
  tile.first_sees = std::max<int64_t>(end - begin, 0);
  tile.keys = tile.keys.from(begin);
  tile.values = tile.values.from(begin);
  const bool is_padding = patterns == 1 && !std::memchr(latest + begin, 0, tile.first_sees);
  tile.mask.data = is_padding ? nullptr : tile.mask.data + begin;
}

// The tiles of a call. Each is a run of tokens of one key head's group, which reads its keys once.
class AttentionTiles {
 public:
  AttentionTiles(const Attention& call, Strided out)
      : call_(call),
        out_(out),
        group_(call.heads / call.key_heads),
        tokens_(even_share(call.tokens, std::max<int64_t>(most_queries(call) / group_, 1), 1)),
        runs_(ceil_div(call.tokens, tokens_)) {}

  int64_t count() const { return call_.batch * call_.key_heads * runs_; }

  AttentionTile operator[](int64_t index) const {
    const int64_t token = index % runs_ * tokens_, key_head = index / runs_ % call_.key_heads;
    const int64_t row = index / runs_ / call_.key_heads;
    const int64_t start = call_.starts ? call_.starts[row] : 0;
    const auto heads_of = [&](const Strided& all) {
      return TokenHeads{all.matrix(1, 3, {row, key_head * group_, token}), all.strides[2]};
    };
    AttentionTile tile = {
        std::min(tokens_, call_.tokens - token),
        group_,
        call_.key_size,
        call_.value_size,
        call_.positions - start - (call_.is_causal ? call_.tokens - token - 1 : 0),
        call_.is_causal,
        call_.scale,
        heads_of(call_.q),
        heads_of(out_),
        heads_of(call_.gate),
        call_.keys.matrix(2, 3, {row, key_head, start}),
        call_.values.matrix(2, 3, {row, key_head, start}),
        {}};
    if (call_.mask) {
      const auto [row_stride, head_stride, token_stride] = call_.mask_strides;
      tile.mask = {call_.mask + row * row_stride + key_head * group_ * head_stride +
                       token * token_stride + start,
                   token_stride, head_stride};
      trim(tile);
    }
    return tile;
  }

 private:
  const Attention& call_;
  const Strided out_;
  const int64_t group_, tokens_, runs_;
};

}  // namespace

void Attention::run(const Isa& isa, Strided out) const {
  if (batch * heads * tokens * value_size == 0) return;
  const AttentionKernels& kernels = isa.attention;
  const AttentionTiles tiles(*this, out);
  const AttentionTile largest = tiles[0];
  const int64_t spans = ceil_div(positions, kSpanKeys),
                scratch_floats = kernels.scratch_floats(largest),
                tile_floats = largest.queries() * largest.summary_floats();
  const double time = 200 + positions * kernels.key_time(largest.queries(), key_size + value_size);

  if (spans <= 1 || tiles.count() >= kTilesForAThread * available_threads()) {
    parallel(tiles.count(), time, [&](Work& work) {
      const FlushSubnormals flush;
      float* const scratch = thread_scratch(scratch_floats + tile_floats);
      work.for_each([&](int64_t index) {
        const AttentionTile tile = tiles[index];
        kernels.summarize(tile, 0, spans, scratch + scratch_floats, scratch);
        kernels.finish(tile, scratch + scratch_floats, 1, scratch);
      });
    });
    return;
  }

  // Too few tiles for the threads, so each span is an item. Whoever ends a tile's last finishes it.
  const Buffer summaries(tiles.count() * spans * tile_floats);
  std::vector<std::atomic<int64_t>> done(tiles.count());
  parallel(tiles.count() * spans, time / spans, [&](Work& work) {
    const FlushSubnormals flush;
    float* const scratch = thread_scratch(scratch_floats);
    work.for_each([&](int64_t item) {
      const int64_t index = item / spans, span = item % spans;
      const AttentionTile tile = tiles[index];
      float* const own = summaries.data() + index * spans * tile_floats;
      kernels.summarize(tile, span, span + 1, own + span * tile.queries() * tile.summary_floats(),
                        scratch);
      if (++done[index] == spans) kernels.finish(tile, own, spans, scratch);
    });
  });
}

}  // namespace cpuops
