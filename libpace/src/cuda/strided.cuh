// Feeds an engine from operands with any strides, using whole packs wherever memory allows.
#pragma once

#include "core/space.h"
#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"

namespace pace::cuda {

// A thread's batch: K packs, `step` elements apart. counts[k] of each are within the array.
template <int K>
struct Batch {
  int64_t first;
  int step;
  int counts[K];
};

// Reaches a batch in the quickest way that suits all its packs: whole(k, address),
// each(k, e, address) for all elements in turn, or ragged(k). Deciding before the first access
// lets the loads overlap.
template <class S, int K, class Whole, class Each, class Ragged>
PACE_DEVICE void reach(const Space& space, const Operand& operand, const Batch<K>& batch,
                       Whole whole, Each each, Ragged ragged) {
  constexpr int kSize = kPackSize<S>;
  const int64_t stride = operand.strides[0];
  char* address[K];
  int in_row[K];
  bool in_plane = batch.counts[K - 1] == kSize, packed = in_plane && stride == sizeof(S);
  PACE_EACH(k, K) {
    const int64_t first = batch.first + k * batch.step;
    if (operand.dense) {
      address[k] = operand.data + first * sizeof(S);
      in_row[k] = kSize;
    } else {
      const Place place = space.place(operand, first);
      address[k] = place.address;
      in_row[k] = int(smaller<int64_t>(place.left_in_row, kSize));
      in_plane &= place.left_in_plane >= kSize;
    }
    packed &= in_row[k] == kSize && uintptr_t(address[k]) % sizeof(Pack) == 0;
  }
  if (packed) {
    PACE_EACH(k, K) whole(k, reinterpret_cast<Pack*>(address[k]));
  } else if (in_plane) {
    const int64_t to_next_row = operand.strides[1] - (space.width() - 1) * stride;
    const int width = int(smaller<int64_t>(space.width(), kSize));
    PACE_EACH(k, K) {
      PACE_EACH(e, kSize) {
        each(k, e, reinterpret_cast<S*>(address[k]));
        address[k] += e + 1 == in_row[k] ? to_next_row : stride;
        if (e + 1 == in_row[k]) in_row[k] += width;
      }
    }
  } else {
    PACE_EACH(k, K) ragged(k);
  }
}

// Elements past the end read as zero.
template <class S>
__device__ __noinline__ Pack gather_ragged(const Space& space, const Operand& operand,
                                           int64_t first, int count) {
  Pack pack{};
  PACE_NO_UNROLL
  for (int e = count - 1; e >= 0; --e) {
    S last[kPackSize<S>] = {};
    last[kPackSize<S> - 1] = *reinterpret_cast<const S*>(space.address(operand, first + e));
    pack = slide<sizeof(Pack) - sizeof(S)>(pack_of(last), pack);
  }
  return pack;
}

template <class S>
__device__ __noinline__ void scatter_ragged(const Space& space, const Operand& operand,
                                            int64_t first, int count, Pack pack) {
  PACE_NO_UNROLL
  for (int e = 0; e < count; ++e) {
    *reinterpret_cast<S*>(space.address(operand, first + e)) = element_of<S>(pack, 0);
    pack = slide<sizeof(S)>(pack, Pack{});
  }
}

// Unless `ahead_bytes` is 0, it also prefetches what lies that much further on.
template <class S, int K>
PACE_DEVICE void gather(const Space& space, const Operand& operand, const Batch<K>& batch,
                        int64_t ahead_bytes, Pack (&packs)[K]) {
  S elements[kPackSize<S>];
  const auto prefetch = [&](const void* address) {
    if (ahead_bytes) prefetch_to_l2(static_cast<const char*>(address) + ahead_bytes);
  };
  reach<S>(
      space, operand, batch,
      [&](int k, const Pack* address) {
        packs[k] = *address;
        prefetch(address);
      },
      [&](int k, int e, const S* address) {
        elements[e] = *address;
        if (e == 0) prefetch(address);
        if (e == kPackSize<S> - 1) packs[k] = pack_of(elements);
      },
      [&](int k) {
        packs[k] = gather_ragged<S>(space, operand, batch.first + k * batch.step, batch.counts[k]);
      });
}

template <class S, int K>
PACE_DEVICE void scatter(const Space& space, const Operand& operand, const Batch<K>& batch,
                         const Pack (&packs)[K]) {
  reach<S>(
      space, operand, batch, [&](int k, Pack* address) { *address = packs[k]; },
      [&](int k, int e, S* address) { *address = element_of<S>(packs[k], e); },
      [&](int k) {
        scatter_ragged<S>(space, operand, batch.first + k * batch.step, batch.counts[k], packs[k]);
      });
}

// Prefetching goes by whole steps of the outermost dimension, which are the same bytes everywhere.
struct Lookahead {
  int64_t x_bytes, gate_bytes;
  int64_t end;  // batches that start here or later have nothing that far on
};

template <class Engine>
__global__ void __launch_bounds__(kResidentThreads)
    strided_kernel(const __grid_constant__ Elements part, const Schedule schedule,
                   const Lookahead ahead, const __grid_constant__ typename Engine::Source source) {
  using S = typename Engine::Stored;
  constexpr int kSize = kPackSize<S>, kPacks = Engine::kPacks;
  const Space& space = part.space;
  const int step = blockDim.x * kSize;
  const bool has_gate = part.gate.data != nullptr;
  Engine::run(source, part.dtype, [&](const Engine& engine) {
    int64_t first = schedule.first_tile(blockIdx.x) * kPacks * step + threadIdx.x * kSize;
    PACE_NO_UNROLL
    for (int round = 0; round < schedule.rounds && first < space.count; ++round) {
      Batch<kPacks> batch{first, step, {}};
      const int left = int(smaller<int64_t>(space.count - first, INT32_MAX));
      PACE_EACH(k, kPacks) batch.counts[k] = clamp(left - k * step, 0, kSize);
      Pack packs[kPacks], gate[kPacks] = {};
      gather<S>(space, part.x, batch, first < ahead.end ? ahead.x_bytes : 0, packs);
      if (has_gate)
        gather<S>(space, part.gate, batch, first < ahead.end ? ahead.gate_bytes : 0, gate);
      engine(packs, has_gate, gate, batch.counts);
      if (part.out.data) scatter<S>(space, part.out, batch, packs);
      first += schedule.interleaved * kPacks * step;
    }
  });
}

template <class Engine>
void launch_strided(const Launcher& launcher, const Elements& part,
                    const typename Engine::Source& source, int shared_bytes,
                    int64_t most_elements_per_block = 1 << 22) {
  constexpr int kSize = kPackSize<typename Engine::Stored>;
  const Space& space = part.space;
  const Tiling tiling =
      tile_packs(launcher.device(), shared_bytes, ceil_div<int64_t>(space.count, kSize),
                 Engine::kPacks, most_elements_per_block / kSize);
  const int outer = space.ndim - 1;
  const int64_t inner_count = space.count / space.sizes[outer].divisor;
  const int64_t steps = int64_t(tiling.schedule.ahead) * kSize / inner_count;
  const Lookahead ahead{
      steps * part.x.strides[outer], steps * part.gate.strides[outer],
      space.count - steps * inner_count - tiling.grid.threads * Engine::kPacks * kSize};
  launcher.launch(strided_kernel<Engine>, tiling.grid, part, tiling.schedule, ahead, source);
}

}  // namespace pace::cuda
