// The packed tensor: a header, then codes, then scales. See Note [Packed layout].
#include "ops/pq2_layer.h"

#include <torch/library.h>

#include <bit>
#include <cstring>

#include "ops/parallel.h"
#include "ops/tensors.h"

namespace cpuops::pq2 {
namespace {

static_assert(std::endian::native == std::endian::little);

// torch.export stores packed data as it is, so a released layout must stay readable.
constexpr uint32_t kLayoutVersion = 1;
constexpr char kMagic[4] = {'P', 'Q', '2', 'T'};

struct Header {
  char magic[4];
  uint32_t version;
  int64_t outputs, inputs;
  uint8_t is_ternary;  // no code is 3, which some kernels can exploit
  char reserved[39];
};
static_assert(sizeof(Header) == kLineBytes);

constexpr int64_t kRawBlockBytes = 2 + kBlock / 4;  // GGUF's: the scale, then the codes

// Even an empty matrix has a strip, so that the size of the data always tells its inputs.
int64_t padded_outputs(int64_t outputs) { return round_up(std::max<int64_t>(outputs, 1), kStrip); }

Weights weights_in(const void* data, int64_t outputs, int64_t blocks) {
  const uint8_t* const codes = static_cast<const uint8_t*>(data) + sizeof(Header);
  return {codes, codes + padded_outputs(outputs) / kTile * blocks * kCodeBytes, blocks};
}

// GGUF keeps input 4p + b of 16 at bit 8p + 2b and we keep it at 8b + 2p: a 4×4 transpose of 2-bit
// fields, which is its own inverse.
void copy_transposed(const uint8_t* from, uint8_t* to) {
  uint32_t word;
  std::memcpy(&word, from, 4);
  uint32_t swapped = (word ^ (word >> 6)) & 0x00cc00cc;
  word ^= swapped ^ (swapped << 6);
  swapped = (word ^ (word >> 12)) & 0x0000f0f0;
  word ^= swapped ^ (swapped << 12);
  std::memcpy(to, &word, 4);
}

bool has_code_three(const uint8_t* codes) {
  uint8_t both_bits = 0;
  for (int64_t i = 0; i < kBlock / 4; ++i) both_bits |= codes[i] & (codes[i] >> 1);
  return both_bits & 0x55;
}

// Calls body(output, block) for every block, a tile to a thread.
template <class Body>
void for_each_block(int64_t outputs, int64_t blocks, Body body) {
  parallel(ceil_div(outputs, kTile), 20.0 * kTile * blocks, [&](Work& work) {
    work.for_each([&](int64_t tile) {
      for (int64_t block = 0; block < blocks; ++block) {
        for (int64_t n = tile * kTile; n < std::min((tile + 1) * kTile, outputs); ++n)
          body(n, block);
      }
    });
  });
}

Tensor pack(const Tensor& raw_blocks) {
  check_dtype("blocks", raw_blocks, at::kByte);
  TORCH_CHECK_VALUE(raw_blocks.dim() == 2 && raw_blocks.size(1) % kRawBlockBytes == 0,
                    "blocks must have shape [N, K / 128 * 34], got ", raw_blocks.sizes());
  const Tensor source = raw_blocks.stride(1) == 1 ? raw_blocks : raw_blocks.contiguous();
  const int64_t outputs = source.size(0), blocks = source.size(1) / kRawBlockBytes,
                stride = source.stride(0);
  const uint8_t* const raw = source.const_data_ptr<uint8_t>();

  Tensor data = new_tensor(
      {int64_t(sizeof(Header)) + padded_outputs(outputs) * blocks * kRawBlockBytes}, at::kByte);
  std::atomic<bool> is_ternary = true;
  const Weights weights = weights_in(data.const_data_ptr(), outputs, blocks);
  for_each_block(padded_outputs(outputs), blocks, [&](int64_t n, int64_t block) {
    static constexpr uint8_t kPadding[kRawBlockBytes] = {};  // its scale is zero
    const uint8_t* const from = n < outputs ? raw + n * stride + block * kRawBlockBytes : kPadding;
    uint8_t* const lines = const_cast<uint8_t*>(weights.codes_at(n, block));
    std::memcpy(const_cast<uint8_t*>(weights.scales_at(n, block)), from, 2);
    for (int64_t j = 0; j < kCodeBytes / kLineBytes; ++j)
      copy_transposed(from + 2 + 4 * j, lines + j * kLineBytes);
    if (is_ternary && has_code_three(from + 2)) is_ternary = false;
  });

  Header header = {{}, kLayoutVersion, outputs, blocks * kBlock, is_ternary, {}};
  std::memcpy(header.magic, kMagic, sizeof kMagic);
  std::memcpy(data.mutable_data_ptr(), &header, sizeof header);
  return data;
}

Tensor unpack(const Tensor& data, int64_t outputs) {
  const Layer layer(data, outputs);
  const Weights weights = layer.weights;
  Tensor raw_blocks = new_tensor({outputs, weights.blocks * kRawBlockBytes}, at::kByte);
  uint8_t* const raw = raw_blocks.mutable_data_ptr<uint8_t>();
  for_each_block(outputs, weights.blocks, [&](int64_t n, int64_t block) {
    uint8_t* const to = raw + (n * weights.blocks + block) * kRawBlockBytes;
    const uint8_t* const lines = weights.codes_at(n, block);
    std::memcpy(to, weights.scales_at(n, block), 2);
    for (int64_t j = 0; j < kCodeBytes / kLineBytes; ++j)
      copy_transposed(lines + j * kLineBytes, to + 2 + 4 * j);
  });
  return raw_blocks;
}

}  // namespace

Layer::Layer(const Tensor& data, int64_t outputs, const OptionalTensor& bias_vector)
    : outputs(outputs) {
  check_dtype("data", data, at::kByte);
  Header header = {};
  if (data.dim() == 1 && data.numel() >= int64_t(sizeof header)) {
    storage = data.contiguous();
    std::memcpy(&header, storage.const_data_ptr(), sizeof header);
  }
  TORCH_CHECK_VALUE(std::memcmp(header.magic, kMagic, sizeof kMagic) == 0,
                    "data must come from pq2.pack, got bytes of shape ", data.sizes(),
                    " without its header");
  TORCH_CHECK_VALUE(header.version == kLayoutVersion, "data must have layout version ",
                    kLayoutVersion, ", got ", header.version);
  TORCH_CHECK_VALUE(header.outputs == outputs, "out_features must be the ", header.outputs,
                    " that data holds, got ", outputs);

  // Divisions only: the header's numbers may be anything, and products of them could overflow.
  const int64_t body = data.numel() - sizeof header;
  inputs = header.inputs;
  is_ternary = header.is_ternary;
  const bool is_sane = outputs >= 0 && outputs < (int64_t(1) << 48) && inputs % kBlock == 0;
  const int64_t column_bytes = is_sane ? padded_outputs(outputs) * kRawBlockBytes : 1;
  TORCH_CHECK_VALUE(is_sane && body % column_bytes == 0 && body / column_bytes == inputs / kBlock,
                    "data must be a whole ", outputs, " x ", inputs,
                    " matrix, as its header says, got ", data.numel(), " bytes");
  weights = weights_in(storage.const_data_ptr(), outputs, inputs / kBlock);

  if (!bias_vector) return;
  check_float("bias", *bias_vector);
  check_shape("bias", *bias_vector, {outputs}, "[N]");
  bias = row_of(*bias_vector);
}

void Layer::check_input(const Tensor& x) const {
  check_float("x", x);
  check_has_last_axis("x", x);
  TORCH_CHECK_VALUE(x.size(-1) == inputs, "x must have the weight's ", inputs,
                    " features in its last axis, got ", x.sizes());
}

Rotation::Rotation(const OptionalTensor& signs, int64_t size, int64_t features) : size_(size) {
  if (!signs) {
    TORCH_CHECK_VALUE(size == 0, "block_size must be 0 without signs, got ", size);
    return;
  }
  check_dtype("signs", *signs, at::kChar);
  check_shape("signs", *signs, {features}, "[K]");
  TORCH_CHECK_VALUE(size > 0 && std::has_single_bit(uint64_t(size)) && features % size == 0,
                    "block_size must be a power of two that divides K = ", features, ", got ",
                    size);
  signs_ = signs->contiguous();
}

void Rotation::apply(const Isa& isa, float* row) const {
  if (!*this) return;
  isa.pq2_float.apply_signs(row, signs_.numel(), signs_.const_data_ptr<int8_t>());
  isa.pq2_float.hadamard(row, signs_.numel(), size_);
}

void Rotation::apply_transposed(const Isa& isa, float* row) const {
  if (!*this) return;
  isa.pq2_float.hadamard(row, signs_.numel(), size_);
  isa.pq2_float.apply_signs(row, signs_.numel(), signs_.const_data_ptr<int8_t>());
}

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("pq2_pack", TORCH_FN(pack));
  m.impl("pq2_unpack", TORCH_FN(unpack));
}

}  // namespace cpuops::pq2
