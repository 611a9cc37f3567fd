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
  int prefetch;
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
          int((bytes - head - packs * kPackBytes) / size),
          int(knob("PF", 0))};
}

// The pack that starts `skew_bytes` into this lane's. It ends in the next lane's, or for the last
// lane in the first lane's `following`.
template <class S, int kBytes = sizeof(S)>
PACE_DEVICE Pack unskew(const Pack& own, const Pack& following, int skew_bytes) {
  if constexpr (kBytes + sizeof(S) < sizeof(Pack)) {
    if (skew_bytes != kBytes) return unskew<S, kBytes + sizeof(S)>(own, following, skew_bytes);
  }
  const int lane = threadIdx.x % kWarp;
  Pack next{};
  PACE_EACH(w, ceil_div(kBytes, 4)) {
    next.word[w] = __shfl_sync(kAllLanes, lane == 0 ? following.word[w] : own.word[w], lane + 1);
  }
  return slide<kBytes>(own, next);
}

template <class Engine>
__global__ void __launch_bounds__(kResidentThreads)
    contiguous_kernel(const Run run, const int loads, const int rounds, const pace_dtype dtype,
                      const __grid_constant__ typename Engine::Source source) {
  using S = typename Engine::Stored;
  const int lane = threadIdx.x % kWarp;
  const int tile = blockDim.x * loads;
  // A warp takes `loads` rows of 32 neighbouring packs. `left` counts from its first.
  const int64_t block_first = int64_t(blockIdx.x) * rounds * tile;
  const int warp_offset = (threadIdx.x - lane) * loads;
  const Pack* x = run.x + block_first + warp_offset + lane;
  Pack* out = run.out + block_first + warp_offset + lane;
  int left = int(smaller<int64_t>(run.packs - block_first, INT32_MAX / 2)) - warp_offset;

  const bool on_edges = block_first >= run.packs;
  const int edge = int(threadIdx.x) - run.head;
  const int64_t edge_index = edge < 0 ? edge : run.packs * kPackSize<S> + edge;

  Pack queue[kLoadsInFlight + 1] = {};
  const auto load_tile = [&] {
    const bool skewed = run.skew_bytes != 0;
    const int readable = smaller(left, kWarp * loads) + skewed - lane;
    PACE_EACH(l, kLoadsInFlight + 1) {
      if (l * kWarp < readable) queue[l] = x[l * kWarp];
    }
  };
  if (!on_edges) {
    load_tile();
  } else if (edge < run.tail) {
    const char* body = reinterpret_cast<const char*>(run.x) + run.skew_bytes;
    queue[0] = pack_of<S>({reinterpret_cast<const S*>(body)[edge_index]});
  }
  const Engine engine(source, dtype);
  if (on_edges) left = 1;

  PACE_NO_UNROLL
  for (int round = 1; left > 0; ++round) {
    const int row_end = smaller(left, kWarp * loads);
    if (run.prefetch && round + run.prefetch <= rounds && lane < 4 * loads &&
        run.prefetch * tile + 8 * lane < left)
      prefetch_to_l2(x + run.prefetch * tile + 7 * lane);
    PACE_NO_UNROLL
    for (int row = 0; row < row_end; row += kWarp) {
      Pack pack = queue[0];
      if (run.skew_bytes && !on_edges) pack = unskew<S>(pack, queue[1], run.skew_bytes);
      PACE_EACH(l, kLoadsInFlight) queue[l] = queue[l + 1];
      pack = engine(pack, false, pack, kPackSize<S>);
      if (on_edges) {
        if (edge < run.tail) reinterpret_cast<S*>(run.out)[edge_index] = element_of<S>(pack, 0);
      } else if (row + lane < left) {
        out[row] = pack;
      }
    }
    if (round == rounds) break;
    x += tile;
    out += tile;
    left -= tile;
    load_tile();
  }
}

template <class Engine>
void launch_contiguous(const Launcher& launcher, const Elements& part,
                       const typename Engine::Source& source, int shared_bytes) {
  const Run run = split_run(part);
  Tiling tiling = tile_packs(launcher.device(), shared_bytes, run.packs, kLoadsInFlight);
  if (run.head + run.tail > 0) ++tiling.grid.blocks;
  launcher.launch(contiguous_kernel<Engine>, tiling.grid, run, tiling.loads, tiling.rounds,
                  part.dtype, source);
}

}  // namespace pace::cuda
