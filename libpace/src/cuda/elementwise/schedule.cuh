// Hands chunks of work to warps.
//
// Memory is quickest when the whole GPU moves through it as one narrow front. Short-lived blocks
// do that by themselves. Blocks that stage a large table must live long and would drift apart, so
// their warps draw tickets, which are the numbers of their next chunks, from atomic counters in
// the workspace.
#pragma once

#include "cuda/runtime.cuh"
#include "cuda/threads.cuh"

namespace pace::cuda {

struct Schedule {
  uint32_t chunks;
  int rounds, interleaved;
  uint32_t* counters;  // null: each warp takes `rounds` fixed chunks
  bool stages_early;   // before the previous kernel has finished
};

// Clears the counters if the tiling wants tickets.
inline Schedule start_schedule(const Launcher& launcher, const Tiling& tiling, uint32_t chunks,
                               FeedAids aids) {
  if (tiling.tickets) launcher.clear(aids.counters, kCounterBytes);
  return {chunks, tiling.rounds, tiling.interleaved,
          tiling.tickets ? static_cast<uint32_t*>(aids.counters) : nullptr, aids.plan_at_rest};
}

// The chunks that one warp takes, one after another. All its lanes make the same calls.
class ChunkQueue {
 public:
  // Runs of `interleaved` blocks take their rounds side by side.
  PACE_DEVICE explicit ChunkQueue(const Schedule& schedule) : schedule_(schedule) {
    const uint32_t place = blockIdx.x % schedule.interleaved;
    // The shuffle tells the compiler that the lanes agree, which frees their registers.
    const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
    chunk = ((blockIdx.x - place) * schedule.rounds + place) * warps() + warp;
    end_ = schedule.counters ? schedule.chunks
                             : smaller(schedule.chunks, chunk + schedule.rounds * stride());
  }

  PACE_DEVICE bool is_done() const { return chunk >= end_; }

  // Moves on to the next chunk, and calls meanwhile() while the ticket is on its way. Each counter
  // hands out the chunks with one remainder, and every warp visits them in turn. So they stay
  // level, and once one is used up the next has had enough visits to be used up too.
  template <class Meanwhile>
  PACE_DEVICE void advance(Meanwhile meanwhile) {
    const uint32_t counter = (chunk + 1) % kCounters;
    uint32_t ticket = 0;
    if (schedule_.counters && threadIdx.x % kWarp == 0) {
      // The compiler would pool an atomicAdd over the warp, and so wait for it here.
      ticket = atomicInc(schedule_.counters + counter * (kCounterSpacing / sizeof(uint32_t)),
                         schedule_.chunks);
    }
    meanwhile();
    if (schedule_.counters) chunk = __shfl_sync(kAllLanes, ticket, 0) * kCounters + counter;
    chunk += stride();
  }

  uint32_t chunk;

 private:
  PACE_DEVICE static uint32_t warps() { return blockDim.x / kWarp; }
  PACE_DEVICE uint32_t stride() const { return schedule_.interleaved * warps(); }

  const Schedule& schedule_;
  uint32_t end_;
};

}  // namespace pace::cuda
