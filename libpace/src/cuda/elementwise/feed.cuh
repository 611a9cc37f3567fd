// The kernel that feeds an engine from memory, at the speed of a copy.
#pragma once

#include "cuda/elementwise/chunks.cuh"
#include "cuda/elementwise/schedule.cuh"

namespace pace::cuda {

constexpr bool kPrefetches = PACE_PREFETCH;

// Without kMayGate, the registers that a gate would take are free.
template <class Engine, bool kMayGate>
__global__ void __launch_bounds__(kResidentThreads)
    feed_kernel(const __grid_constant__ ChunkSpace space, const __grid_constant__ Schedule schedule,
                const pace_dtype dtype, const __grid_constant__ typename Engine::Source source) {
  using Chunk = Chunk<typename Engine::Stored, Engine::kPacks>;
  const bool has_gate = kMayGate && space.gate.data;
  ChunkQueue queue(schedule);
  // The first chunk is on its way while the table is staged. Only L2 sees the previous kernel's
  // writes, should that still be running.
  if (schedule.stages_early) {
    Chunk(space, queue.chunk).template prefetch<Cache::kL2>(has_gate);
  } else {
    wait_for_previous_kernel();
    Chunk(space, queue.chunk).template prefetch<Cache::kL1>(has_gate);
  }
  Engine::run(source, dtype, [&](const Engine& engine) {
    if (schedule.stages_early) wait_for_previous_kernel();
    PACE_NO_UNROLL
    while (!queue.is_done()) {
      const Chunk chunk(space, queue.chunk);
      typename Chunk::Packs packs, gate = {};
      queue.advance([&] { chunk.load(packs, has_gate, gate); });
      // This keeps loads in flight during the arithmetic, and costs no registers.
      if (kPrefetches && !queue.is_done()) {
        Chunk(space, queue.chunk).template prefetch<Cache::kL2>(has_gate);
      }
      engine(packs, has_gate, gate, chunk);
      if (!kMayGate || space.out.data) chunk.store(packs);
    }
  });
}

template <class Engine, bool kMayGate>
void feed(const Launcher& launcher, const Elements& elements, const typename Engine::Source& source,
          int shared_bytes, FeedAids aids, int most_elements_per_block = kMostElementsPerLaunch) {
  using S = typename Engine::Stored;
  constexpr int kSize = Chunk<S, Engine::kPacks>::kSize;
  for_each_launch(elements, [&](const Elements& part) {
    const ChunkSpace space = chunk_space(part, kSize);
    const int chunks = ceil_div(space.count + space.lead, kSize);
    const Tiling tiling = tile_chunks(launcher.device(), shared_bytes, chunks, kSize * sizeof(S),
                                      aids.counters != nullptr, most_elements_per_block / kSize);
    launcher.launch(feed_kernel<Engine, kMayGate>, tiling.grid, space,
                    start_schedule(launcher, tiling, chunks, aids), part.dtype, source);
  });
}

}  // namespace pace::cuda
