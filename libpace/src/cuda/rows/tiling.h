// What the launch shapes of held and of streamed rows have in common. All are pure functions.
#pragma once

#include "core/rows.h"
#include "core/space.h"
#include "cuda/tuning.h"

namespace pace::cuda {

constexpr int kMostClusterBlocks = 8;
constexpr int kMostRowSums = 5;  // that a team merges at once

// The most packs that a row touches, however it is aligned.
inline int64_t most_packs(int64_t width, int pack_size) {
  return (width + 2 * pack_size - 2) / pack_size;
}

// Each block leaves a set of sums for a norm's weight and bias in the workspace.
inline int64_t most_sum_set_bytes(int64_t width, int arithmetic_size) {
  return 2 * (width + 16) * arithmetic_size;
}
inline int most_sum_sets(const Device& device, int64_t rows, int64_t width, int arithmetic_size) {
  const int64_t affordable =
      larger<int64_t>((1 << 27) / most_sum_set_bytes(width, arithmetic_size), 1);
  return int(smaller(smaller<int64_t>(rows, 2 * device.multiprocessors), affordable));
}

// The elements in one of a row's packs. In float64 arithmetic, x is widened as it is read.
inline int row_pack_size(pace_dtype dtype, int arithmetic_size) {
  return kPackBytes / (arithmetic_size == 8 ? 8 : size_of(dtype));
}

}  // namespace pace::cuda
