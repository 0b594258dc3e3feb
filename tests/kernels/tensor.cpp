#include "tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "expect.h"

namespace cpuops::test {
namespace {

constexpr int64_t kCanaryBytes = 64;
const int64_t kPageBytes = sysconf(_SC_PAGESIZE);

void or_exit(bool succeeded, const char* call) {
  if (succeeded) return;
  std::perror(call);
  std::exit(EXIT_FAILURE);
}

bool is_untouched(const uint8_t* bytes, int64_t count) {
  return std::all_of(bytes, bytes + count, [](uint8_t byte) { return byte == 0xff; });
}

// The IEEE formats by their definition, sharing no trick with the kernels' conversions.
struct Encoding {
  explicit Encoding(DType dtype)
      : fraction_bits(dtype == DType::kFloat32    ? 23
                      : dtype == DType::kBFloat16 ? 7
                                                  : 10),
        bias(dtype == DType::kFloat16 ? 15 : 127),
        infinity(uint32_t(2 * bias + 1) << fraction_bits),
        sign(1u << (8 * size_of(dtype) - 1)) {}

  uint32_t encode(double value) const {
    if (std::isnan(value)) return infinity | 1u << (fraction_bits - 1);
    const double magnitude = std::min(std::abs(value), 0x1p128);
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const uint32_t steps = std::rint(std::ldexp(magnitude, fraction_bits - exponent));
    const uint32_t bits = (uint32_t(exponent + bias - 1) << fraction_bits) + steps;
    return std::min(bits, infinity) | (std::signbit(value) ? sign : 0);
  }

  double decode(uint32_t bits) const {
    if (bits & sign) return -decode(bits ^ sign);
    if (bits >= infinity) return bits == infinity ? INFINITY : NAN;
    const int biased = std::max<int>(bits >> fraction_bits, 1);
    return std::ldexp(bits - ((biased - 1) << fraction_bits), biased - bias - fraction_bits);
  }

  const int fraction_bits, bias;
  const uint32_t infinity, sign;
};

Matrix strides_of(Format format, int64_t rows, int64_t columns) {
  switch (format.layout) {
    case Layout::kRows: return {nullptr, format.dtype, columns, 1};
    case Layout::kPaddedRows: return {nullptr, format.dtype, columns + 3, 1};
    case Layout::kColumns: return {nullptr, format.dtype, 1, rows};
    case Layout::kPaddedColumns: return {nullptr, format.dtype, 1, rows + 3};
    default: return {nullptr, format.dtype, 2 * columns + 1, 2};
  }
}

}  // namespace

Guarded::Guarded(int64_t bytes) : accessible_bytes_(round_up(kCanaryBytes + bytes, kPageBytes)) {
  void* const pages = mmap(nullptr, accessible_bytes_ + kPageBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  or_exit(pages != MAP_FAILED, "mmap");
  pages_ = static_cast<uint8_t*>(pages);
  or_exit(mprotect(pages_ + accessible_bytes_, kPageBytes, PROT_NONE) == 0, "mprotect");
  start_ = pages_ + accessible_bytes_ - bytes;
  std::memset(start_ - kCanaryBytes, 0xff, kCanaryBytes + bytes);
}

Guarded::~Guarded() {
  expect(is_untouched(start_ - kCanaryBytes, kCanaryBytes), "nothing is written before a buffer");
  munmap(pages_, accessible_bytes_ + kPageBytes);
}

void Guarded::make_read_only() {
  or_exit(mprotect(pages_, accessible_bytes_, PROT_READ) == 0, "mprotect");
}

double round_to(DType dtype, double value) {
  const Encoding encoding(dtype);
  return encoding.decode(encoding.encode(value));
}

Tensor::Tensor(Format format, int64_t rows, int64_t columns)
    : rows(rows),
      columns(columns),
      matrix_(strides_of(format, rows, columns)),
      memory_(spanned_bytes()) {
  matrix_.data = memory_.as<void>();
}

Tensor::Tensor(Format format, int64_t rows, int64_t columns, const Elements& elements)
    : Tensor(format, rows, columns) {
  fill(elements);
  memory_.make_read_only();
}

Tensor::~Tensor() {
  const bool by_rows = matrix_.row_stride >= matrix_.column_stride && matrix_.row_stride >= columns;
  const Matrix in_order = by_rows ? matrix_ : matrix_.transposed();
  const uint8_t* gap = memory_.as<uint8_t>();
  bool untouched = true;
  for (int64_t outer = 0; outer < (by_rows ? rows : columns); ++outer) {
    for (int64_t inner = 0; inner < (by_rows ? columns : rows); ++inner) {
      const auto* const element = static_cast<const uint8_t*>(in_order.from(outer, inner).data);
      untouched &= is_untouched(gap, element - gap);
      gap = element + size_of(dtype());
    }
  }
  expect(untouched, "nothing is written between the elements");
}

int64_t Tensor::spanned_bytes() const {
  if (rows == 0 || columns == 0) return 0;
  const int64_t last = (rows - 1) * matrix_.row_stride + (columns - 1) * matrix_.column_stride;
  return (last + 1) * size_of(dtype());
}

double Tensor::operator()(int64_t row, int64_t column) const {
  const void* const element = matrix_.from(row, column).data;
  return Encoding(dtype()).decode(dtype() == DType::kFloat32
                                      ? *static_cast<const uint32_t*>(element)
                                      : *static_cast<const uint16_t*>(element));
}

void Tensor::fill(const Elements& elements) {
  const Encoding encoding(dtype());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const uint32_t bits = encoding.encode(elements(row, column));
      std::memcpy(matrix_.from(row, column).data, &bits, size_of(dtype()));  // little-endian
    }
  }
}

}  // namespace cpuops::test
