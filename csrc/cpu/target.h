// Compiles a stretch of a file for an instruction set that the rest of the module may not use.
//
// Per-file compiler flags would also apply to inline library functions, and the linker could then
// pick their AVX-512 copy for everybody. So every header that kernels.h needs comes first.
#pragma once

#include <cstring>
#include <type_traits>

#include "isa.h"
#include "prefetch.h"

#define NANCHECK_PRAGMA(...) _Pragma(#__VA_ARGS__)

#if defined(__clang__)
#define NANCHECK_BEGIN_TARGET(features) \
  NANCHECK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define NANCHECK_END_TARGET NANCHECK_PRAGMA(clang attribute pop)
#else
#define NANCHECK_BEGIN_TARGET(features) \
  NANCHECK_PRAGMA(GCC push_options) NANCHECK_PRAGMA(GCC target(features))
#define NANCHECK_END_TARGET NANCHECK_PRAGMA(GCC pop_options)
#endif
