// Multiplies tensors in place and records the results, in one pass over memory.
#pragma once

#include <cstdint>

#include "../layout.h"
#include "../record.h"

namespace nancheck::cpu {

// The layouts must be scalable, and must not overlap.
void scale(const Layout* layouts, int64_t count, double factor, Record* records);

}  // namespace nancheck::cpu
