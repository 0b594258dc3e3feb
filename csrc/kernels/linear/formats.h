// Every format that has kernels.
#pragma once

#include "kernels/linear/formats/iq4_nl.h"
#include "kernels/linear/formats/iq4_xs.h"
#include "kernels/linear/formats/mxfp4.h"
#include "kernels/linear/formats/pq2_0.h"
#include "kernels/linear/formats/q2_k.h"
#include "kernels/linear/formats/q3_k.h"
#include "kernels/linear/formats/q4_0.h"
#include "kernels/linear/formats/q4_1.h"
#include "kernels/linear/formats/q4_k.h"
#include "kernels/linear/formats/q5_0.h"
#include "kernels/linear/formats/q5_1.h"
#include "kernels/linear/formats/q5_k.h"
#include "kernels/linear/formats/q6_k.h"
#include "kernels/linear/formats/q8_0.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// `Table` of all the formats, in the order of `Weights::format`.
template <template <class...> class Table>
using ForAllFormats =
    Table<PQ2_0, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4>;

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
