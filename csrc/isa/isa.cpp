#include "isa/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

// csrc/kernels is compiled once for each entry of targets.json, into a namespace of that name.
#define CPUOPS_DECLARE(isa)                                                  \
  namespace isa {                                                            \
  extern const TileKernels tile_kernels;                                     \
  extern const RecurrentKernels recurrent_kernels;                           \
  extern const ActivationKernels activation_kernels;                         \
  extern const DeltaRuleKernels delta_rule_kernels;                          \
  extern const DeltaRuleBackwardKernels delta_rule_backward_kernels;         \
  extern const RoundedProduct bfloat16_product;                              \
  extern const ConvKernels conv_kernels;                                     \
  extern const NormKernels norm_kernels;                                     \
  extern const AttentionKernels attention_kernels;                           \
  extern const DenseKernels dot_kernels;                                     \
  extern const DenseKernels widened_kernels;                                 \
  extern const linear::FormatTable format_table;                             \
  extern const linear::QuantizerTable quantizer_table;                       \
  extern const linear::R8Quantizer r8_quantizer;                             \
  extern const linear::RotationKernels rotation_kernels;                     \
  extern const linear::FloatKernels float_kernels;                           \
  extern const linear::Int8Kernels int8_kernels;                             \
  extern const linear::R8Kernels r8_kernels;                                 \
  extern const linear::PackedProduct<linear::QuantizedBlock> lookup_product; \
  }

#define CPUOPS_FLOAT_KERNELS(isa)                                                              \
  isa::tile_kernels, isa::recurrent_kernels, isa::activation_kernels, isa::delta_rule_kernels, \
      isa::delta_rule_backward_kernels, isa::conv_kernels, isa::norm_kernels,                  \
      isa::attention_kernels, isa::widened_kernels, isa::dot_kernels, isa::format_table,       \
      isa::quantizer_table, isa::r8_quantizer, isa::rotation_kernels, isa::float_kernels
#define CPUOPS_BYTE_KERNELS(isa) isa::int8_kernels, isa::r8_kernels

namespace cpuops {

CPUOPS_DECLARE(portable)
CPUOPS_DECLARE(avx2)
CPUOPS_DECLARE(avx_vnni)
CPUOPS_DECLARE(avx512_bw)
CPUOPS_DECLARE(avx512)
CPUOPS_DECLARE(avx512_bf16)
CPUOPS_DECLARE(neon)
CPUOPS_DECLARE(neon_dot)

namespace {

bool always() { return true; }

#if defined(__x86_64__)

// __builtin_cpu_supports also checks that the OS saves the registers. Older compilers do not know
// F16C and AVX-VNNI by name, so those come from CPUID.
bool has_avx2() {
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

bool has_avx_vnni() {
  constexpr unsigned kAvxVnniBit = 1u << 4;
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
}

bool has_avx512_bw() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

bool has_avx512() { return has_avx512_bw() && __builtin_cpu_supports("avx512vnni"); }

bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

#elif defined(__aarch64__) && defined(__APPLE__)

bool has_dot_product() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
}

#elif defined(__aarch64__)

bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

#endif

constexpr Isa kIsas[] = {
#if defined(__x86_64__)
    {"avx512_bf16", has_avx512_bf16, CPUOPS_FLOAT_KERNELS(avx512_bw), CPUOPS_BYTE_KERNELS(avx512),
     nullptr, &avx512_bf16::bfloat16_product},
    {"avx512", has_avx512, CPUOPS_FLOAT_KERNELS(avx512_bw), CPUOPS_BYTE_KERNELS(avx512)},
    {"avx512_bw", has_avx512_bw, CPUOPS_FLOAT_KERNELS(avx512_bw), CPUOPS_BYTE_KERNELS(avx512_bw),
     &avx512_bw::lookup_product},
    {"avx_vnni", has_avx_vnni, CPUOPS_FLOAT_KERNELS(avx2), CPUOPS_BYTE_KERNELS(avx_vnni)},
    {"avx2", has_avx2, CPUOPS_FLOAT_KERNELS(avx2), CPUOPS_BYTE_KERNELS(avx2),
     &avx2::lookup_product},
#elif defined(__aarch64__)
    {"neon_dot", has_dot_product, CPUOPS_FLOAT_KERNELS(neon), CPUOPS_BYTE_KERNELS(neon_dot)},
    {"neon", always, CPUOPS_FLOAT_KERNELS(neon), CPUOPS_BYTE_KERNELS(neon), &neon::lookup_product},
#endif
    {"portable", always, CPUOPS_FLOAT_KERNELS(portable), CPUOPS_BYTE_KERNELS(portable),
     &portable::lookup_product},
};

}  // namespace

std::span<const Isa> built_isas() { return kIsas; }

const Isa& best_isa() {
  const Isa* isa = kIsas;
  while (isa->is_opt_in() || !isa->supported()) ++isa;
  return *isa;
}

}  // namespace cpuops
