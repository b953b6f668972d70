// A tensor's elements as few, long runs of memory. A record does not depend on the order of the
// elements, so dimensions may be sorted and joined freely.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats.h"

namespace nancheck {

struct Layout {
  // Joined dimensions; a tensor that needs more goes to the plain-torch path.
  static constexpr int kMaxDims = 8;

  struct Dim {
    int64_t size;
    int64_t stride;  // in elements, positive
  };

  char* data;
  Dtype dtype;
  int ndim = 0;
  Dim dims[kMaxDims];  // innermost first
  int64_t count = 1;   // elements to read
  double copies = 1;   // how often broadcasting repeats each of them

  bool dense() const { return ndim == 0 || (ndim == 1 && dims[0].stride == 1); }
  bool scalable() const { return dense() && copies == 1 && size_of(dtype) > 1; }
  int64_t bytes() const { return count * size_of(dtype); }

  // Elements from the first to just past the last.
  int64_t extent() const;
};

// Whether any two of these dense layouts share memory.
bool any_overlap(std::vector<Layout> layouts);

// `parts` is 2 for a complex tensor, whose strides count pairs of `dtype`, and otherwise 1.
std::optional<Layout> make_layout(void* data, Dtype dtype, int parts, int ndim,
                                  const int64_t* sizes, const int64_t* strides);

}  // namespace nancheck
