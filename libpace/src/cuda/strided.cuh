// Feeds an engine from operands with any strides, using whole packs wherever memory allows.
#pragma once

#include "core/space.h"
#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"

namespace pace::cuda {

// Reaches the pack of elements that starts at `first`, in the quickest way that applies:
// whole(address), each(e, address) for all in turn, or ragged().
template <class S, class Whole, class Each, class Ragged>
PACE_DEVICE void reach_pack(const Space& space, const Operand& operand, int64_t first, Whole whole,
                            Each each, Ragged ragged) {
  constexpr int kSize = kPackSize<S>;
  const int64_t left = space.count - first;
  const Place place = operand.dense ? Place{operand.data + first * sizeof(S), left, left}
                                    : space.place(operand, first);
  const int64_t stride = operand.strides[0];
  if (place.left_in_row >= kSize && stride == sizeof(S) && uintptr_t(place.address) % 16 == 0) {
    whole(reinterpret_cast<Pack*>(place.address));
  } else if (place.left_in_plane >= kSize) {
    const int64_t to_next_row = operand.strides[1] - (space.width() - 1) * stride;
    const int width = int(smaller<int64_t>(space.width(), kSize));
    int last_in_row = int(smaller<int64_t>(place.left_in_row, kSize)) - 1;
    char* address = place.address;
    PACE_EACH(e, kSize) {
      each(e, reinterpret_cast<S*>(address));
      address += e == last_in_row ? to_next_row : stride;
      if (e == last_in_row) last_in_row += width;
    }
  } else {
    ragged(int(smaller<int64_t>(left, kSize)));
  }
}

// Elements past the end read as zero.
template <class S>
PACE_DEVICE Pack gather(const Space& space, const Operand& operand, int64_t first) {
  Pack pack{};
  S elements[kPackSize<S>];
  reach_pack<S>(
      space, operand, first, [&](const Pack* address) { pack = *address; },
      [&](int e, const S* address) {
        elements[e] = *address;
        if (e == kPackSize<S> - 1) pack = pack_of(elements);
      },
      [&](int count) {
        PACE_NO_UNROLL
        for (int e = count - 1; e >= 0; --e) {
          S last[kPackSize<S>] = {};
          last[kPackSize<S> - 1] = *reinterpret_cast<const S*>(space.address(operand, first + e));
          pack = slide<sizeof(Pack) - sizeof(S)>(pack_of(last), pack);
        }
      });
  return pack;
}

template <class S>
PACE_DEVICE void scatter(const Space& space, const Operand& operand, int64_t first, Pack pack) {
  reach_pack<S>(
      space, operand, first, [&](Pack* address) { *address = pack; },
      [&](int e, S* address) { *address = element_of<S>(pack, e); },
      [&](int count) {
        PACE_NO_UNROLL
        for (int e = 0; e < count; ++e) {
          *reinterpret_cast<S*>(space.address(operand, first + e)) = element_of<S>(pack, 0);
          pack = slide<sizeof(S)>(pack, Pack{});
        }
      });
}

// With a gate these are half of the loads in flight.
constexpr int kStridedLoads = 2;

template <class Engine>
__global__ void __launch_bounds__(kResidentThreads)
    strided_kernel(const __grid_constant__ Elements part, const int loads, const int rounds,
                   const __grid_constant__ typename Engine::Source source) {
  using S = typename Engine::Stored;
  constexpr int kSize = kPackSize<S>;
  const Space& space = part.space;
  const int step = blockDim.x * kSize;
  const bool has_gate = part.gate.data != nullptr;
  Engine engine(source, part.dtype);

  int64_t first = int64_t(blockIdx.x) * rounds * loads * step + threadIdx.x * kSize;
  PACE_NO_UNROLL
  for (int round = 0; round < rounds && first < space.count; ++round) {
    Pack x[kStridedLoads] = {}, gate[kStridedLoads] = {};
    PACE_EACH(l, kStridedLoads) {
      if (l >= loads || first + l * step >= space.count) continue;
      x[l] = gather<S>(space, part.x, first + l * step);
      if (has_gate) gate[l] = gather<S>(space, part.gate, first + l * step);
    }
    PACE_NO_UNROLL
    for (int l = 0; l < loads && first < space.count; ++l, first += step) {
      const int count = int(smaller<int64_t>(space.count - first, kSize));
      const Pack result = engine(x[0], has_gate, gate[0], count);
      if (part.out.data) scatter<S>(space, part.out, first, result);
      PACE_EACH(k, kStridedLoads - 1) x[k] = x[k + 1], gate[k] = gate[k + 1];
    }
  }
  engine.finish();
}

template <class Engine>
void launch_strided(const Launcher& launcher, const Elements& part,
                    const typename Engine::Source& source, int shared_bytes,
                    int64_t most_elements_per_block = INT32_MAX) {
  constexpr int kSize = kPackSize<typename Engine::Stored>;
  const Tiling tiling =
      tile_packs(launcher.device(), shared_bytes, ceil_div<int64_t>(part.space.count, kSize),
                 kStridedLoads, most_elements_per_block / kSize);
  launcher.launch(strided_kernel<Engine>, tiling.grid, part, tiling.loads, tiling.rounds, source);
}

}  // namespace pace::cuda
