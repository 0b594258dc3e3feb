// A range of a packed layer's outputs, for a matrix that holds several layers' rows.
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/projection.h"

namespace cpuops::linear {
namespace {

// `first` starts a strip.
Layer part_of(Layer layer, int64_t first, int64_t last) {
  layer.weights.codes += first / kTile * layer.weights.tile_code_bytes;
  layer.weights.scales += first / kTile * layer.weights.tile_scale_bytes;
  layer.bias = layer.bias.from(0, first);
  layer.outputs = last - first;
  return layer;
}

Tensor packed_outputs(Required x, Required data, Name format, int64_t out_features, int64_t first,
                      int64_t last, Optional bias, Name activations) {
  const CheckedLayer layer(data, format, out_features, bias);
  check_inputs(x, layer.inputs());
  TORCH_CHECK_VALUE(0 <= first && first <= last && last <= out_features,
                    "first and last must be in order between 0 and ", out_features, ", got ", first,
                    " and ", last);
  const int64_t start = first / kStrip * kStrip;
  const Projection part = {part_of(layer, start, last), checked_precision(activations)};

  const Tensor out = new_tensor(with_last_axis(x, last - start), x.scalar_type());
  const RowMajor input(x);
  project(active_isa(), input.matrix, input.rows, {{&part, RowMajor(out).matrix}});
  if (start == first) return out;
  return new_tensor(with_last_axis(x, last - first), x.scalar_type())
      .copy_(out.narrow(-1, first - start, last - first));
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("packed_outputs", TORCH_FN(packed_outputs)); }

}  // namespace cpuops::linear
