#include <deque>
#include <span>

#include "autodiff.h"
#include "checks.h"

namespace cpuops::test {
namespace {

constexpr float kScale = 0.3f;
constexpr Tolerance kTolerance{.absolute = 1e-7, .of_largest = 1e-5};

struct Shape {
  int64_t tokens, keys, values;
};

// Around the sizes of a vector, a register tile, a chunk and the backward pass's segment.
constexpr Shape kShapes[] = {{0, 7, 5},   {1, 3, 1},    {1, 33, 80}, {1, 16, 7},
                             {2, 8, 16},  {4, 14, 113}, {15, 7, 33}, {16, 16, 16},
                             {17, 35, 7}, {35, 19, 65}, {530, 3, 2}};

struct Case {
  const char* name;
  Shape shape;
  bool per_channel;
  bool normalize = true, initial_state = true, final_state = true;
  bool backward = true;
  Elements keys = uniform(-1, 1), values = uniform(-1, 1);
  Elements g = uniform(-0.3, 0), beta = uniform(0, 1), state = uniform(-1, 1);
};

Grid prepared(Grid x, const Case& c, double scale) {
  for (int64_t t = 0; t < c.shape.tokens; ++t) {
    Number squares = 1e-6;
    for (int64_t i = 0; i < c.shape.keys; ++i) squares = squares + x(t, i) * x(t, i);
    const Number factor = scale * (c.normalize ? inverse_sqrt(squares) : 1);
    for (int64_t i = 0; i < c.shape.keys; ++i) x(t, i) = x(t, i) * factor;
  }
  return x;
}

// The rule as it is defined, a token at a time.
struct Oracle {
  Grid q, k, v, g, beta, initial;
  Grid state = initial, out = v;

  void run(const Case& c) {
    const auto [tokens, keys, values] = c.shape;
    Grid query = prepared(q, c, kScale), key = prepared(k, c, 1);
    for (int64_t t = 0; t < tokens; ++t) {
      std::vector<Number> decay;
      for (int64_t i = 0; i < keys; ++i) decay.push_back(exp(g(t, c.per_channel ? i : 0)));
      for (int64_t j = 0; j < values; ++j) {
        Number recalled, read;
        for (int64_t i = 0; i < keys; ++i) {
          state(i, j) = decay[i].value == 0 ? Number() : state(i, j) * decay[i];
          recalled = recalled + state(i, j) * key(t, i);
        }
        const Number update = beta(t, 0) * (v(t, j) - recalled);
        for (int64_t i = 0; i < keys; ++i) {
          state(i, j) = state(i, j) + key(t, i) * update;
          read = read + state(i, j) * query(t, i);
        }
        out(t, j) = read;
      }
    }
  }
};

// The heads of a group share the oracle: those with a sign of -1 negate all that is linear in the
// values. The longest case has more heads than go together.
int64_t heads_of(const Case& c) { return c.shape.tokens > 500 ? kMostHeadsTogether + 1 : 2; }
double sign_of(int64_t head) { return head % 3 == 1 ? -1 : 1; }

template <class Values>
Elements with_sign(int64_t head, const Values& values) {
  return [=, &values](int64_t r, int64_t c) { return sign_of(head) * values(r, c); };
}

// An input, and its negative for the heads that take that.
struct Signed {
  Signed(Format format, int64_t rows, int64_t columns, const Elements& elements)
      : plus(format, rows, columns, elements), minus(format, rows, columns, with_sign(1, plus)) {}

  const Tensor& of(int64_t head) const { return sign_of(head) > 0 ? plus : minus; }

