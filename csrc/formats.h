// The floating-point formats that the kernels read, described by their bits.
#pragma once

#include <cstdint>

namespace nancheck {

enum class Dtype { kFloat8E4M3, kFloat8E5M2, kFloat16, kBFloat16, kFloat32, kFloat64 };

inline constexpr int kDtypeCount = 6;

constexpr int size_of(Dtype dtype) {
  constexpr int kSizes[kDtypeCount] = {1, 1, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// `Stored` is an element in memory, `Lane` the same element in a register, and the constants
// describe the lane. Magnitudes above kMaxFinite are non-finite; those above kInf are NaN.
template <class StoredBits, class LaneBits, int Mantissa, int Bias>
struct IeeeFormat {
  using Stored = StoredBits;
  using Lane = LaneBits;
  static constexpr int kMantissa = Mantissa;
  static constexpr int kBias = Bias;
  static constexpr Lane kSign = Lane{1} << (8 * sizeof(Lane) - 1);
  static constexpr Lane kMagnitude = kSign - 1;
  static constexpr Lane kInf = kMagnitude >> Mantissa << Mantissa;
  static constexpr Lane kMaxFinite = kInf - 1;
};

struct Float16 : IeeeFormat<uint16_t, uint16_t, 10, 15> {};
struct BFloat16 : IeeeFormat<uint16_t, uint16_t, 7, 127> {};
struct Float32 : IeeeFormat<uint32_t, uint32_t, 23, 127> {};
struct Float64 : IeeeFormat<uint64_t, uint64_t, 52, 1023> {};

// e5m2 is the upper byte of a float16.
struct Float8E5M2 : IeeeFormat<uint8_t, uint16_t, 10, 15> {};

// e4m3fn is laid out like a float16 with a smaller bias. It has no infinity and one NaN, 0x7f,
// so kInf is a magnitude between that and the largest number, which no element can have.
struct Float8E4M3 : IeeeFormat<uint8_t, uint16_t, 10, 7> {
  static constexpr Lane kMaxFinite = 0x7e << 7;
  static constexpr Lane kInf = kMaxFinite + 1;
};

}  // namespace nancheck
