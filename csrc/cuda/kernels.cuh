// The kernels: one tensor in any layout, and a list of dense ones to scan or to scale.
#pragma once

#include "accumulator.cuh"
#include "reduce.cuh"

namespace nancheck::cuda {

// With `Scales`, it multiplies first, unless the factor is 1.
template <class Format, bool Scales>
__device__ __forceinline__ void add_dense(Accumulator<Format>& accumulator, char* data,
                                          int64_t count, Share share, Real<Format> factor = 1,
                                          bool stores = false) {
  using Stored = typename Format::Stored;
  constexpr int kElements = Vector<Format>::kElements;
  constexpr int kTile = kThreads * kLoadsInFlight;
  auto* const elements = reinterpret_cast<Stored*>(data);
  const int64_t to_boundary =
      (0 - reinterpret_cast<uintptr_t>(data)) % kVectorBytes / sizeof(Stored);
  const int64_t head = count < to_boundary ? count : to_boundary;
  const int64_t vectors = (count - head) / kElements;
  auto* const body = reinterpret_cast<Vector<Format>*>(elements + head);

  for (int64_t first = share.block * kTile + threadIdx.x; first < vectors;
       first += share.blocks * kTile) {
    const int left = static_cast<int>(vectors - first < kTile ? vectors - first : kTile);
    Vector<Format>* const mine = body + first;
    Vector<Format> loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (i * kThreads < left) loaded[i] = mine[i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if constexpr (Scales) {
        if (factor != 1 && i * kThreads < left) {
#pragma unroll
          for (Word<Format>& word : loaded[i].words) word = multiply<Format>(word, factor);
          if (stores) mine[i * kThreads] = loaded[i];
        }
      }
      accumulator.add(loaded[i]);
    }
    accumulator.flush();
  }

  // The elements before the first vector and after the last, one for each thread.
  const int64_t edge = threadIdx.x < head ? threadIdx.x : threadIdx.x + vectors * kElements;
  if (share.block == 0 && edge < count) {
    Stored element = elements[edge];
    if constexpr (Scales) {
      if (factor != 1) {
        element = static_cast<Stored>(multiply<Format>(element, factor));
        if (stores) elements[edge] = element;
      }
    }
    accumulator.add({{element}});
    accumulator.flush();
  }
}

// One vector's worth of a run: a single load where it is whole, and else an element at a time.
template <class Format>
__device__ __forceinline__ Vector<Format> gather(const TensorPlan& plan, uint64_t index) {
  using Stored = typename Format::Stored;
  constexpr int kElements = Vector<Format>::kElements;
  constexpr int kPerWord = kElements / Vector<Format>::kWords;
  const Layout& layout = plan.layout;
  uint64_t run = index / plan.vectors_per_run;
  int64_t first = (index - run * plan.vectors_per_run) * kElements;
  const Stored* start = reinterpret_cast<const Stored*>(layout.data);
#pragma unroll 1
  for (int d = 1; d < layout.ndim; ++d) {
    const uint64_t outer = d + 1 < layout.ndim ? run / layout.dims[d].size : 0;
    start += (run - outer * layout.dims[d].size) * layout.dims[d].stride;
    run = outer;
  }

  const int64_t size = layout.dims[0].size, stride = layout.dims[0].stride;
  if (stride == 1) {
    first -= reinterpret_cast<uintptr_t>(start) % kVectorBytes / sizeof(Stored);
    if (first >= 0 && first + kElements <= size) {
      return *reinterpret_cast<const Vector<Format>*>(start + first);
    }
  }
  Vector<Format> vector{};
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    if (first + i >= 0 && first + i < size) {
      const Word<Format> element = start[(first + i) * stride];
      vector.words[i / kPerWord] |= element << i % kPerWord * 8 * sizeof(Stored);
    }
  }
  return vector;
}

template <class Format>
__device__ __forceinline__ void add_strided(Accumulator<Format>& accumulator,
                                            const TensorPlan& plan, Share share) {
  constexpr int kTile = 2 * kThreads;
  for (int64_t first = share.block * kTile + threadIdx.x; first < plan.vectors;
       first += share.blocks * kTile) {
    Vector<Format> loaded[2] = {gather<Format>(plan, first), {}};
    if (first + kThreads < plan.vectors) loaded[1] = gather<Format>(plan, first + kThreads);
    accumulator.add(loaded[0]);
    accumulator.add(loaded[1]);
    accumulator.flush();
  }
}

__device__ __forceinline__ Share share_of_list(const ListPlan& plan) {
  const int block = blockIdx.x;
  int low = 0, high = plan.size - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (plan.end_block[middle] > block) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const int first_block = low == 0 ? 0 : plan.end_block[low - 1];
  return {block - first_block, plan.end_block[low] - first_block, first_block, low};
}

template <class Real>
__device__ __forceinline__ Real read_factor(const Factor& factor) {
  if (factor.address == nullptr) return static_cast<Real>(factor.value);
  if (factor.is_double) return static_cast<Real>(*static_cast<const double*>(factor.address));
  return *static_cast<const float*>(factor.address);
}

template <class Format>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    tensor_kernel(const __grid_constant__ TensorPlan plan) {
  const Share share{static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x), 0, 0};
  Accumulator<Format> accumulator;
  if (plan.dense) {
    add_dense<Format, false>(accumulator, plan.layout.data, plan.layout.count, share);
  } else {
    add_strided(accumulator, plan, share);
  }
  Tally<Format> tally = accumulator.tally();
  if (reduce_tensor(tally, share, plan.scratch)) {
    write_record(tally, plan.layout.count, plan.layout.copies, plan.record);
  }
}

template <class Format, bool Scales>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    list_kernel(const __grid_constant__ ListPlan plan) {
  const Real<Format> factor = Scales ? read_factor<Real<Format>>(plan.factor) : 1;
  if (Scales && factor == 1 && plan.factor.records_known) return;
  const Share share = share_of_list(plan);
  const int64_t count = plan.count[share.tensor];
  Accumulator<Format> accumulator;
  add_dense<Format, Scales>(accumulator, plan.data[share.tensor], count, share, factor,
                            plan.factor.stores);
  Tally<Format> tally = accumulator.tally();
  if (reduce_tensor(tally, share, plan.scratch)) {
    write_record(tally, count, 1, plan.records + plan.row[share.tensor]);
  }
}

}  // namespace nancheck::cuda