  const Tensor plus, minus;
};

void check_forward(const Isa& isa, const Case& c, DeltaGroup group, Oracle& oracle, Layout of_state,
                   bool in_place) {
  const Format of_out = any(group.heads[0].v.dtype);
  std::deque<Tensor> outs, states;
  std::vector<DeltaHead> heads(group.heads, group.heads + group.head_count);
  for (size_t j = 0; j < heads.size(); ++j) {
    DeltaHead& head = heads[j];
    head.out = outs.emplace_back(of_out, group.tokens, group.value_size);
    Tensor& state =
        states.emplace_back(Format{DType::kFloat32, of_state}, group.key_size, group.value_size);
    head.final_state = state.only_if(c.final_state);
    if (!in_place) continue;
    state.fill(with_sign(j, oracle.initial.values()));
    head.initial_state = state;
  }
  group.heads = heads.data();
  isa.delta_rule.forward(group, Scratch(isa.delta_rule.scratch_floats(group)));
  for (size_t j = 0; j < heads.size(); ++j) {
    expect_close("out", outs[j], with_sign(j, oracle.out.values()), kTolerance);
    if (c.final_state)
      expect_close("final_state", states[j], with_sign(j, oracle.state.values()), kTolerance);
  }
}

void check_backward(const Isa& isa, const Case& c, const DeltaGroup& group, Oracle& oracle) {
  const auto [tokens, keys, values] = c.shape;
  const std::span<const DeltaHead> heads(group.heads, group.head_count);
  const DType dtype = heads[0].v.dtype;
  const Signed grad_out(any(dtype), tokens, values, uniform(-1, 1));
  const Signed grad_final(any(DType::kFloat32), keys, values,
                          c.final_state ? uniform(-1, 1) : zeros);
  oracle.out.add_gradients(grad_out.plus);
  oracle.state.add_gradients(grad_final.plus);
  tape.backpropagate();

  const Tensor q(any(dtype), tokens, keys), k(any(dtype), tokens, keys);
  const Format of_v = any(dtype), of_state = any(DType::kFloat32), of_g = any(heads[0].g.dtype),
               of_beta = any(dtype);
  std::deque<Tensor> v, g, beta, initial;
  std::vector<DeltaHead> grads;
  for (size_t j = 0; j < heads.size(); ++j) {
    grads.push_back({v.emplace_back(of_v, tokens, values), grad_out.of(j),
                     g.emplace_back(of_g, tokens, c.per_channel ? keys : 1),
                     beta.emplace_back(of_beta, tokens, 1),
                     initial.emplace_back(of_state, keys, values).only_if(c.initial_state),
                     grad_final.of(j).only_if(c.final_state)});
  }
  const DeltaRuleBackwardKernels& kernels = isa.delta_rule_backward;
  kernels.backward(group, {q, k, grads.data()}, Scratch(kernels.scratch_floats(group)));

  expect_close("grad_q", q, oracle.q.gradients(heads.size()), kTolerance);
  expect_close("grad_k", k, oracle.k.gradients(heads.size()), kTolerance);
  for (size_t j = 0; j < heads.size(); ++j) {
    expect_close("grad_v", v[j], oracle.v.gradients(sign_of(j)), kTolerance);
    expect_close("grad_g", g[j], oracle.g.gradients(), kTolerance);
    expect_close("grad_beta", beta[j], oracle.beta.gradients(), kTolerance);
    if (c.initial_state)
      expect_close("grad_initial", initial[j], oracle.initial.gradients(sign_of(j)), kTolerance);
  }
}

void check_head(const Isa& isa, DType dtype, const Case& c) {
  const auto [tokens, keys, values] = c.shape;
  start_case("delta rule (%s), %ld tokens of %ld x %ld, dtype %d, per_channel %d", c.name, tokens,
             keys, values, int(dtype), c.per_channel);
  const Tensor q(any(dtype), tokens, keys, c.keys), k(any(dtype), tokens, keys, c.keys);
  const Signed v(any(dtype), tokens, values, c.values);
  const Tensor beta(any(dtype), tokens, 1, c.beta);
  const Tensor g(any(random_below(2) ? dtype : DType::kFloat32), tokens, c.per_channel ? keys : 1,
                 c.g);
  const Signed initial({}, keys, values, c.initial_state ? c.state : zeros);

  tape.clear();
  Oracle oracle{Grid(q), Grid(k), Grid(v.plus), Grid(g), Grid(beta), Grid(initial.plus)};
  oracle.run(c);

  std::vector<DeltaHead> heads;
  for (int64_t j = 0; j < heads_of(c); ++j)
    heads.push_back({v.of(j), {}, g, beta, initial.of(j).only_if(c.initial_state), {}});
  const DeltaGroup group{tokens, keys, values,       kScale,      c.normalize, c.per_channel,
                         q,      k,    heads.data(), heads_of(c), nullptr};
  check_forward(isa, c, group, oracle, Layout::kRows, false);
  check_forward(isa, c, group, oracle, Layout::kPaddedRows, true);
  check_forward(isa, c, group, oracle, any(dtype).layout, true);
  if (c.backward) check_backward(isa, c, group, oracle);
}

Elements once(int64_t token, double value, Elements elsewhere) {
  return [=](int64_t t, int64_t i) { return t == token && i == 0 ? value : elsewhere(t, i); };
}

void check_hard_cases(const Isa& isa, DType dtype, bool per_channel) {
  const auto check = [&](const char* name, Shape shape, auto change) {
    Case c{name, shape, per_channel};
    change(c);
    check_head(isa, dtype, c);
  };
  // With the norm, one key channel has no gradient but rounding error.
  check("one channel", {3, 1, 1}, [](Case& c) { c.normalize = false; });
  for (Shape shape : {Shape{1, 6, 32}, Shape{18, 9, 5}}) {
    check("no initial state", shape, [](Case& c) { c.initial_state = false; });
    check("no final state", shape, [](Case& c) { c.final_state = false; });
    check("no norm", shape, [](Case& c) { c.normalize = false, c.keys = uniform(-0.4, 0.4); });
    check("tiny keys", shape, [](Case& c) { c.keys = uniform(-1e-4, 1e-4); });
    check("zero keys", shape, [](Case& c) { c.keys = zeros; });
    check("no decay", shape, [](Case& c) { c.g = zeros; });
    check("steep decay", shape, [](Case& c) { c.g = uniform(-28, -27); });
    check("a reset", shape, [&](Case& c) { c.g = once(shape.tokens / 2, -INFINITY, c.g); });
    for (double value : {3e38, double(NAN)}) {
      check("a reset of any state", shape, [&](Case& c) {
        c.state = [=](int64_t, int64_t) { return value; };
        c.g = [g = c.g](int64_t t, int64_t i) { return t ? g(t, i) : -INFINITY; };
      });
    }
    check("a NaN value", shape, [&](Case& c) {
      c.values = once(shape.tokens / 2, NAN, c.values);
      c.backward = false;
    });
    check("alike keys", shape, [](Case& c) {
      c.keys = uniform(0.9, 1), c.g = uniform(-1e-3, 0), c.beta = uniform(1.8, 2);
    });
  }
}

}  // namespace

void check_delta_rule(const Isa& isa) {
  for (DType dtype : kDTypes) {
    for (bool per_channel : {false, true}) {
      for (Shape shape : kShapes) check_head(isa, dtype, {"random", shape, per_channel});
      check_hard_cases(isa, dtype, per_channel);
    }
  }
}

}  // namespace cpuops::test
