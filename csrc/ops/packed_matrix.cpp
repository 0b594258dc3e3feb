// The packed tensor: a header, then codes, then scales. See Note [Packed layout].
#include "ops/packed_matrix.h"

#include <torch/library.h>

#include <bit>
#include <cstring>
#include <span>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/packing.h"

namespace cpuops::linear {
namespace {

static_assert(std::endian::native == std::endian::little);

// torch.export stores packed data as it is, so a released layout must stay readable.
constexpr uint32_t kLayoutVersion = 1;
constexpr char kMagic[4] = {'P', 'Q', '2', 'T'};

struct Header {
  char magic[4];
  uint32_t version;
  int64_t outputs, inputs;
  uint8_t is_ternary;  // PQ2_0 with no code 3, which some kernels can exploit
  char format[15];     // its name, padded with zeros; PQ2_0 has only zeros
  char reserved[24];

  std::string_view format_name() const {
    return format[0] ? std::string_view(format, strnlen(format, sizeof format)) : "PQ2_0";
  }
};
static_assert(sizeof(Header) == kLineBytes);

int checked_format(std::string_view name) {
  if (name == "R8") return kR8;
  const FormatTable& formats = active_isa().formats;
  for (int i = 0; i < formats.count; ++i) {
    if (name == formats.rows[i].name) return i;
  }
  std::vector<std::string_view> names = {"R8"};
  for (int i = 0; i < formats.count; ++i) names.push_back(formats.rows[i].name);
  TORCH_CHECK_VALUE(false, "format must be one of '", c10::Join("', '", names), "', got '", name,
                    "'");
}

struct Shape {
  int64_t outputs, inputs;
};

Shape checked_shape(const Tensor& blocks, int index) {
  if (index == kR8) {
    TORCH_CHECK_VALUE(blocks.dim() == 2 && blocks.size(0) > 0 && blocks.size(1) >= kR8ScaleBytes,
                      "blocks must have shape [N + 1, 4 + K], got ", blocks.sizes());
    return {blocks.size(0) - 1, blocks.size(1) - kR8ScaleBytes};
  }
  const Format& format = active_isa().formats.rows[index];
  TORCH_CHECK_VALUE(blocks.dim() == 2 && blocks.size(1) % format.block_bytes == 0,
                    "blocks must have shape [N, K / ", format.block_weights, " * ",
                    format.block_bytes, "], got ", blocks.sizes());
  return {blocks.size(0), blocks.size(1) / format.block_bytes * format.block_weights};
}

Tensor new_blocks(int index, Shape shape) {
  if (index == kR8) return new_tensor({shape.outputs + 1, kR8ScaleBytes + shape.inputs}, at::kByte);
  const Format& format = active_isa().formats.rows[index];
  return new_tensor({shape.outputs, shape.inputs / format.block_weights * format.block_bytes},
                    at::kByte);
}

Tensor pack_blocks(const Tensor& blocks, std::string_view name) {
  const Isa& isa = active_isa();
  const int index = checked_format(name);
  check_dtype("blocks", blocks, at::kByte);
  const auto [outputs, inputs] = checked_shape(blocks, index);
  const Tensor source = blocks.stride(1) == 1 ? blocks : blocks.contiguous();
  if (index == kR8) {
    const int64_t row =
        first_unbounded(source.const_data_ptr<uint8_t>(), source.stride(0), outputs, inputs);
    TORCH_CHECK_VALUE(row == outputs, "blocks must have pairs of R8 codes that sum to at most ",
                      "128 either way, got a larger pair in row ", row);
  }

  Tensor data = new_tensor({kLineBytes + packed_bytes(isa, index, outputs, inputs)}, at::kByte);
  uint8_t* const start = data.mutable_data_ptr<uint8_t>();
  const Weights weights = weights_at(isa, start + sizeof(Header), index, outputs, inputs);
  pack(isa, source.const_data_ptr<uint8_t>(), source.stride(0), outputs, weights);

  Header header = {{}, kLayoutVersion, outputs, inputs, is_ternary(weights, outputs), {}, {}};
  std::memcpy(header.magic, kMagic, sizeof kMagic);
  if (index != kTernary) name.copy(header.format, sizeof header.format);
  std::memcpy(start, &header, sizeof header);
  return data;
}

Tensor unpack_blocks(const Tensor& data, std::string_view name, int64_t outputs) {
  const CheckedLayer layer(data, name, outputs);
  Tensor blocks = new_blocks(layer.weights.format, {outputs, layer.inputs()});
  unpack(active_isa(), layer.weights, outputs, blocks.mutable_data_ptr<uint8_t>(), blocks.size(1));
  return blocks;
}

// The matrix in `size` bytes at `start`. `sizes` are the tensor's, for the message.
Layer checked_layer(const void* start, int64_t size, at::IntArrayRef sizes, std::string_view name,
                    int64_t outputs, ArgumentNames names = {}) {
  const Isa& isa = active_isa();
  const int index = checked_format(name);
  Header header = {};
  if (size >= int64_t(sizeof header)) std::memcpy(&header, start, sizeof header);
  TORCH_CHECK_VALUE(std::memcmp(header.magic, kMagic, sizeof kMagic) == 0, names.data,
                    " must come from packed.pack, got bytes of shape ", sizes,
                    " without its header");
  TORCH_CHECK_VALUE(header.version == kLayoutVersion, names.data, " must have layout version ",
                    kLayoutVersion, ", got ", header.version);
  TORCH_CHECK_VALUE(header.format_name() == name, names.data, " must hold the format ", name,
                    ", got another");
  TORCH_CHECK_VALUE(header.outputs == outputs, names.outputs, " must be the ", header.outputs,
                    " that ", names.data, " holds, got ", outputs);

  // The header's numbers may be anything, so a division first keeps their products from
  // overflowing.
  const int64_t body = size - sizeof header, inputs = header.inputs;
  const bool is_sane = outputs >= 0 && outputs < (int64_t(1) << 48) && inputs >= 0 &&
                       inputs / 8 <= body / padded_outputs(outputs) &&
                       (index == kR8 || inputs % isa.formats.rows[index].block_weights == 0);
  TORCH_CHECK_VALUE(is_sane && body == packed_bytes(isa, index, outputs, inputs), names.data,
                    " must be a whole ", outputs, " x ", inputs,
                    " matrix, as its header says, got ", size, " bytes");
  auto* const bytes = static_cast<uint8_t*>(const_cast<void*>(start));
  return {weights_at(isa, bytes + sizeof header, index, outputs, inputs), outputs,
          header.is_ternary && index == kTernary};
}

Tensor checked_stack(const char* name, const Tensor& data) {
  check_dtype(name, data, at::kByte);
  TORCH_CHECK_VALUE(data.dim() == 2 && data.size(0) > 0, name,
                    " must come from packed.pack of at least one expert, got bytes of shape ",
                    data.sizes());
  return data.stride(1) == 1 ? data : data.contiguous();
}

}  // namespace

CheckedLayer::CheckedLayer(const Tensor& data, std::string_view format, int64_t outputs,
                           const OptionalTensor& bias_vector) {
  check_dtype("data", data, at::kByte);
  if (data.dim() == 1) storage_ = data.contiguous();
  Layer::operator=(data.dim() == 1 ? checked_layer(storage_.const_data_ptr(), data.numel(),
                                                   data.sizes(), format, outputs)
                                   : checked_layer(nullptr, 0, data.sizes(), format, outputs));
  if (!bias_vector) return;
  check_float("bias", *bias_vector);
  check_shape("bias", *bias_vector, {outputs}, "[N]");
  bias = row_of(*bias_vector);
}

CheckedStack::CheckedStack(ArgumentNames names, const Tensor& data, std::string_view format,
                           int64_t outputs, const OptionalTensor& bias)
    : storage_(checked_stack(names.data, data)),
      names_(names),
      format_(format),
      first(checked_layer(storage_.const_data_ptr(), data.size(1), data.sizes(), format, outputs,
                          names)) {
  TORCH_CHECK_VALUE(first.weights.format != kR8, names.data,
                    " must not hold R8: experts take the formats with blocks, such as Q8_0");
  if (!bias) return;
  check_float(names.bias, *bias);
  check_shape(names.bias, *bias, {count(), outputs}, "[E, outputs]");
  biases_ = View(*bias).matrix(0, 1);
}

Layer CheckedStack::operator[](int64_t expert) const {
  const uint8_t* const start = storage_.const_data_ptr<uint8_t>() + expert * storage_.stride(0);
  Layer layer =
      checked_layer(start, storage_.size(1), storage_.sizes(), format_, first.outputs, names_);
  layer.bias = biases_.from(expert);
  return layer;
}

void check_inputs(const Tensor& x, int64_t inputs) {
  check_float("x", x);
  check_has_last_axis("x", x);
  TORCH_CHECK_VALUE(x.size(-1) == inputs, "x must have the weight's ", inputs,
                    " features in its last axis, got ", x.sizes());
}

void check_down_inputs(const Layer& down, int64_t hidden_features) {
  TORCH_CHECK_VALUE(down.inputs() == hidden_features,
                    "down_data must take hidden_features = ", hidden_features, " inputs, got ",
                    down.inputs());
}

Tensor checked_indices(const Tensor& indices, int64_t limit) {
  Tensor copy =
      indices.to(at::kLong, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  for (const int64_t index : std::span(copy.const_data_ptr<int64_t>(), copy.numel())) {
    TORCH_CHECK_INDEX(index >= 0 && index < limit, "indices must be from 0 to ", limit - 1,
                      ", got ", index);
  }
  return copy;
}

CheckedRotation::CheckedRotation(const OptionalTensor& signs, int64_t size, int64_t features) {
  if (!signs) {
    TORCH_CHECK_VALUE(size == 0, "block_size must be 0 without signs, got ", size);
    return;
  }
  check_dtype("signs", *signs, at::kChar);
  check_shape("signs", *signs, {features}, "[K]");
  TORCH_CHECK_VALUE(size > 0 && std::has_single_bit(uint64_t(size)) && features % size == 0,
                    "block_size must be a power of two that divides K = ", features, ", got ",
                    size);
  storage_ = signs->contiguous();
  Rotation::operator=({storage_.const_data_ptr<int8_t>(), size, features});
}

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def("_empty_bytes(int[] sizes) -> Tensor",
        [](at::IntArrayRef sizes) { return new_tensor(sizes, at::kByte); });
}

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_pack", TORCH_FN(pack_blocks));
  m.impl("packed_unpack", TORCH_FN(unpack_blocks));
}

}  // namespace cpuops::linear
