#include "layout.h"

#include <algorithm>
#include <utility>

namespace nancheck {
namespace {

// Adds an outer dimension, joining it to the last one where it continues it.
bool append(Layout& layout, Layout::Dim dim) {
  if (layout.ndim > 0) {
    Layout::Dim& inner = layout.dims[layout.ndim - 1];
    if (inner.size * inner.stride == dim.stride) {
      inner.size *= dim.size;
      return true;
    }
  }
  if (layout.ndim == Layout::kMaxDims) return false;
  layout.dims[layout.ndim++] = dim;
  return true;
}

void sort_and_join(Layout& layout) {
  const int ndim = layout.ndim;
  for (int i = 1; i < ndim; ++i) {
    for (int j = i; j > 0 && layout.dims[j].stride < layout.dims[j - 1].stride; --j) {
      std::swap(layout.dims[j], layout.dims[j - 1]);
    }
  }
  layout.ndim = 0;
  for (int i = 0; i < ndim; ++i) append(layout, layout.dims[i]);
}

}  // namespace

int64_t Layout::extent() const {
  if (count == 0) return 0;
  int64_t last = 0;
  for (int i = 0; i < ndim; ++i) last += (dims[i].size - 1) * dims[i].stride;
  return last + 1;
}

bool any_overlap(std::vector<Layout> layouts) {
  const auto start = [](const Layout& layout) { return reinterpret_cast<uintptr_t>(layout.data); };
  std::sort(layouts.begin(), layouts.end(),
            [&](const Layout& a, const Layout& b) { return start(a) < start(b); });
  uintptr_t end = 0;
  for (const Layout& layout : layouts) {
    if (layout.count == 0) continue;
    if (start(layout) < end) return true;
    end = start(layout) + layout.bytes();
  }
  return false;
}

std::optional<Layout> make_layout(void* data, Dtype dtype, int parts, int ndim,
                                  const int64_t* sizes, const int64_t* strides) {
  Layout layout{};
  layout.data = static_cast<char*>(data);
  layout.dtype = dtype;
  for (int i = 0; i < ndim; ++i) {
    if (sizes[i] == 0) {
      layout.count = 0;
      return layout;
    }
  }
  layout.count = parts;
  if (parts > 1) append(layout, {parts, 1});
  for (int i = ndim - 1; i >= 0; --i) {
    if (sizes[i] == 1) continue;
    if (strides[i] == 0) {
      layout.copies *= static_cast<double>(sizes[i]);
      continue;
    }
    if (strides[i] < 0 || !append(layout, {sizes[i], strides[i] * parts})) return std::nullopt;
    layout.count *= sizes[i];
  }
  sort_and_join(layout);
  return layout;
}

}  // namespace nancheck
