// The 128-bit path that every processor of an architecture has: SSE2 or NEON.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "target.h"

#include "block_loop.h"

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
#endif

  static Halves widen_bytes(const char* address) {
    return __builtin_convertvector(load<Vector<uint8_t, kBytes / 2>>(address), Halves);
  }
};

}  // namespace

const Kernels kBaselineKernels = kKernelsFor<Baseline>;

}  // namespace nancheck::cpu
