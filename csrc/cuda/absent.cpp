// Stands in for launcher.cu. setup.py says why, in NANCHECK_CUDA_MISSING.
#include <stdexcept>

#include "launcher.h"

namespace nancheck::cuda {

Build build() { return {"", 0, NANCHECK_CUDA_MISSING}; }

int driver_version() { return 0; }

Launcher::Launcher(int device, void* stream, void* scratch)
    : device_(device), stream_(stream), scratch_(scratch) {
  throw std::runtime_error(NANCHECK_CUDA_MISSING);
}

bool Launcher::is_current() const { return false; }

void Launcher::scan(const Layout*, int64_t, Record*) const {}

void Launcher::scale(const Layout*, int64_t, const Factor&, Record*) const {}

}  // namespace nancheck::cuda
