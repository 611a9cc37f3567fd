// A chunk is the work that a warp takes at a time: one batch for each lane. Where memory is
// contiguous it moves in 16-byte packs; at the ends of an array, and under any other strides,
// element by element. Either way, neighbouring lanes touch neighbouring memory.
#pragma once

#include "core/space.h"
#include "cuda/pack.cuh"

namespace pace::cuda {

// Element i is at the sum over d of strides[d] * (i / the size of the dimensions inside d).
struct ChunkOperand {
  char* data;
  int32_t strides[kSpaceDims];  // in elements
};

struct ChunkSpace {
  int count, ndim;
  uint32_t multipliers[kSpaceDims], shifts[kSpaceDims];  // to divide by each dimension's size
  ChunkOperand x, gate, out;
  int lead;        // chunks start this many elements early, so that out's are aligned
  int skew_bytes;  // how far x's chunks then start past a 16-byte boundary
  uint32_t first_packed, packed_count;  // the chunks that move in packs
};

// The most elements that one launch visits or reaches over, so that 32 bits can index them.
constexpr int64_t kMostElementsPerLaunch = 1 << 30;

inline bool fits_one_launch(const Elements& part) {
  for (const Operand* operand : {&part.x, &part.gate, &part.out}) {
    int64_t reach = 0;
    for (int d = 0; d < part.space.ndim; ++d) {
      reach += std::abs(operand->strides[d]) * (part.space.sizes[d].divisor - 1);
    }
    if (reach >= kMostElementsPerLaunch * size_of(part.dtype)) return false;
  }
  return part.space.count <= kMostElementsPerLaunch;
}

// Halves the outermost dimension until each piece fits one launch.
template <class Visit>
void for_each_launch(Elements part, const Visit& visit) {
  if (fits_one_launch(part)) return visit(part);
  const int outer = part.space.ndim - 1;
  int64_t& size = part.space.sizes[outer].divisor;
  if (size == 1) {
    --part.space.ndim;
    return for_each_launch(part, visit);
  }
  const int64_t inner_count = part.space.count / size;
  for (const int64_t half : {size / 2, size - size / 2}) {
    size = half;
    part.space.count = half * inner_count;
    for_each_launch(part, visit);
    for (Operand* operand : {&part.x, &part.gate, &part.out}) {
      if (operand->data) operand->data += half * operand->strides[outer];
    }
  }
}

inline ChunkSpace chunk_space(const Elements& part, int chunk_size) {
  constexpr int kLineBytes = 128;
  const int size = size_of(part.dtype);
  ChunkSpace space{};
  space.count = int(part.space.count);
  space.ndim = part.space.ndim;
  const auto convert = [&](const Operand& operand) {
    ChunkOperand converted{operand.data, {}};
    for (int d = 0; d < space.ndim; ++d) {
      const int64_t continued = d ? operand.strides[d - 1] * part.space.sizes[d - 1].divisor : 0;
      converted.strides[d] = int32_t((operand.strides[d] - continued) / size);
    }
    return converted;
  };
  space.x = convert(part.x);
  space.gate = convert(part.gate);
  space.out = convert(part.out);
  for (int d = 0; d + 1 < space.ndim; ++d) {
    const uint64_t divisor = part.space.sizes[d].divisor;
    space.shifts[d] = bit_width(uint32_t(divisor - 1)) - 1;
    space.multipliers[d] = uint32_t(ceil_div(uint64_t{1} << (32 + space.shifts[d]), divisor));
  }

  const Operand& leader = part.out.data ? part.out : part.x;
  const auto skew_of = [&](const Operand& operand) {
    return int((uintptr_t(operand.data) - uintptr_t(leader.data)) % sizeof(Pack));
  };
  if (!part.x.dense || !leader.dense ||
      (part.gate.data && (!part.gate.dense || skew_of(part.gate))))
    return space;
  space.lead = uintptr_t(leader.data) % kLineBytes / size;
  space.skew_bytes = skew_of(part.x);
  // Skewed packs are read with the bytes around them, which must belong to x too.
  const int margin = space.skew_bytes ? sizeof(Pack) / size : 0;
  space.first_packed = space.lead + margin > 0;
  space.packed_count =
      larger((space.count + space.lead - margin) / chunk_size - int(space.first_packed), 0);
  return space;
}

template <class S, int kPacks>
class Chunk {
 public:
  static constexpr int kElements = kPacks * kPackSize<S>, kSize = kWarp * kElements;
  using Packs = Pack[kPacks];

  PACE_DEVICE Chunk(const ChunkSpace& space, uint32_t index)
      : space_(space),
        start_(int(index) * kSize - space.lead),
        packed_(index - space.first_packed < space.packed_count) {}

