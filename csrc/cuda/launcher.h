// The record of tensors on an NVIDIA GPU, and their scaling. launcher.cu implements this, or
// absent.cpp in a build without nvcc.
#pragma once

#include <cstdint>
#include <string>

#include "../layout.h"
#include "../record.h"

namespace nancheck::cuda {

// Just under 1 MiB, so that torch serves it from its pool of small blocks.
inline constexpr int64_t kScratchBytes = 1000 * 1024;

// What the kernels were compiled for, or why there are none.
struct Build {
  std::string architectures;
  int runtime_version;
  std::string missing;
};

Build build();

// As CUDA counts, 13000 for 13.0; 0 without a driver.
int driver_version();

struct Factor {
  const void* address = nullptr;  // on the device; if null, the factor is `value`
  bool is_double = false;
  double value = 1;
  bool records_known = false;  // they describe the tensors already, so a factor of 1 ends the work
  bool stores = true;          // otherwise the products are only recorded
};

// Queues kernels on one stream. It never waits, allocates or copies, so all of it can be captured
// in a graph. A failed CUDA call throws std::runtime_error.
//
// The scratch memory, the records and the tensors are on `device`, which must be the current one:
// only torch can switch devices and back without creating a context on the one that it returns to.
// Launches share the scratch memory, which is safe because the stream runs them in turn.
class Launcher {
 public:
  Launcher(int device, void* stream, void* scratch);

  bool is_current() const;

  void scan(const Layout* layouts, int64_t count, Record* records) const;

  // Records the products. The layouts must be scalable, and must not overlap.
  void scale(const Layout* layouts, int64_t count, const Factor& factor, Record* records) const;

 private:
  int device_;
  void* stream_;
  void* scratch_;
};

// Unlike a CPU, a GPU faults on an address that splits an element.
inline bool can_read(const Layout& layout) {
  return layout.count == 0 || reinterpret_cast<uintptr_t>(layout.data) % size_of(layout.dtype) == 0;
}

}  // namespace nancheck::cuda
