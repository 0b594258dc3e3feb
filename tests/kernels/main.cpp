// Checks the kernels of every instruction set that this CPU supports, without torch.
//
//   check-kernels [--chosen NAME] [--only NAME] [--emulated] [--no-flush]
//
// --chosen    fails unless NAME is the set that the library would pick
// --only      skips the other sets
// --emulated  does not ask the CPU, for a build on emulated/immintrin.h
// --no-flush  keeps subnormals in the delta rule, whose op flushes them
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "checks.h"
#include "plans/flush_subnormals.h"

namespace cpuops::test {
namespace {

struct Options {
  std::string chosen, only;
  bool emulated = false, flush = true;
};

Options parse(int count, char** arguments) {
  Options options;
  for (int i = 1; i < count; ++i) {
    const std::string option = arguments[i];
    if (option == "--emulated") {
      options.emulated = true;
    } else if (option == "--no-flush") {
      options.flush = false;
    } else if ((option == "--chosen" || option == "--only") && i + 1 < count) {
      (option == "--chosen" ? options.chosen : options.only) = arguments[++i];
    } else {
      std::fprintf(stderr, "unknown or incomplete option: %s\n", option.c_str());
      std::exit(2);
    }
  }
  return options;
}

bool passes(const Isa& isa, bool flush) {
  tally = {};
  for (auto check : {check_tile, check_activation, check_delta_rule, check_conv, check_norm,
                     check_attention, check_products, check_linear, check_r8, check_quantize,
                     check_plans, check_program, check_recurrent}) {
    std::optional<FlushSubnormals> flushing;
    if (flush && check == check_delta_rule) flushing.emplace();
    reseed();
    check(isa);
  }
  std::printf("%s: %ld cases, %ld values, %ld failures\n", isa.name, tally.cases, tally.values,
              tally.failures);
  return tally.failures == 0;
}

bool run(const Options& options) {
  if (!options.chosen.empty() && options.chosen != best_isa().name) {
    std::printf("FAILED: chose %s, not %s\n", best_isa().name, options.chosen.c_str());
    return false;
  }

  int checked = 0, passed = 0;
  for (const Isa& isa : built_isas()) {
    if (!options.only.empty() && options.only != isa.name) continue;
    if (!options.emulated && !isa.supported()) continue;
    ++checked;
    passed += passes(isa, options.flush);
  }
  if (checked == 0) std::printf("FAILED: this CPU has no set named %s\n", options.only.c_str());
  return checked > 0 && passed == checked;
}

}  // namespace
}  // namespace cpuops::test

int main(int count, char** arguments) {
  using namespace cpuops::test;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  name_the_case_on_crashes();
  return run(parse(count, arguments)) ? EXIT_SUCCESS : EXIT_FAILURE;
}
