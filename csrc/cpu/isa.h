// The instruction sets that the block loop is compiled for, and the choice among them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "../formats.h"
#include "../record.h"

namespace nancheck::cpu {

// A block stays in cache for a second look, and is short enough that no 16-bit lane
// counter wraps and no float32 sum of squares drifts by more than 1e-4.
inline constexpr int64_t kBlockBytes = 32 * 1024;

// The record of `count` adjacent elements, at any alignment, filling at most one block.
using ScanBlock = Record (*)(const char* data, int64_t count);

// Multiplies them in place, rounding as torch does: in float32, or float64 for that type.
using ScaleBlock = void (*)(char* data, int64_t count, double factor);

struct Kernel {
  ScanBlock scan;
  ScaleBlock scale;  // null for float8
};

using Kernels = std::array<Kernel, kDtypeCount>;

struct Isa {
  std::string name;
  std::string missing;  // why this processor cannot run it; empty if it can
  const Kernels* kernels;
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

// Those of this architecture, best first.
const std::vector<Isa>& all_isas();

const Isa& current_isa();

// Throws std::invalid_argument if the name is unknown or the processor lacks the set.
void select_isa(const std::string& name);

}  // namespace nancheck::cpu
