// The threads that share a streamed row, and how they combine their totals. See StreamTiling.
#pragma once

#include "cuda/rows/stream_tiling.h"
#include "cuda/staging.cuh"

namespace pace::cuda {

// Waits for all threads of the cluster, and sees what they have written to shared memory.
PACE_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
template <class T>
PACE_DEVICE const T* in_block(const T* shared, int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

template <class T>
class Team {
 public:
  PACE_DEVICE explicit Team(const StreamTiling& tiling) : tiling_(tiling) {}

  // This thread's place among the threads of its row, and its row's among those of the block.
  PACE_DEVICE int member() const {
    return ((threadIdx.x & (size() - 1)) >> tiling_.abreast_log2) +
           ((blockIdx.x & (tiling_.grid.cluster - 1)) << tiling_.group_log2);
  }
  PACE_DEVICE int row_in_block() const {
    return (index() << tiling_.abreast_log2) + (threadIdx.x & (abreast() - 1));
  }

  // Merges each total over the row's threads. They all get the same bits.
  template <class Op, int K>
  PACE_DEVICE void merge(T (&totals)[K]) {
    static_assert(K <= kMostRowSums);
    across_lanes<Op>(totals, smaller(size(), kWarp));
    if (size() <= kWarp) return;
    // Merges take turns with two halves of the scratch, so that one barrier for each is enough.
    const int lane = threadIdx.x % kWarp, per_total = blockDim.x / kWarp * abreast() + 1;
    turn_ ^= 1;
    T* const scratch = reinterpret_cast<T*>(shared_memory()) + turn_ * kMostRowSums * per_total;
    if (lane < abreast())
      PACE_EACH(k, K) scratch[k * per_total + threadIdx.x / kWarp * abreast() + lane] = totals[k];
    asm volatile("bar.sync %0, %1;" ::"r"(index() + 1), "r"(size()) : "memory");
    const int count = size() / kWarp * abreast();
    const T* own = scratch + index() * count;
    PACE_EACH(k, K) totals[k] = own[k * per_total + (lane & (count - 1))];
    PACE_NO_UNROLL
    for (int i = lane + kWarp; i < count; i += kWarp)
      PACE_EACH(k, K) totals[k] = Op::merge(totals[k], own[k * per_total + i]);
    across_lanes<Op>(totals, smaller(count, kWarp));
    if (tiling_.grid.cluster == 1) return;
    T* const block_totals = scratch + per_total - 1;
    if (threadIdx.x == 0) PACE_EACH(k, K) block_totals[k * per_total] = totals[k];
    wait_for_cluster();
    const T* theirs = in_block(block_totals, lane & (tiling_.grid.cluster - 1));
    PACE_EACH(k, K) totals[k] = theirs[k * per_total];
    across_lanes<Op>(totals, tiling_.grid.cluster);
  }

  // A block must outlive the other blocks' reads of its shared memory.
  PACE_DEVICE void finish() const {
    if (tiling_.grid.cluster > 1) wait_for_cluster();
  }

 private:
  PACE_DEVICE int abreast() const { return 1 << tiling_.abreast_log2; }
  PACE_DEVICE int size() const { return abreast() << tiling_.group_log2; }
  PACE_DEVICE int index() const {
    return threadIdx.x >> (tiling_.abreast_log2 + tiling_.group_log2);
  }

  template <class Op, int K>
  PACE_DEVICE void across_lanes(T (&totals)[K], int lanes) const {
    PACE_NO_UNROLL
    for (int reach = abreast(); reach < lanes; reach *= 2) PACE_EACH(k, K)
    totals[k] = Op::merge(totals[k], __shfl_xor_sync(kAllLanes, totals[k], reach));
  }

  const StreamTiling& tiling_;
  int turn_ = 0;
};

}  // namespace pace::cuda
