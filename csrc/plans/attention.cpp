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
  if (call.is_causal || call.window) return 96;
  if (call.mask) return 128;
  const int64_t all = call.batch * call.heads * call.tokens;
  return std::clamp<int64_t>(all / (kTilesForAThread * available_threads()), 48, 256);
}

// Leaves out the keys at either end that are hidden from all of the tile's queries. If the mask was
// only padding, nothing is left of it.
void trim(AttentionTile& tile) {
  const int64_t positions = tile.positions;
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
  tile.positions = std::max<int64_t>(end - begin, 0);
  tile.first_begin -= begin, tile.first_end -= begin;
  tile.keys = tile.keys.from(begin);
  tile.values = tile.values.from(begin);
  const bool is_padding = patterns == 1 && !std::memchr(latest + begin, 0, tile.positions);
  tile.mask.data = is_padding ? nullptr : tile.mask.data + begin;
}

// The tiles of a call. Each is a run of tokens of one key head's group, which reads its keys once.
class AttentionTiles {
 public:
  explicit AttentionTiles(const Attention& call)
      : call_(call),
        group_(call.heads / call.key_heads),
        tokens_(even_share(call.tokens, std::max<int64_t>(most_queries(call) / group_, 1), 1)),
        runs_(ceil_div(call.tokens, tokens_)) {}

  int64_t count() const { return call_.batch * call_.key_heads * runs_; }

  // Of one tile.
  int64_t most_keys() const {
    const int64_t sides = call_.is_causal ? 1 : 2;
    return call_.window ? std::min(call_.positions, tokens_ + sides * (call_.window - 1))
                        : call_.positions;
  }
  int64_t most_spans() const {
    const int64_t reach = std::min(call_.positions, most_keys() + kSpanKeys - 1);
    return std::max<int64_t>(ceil_div(reach, kSpanKeys), 1);
  }

  AttentionTile operator[](int64_t index) const {
    const int64_t token = index % runs_ * tokens_, key_head = index / runs_ % call_.key_heads;
    const int64_t row = index / runs_ / call_.key_heads;
    const int64_t start = call_.starts ? call_.starts[row] : 0;
    const auto heads_of = [&](const Strided& all) {
      return TokenHeads{all.matrix(1, 3, {row, key_head * group_, token}), all.strides[2]};
    };
    const int64_t positions = call_.positions - start, own = positions - call_.tokens + token;
    const int64_t reach = call_.window ? call_.window : call_.positions + call_.tokens;
    AttentionTile tile = {.tokens = std::min(tokens_, call_.tokens - token),
                          .heads = group_,
                          .key_size = call_.key_size,
                          .value_size = call_.value_size,
                          .positions = positions,
                          .first_begin = own + 1 - reach,
                          .first_end = own + (call_.is_causal ? 1 : reach),
                          .scale = call_.scale,
                          .softcap = call_.softcap,
                          .q = heads_of(call_.q),
                          .out = heads_of(call_.out),
                          .gate = heads_of(call_.gate),
                          .keys = call_.keys.matrix(2, 3, {row, key_head, start}),
                          .values = call_.values.matrix(2, 3, {row, key_head, start}),
                          .mask = {},
                          .sinks = call_.sinks.from(0, key_head * group_)};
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
  const int64_t group_, tokens_, runs_;
};

// A call's place in the job. An item is a tile, or one of its `pieces`, which is then a span.
struct Share {
  AttentionTiles tiles;
  int64_t pieces = 1, piece_floats = 0;
  int64_t first_item = 0, first_tile = 0, first_float = 0;
};

}  // namespace

void attend(const Isa& isa, std::span<const Attention> calls) {
  const AttentionKernels& kernels = isa.attention;
  std::vector<Share> shares;
  shares.reserve(calls.size());
  int64_t all_tiles = 0;
  for (const Attention& call : calls) {
    if (call.batch * call.heads * call.tokens * call.value_size == 0) continue;
    shares.push_back({.tiles = AttentionTiles(call), .first_tile = all_tiles});
    all_tiles += shares.back().tiles.count();
  }

  const bool has_few_tiles = all_tiles < kTilesForAThread * available_threads();
  Weighing weighing;
  int64_t scratch_floats = 0, most_piece_floats = 0, shared_floats = 0;
  for (Share& share : shares) {
    const AttentionTile largest = share.tiles[0];
    if (has_few_tiles) share.pieces = share.tiles.most_spans();
    share.piece_floats = largest.queries() * largest.summary_floats();
    share.first_item = weighing.items();
    share.first_float = shared_floats;
    const int64_t items = share.tiles.count() * share.pieces;
    const double key_time =
        kernels.key_time(largest.queries(), largest.key_size + largest.value_size);
    weighing.add(items, (200 + share.tiles.most_keys() * key_time) / share.pieces);
    if (share.pieces > 1) shared_floats += items * share.piece_floats;
    scratch_floats = std::max(scratch_floats, kernels.scratch_floats(largest));
    most_piece_floats = std::max(most_piece_floats, share.piece_floats);
  }

  const Buffer shared(shared_floats);
  std::vector<std::atomic<int64_t>> done(shared_floats ? all_tiles : 0);
  parallel(weighing, [&](Work& work) {
    const FlushSubnormals flush;
    float* const scratch = thread_scratch(scratch_floats + most_piece_floats);
    work.for_each([&](int64_t item) {
      const auto& [tiles, pieces, piece_floats, first_item, first_tile, first_float] =
          *--std::ranges::upper_bound(shares, item, {}, &Share::first_item);
      const int64_t index = (item - first_item) / pieces, piece = (item - first_item) % pieces;
      const AttentionTile tile = tiles[index];
      const int64_t span = tile.first_span() + piece;
      if (pieces == 1) {
        kernels.summarize(tile, span, tile.end_span(), scratch + scratch_floats, scratch);
        return kernels.finish(tile, scratch + scratch_floats, 1, scratch);
      }
      // Whoever ends a tile's last piece finishes it.
      float* const own = shared.data() + first_float + index * pieces * piece_floats;
      kernels.summarize(tile, span, span + 1, own + piece * tile.queries() * tile.summary_floats(),
                        scratch);
      if (++done[first_tile + index] == pieces) kernels.finish(tile, own, pieces, scratch);
    });
  });
}

}  // namespace cpuops
