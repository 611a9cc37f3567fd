#include "cuda/rows/held_row.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

constexpr int kSlots = 5;

template <pace_dtype kDtype>
__global__ void __launch_bounds__(kResidentThreads)
    held_norm_kernel(const __grid_constant__ HeldRows rows,
                     const __grid_constant__ NormPlan<float> plan, const float per_column) {
  const StagedScale<Mode::kRsqrt> rsqrt{plan.rsqrt};
  RowShare<kDtype, kSlots> share(rows, reinterpret_cast<float*>(shared_memory() + rsqrt.bytes()));
  rsqrt.stage();
  finish_staging();
  share.for_each([&](auto& row) { normalize_row(row, per_column, plan.norm, rsqrt); });
}

// Contiguous and aligned, in float32 or in x's dtype.
bool can_be_held(const Columns& columns, pace_dtype x_dtype) {
  const int size = size_of(columns.dtype);
  return !columns.data || ((columns.dtype == PACE_FLOAT32 || columns.dtype == x_dtype) &&
                           columns.step == size && uintptr_t(columns.data) % size == 0);
}

}  // namespace

bool launch_held_norm(const Launcher& launcher, const NormPlan<float>& plan, const Elements& starts,
                      const Line& line) {
  const auto choose = [](auto known) {
    return held_kernel(held_norm_kernel<decltype(known)::value>, kSlots, kResidentThreads);
  };
  return can_be_held(plan.norm.weight, starts.dtype) && can_be_held(plan.norm.bias, starts.dtype) &&
         launch_held(launcher, starts, line, StagedScale<Mode::kRsqrt>{plan.rsqrt}.bytes(), choose,
                     plan, 1 / float(line.width));
}

}  // namespace pace::cuda
