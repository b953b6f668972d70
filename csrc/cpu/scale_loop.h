// Multiplies one block in place.
#pragma once

#include "vectors.h"

namespace nancheck::cpu {
namespace {

template <class Target, class Format>
class ScaleLoop {
  using Real = std::conditional_t<std::is_same_v<Format, Float64>, double, float>;
  using Reals = Vector<Real, Target::kBytes>;
  using Words = Vector<uint32_t, Target::kBytes>;

  // To nearest even, in the upper half of each word. A NaN cannot carry into its exponent: it came
  // from a bfloat16 or has no payload, so its lower half is clear.
  static Words round_to_bfloat16(Reals values) {
    const auto bits = reinterpret<Words>(values);
    return (bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u;
  }

  __attribute__((always_inline)) static void step(char* address, Real factor) {
    if constexpr (std::is_same_v<Format, Float16>) {
      Target::scale_halves(address, factor);
    } else if constexpr (std::is_same_v<Format, BFloat16>) {
      const auto pairs = load<Words>(address);
      const Words low = round_to_bfloat16(reinterpret<Reals>(pairs << 16) * factor);
      const Words high = round_to_bfloat16(reinterpret<Reals>(pairs & 0xffff0000u) * factor);
      store(address, low >> 16 | high);
    } else {
      store(address, load<Reals>(address) * factor);
    }
  }

 public:
  static void scale(char* data, int64_t count, double factor) {
    const Real rounded = std::isnan(factor) ? NAN : static_cast<Real>(factor);
    int64_t left = count * static_cast<int64_t>(sizeof(typename Format::Stored));
    for (; left >= Target::kBytes; left -= Target::kBytes, data += Target::kBytes) {
      prefetch(data, kPrefetchBytes, Target::kBytes);
      step(data, rounded);
    }
    if (left > 0) {
      char padded[Target::kBytes] = {};
      std::memcpy(padded, data, left);
      step(padded, rounded);
      std::memcpy(data, padded, left);
    }
  }
};

}  // namespace
}  // namespace nancheck::cpu
