// Shares a list of tensors among the threads of torch's own pool.
#pragma once

#include <cstdint>
#include <functional>

#include "../layout.h"
#include "../record.h"

namespace nancheck::cpu {

// The signature of torch_parallel_for, which is part of torch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

// Until this is called, everything runs on the caller's thread.
void set_parallel_for(ParallelFor parallel_for);

// Tensors are cut at fixed places, so that a norm does not depend on the number of threads.
// A chunk takes some 2 us from cache, about what waking a thread costs.
inline constexpr int64_t kChunkBytes = 256 * 1024;

using ChunkRecord = std::function<Record(const Layout& layout, int64_t first, int64_t count)>;

// Sets records[i] to the merged records of the chunks of layouts[i].
void merge_chunks(const Layout* layouts, int64_t count, const ChunkRecord& chunk_record,
                  Record* records);

}  // namespace nancheck::cpu
