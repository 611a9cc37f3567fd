// The one table value that a row needs: the reciprocal of its sum, or the rsqrt of its variance.
// kLikely is the range reduction that such a table usually has, and gets code of its own.
#pragma once

#include "cuda/rows/passes.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {

// Any table, from global memory. It is out of line, so that the table's fields take no registers
// during the row's other work.
template <Mode kLikely, class T>
__device__ __noinline__ ValueAndSlope<T> row_scale(const PlanRef<T>& plan, T x) {
  PlannedTable<T> table(plan);
  table.order = table.plan.order = 0;
  T value[1], slope[1];
  if (table.switches.mode == kLikely && table.switches.is_wide()) {
    // These tell the compiler what it can drop.
    table.switches = {kLikely, table.switches.has_origins, PACE_ARITHMETIC_WIDE};
    table.format = kDtypeOf<T>;
    evaluate_with_slope(table, {x}, value, slope);
  } else {
    evaluate_scaled_with_slope(table, kLikely == Mode::kRsqrt, {x}, value, slope);
  }
  return {value[0], slope[0]};
}

// A plan copied as it is to shared memory, for a row that is held in registers. A call would spill
// those, so this takes only tables that need none: see can_scale_held_rows. With kSurely, the table
// is known to be the usual one.
template <Mode kLikely, bool kSurely>
struct StagedScale {
  const PlanRef<float>& plan;
  int offset;  // in shared memory

  PACE_DEVICE void stage() const {
    stage_bytes(shared_memory() + offset, plan.bytes, plan.layout.answers_offset);
  }

  PACE_DEVICE float operator()(float x) const { return with_slope(x).value; }

  // The assignments to the table's switches tell the compiler what it can drop.
  PACE_DEVICE ValueAndSlope<float> with_slope(float x) const {
    const char* shared = kept(shared_memory() + offset);
    ArrangedTable<float> table(
        IndexedTable<float>(shared, plan.layout, 0),
        reinterpret_cast<const Word<float>*>(shared + plan.layout.words_offset),
        Word<float>::count_for(plan.layout.degree), 1);
    const Mode mode = table.switches.mode;
    float value[1], slope[1];
    if (kSurely || (mode == kLikely && table.switches.is_wide())) {
      table.switches = {kLikely, table.switches.has_origins, PACE_ARITHMETIC_WIDE};
      evaluate_with_slope(table, {x}, value, slope);
    } else {
      table.switches.mode =
          mode == kLikely ? kLikely : Mode(smaller(unsigned(mode), unsigned(Mode::kNan)));
      __builtin_assume(plan.format != PACE_FLOAT64);
      evaluate_scaled_with_slope(NarrowableTable{table, plan.format}, kLikely == Mode::kRsqrt, {x},
                                 value, slope);
    }
    return {value[0], slope[0]};
  }
};

}  // namespace pace::cuda
