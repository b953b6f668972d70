#include "scan.h"

#include <cstring>

#include "isa.h"
#include "prefetch.h"
#include "subnormals.h"
#include "threads.h"

namespace nancheck::cpu {
namespace {

// Shorter runs are first copied together: that is cheaper than folding the lanes after each.
constexpr int64_t kLongRunBytes = 4096;
// The copy and its source then share L1.
constexpr int64_t kGatherBytes = 8192;

// The processor's own prefetcher does not follow the jumps between short runs.
constexpr int64_t kRunsAhead = 4;

// Walks the runs of the innermost dimension, from a given element on.
class Cursor {
 public:
  Cursor(const Layout& layout, int64_t first) : layout_(layout) {
    for (int d = 0; d < layout.ndim; ++d) {
      index_[d] = first % layout.dims[d].size;
      first /= layout.dims[d].size;
      offset_ += index_[d] * layout.dims[d].stride;
    }
  }

  const char* address() const { return layout_.data + offset_ * size_of(layout_.dtype); }
  int64_t left_in_run() const { return layout_.dims[0].size - index_[0]; }

  // By at most left_in_run().
  void advance(int64_t elements) {
    for (int d = 0; d < layout_.ndim; ++d, elements = 1) {
      const Layout::Dim& dim = layout_.dims[d];
      index_[d] += elements;
      offset_ += elements * dim.stride;
      if (index_[d] < dim.size) return;
      index_[d] = 0;
      offset_ -= dim.size * dim.stride;
    }
  }

 private:
  const Layout& layout_;
  int64_t index_[Layout::kMaxDims] = {};
  int64_t offset_ = 0;
};

template <int Size>
void copy_strided(char* to, const char* from, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * Size, from + i * stride * Size, Size);
}

void gather(const Layout& layout, Cursor& cursor, int64_t count, char* to) {
  const int size = size_of(layout.dtype);
  const int64_t stride = layout.dims[0].stride;
  const auto copy = size == 1   ? copy_strided<1>
                    : size == 2 ? copy_strided<2>
                    : size == 4 ? copy_strided<4>
                                : copy_strided<8>;
  const int64_t lookahead = layout.ndim > 1 ? kRunsAhead * layout.dims[1].stride * size : 0;
  while (count > 0) {
    const int64_t run = std::min(count, cursor.left_in_run());
    if (stride == 1) {
      prefetch(cursor.address(), lookahead, run * size);
      std::memcpy(to, cursor.address(), run * size);
    } else {
      copy(to, cursor.address(), run, stride);
    }
    cursor.advance(run);
    to += run * size;
    count -= run;
  }
}

Record scan_chunk(const Layout& layout, int64_t first, int64_t count) {
  const KeepSubnormals on_this_thread;
  const ScanBlock scan_block = (*current_isa().kernels)[static_cast<int>(layout.dtype)].scan;
  const int64_t size = size_of(layout.dtype), block = kBlockBytes / size;
  Record record;
  if (layout.dense()) {
    for (int64_t done = 0; done < count; done += block) {
      merge(record, scan_block(layout.data + (first + done) * size, std::min(block, count - done)));
    }
    return record;
  }

  const bool long_runs = layout.dims[0].stride == 1 && layout.dims[0].size * size >= kLongRunBytes;
  alignas(64) char gathered[kGatherBytes];
  Cursor cursor(layout, first);
  while (count > 0) {
    int64_t taken = std::min(long_runs ? block : kGatherBytes / size, count);
    if (long_runs) {
      taken = std::min(taken, cursor.left_in_run());
      merge(record, scan_block(cursor.address(), taken));
      cursor.advance(taken);
    } else {
      gather(layout, cursor, taken, gathered);
      merge(record, scan_block(gathered, taken));
    }
    count -= taken;
  }
  return record;
}

}  // namespace

void scan(const Layout* layouts, int64_t count, Record* records) {
  const KeepSubnormals while_merging;
  if (count == 1 && layouts->bytes() <= kChunkBytes) {
    *records = scan_chunk(*layouts, 0, layouts->count);  // a hook's case: no allocation
  } else {
    merge_chunks(layouts, count, scan_chunk, records);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (layouts[i].copies != 1 && layouts[i].count > 0) repeat(records[i], layouts[i].copies);
  }
}

}  // namespace nancheck::cpu
