// Hands units of work to warps.
//
// Memory is quickest when the whole GPU moves through it as one narrow front. Short-lived blocks
// do that by themselves. Blocks that stage a large table must live long and would drift apart, so
// their warps draw tickets from counters in the workspace.
#pragma once

#include "cuda/runtime.cuh"
#include "cuda/threads.cuh"

namespace pace::cuda {

struct Schedule {
  uint32_t units;
  int rounds, interleaved;
  uint32_t* counters;  // null: each warp takes `rounds` fixed units
  int counter_count;
  int ahead;
};

// Clears the counters if the tiling wants tickets.
inline Schedule start_schedule(const Launcher& launcher, const Tiling& tiling, uint32_t units,
                               void* counters) {
  if (tiling.tickets) launcher.clear(counters, kCounterBytes);
  return {units,
          tiling.rounds,
          tiling.interleaved,
          tiling.tickets ? static_cast<uint32_t*>(counters) : nullptr,
          int(knob("COUNTERS", 32)),
          tiling.units_ahead};
}

// One warp's units. All its lanes make the same calls.
class Turns {
 public:
  // Runs of `interleaved` blocks take their rounds side by side.
  PACE_DEVICE explicit Turns(const Schedule& schedule) : schedule_(schedule) {
    const uint32_t place = blockIdx.x % schedule.interleaved;
    unit = ((blockIdx.x - place) * schedule.rounds + place) * warps() + threadIdx.x / kWarp;
    end_ = schedule.counters ? schedule.units
                             : smaller(schedule.units, unit + schedule.rounds * stride());
  }

  PACE_DEVICE bool is_done() const { return unit >= end_; }

  // Asks for the next unit early, so that the answer has come by the time of advance().
  PACE_DEVICE void reserve() {
    if (schedule_.counters && threadIdx.x % kWarp == 0) {
      ticket_ = atomicAdd(
          schedule_.counters + (unit & (schedule_.counter_count - 1)) * (kCounterSpacing / 4), 1);
    }
  }

  // A warp keeps to the units of one counter: those with the same remainder as its first.
  PACE_DEVICE void advance() {
    if (schedule_.counters)
      unit = __shfl_sync(kAllLanes, ticket_, 0) * schedule_.counter_count +
             (unit & (schedule_.counter_count - 1));
    unit += stride();
  }

  uint32_t unit;

 private:
  PACE_DEVICE static uint32_t warps() { return blockDim.x / kWarp; }
  PACE_DEVICE uint32_t stride() const { return schedule_.interleaved * warps(); }

  const Schedule& schedule_;
  uint32_t end_, ticket_ = 0;
};

}  // namespace pace::cuda
