// What a program runs on: rectangles of tokens, each with caches of its own.
#pragma once

#include <vector>

#include "plans/partition.h"
#include "plans/strided.h"

namespace cpuops::program {

// The keys, or the values, of one layer.
struct Room {
  Strided data;  // [batch, heads, room, size]
  int64_t heads, size;
  int64_t first;  // the position at index 0

  // [heads, size]
  Matrix at(int64_t sequence, int64_t position) const {
    return data.matrix(1, 3, {sequence, 0, position - first});
  }
};

struct KeyValues {
  Room keys, values;
};

struct States {
  Strided conv;  // [batch, channels, taps]
  Strided rule;  // [batch, heads, key_size, value_size]
  // For a rollback, or else absent: the convolution's new inputs, [batch, tokens, channels], and
  // the rule's states before the last tokens, [recorded_tokens, batch * heads, key_size,
  // value_size].
  Strided conv_inputs = {}, earlier_rules = {};
  int64_t recorded_tokens = 0;
};

struct Part {
  int64_t batch, tokens;
  int64_t past;                 // positions before these tokens, padding included
  int64_t kept;                 // last tokens of each sequence whose result is wanted
  std::vector<int64_t> starts;  // each sequence's first position that is not padding
  std::vector<KeyValues> key_values = {};
  std::vector<States> states = {};
  // Only without caches: [batch, tokens], zero for a token that is hidden, or null if none is.
  const uint8_t* mask = nullptr;
  bool skips_hidden = false;  // which makes them padding

  int64_t end() const { return past + tokens; }
};

// The last tokens of one sequence of a part.
struct Sequence {
  const Part* part;
  int64_t index;
  Range rows;  // of the buffers, which hold no padding

  int64_t start() const { return part->starts[index]; }
  int64_t padding() const { return std::clamp<int64_t>(start() - part->past, 0, part->tokens); }
  int64_t position_of(int64_t row) const { return part->end() - (rows.end - row); }
  const uint8_t* mask() const { return part->mask ? part->mask + index * part->tokens : nullptr; }
  bool has_row(int64_t token) const {
    return part->skips_hidden ? mask()[token] : token >= padding();
  }
};

}  // namespace cpuops::program
