// The peer that no scan can beat: it reads every byte and does next to nothing with it.
#include <atomic>
#include <cstdint>
#include <cstring>

namespace {

// A vector wider than the processor's would live on the stack, and the read would be the slower.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
typedef uint64_t Words __attribute__((vector_size(kVectorBytes)));
constexpr int kLineBytes = 64, kStep = 4 * kLineBytes;

struct Job {
  const char* data;
  std::atomic<uint64_t> bits;
};

// It prefetches as the scan does, so that the scan cannot win by that alone.
void read_steps(int64_t begin, int64_t end, void* context) {
  Job& job = *static_cast<Job*>(context);
  const char* data = job.data;
  Words bits[4] = {};
  for (int64_t step = begin; step < end; ++step) {
    for (int i = 0; i < kStep / kVectorBytes; ++i) {
      const char* address = data + step * kStep + i * kVectorBytes;
      if (i * kVectorBytes % kLineBytes == 0) __builtin_prefetch(address + 8192);
      Words words;
      std::memcpy(&words, address, sizeof words);
      bits[i % 4] ^= words;
    }
  }
  const Words all = bits[0] ^ bits[1] ^ bits[2] ^ bits[3];
  for (int lane = 0; lane < kVectorBytes / 8; ++lane) job.bits ^= all[lane];
}

}  // namespace

// The exclusive or of all 64-bit words; `bytes` is a multiple of 256.
extern "C" uint64_t plain_read(const char* data, int64_t bytes,
                               int32_t (*parallel_for)(int64_t, int64_t, int64_t,
                                                       void (*)(int64_t, int64_t, void*), void*)) {
  Job job{data, 0};
  parallel_for(0, bytes / kStep, 1024, read_steps, &job);
  return job.bits;
}
