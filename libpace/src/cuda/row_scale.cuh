// The one table value that a row needs: its reciprocal or rsqrt.
#pragma once

#include "cuda/staging.cuh"

namespace pace::cuda {

// These are out of line, so that the table's fields take no registers during the row's other work.

template <class T>
__device__ __noinline__ T row_scale(const PlanRef<T>& plan, T x) {
  PlannedTable<T> table(plan);
  table.order = table.plan.order = 0;
  return evaluate_one(table, x);
}

template <Mode kLikely>
__device__ __noinline__ float staged_row_scale(int degree, int thresholds, int origins, int words,
                                               float x) {
  const char* shared = shared_memory();
  PlanLayout layout{};
  layout.degree = degree;
  layout.thresholds_offset = thresholds;
  layout.origins_offset = origins;
  ArrangedTable<float> table(IndexedTable<float>(shared, layout, 0),
                             reinterpret_cast<const Word<float>*>(shared + words),
                             Word<float>::count_for(degree), 1);
  table.switches.hardware = false;
  if (table.switches.mode != kLikely) return evaluate_one(table, x);
  table.switches.mode = kLikely;  // so that the compiler drops the other modes
  return evaluate_one(table, x);
}

// A plan copied as it is to the start of shared memory.
template <Mode kLikely>
struct StagedScale {
  const PlanRef<float>& plan;

  PACE_HD int bytes() const { return plan.layout.answers_offset; }
  PACE_DEVICE void stage() const { stage_bytes(shared_memory(), plan.bytes, bytes()); }

  PACE_DEVICE float operator()(float x) const {
    const PlanLayout& layout = plan.layout;
    return staged_row_scale<kLikely>(layout.degree, layout.thresholds_offset, layout.origins_offset,
                                     layout.words_offset, x);
  }
};

}  // namespace pace::cuda
