#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

NANCHECK_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")

#include "kernels.h"

namespace nancheck::cpu {
namespace {

struct Avx512 {
  static constexpr int kBytes = 64;
  using Halves = Vector<uint16_t, kBytes>;
  using Floats = Vector<float, kBytes>;

  // The all-ones masks cost nothing; without them GCC 12 warns inside its own header.
  static void widen_halves(const char* address, Floats& low, Floats& high) {
    low = _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(address));
    high = _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(address + 32));
  }

  static void scale_halves(char* address, float factor) {
    Floats low, high;
    widen_halves(address, low, high);
    store(address, _mm512_maskz_cvtps_ph(0xffff, low * factor, _MM_FROUND_TO_NEAREST_INT));
    store(address + 32, _mm512_maskz_cvtps_ph(0xffff, high * factor, _MM_FROUND_TO_NEAREST_INT));
  }

  static Halves widen_bytes(const char* address) {
    return reinterpret<Halves>(_mm512_cvtepu8_epi16(load<__m256i>(address)));
  }
};

}  // namespace

const Kernels kAvx512Kernels = kKernelsFor<Avx512>;

}  // namespace nancheck::cpu

NANCHECK_END_TARGET

#endif
