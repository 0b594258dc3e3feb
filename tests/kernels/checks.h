// One check for each family of kernels.
#pragma once

#include "expect.h"
#include "isa/isa.h"

namespace cpuops::test {

void check_tile(const Isa& isa);
void check_activation(const Isa& isa);
void check_delta_rule(const Isa& isa);
void check_conv(const Isa& isa);
void check_norm(const Isa& isa);
void check_recurrent(const Isa& isa);
void check_attention(const Isa& isa);
void check_products(const Isa& isa);
void check_linear(const Isa& isa);
void check_r8(const Isa& isa);
void check_quantize(const Isa& isa);
void check_plans(const Isa& isa);
void check_program(const Isa& isa);

}  // namespace cpuops::test
