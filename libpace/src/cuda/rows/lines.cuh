// Moves a pack's worth of neighbouring columns, where one 16-byte access cannot. These calls take
// any step, dtype and alignment, and leave out the columns beyond the line's ends.
#pragma once

#include "core/rows.h"
#include "cuda/pack.cuh"

namespace pace::cuda {

// Whether the packs that start at `column` and every kPackSize<S> after it are single accesses.
template <class S>
PACE_DEVICE bool has_packs(const Columns& line, int64_t column) {
  return line.step == sizeof(S) && size_of(line.dtype) == sizeof(S) &&
         (uintptr_t(line.data) + column * sizeof(S)) % sizeof(Pack) == 0;
}

// Whether the line's elements are plain aligned values of type S.
template <class S>
PACE_DEVICE bool holds_plainly(const Columns& line) {
  return size_of(line.dtype) == sizeof(S) && (uintptr_t(line.data) | line.step) % sizeof(S) == 0;
}

// A bit for each of the pack's columns that is within the line.
template <class S>
PACE_DEVICE uint32_t live_columns(int64_t column, int64_t width) {
  const int begin = column < 0 ? int(-column) : 0;
  const int end = int(clamp<int64_t>(width - column, 0, kPackSize<S>));
  return ((1u << end) - 1) >> begin << begin;
}

// Columns beyond the ends read as 0. A float or a double is converted from the line's dtype.
template <class S>
__device__ __noinline__ Pack gather_pack(const Columns line, int64_t column, int64_t width) {
  const uint32_t live = live_columns<S>(column, width);
  char* const first = line.at(column);
  if (holds_plainly<S>(line)) return gather(global<S>(first), line.step / int(sizeof(S)), live);
  S elements[kPackSize<S>] = {};
  PACE_NO_UNROLL
  for (int e = 0; e < kPackSize<S>; ++e) {
    S value = 0;
    if (live >> e & 1) {
      if constexpr (sizeof(S) == 2) value = read<S>(first + e * line.step);
      if constexpr (sizeof(S) > 2) value = load<S>(first + e * line.step, line.dtype);
    }
    PACE_EACH(other, kPackSize<S>) if (other == e) elements[other] = value;
  }
  return pack_of(elements);
}

template <class S>
__device__ __noinline__ void scatter_pack(const Columns line, int64_t column, int64_t width,
                                          const Pack pack) {
  const uint32_t live = live_columns<S>(column, width);
  char* const first = line.at(column);
  if (holds_plainly<S>(line))
    return scatter(global<S>(first), line.step / int(sizeof(S)), live, pack);
  PACE_NO_UNROLL
  for (int e = 0; e < kPackSize<S>; ++e) {
    S value = 0;
    PACE_EACH(other, kPackSize<S>) if (other == e) value = element_of<S>(pack, other);
    if (!(live >> e & 1)) continue;
    if constexpr (sizeof(S) < 8) write(first + e * line.step, value);
    if constexpr (sizeof(S) == 8) store(first + e * line.step, line.dtype, value);
  }
}

// `whole` says that the pack is within the line and that has_packs holds.
template <class S>
PACE_DEVICE Pack read_pack(const Columns& line, int64_t column, int64_t width, bool whole) {
  return whole ? load_pack(line.data + column * sizeof(S)) : gather_pack<S>(line, column, width);
}

template <class S>
PACE_DEVICE void write_pack(const Columns& line, int64_t column, int64_t width, bool whole,
                            const Pack& pack) {
  whole ? store_pack(line.data + column * sizeof(S), pack)
        : scatter_pack<S>(line, column, width, pack);
}

}  // namespace pace::cuda
