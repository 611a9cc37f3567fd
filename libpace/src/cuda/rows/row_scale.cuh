// The one table value that a row needs: its reciprocal or rsqrt.
#pragma once

#include "cuda/staging.cuh"

namespace pace::cuda {

// Out of line, so that the table's fields take no registers during the row's other work.
template <class T>
__device__ __noinline__ T row_scale(const PlanRef<T>& plan, bool root, T x) {
  PlannedTable<T> table(plan);
  table.order = table.plan.order = 0;
  return evaluate_scaled(table, root, x);
}

// A plan copied as it is to the start of shared memory. A call here would spill the row's
// registers, so it cannot be a periodic or a hardware table.
template <Mode kLikely>
struct StagedScale {
  const PlanRef<float>& plan;

  PACE_HD int bytes() const { return plan.layout.answers_offset; }
  PACE_DEVICE void stage() const { stage_bytes(shared_memory(), plan.bytes, bytes()); }

  PACE_DEVICE float operator()(float x) const {
    const char* shared = kept(shared_memory());
    ArrangedTable<float> table(
        IndexedTable<float>(shared, plan.layout, 0),
        reinterpret_cast<const Word<float>*>(shared + plan.layout.words_offset),
        Word<float>::count_for(plan.layout.degree), 1);
    const Mode mode = table.switches.mode;

    table.switches.hardware = false;
    if (mode == kLikely) {
      table.switches.mode = kLikely;  // so that the compiler drops the other modes
      return evaluate_one(table, x);
    }
    table.switches.mode = Mode(smaller(unsigned(mode), unsigned(Mode::kNan)));  // likewise
    return evaluate_scaled(table, kLikely == Mode::kRsqrt, x);
  }
};

}  // namespace pace::cuda
