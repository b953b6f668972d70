// The record of whole tensors, in any layout.
#pragma once

#include <cstdint>

#include "../layout.h"
#include "../record.h"

namespace nancheck::cpu {

void scan(const Layout* layouts, int64_t count, Record* records);

}  // namespace nancheck::cpu
