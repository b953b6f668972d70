#include "threads.h"

#include <stdexcept>
#include <vector>

namespace nancheck::cpu {
namespace {

ParallelFor pool = nullptr;

struct Chunk {
  int64_t position;  // of its first byte, were all tensors laid end to end
  int64_t tensor, first, count;
  Record record;
};

struct Work {
  const Layout* layouts;
  const ChunkRecord& chunk_record;
  std::vector<Chunk> chunks;
};

// Threads get equal ranges of bytes, and take the chunks that start in theirs.
void run_range(int64_t begin, int64_t end, void* context) {
  Work& work = *static_cast<Work*>(context);
  auto chunk = std::partition_point(work.chunks.begin(), work.chunks.end(),
                                    [&](const Chunk& c) { return c.position < begin; });
  for (; chunk != work.chunks.end() && chunk->position < end; ++chunk) {
    chunk->record = work.chunk_record(work.layouts[chunk->tensor], chunk->first, chunk->count);
  }
}

}  // namespace

void set_parallel_for(ParallelFor parallel_for) { pool = parallel_for; }

void merge_chunks(const Layout* layouts, int64_t count, const ChunkRecord& chunk_record,
                  Record* records) {
  Work work{layouts, chunk_record, {}};
  int64_t chunks = count, bytes = 0;
  for (int64_t i = 0; i < count; ++i) chunks += layouts[i].bytes() / kChunkBytes;
  work.chunks.reserve(chunks);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t size = size_of(layouts[i].dtype), step = kChunkBytes / size;
    for (int64_t first = 0; first < layouts[i].count; first += step) {
      const int64_t elements = std::min(step, layouts[i].count - first);
      work.chunks.push_back({bytes, i, first, elements, {}});
      bytes += elements * size;
    }
  }

  if (pool == nullptr || bytes < 2 * kChunkBytes) {
    run_range(0, bytes, &work);
  } else if (pool(0, bytes, kChunkBytes, run_range, &work) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }

  std::fill_n(records, count, Record{});
  for (const Chunk& chunk : work.chunks) merge(records[chunk.tensor], chunk.record);
}

}  // namespace nancheck::cpu
