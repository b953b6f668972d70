// Every call to the CUDA runtime is here. That runtime is this module's own, linked statically.
// It shares the driver's primary contexts and streams with torch's, but not its record of errors.
#include <cuda_runtime.h>

#include <stdexcept>

#include "kernels.cuh"
#include "launcher.h"

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#error "Torch's stream 0 is the legacy default stream; build without --default-stream per-thread"
#endif

namespace nancheck::cuda {
namespace {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(call) + " failed with " + cudaGetErrorName(status) + ": " +
                           cudaGetErrorString(status));
}

int current_device() {
  int current = -1;
  check(cudaGetDevice(&current), "cudaGetDevice");
  return current;
}

void require_current(int device) {
  const int current = current_device();
  if (current == device) return;
  throw std::runtime_error("the kernels were to run on device " + std::to_string(device) +
                           ", but the current one is " + std::to_string(current));
}

// Unlike <<<>>>, this returns the launch's own status.
template <class Plan>
void launch(void (*kernel)(Plan), Plan& plan, void* stream) {
  static_assert(sizeof plan <= kMaxArgumentBytes);
  void* arguments[] = {&plan};  // copied before the call returns, during a capture too
  check(cudaLaunchKernel(kernel, dim3(plan.blocks()), dim3(kThreads), arguments, 0,
                         static_cast<cudaStream_t>(stream)),
        "cudaLaunchKernel");
}

template <class Body>
void with_format(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat8E4M3:
      return body(Float8E4M3{});
    case Dtype::kFloat8E5M2:
      return body(Float8E5M2{});
    case Dtype::kFloat16:
      return body(Float16{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat32:
      return body(Float32{});
    case Dtype::kFloat64:
      return body(Float64{});
  }
}

template <bool Scales>
void launch_lists(const Layout* layouts, int64_t count, const Factor& factor, Record* records,
                  Scratch* scratch, void* stream) {
  plan_lists(layouts, count, factor, records, scratch, [stream](Dtype dtype, ListPlan& plan) {
    with_format(dtype, [&](auto format) {
      using Format = decltype(format);
      // Nothing scales float8, so only empty tensors of it come here to be scaled.
      constexpr bool kScales = Scales && sizeof(typename Format::Stored) > 1;
      launch(list_kernel<Format, kScales>, plan, stream);
    });
  });
}

}  // namespace

Build build() { return {NANCHECK_CUDA_ARCHITECTURES, CUDART_VERSION, ""}; }

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
  return version;
}

Launcher::Launcher(int device, void* stream, void* scratch)
    : device_(device), stream_(stream), scratch_(scratch) {
  require_current(device_);
  check(cudaMemsetAsync(scratch_, 0, sizeof(Scratch::tickets), static_cast<cudaStream_t>(stream_)),
        "cudaMemsetAsync");
}

bool Launcher::is_current() const { return current_device() == device_; }

void Launcher::scan(const Layout* layouts, int64_t count, Record* records) const {
  require_current(device_);
  auto* const scratch = static_cast<Scratch*>(scratch_);
  // A hook's one tensor is spared the 4 KB of a list's arguments.
  if (count > 1) launch_lists<false>(layouts, count, {}, records, scratch, stream_);
  for (int64_t i = 0; i < count; ++i) {
    if (count > 1 && fits_a_list(layouts[i])) continue;
    TensorPlan plan = plan_tensor(layouts[i], records + i, scratch);
    with_format(layouts[i].dtype,
                [&](auto format) { launch(tensor_kernel<decltype(format)>, plan, stream_); });
  }
}

void Launcher::scale(const Layout* layouts, int64_t count, const Factor& factor,
                     Record* records) const {
  require_current(device_);
  launch_lists<true>(layouts, count, factor, records, static_cast<Scratch*>(scratch_), stream_);
}

}  // namespace nancheck::cuda
