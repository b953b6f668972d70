// The 128-bit path that every processor of an architecture has: SSE2 or NEON.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "target.h"

#include "kernels.h"

namespace nancheck::cpu {
namespace {

struct Baseline {
  static constexpr int kBytes = 16;
  using Halves = Vector<uint16_t, kBytes>;
  using Floats = Vector<float, kBytes>;

#if defined(__aarch64__)
  static void widen_halves(const char* address, Floats& low, Floats& high) {
    const auto halves = load<float16x8_t>(address);
    low = vcvt_f32_f16(vget_low_f16(halves));
    high = vcvt_high_f32_f16(halves);
  }

  static void scale_halves(char* address, float factor) {
    Floats low, high;
    widen_halves(address, low, high);
    store(address, vcvt_high_f16_f32(vcvt_f16_f32(low * factor), high * factor));
  }
#else
  using Words = Vector<uint32_t, kBytes>;

  // Rebiasing the exponent gives a subnormal an implicit one that it does not have. Taking that
  // away again yields the smaller number exactly for subnormals.
  static Floats widen(Words shifted) {
    const auto normal = reinterpret<Floats>((shifted & 0x0fffe000u) + ((127u - 15u) << 23));
    return combine<Fold::kMin>(normal, normal + normal - 0x1p-14f);
  }

  static void widen_halves(const char* address, Floats& low, Floats& high) {
    const auto pairs = load<Words>(address);
    low = widen(pairs << 13);
    high = widen(pairs >> 3);
  }

  // Each word holds one float16 in its lower half, before and after.
  static Words scale(Words halves, float factor) {
    constexpr uint32_t kInf = 0x7f800000, kOverflow = 143 << 23, kSmallestNormal = 113 << 23;
    const Words finite = reinterpret<Words>(widen(halves << 13));
    const Words magnitude = (halves & 0x7c00u) == 0x7c00u ? halves << 13 | kInf : finite;
    const Words value = (magnitude & 0x7fffffffu) | (halves & 0x8000u) << 16;
    const auto product = reinterpret<Words>(reinterpret<Floats>(value) * factor);

    // Adding 0.5 leaves the float's last place worth 2^-24, a float16 subnormal's.
    const Words size = product & 0x7fffffffu;
    const Words subnormal = reinterpret<Words>(reinterpret<Floats>(size) + 0.5f) - 0x3f000000u;
    const Words normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
    const Words beyond = size > kInf ? Words{} + 0x7e00u : Words{} + 0x7c00u;
    const Words rounded = size >= kOverflow ? beyond : size < kSmallestNormal ? subnormal : normal;
    return rounded | (product >> 16 & 0x8000u);
  }

  static void scale_halves(char* address, float factor) {
    const auto pairs = load<Words>(address);
    store(address, scale(pairs & 0xffffu, factor) | scale(pairs >> 16, factor) << 16);
  }
#endif

  static Halves widen_bytes(const char* address) {
    return __builtin_convertvector(load<Vector<uint8_t, kBytes / 2>>(address), Halves);
  }
};

}  // namespace

const Kernels kBaselineKernels = kKernelsFor<Baseline>;

}  // namespace nancheck::cpu
