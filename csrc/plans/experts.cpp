#include "plans/experts.h"

#include <numeric>

#include "plans/mlp.h"
#include "plans/scheduler.h"

namespace cpuops::linear {
namespace {

// A pair is a token and one of its experts. A slab of so many bounds the results that wait for
// their sum, and still gives each of 256 experts 32 rows.
constexpr int64_t kSlabPairs = 8192;

// A slab's pairs, sorted by expert.
struct Groups {
  Groups(const Routing& routing, std::span<const GatedLayers* const> layers)
      : pairs(routing.tokens * routing.top_k), token_of(pairs), row_of(pairs) {
    std::vector<int64_t> next(layers.size() + 1);
    for (int64_t pair = 0; pair < pairs; ++pair) ++next[routing.experts[pair] + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (size_t expert = 0; expert < layers.size(); ++expert) {
      const Range rows = {next[expert], next[expert + 1]};
      if (rows.size() > 0) branches.push_back({layers[expert], rows});
    }
    for (int64_t pair = 0; pair < pairs; ++pair) {
      row_of[pair] = next[routing.experts[pair]]++;
      token_of[row_of[pair]] = pair / routing.top_k;
    }
  }

  const int64_t pairs;
  std::vector<int64_t> token_of;  // each sorted row
  std::vector<int64_t> row_of;    // each pair
  std::vector<Branch> branches;
};

// Calls body(first token, the slab's routing).
template <class Body>
void for_each_routed_slab(const Routing& all, Body body) {
  if (all.tokens == 0) return;
  const int64_t most = std::max<int64_t>(kSlabPairs / std::max<int64_t>(all.top_k, 1), 1);
  const int64_t slab = even_share(all.tokens, most, 1);
  for (int64_t first = 0; first < all.tokens; first += slab) {
    body(first, Routing{std::min(slab, all.tokens - first), all.top_k,
                        all.experts + first * all.top_k, all.weights + first * all.top_k});
  }
}

// out[t] = Σ weight·(its pair's row of `sorted`), from the first pair to the last.
void sum_pairs(const Isa& isa, const Routing& routing, const Groups& groups, const float* sorted,
               int64_t width, Matrix out) {
  constexpr int64_t kPiece = 1024;
  const int64_t pieces = ceil_div(width, kPiece);
  const double piece_time = 0.15 * std::min(width, kPiece) * (routing.top_k + 1);
  parallel(routing.tokens * pieces, piece_time, [&](Work& work) {
    work.for_each([&](int64_t item) {
      const int64_t token = item / pieces, first = item % pieces * kPiece;
      const int64_t count = std::min(kPiece, width - first);
      float sums[kPiece] = {};
      for (int64_t pair = token * routing.top_k; pair < (token + 1) * routing.top_k; ++pair) {
        const float weight = routing.weights[pair];
        const float* const row = sorted + groups.row_of[pair] * width + first;
        for (int64_t i = 0; i < count; ++i) sums[i] += weight * row[i];
      }
      isa.tile.store(sums, 0, 1, count, out.from(token, first));
    });
  });
}

// Each sorted row's token of `from`, as floats. Rows are padded to whole lines.
Buffer sorted_copy(const Isa& isa, const Groups& groups, Matrix from, int64_t width) {
  const int64_t stride = round_up(width, kLineFloats);
  Buffer copy(groups.pairs * stride);
  parallel(groups.pairs, 10 + 0.2 * width, [&](Work& work) {
    work.for_each([&](int64_t r) {
      isa.tile.load(from.from(groups.token_of[r]), 1, width, copy.data() + r * stride, 0);
    });
  });
  return copy;
}

}  // namespace

void Experts::forward(Matrix x, const Routing& all, Matrix out) const {
  for_each_routed_slab(all, [&](int64_t first, const Routing& routing) {
    const Groups groups(routing, layers);
    const Buffer results(groups.pairs * outputs);
    if (groups.pairs > 0) {
      run_gated(Operand(isa, x.from(first), routing.tokens, groups.branches[0].layers->gate,
                        precision, {}),
                groups.token_of.data(), groups.branches, activation, {},
                float_matrix(results.data(), outputs));
    }
    sum_pairs(isa, routing, groups, results.data(), outputs, out.from(first));
  });
}

// Each expert goes back as an MLP on its own rows, unweighted. The weights enter with the sum.
void Experts::backward(Matrix x, const Routing& all, Matrix grad_out, Matrix grad_x,
                       float* grad_weights) const {
  for_each_routed_slab(all, [&](int64_t first, const Routing& routing) {
    const Groups groups(routing, layers);
    const int64_t stride = round_up(outputs, kLineFloats);
    const Buffer xs = sorted_copy(isa, groups, x.from(first), inputs);
    const Buffer grads = sorted_copy(isa, groups, grad_out.from(first), outputs);
    const Buffer results(groups.pairs * stride), grad_xs(groups.pairs * inputs);
    for (const auto& [expert, rows] : groups.branches) {
      const auto own = [first = rows.begin](const Buffer& buffer, int64_t width) {
        return float_matrix(buffer.data(), width).from(first);
      };
      const Mlp mlp = {*expert, isa, activation, precision, {}, {}};
      mlp.forward(own(xs, inputs), rows.size(), own(results, stride));
      mlp.backward(own(xs, inputs), rows.size(), own(grads, stride),
                   {own(grad_xs, inputs), {}, {}, {}});
    }
    sum_pairs(isa, routing, groups, grad_xs.data(), inputs, grad_x.from(first));
    parallel(groups.pairs, 1.0 + outputs, [&](Work& work) {
      work.for_each([&](int64_t pair) {
        const int64_t start = groups.row_of[pair] * stride;
        const float* const grad = grads.data() + start;
        grad_weights[first * all.top_k + pair] =
            std::inner_product(grad, grad + outputs, results.data() + start, 0.0);
      });
    });
  });
}

}  // namespace cpuops::linear
