// The loops, instantiated for one target. Include target.h first.
//
// A target provides its vector width, kBytes, and the conversions that compilers do badly:
//   widen_halves(address, low, high)   float16 lanes to two vectors of floats, any order or sign
//   widen_bytes(address)               kBytes / 2 bytes to 16-bit lanes
//   scale_halves(address, factor)      multiplies a vector of float16 in place
#pragma once

#include "scale_loop.h"
#include "scan_loop.h"

namespace nancheck::cpu {
namespace {

template <class Target, class Format>
constexpr Kernel kKernelFor = {&ScanLoop<Target, Format>::scan, &ScaleLoop<Target, Format>::scale};

// In the order of Dtype.
template <class Target>
constexpr Kernels kKernelsFor = {Kernel{&ScanLoop<Target, Float8E4M3>::scan, nullptr},
                                 Kernel{&ScanLoop<Target, Float8E5M2>::scan, nullptr},
                                 kKernelFor<Target, Float16>,
                                 kKernelFor<Target, BFloat16>,
                                 kKernelFor<Target, Float32>,
                                 kKernelFor<Target, Float64>};

}  // namespace
}  // namespace nancheck::cpu
