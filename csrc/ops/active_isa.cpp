#include "ops/active_isa.h"

#include <c10/util/StringUtil.h>
#include <torch/library.h>

#include <atomic>
#include <cstdlib>

namespace cpuops {
namespace {

std::atomic<const Isa*> active = nullptr;

std::vector<std::string> supported_names(bool with_opt_in) {
  std::vector<std::string> names;
  for (const Isa& isa : built_isas()) {
    if (isa.supported() && (with_opt_in || !isa.is_opt_in())) names.emplace_back(isa.name);
  }
  return names;
}

const Isa& select(std::string_view name) {
  if (name.empty()) return *(active = &best_isa());
  for (const Isa& isa : built_isas()) {
    if (name == isa.name && isa.supported()) return *(active = &isa);
  }
  TORCH_CHECK_VALUE(false, "CPUOPS_ISA must name an instruction set that this CPU has (",
                    c10::Join(", ", supported_names(true)), "), got '", name, "'");
}

}  // namespace

const Isa& active_isa() {
  if (const Isa* isa = active) return *isa;
  const char* forced = std::getenv("CPUOPS_ISA");
  return select(forced ? forced : "");
}

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def("_isa() -> str", [] { return std::string(active_isa().name); });
  m.def("_supported_isas(bool with_opt_in=False) -> str[]", &supported_names);
  m.def("_select_isa(str name) -> ()", [](std::string_view name) { select(name); });
}

}  // namespace cpuops
