// The causal depthwise convolution over a range of channels of one sequence.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// Every matrix has a column for each channel.
struct ConvStrip {
  int64_t tokens, channels, taps;
  int64_t history;  // rows of a state, at least taps − 1
  bool silu;
  Matrix x;              // [tokens]
  Matrix weight;         // [taps]
  Matrix bias;           // [1], or absent
  Matrix initial_state;  // [history], oldest first; absent means zero
};

struct ConvGradients {
  Matrix out, final_state;  // given; an absent final_state is zero
  Matrix x, initial_state;  // written; initial_state may be absent
  // Added to, since sequences share them: a row for each tap and one for the bias, of `channels`
  // rounded up to kLineFloats.
  float* parameters;
};

// Rough nanoseconds for a channel, in the forward pass. The backward pass takes three times that.
CPUOPS_SHARED double conv_channel_time(double tokens) { return 1 + 0.7 * tokens; }

struct ConvKernels {
  int64_t (*scratch_floats)(const ConvStrip&);
  // `final_state` may be absent, or the same memory as the initial state.
  void (*forward)(const ConvStrip&, Matrix out, Matrix final_state, float* scratch);
  // For a history of exactly taps − 1.
  void (*backward)(const ConvStrip&, const ConvGradients&, float* scratch);
};

}  // namespace cpuops
