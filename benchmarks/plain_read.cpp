// The peer that no scan can beat: it reads every byte and does next to nothing with it.
#include <atomic>
#include <cstdint>
#include <cstring>

namespace {

typedef uint64_t Line __attribute__((vector_size(64)));
constexpr int64_t kStep = 4 * sizeof(Line);

struct Job {
  const char* data;
  std::atomic<uint64_t> bits;
};

// It prefetches as the scan does, so that the scan cannot win by that alone.
void read_steps(int64_t begin, int64_t end, void* context) {
  Job& job = *static_cast<Job*>(context);
  const char* data = job.data;
  Line bits[4] = {};
  for (int64_t step = begin; step < end; ++step) {
    for (int i = 0; i < 4; ++i) {
      const char* address = data + step * kStep + i * sizeof(Line);
      __builtin_prefetch(address + 8192);
      Line line;
      std::memcpy(&line, address, sizeof line);
      bits[i] ^= line;
    }
  }
  const Line all = bits[0] ^ bits[1] ^ bits[2] ^ bits[3];
  for (int lane = 0; lane < 8; ++lane) job.bits ^= all[lane];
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
