#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

NANCHECK_BEGIN_TARGET("avx2,fma,f16c")

#include "kernels.h"

namespace nancheck::cpu {
namespace {

struct Avx2 {
  static constexpr int kBytes = 32;
  using Halves = Vector<uint16_t, kBytes>;
  using Floats = Vector<float, kBytes>;

  static void widen_halves(const char* address, Floats& low, Floats& high) {
    low = _mm256_cvtph_ps(load<__m128i>(address));
    high = _mm256_cvtph_ps(load<__m128i>(address + 16));
  }

  static void scale_halves(char* address, float factor) {
    Floats low, high;
    widen_halves(address, low, high);
    store(address, _mm256_cvtps_ph(low * factor, _MM_FROUND_TO_NEAREST_INT));
    store(address + 16, _mm256_cvtps_ph(high * factor, _MM_FROUND_TO_NEAREST_INT));
  }

  static Halves widen_bytes(const char* address) {
    return reinterpret<Halves>(_mm256_cvtepu8_epi16(load<__m128i>(address)));
  }
};

}  // namespace

const Kernels kAvx2Kernels = kKernelsFor<Avx2>;

}  // namespace nancheck::cpu

NANCHECK_END_TARGET

#endif
