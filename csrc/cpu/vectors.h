// Small helpers on the compiler's vector extensions. Included once for each target.
#pragma once

namespace nancheck::cpu {
namespace {

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::type;

template <class To, class From>
To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T load(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store(char* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

enum class Fold { kMin, kMax, kSum };

template <Fold How, class V>
V combine(V a, V b) {
  if constexpr (How == Fold::kMin) return a < b ? a : b;
  if constexpr (How == Fold::kMax) return a > b ? a : b;
  if constexpr (How == Fold::kSum) return static_cast<V>(a + b);
}

template <Fold How, class V>
auto fold(V lanes) {
  using T = std::decay_t<decltype(lanes[0])>;
  if constexpr (sizeof(V) > 16) {
    Vector<T, sizeof(V) / 2> halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return fold<How>(combine<How>(halves[0], halves[1]));
  } else {
    // Swapping ever smaller neighbours leaves the result in every lane.
    const auto pair = reinterpret<Vector<uint64_t, 16>>(lanes);
    lanes = combine<How>(lanes, reinterpret<V>(Vector<uint64_t, 16>{pair[1], pair[0]}));
    if constexpr (sizeof(T) <= 4) {
      const auto words = reinterpret<Vector<uint64_t, 16>>(lanes);
      lanes = combine<How>(lanes, reinterpret<V>(words >> 32 | words << 32));
    }
    if constexpr (sizeof(T) <= 2) {
      const auto words = reinterpret<Vector<uint32_t, 16>>(lanes);
      lanes = combine<How>(lanes, reinterpret<V>(words >> 16 | words << 16));
    }
    return T{lanes[0]};
  }
}

// For exponents of normal doubles only.
inline double power_of_two(int exponent) {
  return reinterpret<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

}  // namespace
}  // namespace nancheck::cpu
