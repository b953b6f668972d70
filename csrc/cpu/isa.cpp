#include "isa.h"

#include <atomic>
#include <stdexcept>

namespace nancheck::cpu {
namespace {

std::vector<Isa> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return {{"avx512", avx512 ? "" : "this processor lacks AVX-512 F, BW, DQ or VL", &kAvx512Kernels},
          {"avx2", avx2 ? "" : "this processor lacks AVX2 or FMA", &kAvx2Kernels},
          {"sse2", "", &kBaselineKernels}};
#elif defined(__aarch64__)
  return {{"neon", "", &kBaselineKernels}};
#else
  return {{"generic", "", &kBaselineKernels}};
#endif
}

std::atomic<const Isa*>& selection() {
  static std::atomic<const Isa*> selected = &*std::find_if(
      all_isas().begin(), all_isas().end(), [](const Isa& isa) { return isa.missing.empty(); });
  return selected;
}

}  // namespace

const std::vector<Isa>& all_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa& current_isa() { return *selection().load(std::memory_order_relaxed); }

void select_isa(const std::string& name) {
  std::string known;
  for (const Isa& isa : all_isas()) {
    if (isa.name == name) {
      if (!isa.missing.empty()) throw std::invalid_argument(name + ": " + isa.missing);
      selection() = &isa;
      return;
    }
    known += (known.empty() ? "" : ", ") + isa.name;
  }
  throw std::invalid_argument("the instruction set must be one of " + known + "; got " + name);
}

}  // namespace nancheck::cpu
