// What a block does with a table that nobody has checked.
#pragma once

#include "core/raw_table.h"
#include "cuda/threads.cuh"

namespace pace::cuda {

// All threads of the block call this; the result is there for all of them on return.
template <class T>
PACE_DEVICE void check_and_make_rules(const pace_table& table, pace_dtype x_dtype,
                                      Rules<T>& rules) {
  bool bad = false;
  for (int i = threadIdx.x; i <= table.pieces; i += blockDim.x) {
    bad |= fault_of_point(table, i) != PointFault::kNone;
  }
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) rules = make_rules<T>(table, x_dtype, !bad);
  __syncthreads();
}

}  // namespace pace::cuda
