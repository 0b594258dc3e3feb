#include "kernels/delta_by_token.h"

#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {

ByToken::ByToken(const Chunk& chunk, Arena& arena)
    : chunk_(chunk),
      keys_(chunk.keys),
      group_(chunk.group),
      state_(take_rows(arena, group_.key_size, group_.value_size)),
      residual_(arena.take(group_.value_size)),
      update_(arena.take(group_.value_size)),
      output_(arena.take(group_.value_size)),
      grad_v_(arena.take(group_.value_size)),
      grad_g_(arena.take(group_.key_size)) {}

void ByToken::mend(const DeltaHead& head, Rows state, Rows next, bool with_output) const {
  const int64_t floats = chunk_.value_floats;
  const Rows solved = with_output ? chunk_.output : chunk_.residual;
  float* const faults = grad_v_;
  for (int64_t c = 0; c < floats; c += kLanes)
    store(faults + c, faults_of(solved, keys_.tokens, c));

  start(state);
  for (int64_t t = 0; t < keys_.tokens; ++t) {
    decay(t, state_);
    find_update(head, t);
    write(keys_.k[t], update_, state_);
    if (!with_output) continue;
    read(keys_.q[t], state_, output_);
    for (int64_t c = 0; c < floats; c += kLanes) {
      const Vec fast = load(solved[t] + c);
      store(solved[t] + c, fast * 0 == 0 ? fast : load(output_ + c));
    }
  }

  if (!next.data) return;
  chunk_.advance(state, next);
  for (int64_t i = 0; i < group_.key_size; ++i) {
    for (int64_t c = 0; c < floats; c += kLanes)
      store(next[i] + c, load(faults + c) == 0 ? load(next[i] + c) : load(state_[i] + c));
  }
}

void ByToken::reverse(const DeltaHead& head, const DeltaHead& grads, Rows state, Rows grad_state,
                      Rows sums) const {
  const int64_t floats = chunk_.value_floats, values = group_.value_size;
  float* const grad_out = output_;
  for (int64_t t = keys_.tokens - 1; t >= 0; --t) {
    start(state);  // anew for each token, which needs no room for a chunk of states
    for (int64_t s = 0; s <= t; ++s) {
      decay(s, state_);
      find_update(head, s);
      if (s < t) write(keys_.k[s], update_, state_);
    }

    const int64_t token = keys_.first + t;
    const float* const k = keys_.k[t];
    load_tile(grads.out.from(token), 1, values, grad_out, 0);
    write(keys_.q[t], grad_out, grad_state);
    read(k, grad_state, grad_v_);
    const float grad_beta[kLanes] = {dot(grad_v_, residual_, floats)};
    store_tile(grad_beta, 0, 1, 1, grads.beta.from(token));
    scale_row(grad_v_, grad_v_, floats, chunk_.beta[t]);
    store_tile(grad_v_, 0, 1, values, grads.v.from(token));

    const float own_read = dot(update_, grad_out, floats);
    for (int64_t i = 0; i < group_.key_size; ++i) {
      float* const grad = grad_state[i];
      sums[keys_.tokens + t][i] += dot(state_[i], grad_out, floats) + k[i] * own_read;
      sums[t][i] += dot(grad, update_, floats) - dot(state_[i], grad_v_, floats);
      for (int64_t c = 0; c < floats; c += kLanes)
        store(grad + c, fma(splat(-k[i]), load(grad_v_ + c), load(grad + c)));
      grad_g_[i] = dot(state_[i], grad, floats);
    }
    for (int64_t i = 1; !group_.per_channel && i < group_.key_size; ++i) grad_g_[0] += grad_g_[i];
    store_tile(grad_g_, 0, 1, group_.per_channel ? group_.key_size : 1, grads.g.from(token));
    decay(t, grad_state);
  }
}

void ByToken::start(Rows state) const {
  for (int64_t i = 0; i < group_.key_size; ++i)
    std::memcpy(state_[i], state[i], chunk_.value_floats * sizeof(float));
}

void ByToken::decay(int64_t t, Rows state) const {
  for (int64_t i = 0; i < group_.key_size; ++i) {
    const float factor = group_.per_channel ? chunk_.decay[t][i] : chunk_.decay.data[t];
    for (int64_t c = 0; c < chunk_.value_floats; c += kLanes)
      store(state[i] + c, factor == 0 ? Vec{} : load(state[i] + c) * factor);
  }
}

void ByToken::find_update(const DeltaHead& head, int64_t t) const {
  load_tile(head.v.from(keys_.first + t), 1, group_.value_size, residual_, 0);
  read(keys_.k[t], state_, update_);
  for (int64_t c = 0; c < chunk_.value_floats; c += kLanes)
    store(residual_ + c, load(residual_ + c) - load(update_ + c));
  scale_row(update_, residual_, chunk_.value_floats, chunk_.beta[t]);
}

// to = stateᵀ·by
void ByToken::read(const float* by, Rows state, float* to) const {
  multiply({1, chunk_.value_floats, group_.key_size, {by, 0, 1}, state}, {to, 0});
}

// state += by·rowᵀ
void ByToken::write(const float* by, const float* row, Rows state) const {
  const Rows right = {const_cast<float*>(row), 0};
  multiply_add({group_.key_size, chunk_.value_floats, 1, {by, 1, 0}, right}, nullptr, state, state);
}

}  // namespace cpuops::CPUOPS_ISA
