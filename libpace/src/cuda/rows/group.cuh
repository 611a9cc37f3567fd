// The threads that share a held row, and how they merge their totals: by shuffles within a warp,
// through shared memory within a block, and by messages between the blocks of a cluster.
#pragma once

#include "cuda/rows/held_tiling.h"
#include "cuda/staging.cuh"

namespace pace::cuda {

// It is at the start of shared memory. Merges take turns with its two halves, so that one barrier
// for each is enough.
struct alignas(16) GroupScratch {
  float of_warps[2][kMostRowSums][kResidentThreads / kWarp];
  float of_blocks[2][kMostRowSums][kMostClusterBlocks];
  uint64_t arrivals[2];  // an mbarrier that counts the bytes which have reached of_blocks
};
static_assert(sizeof(GroupScratch) == kGroupScratchBytes);

// The groups of a block wait for each other as they merge, unless each has kOwnBarrier. Those limit
// a multiprocessor to a few blocks.
template <bool kOwnBarrier>
class Group {
 public:
  // All threads of the cluster construct one, and meet at a block's barrier before they merge.
  PACE_DEVICE explicit Group(const RowTiling& tiling) : tiling_(tiling) {
#if __CUDA_ARCH__ >= 900
    if (tiling.grid.cluster == 1) return;
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%0 + 8], 1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(address_of(scratch().arrivals))
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  // This group's place in its block, and this block's in its cluster.
  PACE_DEVICE int index() const { return threadIdx.x * tiling_.group_inverse >> 20; }
  PACE_DEVICE int rank() const { return blockIdx.x & (tiling_.grid.cluster - 1); }

  // This thread's place among all that share its row.
  PACE_DEVICE int member() const { return threadIdx.x + (rank() - index()) * tiling_.group; }

  // Every thread of the group gets the same bits.
  template <class Op, int K>
  PACE_DEVICE void merge(float (&totals)[K]) {
    static_assert(K <= kMostRowSums);
    across_lanes<Op>(totals, tiling_.group);
    if (tiling_.group <= kWarp) return;
    auto& of_warps = scratch().of_warps[++merges_ % 2];
    if (threadIdx.x % kWarp == 0) PACE_EACH(k, K) of_warps[k][threadIdx.x / kWarp] = totals[k];
    const int warps = tiling_.group / kWarp, own = index();
    if (kOwnBarrier) {
      asm volatile("bar.sync %0, %1;" ::"r"(own + 1), "r"(tiling_.group) : "memory");
    } else {
      __syncthreads();
    }
    across_list<Op>(totals, of_warps, own * warps, warps);
    if (!kOwnBarrier && tiling_.grid.cluster > 1) across_blocks<Op>(totals);
  }

 private:
  PACE_DEVICE static GroupScratch& scratch() {
    return *reinterpret_cast<GroupScratch*>(shared_memory());
  }
  PACE_DEVICE static uint32_t address_of(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }

  // Merges over runs of `lanes` lanes, rounded up to a power of two.
  template <class Op, int K>
  PACE_DEVICE static void across_lanes(float (&totals)[K], int lanes) {
    PACE_UNROLL
    for (int reach = 1; reach < kWarp; reach *= 2) {
      if (reach > 1 && reach >= lanes) break;
      PACE_EACH(k, K)
      totals[k] = Op::merge(totals[k], __shfl_xor_sync(kAllLanes, totals[k], reach));
    }
  }

  template <class Op, int K, class Lists>
  PACE_DEVICE static void across_list(float (&totals)[K], const Lists& lists, int first,
                                      int count) {
    const int i = threadIdx.x & ((1 << bit_width(count - 1)) - 1);
    PACE_EACH(k, K) totals[k] = i < count ? lists[k][first + i] : Op::kIdentity;
    across_lanes<Op>(totals, count);
  }

  // Each block sends its totals to all, and waits for theirs. A cluster's barrier would also wait
  // for every store to global memory.
  template <class Op, int K>
  PACE_DEVICE void across_blocks([[maybe_unused]] float (&totals)[K]) const {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    const int blocks = tiling_.grid.cluster;
    auto& of_blocks = scratch().of_blocks[merges_ % 2];
    const uint32_t arrivals = address_of(scratch().arrivals + merges_ % 2);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(arrivals),
                   "r"(blocks * K * 4)
                   : "memory");
    }
    if (threadIdx.x < blocks) {
      PACE_EACH(k, K) {
        asm volatile(
            "{ .reg .b32 place, arrivals;"
            "mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 arrivals, %1, %2;"
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %3, [arrivals]; "
            "}" ::"r"(address_of(&of_blocks[k][rank()])),
            "r"(arrivals), "r"(threadIdx.x), "r"(__float_as_uint(totals[k]))
            : "memory");
      }
    }
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, "
          "0, done; }"
          : "=r"(done)
          : "r"(arrivals), "r"((merges_ - 1) / 2 % 2)
          : "memory");
    }
    across_list<Op>(totals, of_blocks, 0, blocks);
#endif
  }

  const RowTiling& tiling_;
  uint32_t merges_ = 0;
};

}  // namespace pace::cuda
