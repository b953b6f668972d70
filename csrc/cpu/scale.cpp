#include "scale.h"

#include "isa.h"
#include "subnormals.h"
#include "threads.h"

namespace nancheck::cpu {
namespace {

// Short enough that memory is still busy with prefetches while the results are scanned from L1.
constexpr int64_t kPieceBytes = 8192;

}  // namespace

void scale(const Layout* layouts, int64_t count, double factor, Record* records) {
  const auto scale_chunk = [factor](const Layout& layout, int64_t first, int64_t elements) {
    const Kernel kernel = (*current_isa().kernels)[static_cast<int>(layout.dtype)];
    const int64_t size = size_of(layout.dtype), piece = kPieceBytes / size;
    Record record;
    for (int64_t done = 0; done < elements; done += piece) {
      char* data = layout.data + (first + done) * size;
      const int64_t length = std::min(piece, elements - done);
      kernel.scale(data, length, factor);  // flushes subnormals if torch's own product would
      const KeepSubnormals while_scanning;
      merge(record, kernel.scan(data, length));
    }
    return record;
  };
  merge_chunks(layouts, count, scale_chunk, records);
}

}  // namespace nancheck::cpu
