// The one table value that a row needs: its reciprocal or rsqrt.
#pragma once

#include "core/plan.h"
#include "cuda/threads.cuh"

namespace pace::cuda {

// Out of line, so that the table's fields take no registers during the rest of the row's work.
template <class T>
__device__ __noinline__ T row_scale(const PlanRef<T>& plan, T x) {
  PlannedTable<T> table(plan);
  table.order = table.plan.order = 0;
  return evaluate_one(table, x);
}

}  // namespace pace::cuda
