#include <vector>

#include "checks.h"
#include "plans/attention.h"
#include "plans/team.h"

namespace cpuops::test {
namespace {

// Rows of `tensor` as [1, heads, rows / heads, columns].
Strided by_head(Matrix tensor, int64_t rows_of_a_head) {
  return {tensor.data,
          tensor.dtype,
          {0, rows_of_a_head * tensor.row_stride, tensor.row_stride, tensor.column_stride}};
}

void check_call(const Isa& isa, Format cache, int64_t heads, int64_t tokens, int64_t positions,
                int64_t key_size, int64_t value_size, bool is_causal = true, int64_t window = 0) {
  const int64_t start = random_below(2) * random_below(positions), rows = heads * tokens;
  const int64_t first_read = window ? std::max(start, positions - tokens - window + 1) : start;
  const float softcap = random_below(2) * 3;
  const bool has_sinks = random_below(2);
  std::vector<uint8_t> mask(rows * positions);
  for (int64_t i = 0; i < rows * positions; ++i)
    mask[i] = i % positions >= start && (is_causal || random_below(4));
  const bool gated = random_below(2), in_team = random_below(2);
  start_case("attention of %ld x %ld to %ld from %ld, sizes %ld and %ld, dtype %d", heads, tokens,
             positions, start, key_size, value_size, int(cache.dtype));
  const auto padded = [&](int64_t r, int64_t) {
    return r < first_read ? NAN : random_between(-2, 2);
  };
  const Tensor q(any(cache.dtype), rows, key_size, uniform(-2, 2));
  const Tensor k(cache, positions, key_size, padded), v(cache, positions, value_size, padded);
  const Tensor gate(any(cache.dtype), rows, value_size, uniform(-4, 4));
  const Tensor sinks(any(cache.dtype), 1, heads, uniform(-3, 3));
  const Tensor out(any(DType::kFloat32), rows, value_size);

  std::vector<double> expected(rows * value_size);
  for (int64_t r = 0; r < rows; ++r) {
    double total = 0, *const sums = &expected[r * value_size];
    for (int64_t j = start; j <= (is_causal ? positions - tokens + r % tokens : positions - 1);
         ++j) {
      if (!mask[r * positions + j] || (window && positions - tokens + r % tokens - j >= window))
        continue;
      double score = 0;
      for (int64_t d = 0; d < key_size; ++d) score += q(r, d) * k(j, d) / 4;
      if (softcap) score = softcap * std::tanh(score / softcap);
      total += std::exp(score);
      for (int64_t c = 0; c < value_size; ++c) sums[c] += std::exp(score) * v(j, c);
    }
    if (has_sinks) total += std::exp(sinks(0, r / tokens));
    for (int64_t c = 0; c < value_size && total > 0; ++c)
      sums[c] /= total * (gated ? 1 + std::exp(-gate(r, c)) : 1);
  }

  const Attention call = {1,
                          heads,
                          1,
                          tokens,
                          positions,
                          key_size,
                          value_size,
                          0.25f,
                          by_head(q, tokens),
                          by_head(gate.only_if(gated), tokens),
                          by_head(k, positions),
                          by_head(v, positions),
                          is_causal ? &start : nullptr,
                          is_causal,
                          is_causal ? nullptr : mask.data(),
                          {0, tokens * positions, positions},
                          window,
                          softcap,
                          sinks.only_if(has_sinks),
                          by_head(out, tokens)};
  const auto run = [&] { attend(isa, {&call, 1}); };
  in_team ? void(Team::run(run)) : run();
  expect_close("out", out, [&](int64_t r, int64_t c) { return expected[r * value_size + c]; },
               {.absolute = 1e-5});
}

}  // namespace

void check_attention(const Isa& isa) {
  for (DType dtype : kDTypes) {
    for (Layout layout : {Layout::kRows, Layout::kSpread}) {
      check_call(isa, {dtype, layout}, 3, 1, 1, 16, 16);
      check_call(isa, {dtype, layout}, 7, 1, 261, 32, 80);
      check_call(isa, {dtype, layout}, 2, 7, 70, 67, 5);
      check_call(isa, {dtype, layout}, 2, 7, 261, 16, 5, /*is_causal=*/false);
      check_call(isa, {dtype, layout}, 2, 1, 530, 16, 16, true, /*window=*/40);
      check_call(isa, {dtype, layout}, 2, 9, 290, 19, 5, true, /*window=*/271);
    }
  }
}

}  // namespace cpuops::test
