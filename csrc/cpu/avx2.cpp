#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

NANCHECK_BEGIN_TARGET("avx2,fma,f16c")

#include "block_loop.h"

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

  static Halves widen_bytes(const char* address) {
    return reinterpret<Halves>(_mm256_cvtepu8_epi16(load<__m128i>(address)));
  }
};

}  // namespace

const Kernels kAvx2Kernels = kKernelsFor<Avx2>;

}  // namespace nancheck::cpu

NANCHECK_END_TARGET

#endif
