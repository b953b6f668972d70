#pragma once

#include <cstdint>

namespace nancheck::cpu {

// The loops do enough work per line that the processor's own look-ahead falls short.
inline constexpr int64_t kPrefetchBytes = 8192;

// Asks for `bytes` bytes that begin `ahead` of an address. They need not exist, hence the integers.
__attribute__((always_inline)) inline void prefetch(const char* address, int64_t ahead,
                                                    int64_t bytes) {
  constexpr int64_t kLineBytes = 64;
  for (int64_t line = 0; line < bytes; line += kLineBytes) {
    __builtin_prefetch(
        reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) + ahead + line));
  }
}

}  // namespace nancheck::cpu
