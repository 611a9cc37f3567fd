// Feeds an engine from one contiguous run to another, at the speed of a copy.
#pragma once

#include "core/space.h"
#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"

namespace pace::cuda {

// The body is whole, aligned packs of out. The few elements around it go to one more block.
struct Run {
  const Pack* x;  // the aligned pack in which the body's x starts
  Pack* out;
  int64_t packs;
  int skew_bytes;  // how far into that pack
  int head, tail;  // elements before and after the body
};

inline Run split_run(const Elements& part) {
  constexpr int kLineBytes = 128, kPackBytes = sizeof(Pack);
  const int size = size_of(part.dtype);
  const int64_t bytes = part.space.count * size;
  const uintptr_t x = uintptr_t(part.x.data), out = uintptr_t(part.out.data);
  const int skew = (x - out) % kPackBytes;
  int64_t head = -out % kLineBytes;
  // Skewed packs are read with the bytes around them, which must belong to x too.
  if (head < skew) head += kLineBytes;
  head = smaller(head, bytes);
  const int64_t packs =
      larger<int64_t>(bytes - head - (skew ? kPackBytes - skew : 0), 0) / kPackBytes;
  return {reinterpret_cast<const Pack*>(x + head - skew),
          reinterpret_cast<Pack*>(out + head),
          packs,
          skew,
          int(head / size),
          int((bytes - head - packs * kPackBytes) / size)};
}

// Moves each pack on by `skew_bytes`. It then ends in the next lane's, or for the last lane in the
// first lane's next, of which `following` is the last.
template <class S, int kBytes = sizeof(S), int K>
PACE_DEVICE void unskew(Pack (&packs)[K], const Pack& following, int skew_bytes) {
  if constexpr (kBytes + sizeof(S) < sizeof(Pack)) {
    if (skew_bytes != kBytes) return unskew<S, kBytes + sizeof(S)>(packs, following, skew_bytes);
  }
  const int lane = threadIdx.x % kWarp;
  PACE_EACH(k, K) {
    Pack next{};
    PACE_EACH(w, ceil_div(kBytes, 4)) {
      const uint32_t below = k + 1 < K ? packs[(k + 1) % K].word[w] : following.word[w];
      next.word[w] = __shfl_sync(kAllLanes, lane == 0 ? below : packs[k].word[w], lane + 1);
    }
    packs[k] = slide<kBytes>(packs[k], next);
  }
}

template <class Engine>
__global__ void __launch_bounds__(kResidentThreads)
    contiguous_kernel(const Run run, const Schedule schedule, const pace_dtype dtype,
                      const __grid_constant__ typename Engine::Source source) {
  using S = typename Engine::Stored;
  constexpr int kPacks = Engine::kPacks;
  const int lane = threadIdx.x % kWarp;
  const int tile = blockDim.x * kPacks, step = schedule.interleaved * tile;
  // A warp takes kPacks rows of 32 neighbouring packs. `left` counts from this lane's first.
  int64_t first = schedule.first_tile(blockIdx.x) * tile + (threadIdx.x - lane) * kPacks + lane;
  int left = int(clamp<int64_t>(run.packs - first, -kWarp, INT32_MAX));
  int rounds = schedule.rounds;

  // The last block takes the edges, one element a thread.
  const bool on_edges = blockIdx.x == schedule.blocks;
  const auto edge_index = [&] {
    const int edge = int(threadIdx.x) - run.head;
    return edge < 0 ? edge : run.packs * kPackSize<S> + edge;
  };

  Pack packs[kPacks] = {}, following = {};
  const auto load = [&] {
    const Pack* x = run.x + first;
    const int readable = left + (run.skew_bytes != 0);
    PACE_EACH(k, kPacks) packs[k] = k * kWarp < readable ? x[k * kWarp] : Pack{};
    following =
        run.skew_bytes && lane == 0 && kPacks * kWarp < readable ? x[kPacks * kWarp] : Pack{};
    if (schedule.ahead && schedule.ahead + kPacks * kWarp < left) {
      PACE_EACH(k, kPacks) prefetch_to_l2(x + schedule.ahead + k * kWarp);
    }
  };
  if (!on_edges) {
    load();
  } else if (threadIdx.x < run.head + run.tail) {
    const char* body = reinterpret_cast<const char*>(run.x) + run.skew_bytes;
    packs[0] = pack_of<S>({reinterpret_cast<const S*>(body)[edge_index()]});
  }

  Engine::run(source, dtype, [&](const Engine& engine) {
    PACE_NO_UNROLL
    while (true) {
      if (run.skew_bytes && !on_edges) unskew<S>(packs, following, run.skew_bytes);
      engine(packs, false, packs, {});
      if (on_edges) break;
      PACE_EACH(k, kPacks) {
        if (k * kWarp < left) run.out[first + k * kWarp] = packs[k];
      }
      first += step;
      left -= step;
      if (--rounds == 0 || left + lane <= 0) break;
      load();
    }
  });
  if (on_edges && threadIdx.x < run.head + run.tail) {
    reinterpret_cast<S*>(run.out)[edge_index()] = element_of<S>(packs[0], 0);
  }
}

template <class Engine>
void launch_contiguous(const Launcher& launcher, const Elements& part,
                       const typename Engine::Source& source, int shared_bytes) {
  const Run run = split_run(part);
  Tiling tiling = tile_packs(launcher.device(), shared_bytes, run.packs, Engine::kPacks);
  if (run.head + run.tail > 0) ++tiling.grid.blocks;
  launcher.launch(contiguous_kernel<Engine>, tiling.grid, run, tiling.schedule, part.dtype, source);
}

}  // namespace pace::cuda