  // A bit for each element of this lane's batch that is within the array.
  PACE_DEVICE uint32_t live() const {
    uint32_t bits = 0;
    if (packed_) return ~bits;
    PACE_EACH(e, kElements) bits |= is_live(e) << e;
    return bits;
  }

  template <Cache kCache>
  PACE_DEVICE void prefetch(bool has_gate) const {
    if (!packed_) return;
    PACE_EACH(k, kPacks) {
      prefetch_line<kCache>(first_pack(space_.x, space_.skew_bytes) + k * kWarp);
      if (has_gate) prefetch_line<kCache>(first_pack(space_.gate) + k * kWarp);
    }
  }

  PACE_DEVICE void load(Packs& x, bool has_gate, Packs& gate) const {
    if (!packed_) {
      gather(space_.x, x);
      if (has_gate) gather(space_.gate, gate);
      return;
    }
    const Pack* source = first_pack(space_.x, space_.skew_bytes);
    PACE_EACH(k, kPacks) x[k] = source[k * kWarp];
    if (has_gate) PACE_EACH(k, kPacks) gate[k] = first_pack(space_.gate)[k * kWarp];
    if (space_.skew_bytes) unskew(x, lane() == 0 ? source[kPacks * kWarp] : Pack{});
  }

  PACE_DEVICE void store(const Packs& y) const {
    if (packed_) {
      PACE_EACH(k, kPacks) first_pack(space_.out)[k * kWarp] = y[k];
      return;
    }
    int32_t offset[kElements];
    find(space_.out, offset);
    PACE_EACH(e, kElements) {
      if (is_live(e))
        global<S>(space_.out.data)[offset[e]] =
            element_of<S>(y[e / kPackSize<S>], e % kPackSize<S>);
    }
  }

 private:
  PACE_DEVICE static int lane() { return threadIdx.x % kWarp; }
  PACE_DEVICE uint32_t element(int e) const { return start_ + lane() + e * kWarp; }
  PACE_DEVICE bool is_live(int e) const { return element(e) < uint32_t(space_.count); }

  PACE_DEVICE Pack* first_pack(const ChunkOperand& operand, int skew_bytes = 0) const {
    return reinterpret_cast<Pack*>(global<S>(operand.data - skew_bytes) +
                                   (start_ + lane() * kPackSize<S>));
  }

  // Elements outside the array stand in for its last.
  PACE_DEVICE void find(const ChunkOperand& operand, int32_t (&offset)[kElements]) const {
    uint32_t outer[kElements];
    PACE_EACH(e, kElements) {
      outer[e] = smaller<uint32_t>(element(e), space_.count - 1);
      offset[e] = outer[e] * operand.strides[0];
    }
    PACE_NO_UNROLL
    for (int d = 1; d < space_.ndim; ++d) {
      if (operand.strides[d] == 0 && d + 1 == space_.ndim) break;
      PACE_EACH(e, kElements) {
        outer[e] = __umulhi(outer[e], space_.multipliers[d - 1]) >> space_.shifts[d - 1];
        offset[e] += outer[e] * operand.strides[d];
      }
    }
  }

  PACE_DEVICE void gather(const ChunkOperand& operand, Packs& packs) const {
    int32_t offset[kElements];
    find(operand, offset);
    PACE_EACH(k, kPacks) {
      S elements[kPackSize<S>];
      PACE_EACH(e, kPackSize<S>)
      elements[e] = global<S>(operand.data)[offset[k * kPackSize<S> + e]];
      packs[k] = pack_of(elements);
    }
  }

  // Moves each pack on by the skew. It then ends in the next lane's, or for the last lane in the
  // first lane's next, of which `following` is the last.
  template <int kBytes = sizeof(S)>
  PACE_DEVICE void unskew(Packs& packs, const Pack& following) const {
    if constexpr (kBytes + sizeof(S) < sizeof(Pack)) {
      if (space_.skew_bytes != kBytes) return unskew<kBytes + sizeof(S)>(packs, following);
    }
    PACE_EACH(k, kPacks) {
      Pack next{};
      PACE_EACH(w, ceil_div(kBytes, 4)) {
        const uint32_t below = k + 1 < kPacks ? packs[(k + 1) % kPacks].word[w] : following.word[w];
        next.word[w] = __shfl_sync(kAllLanes, lane() == 0 ? below : packs[k].word[w], lane() + 1);
      }
      packs[k] = slide<kBytes>(packs[k], next);
    }
  }

  const ChunkSpace& space_;
  int start_;
  bool packed_;
};

}  // namespace pace::cuda
