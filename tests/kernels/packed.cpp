#include "packed.h"

#include <cstring>
#include <map>
#include <string>

#include "plans/packing.h"

namespace cpuops::test {
namespace {

using namespace linear;
using Block = const uint8_t*;

double half_at(Block p) {
  const int bits = p[0] | p[1] << 8, exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

int nibble(Block run, int width, int i) { return i < width ? run[i] & 15 : run[i - width] >> 4; }
int two_bits(Block p, int i) { return p[i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3; }
int one_bit(Block p, int i) { return p[i % 32] >> (i / 32) & 1; }
int five_bits(Block p, int i) { return nibble(p + 4, 16, i) + 16 * (p[i / 8] >> i % 8 & 1); }

struct Terms {
  double product, minimum = 0;
};

Terms k_quant(Block p, int i, int code) {
  const int j = i / 32;
  const Block q = p + 4;
  const int s = j < 4 ? q[j] % 64 : q[j + 4] % 16 + q[j - 4] / 64 * 16;
  const int m = j < 4 ? q[j + 4] % 64 : q[j + 4] / 16 + q[j] / 64 * 16;
  return {half_at(p) * s * code, -half_at(p + 2) * m};
}

constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                           1,    13,   25,  38,  53,  69,  89,  113};
constexpr double kFp4[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

struct Reference {
  std::vector<int> halves;
  Terms (*weight)(Block, int i);
};

const std::map<std::string, Reference> kReferences = {
    {"PQ2_0",
     {{0},
      [](Block p, int i) { return Terms{half_at(p) * ((p[2 + i / 4] >> i % 4 * 2 & 3) - 1)}; }}},
    {"Q8_0", {{0}, [](Block p, int i) { return Terms{half_at(p) * int8_t(p[2 + i])}; }}},
    {"Q4_0", {{0}, [](Block p, int i) { return Terms{half_at(p) * (nibble(p + 2, 16, i) - 8)}; }}},
    {"Q4_1",
     {{0, 2},
      [](Block p, int i) { return Terms{half_at(p) * nibble(p + 4, 16, i), half_at(p + 2)}; }}},
    {"Q5_0", {{0}, [](Block p, int i) { return Terms{half_at(p) * (five_bits(p + 2, i) - 16)}; }}},
    {"Q5_1",
     {{0, 2},
      [](Block p, int i) { return Terms{half_at(p) * five_bits(p + 4, i), half_at(p + 2)}; }}},
    {"Q2_K",
     {{80, 82},
      [](Block p, int i) {
        return Terms{half_at(p + 80) * (p[i / 16] % 16) * two_bits(p + 16, i),
                     -half_at(p + 82) * (p[i / 16] / 16)};
      }}},
    {"Q3_K",
     {{108},
      [](Block p, int i) {
        const int j = i / 16, s = nibble(p + 96, 8, j) + 16 * (p[104 + j % 4] >> j / 4 * 2 & 3);
        return Terms{half_at(p + 108) * (s - 32) * (two_bits(p + 32, i) - (one_bit(p, i) ? 0 : 4))};
      }}},
    {"Q4_K",
     {{0, 2},
      [](Block p, int i) { return k_quant(p, i, nibble(p + 16 + i / 64 * 32, 32, i % 64)); }}},
    {"Q5_K",
     {{0, 2},
      [](Block p, int i) {
        return k_quant(p, i, nibble(p + 48 + i / 64 * 32, 32, i % 64) + 16 * one_bit(p + 16, i));
      }}},
    {"Q6_K",
     {{208},
      [](Block p, int i) {
        const int code = nibble(p + i / 128 * 64, 64, i % 128) + 16 * two_bits(p + 128, i);
        return Terms{half_at(p + 208) * int8_t(p[192 + i / 16]) * (code - 32)};
      }}},
    {"IQ4_NL",
     {{0}, [](Block p, int i) { return Terms{half_at(p) * kLevels[nibble(p + 2, 16, i)]}; }}},
    {"IQ4_XS",
     {{0},
      [](Block p, int i) {
        const int j = i / 32, high = (p[2] | p[3] << 8) >> 2 * j & 3;
        const int s = nibble(p + 4 + j / 2, 1, j % 2) + 16 * high;
        return Terms{half_at(p) * (s - 32) * kLevels[nibble(p + 8 + 16 * j, 16, i % 32)]};
      }}},
    {"MXFP4",
     {{},
      [](Block p, int i) {
        const int code = nibble(p + 1, 16, i);
        return Terms{std::ldexp(code < 8 ? kFp4[code] : -kFp4[code - 8], p[0] - 127)};
      }}},
};

// Under one in size, and now and then zero or subnormal.
void put_any_half(uint8_t* to) {
  const int64_t kind = random_below(16);
  const uint16_t bits = (kind == 0 ? 0 : random_below(kind == 1 ? 0x400 : 0x3c00)) | random_below(2)
                                                                                         << 15;
  std::memcpy(to, &bits, 2);
}

int64_t row_bytes(const linear::Format& format, int64_t inputs) {
  return inputs / format.block_weights * format.block_bytes;
}

}  // namespace

double weight_in(const char* format, const uint8_t* block, int i) {
  const auto [product, minimum] = kReferences.at(format).weight(block, i);
  return product + minimum;
}

Packed::Packed(const Isa& isa, int index, int64_t outputs, int64_t inputs, const Elements& bytes)
    : name(isa.formats.rows[index].name),
      outputs(outputs),
      inputs(inputs),
      data_(padded_outputs(outputs) * row_bytes(isa.formats.rows[index], inputs)) {
  const linear::Format& format = isa.formats.rows[index];
  const Reference& reference = kReferences.at(name);
  const int64_t stride = row_bytes(format, inputs), size = outputs * stride;
  const Guarded file(size), again(size);
  for (int64_t start = 0; start < size; start += format.block_bytes) {
    uint8_t* const block = file.as<uint8_t>() + start;
    for (int64_t i = 0; i < format.block_bytes; ++i) block[i] = bytes(start / stride, i);
    for (int offset : reference.halves) put_any_half(block + offset);
    if (reference.halves.empty()) block[0] = 120 + random_below(8);
    for (int i = 0; i < format.block_weights; ++i) {
      const auto [product, minimum] = reference.weight(block, i);
      values_.push_back(product + minimum);
      sizes_.push_back(std::abs(product) + std::abs(minimum));
    }
  }

  start_case("%s, packing %ld x %ld", name, outputs, inputs);
  weights = weights_at(isa, data_.as<uint8_t>(), index, outputs, inputs);
  pack(isa, file.as<uint8_t>(), stride, outputs, weights);
  data_.make_read_only();
  unpack(isa, weights, outputs, again.as<uint8_t>(), stride);
  expect(std::memcmp(file.as<void>(), again.as<void>(), size) == 0,
         "unpacking gives the same bytes");
}

}  // namespace cpuops::test
